"""Bringing the result backend in line with the store, so that no `get()` hangs or gives what no longer holds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from celery import states
from celery.app.task import Context as Request
from celery.backends.base import DisabledBackend
from celery.exceptions import TaskError, TaskRevokedError

from beatstore.db.transaction import Tx, chunks
from beatstore.engine import missed_results, notices, ownership
from beatstore.engine.notices import Standing
from beatstore.model import Outcome
from beatstore.model.cluster_rows import NoticeRow
from beatstore.model.errors import ChainsError, NotFound
from beatstore.model.rows import RecordRow
from beatstore.model.text import error_text
from celery_chains.broker import replies
from celery_chains.compat import apps
from celery_chains.core import packing, stored
from celery_chains.core.runtime import Runtime

STEP = 100
STATES = {
    Outcome.SUCCEEDED: states.SUCCESS,
    Outcome.CANCELLED: states.REVOKED,
    Outcome.VETOED: states.REVOKED,
    Outcome.DISCARDED: states.REVOKED,
    Outcome.LOST: states.FAILURE,
    Outcome.NOT_EXECUTED: states.FAILURE,
    Outcome.FAILED: states.FAILURE,
}
_UNFINISHED = (states.PENDING, states.RECEIVED, states.STARTED, states.RETRY)
#: How to call the backend of an app or a task, as in `backend_calls`.
Call = Callable[[Any, Callable[[], None]], None]


class NotTold(ChainsError):
    def __init__(self, notice: NoticeRow, error: Exception) -> None:
        super().__init__(f"The result backend could not be told what became of {notice.record_id}: {error_text(error)}")
        self.notice = notice


def keeps_result(task: Any, request: Mapping[str, Any]) -> bool:
    """Whether any process can read this run's result from the app's backend."""
    backend, ignored = task.app.backend, request.get("ignore_result") or task.ignore_result
    return not (ignored or isinstance(backend, DisabledBackend) or replies.only_replies(backend))


def tell_own(runtime: Runtime, left: Sequence[NoticeRow], call: Call) -> None:
    """Work off the notices that this process has just left. If it has no backend, a node may."""
    if not isinstance(runtime.app.backend, DisabledBackend):

        def ours(tx: Tx) -> list[NoticeRow]:
            return [notice for notice in left if ownership.is_ours(tx, notice, runtime.name)]

        for some in chunks(runtime.database.read(ours), STEP):
            tell(runtime, some, call)


def tell(runtime: Runtime, waiting: Sequence[NoticeRow], call: Call) -> None:
    """Work off a few notices. Raises NotTold at the first that the backend does not take."""
    while waiting:
        standings = runtime.database.read(partial(notices.standings, notices=waiting)) if _has_backend(runtime) else {}
        told: list[NoticeRow] = []
        too_early: list[NoticeRow] = []  # of canvases whose steps' results the backend still lacks
        try:
            for notice in waiting:
                try:
                    if standing := standings.get(notice.record_id):
                        task = runtime.tasks.get(standing.record.task) if standing.record.is_task else None
                        call(task or runtime.app, partial(_tell, runtime, task, notice, standing))
                    told.append(notice)
                except missed_results.NotYetGiven:
                    too_early.append(notice)
        except Exception as error:
            raise NotTold(notice, error) from error
        finally:
            settle = partial(notices.settle, told=told, as_they_stood=standings)
            changed = runtime.database.run(settle)[0] if told else []
        waiting = changed + too_early if any(notice.result_missed for notice in told) else changed


def _has_backend(runtime: Runtime) -> bool:
    return any(not isinstance(each.backend, DisabledBackend) for each in (runtime.app, *runtime.tasks.values()))


def _tell(runtime: Runtime, task: Any, notice: NoticeRow, standing: Standing) -> None:
    app, record = runtime.app, standing.record
    backend, state = (task or app).backend, STATES.get(record.outcome)
    if state is None or isinstance(backend, DisabledBackend):
        return
    result, call = notices.result_of(notice, record), stored.message(runtime.database.read, record.message)
    if standing.is_put_back:
        if state_in(backend, record.id, call) in states.PROPAGATE_STATES:
            apps.forget_result(backend, record.id)
        return
    if _is_ignored(task, call, state) or _stays(state_in(backend, record.id, call), notice, standing):
        return
    missed = None
    if state == states.SUCCESS:
        missed = notice.result_missed and runtime.database.read(partial(missed_results.read, record_id=record.id))
        if not (result or missed):  # nobody kept it, or another process has just told it
            return
    try:
        value, traceback = (
            (packing.unpack_result(backend, missed), None) if missed else value_of(runtime, record, result)
        )
    except NotFound as error:  # an error is better than a wait without end
        state, value, traceback = states.FAILURE, TaskError(f"It succeeded. {error}"), None
    request = Request(id=record.id, task=record.task, reply_to=replies.prepare(app, call))
    store = partial(backend.store_result, record.id, request=request)
    try:
        store(value, state, traceback)
    except Exception:
        store(None, states.PENDING)  # which raises if the backend is down, and the value is not to blame
        try:
            store(value, state, traceback)
        except Exception as error:
            why = f"It ended as {record.outcome}, and the result backend refuses the value: {error_text(error)}"
            store(TaskError(why), states.FAILURE)


def state_in(backend: Any, id: str, call: dict[str, Any]) -> str:
    if replies.only_replies(backend):  # so only the thread that called can ask
        return str(backend.get_state(id) if call.get("reply_to") == backend.oid else states.PENDING)
    return str(backend.get_task_meta(id, cache=False)["status"])


def _is_ignored(task: Any, call: dict[str, Any], state: str) -> bool:
    options = call.get("task_options", {}) | call.get("options", {})
    ignored = options.get("ignore_result", task and task.ignore_result)
    return bool(ignored) and not (state != states.SUCCESS and task and task.store_errors_even_if_ignored)


def _stays(has: str, notice: NoticeRow, standing: Standing) -> bool:
    """Whether the state that the backend has is right, or says more than the store could."""
    if has == states.SUCCESS or (notice.own_state and has not in _UNFINISHED):
        return True
    return has == STATES[standing.record.outcome] and not standing.ended_before  # or it may be the earlier ending's


def value_of(runtime: Runtime, record: RecordRow, result: str | None) -> tuple[Any, str | None]:
    """The result or the error, and the traceback. Raises NotFound if the result cannot be had."""
    if record.outcome == Outcome.SUCCEEDED:
        return stored.result(runtime.database.read, runtime.app, result), None
    if STATES[record.outcome] == states.REVOKED:
        return TaskRevokedError(record.reason or record.outcome), None
    if record.canvas or record.failure or record.outcome == Outcome.LOST:
        cause = runtime.database.read(partial(stored.cause, record=record)) if record.canvas else record
        return stored.exception(runtime.app, cause), stored.traceback(cause)
    return TaskError(record.reason or record.outcome), None
