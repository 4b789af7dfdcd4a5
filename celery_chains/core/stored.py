"""Reading back what the store keeps of a call, a result, a payload or a failure. Only a reference costs a statement."""

import contextlib
import json
from functools import partial
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.exceptions import TaskError, WorkerLostError
from kombu.exceptions import ContentDisallowed, DecodeError

from beatstore.db.transaction import Tx
from beatstore.engine import history, inheritance, results, values
from beatstore.model import Outcome
from beatstore.model.errors import NotFound, StoreUnavailable
from beatstore.model.rows import RecordRow
from beatstore.model.text import error_text, storable
from celery_chains.core import codec
from celery_chains.core.store import Read


def from_backend(app: Any, id: str) -> str:
    """As JSON, a result that the store could not keep."""
    problem = f"The result of {id} is larger than 1 MiB or is not JSON"
    if isinstance(app.backend, DisabledBackend):
        raise NotFound(f"{problem}, and there is no result backend to take it from.")
    try:
        meta = app.backend.get_task_meta(id, cache=False)
    except (DecodeError, ContentDisallowed) as error:  # which no wait would mend
        raise NotFound(f"{problem}, and the result backend cannot read it: {error_text(error)}") from None
    except Exception as error:  # each backend has errors of its own
        raise StoreUnavailable(f"The result backend is unavailable: {error_text(error)}") from None
    if meta["status"] == states.SUCCESS:
        with contextlib.suppress(Exception):
            return storable(codec.encode(meta["result"]))
    raise NotFound(f"{problem}, and the result backend does not have it as JSON either.")


def message(read: Read, stored: str | None) -> dict[str, Any]:
    """A stored call as plain JSON, with no parent's result read into it. It is empty if it was not kept."""
    return dict(json.loads(_whole(read, stored) or "{}"))


def _whole(read: Read, message: str | None) -> str | None:
    return read(partial(values.read, stored=message)) if message and values.is_reference(message) else message


def call(read: Read, app: Any, message: str | None) -> dict[str, Any]:
    """A stored call. It has at least `args` and `kwargs`, which are empty if the message was not kept."""
    if (message := _whole(read, message)) and (first := inheritance.first_to_read(message)):
        with contextlib.suppress(NotFound):
            message = inheritance.with_first(message, result_text(read, first, partial(from_backend, app)))
    return codec.loads(message) or {"args": [], "kwargs": {}}


def result_text(read: Read, reference: str, backend: results.Backend) -> str:
    return str(read(partial(results.read, stored=reference, backend=backend)))


def result(read: Read, app: Any, stored: str | None) -> Any:
    is_reference = results.is_reference(stored)
    return codec.loads(result_text(read, str(stored), partial(from_backend, app)) if is_reference else stored)


def payload(read: Read, stored: str) -> Any:
    """A stored payload, or {} if it is gone, since that must not spoil a listing."""
    try:
        return codec.loads(read(lambda tx: values.whole_payload(tx, stored)) if values.is_layered(stored) else stored)
    except NotFound:
        return {}


def cause(tx: Tx, record: RecordRow) -> RecordRow:
    return (history.latest(tx, record.cause_id) if record.cause_id else None) or record


def traceback(record: RecordRow) -> str | None:
    return json.loads(record.failure).get("traceback") if record.failure else None


def exception_in(app: Any, failure: str) -> BaseException:
    error: BaseException = DisabledBackend(app).exception_to_python(codec.loads(failure))
    return error


def exception(app: Any, record: RecordRow) -> BaseException:
    """The error of a step that did not succeed, as well as it can be rebuilt."""
    if record.failure:
        return exception_in(app, record.failure)
    return WorkerLostError(record.reason) if record.outcome == Outcome.LOST else TaskError(record.reason)
