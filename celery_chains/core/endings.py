"""What the final state that Celery gives a task means for its firing."""

from typing import Any

from celery import states

from beatstore.engine.history import Ending
from beatstore.model import Outcome
from beatstore.model.text import MAX_REASON, as_reason, error_text, masked, without_arguments
from celery_chains.compat.tasks import RECORDS_REJECTION
from celery_chains.core import codec
from celery_chains.core.context import Cancelled

_LONGEST_TRACEBACK = 16_000


def ending_of(state: str, value: Any, traceback: str | None = None) -> Ending:
    if state == states.SUCCESS:
        result, result_error = (None, None) if value is None else codec.try_dumps(value, "The result")
        return Ending(Outcome.SUCCEEDED, result=result, result_error=result_error)
    if state == states.IGNORED:
        is_ours = isinstance(value, Cancelled)
        reason = f"The task raised {'Cancelled' if is_ours else 'Ignore'}: {value}".removesuffix(": ")
        return Ending(Outcome.CANCELLED, as_reason(reason), own_state=not is_ours)
    if state == states.REJECTED and value.requeue:
        reason = f"The task asked for a requeue, which a plain run gets only with acks_late: {value.reason}"
        return Ending(Outcome.FAILED, as_reason(reason), silent=True)
    if state == states.REJECTED:
        reason = f"The task rejected its message: {value.reason}"
        failure = failure_of(value, None)
        return Ending(Outcome.FAILED, as_reason(reason), silent=not RECORDS_REJECTION, in_doubt=True, failure=failure)
    if state == states.RETRY:
        return Ending(Outcome.FAILED, "The task raised Retry, but sent no retry under its own id.", silent=True)
    kept = failure_of(value, traceback) if isinstance(value, BaseException) else None
    return Ending(Outcome.FAILED, error_text(value), failure=kept)


def with_payload(ending: Ending, payload: Any) -> Ending:
    if isinstance(payload, dict):
        ending.payload, ending.payload_error = codec.try_dumps(payload, "The payload") if payload else ("{}", None)
    else:
        ending.payload_error = f"The payload must be a dict, not {type(payload).__name__}."
    return ending


def failure_of(error: BaseException, traceback: str | None) -> str:
    """What history keeps of an error. The traceback has no locals, and loses its middle if it is long."""
    if traceback and len(traceback := masked(without_arguments(traceback))) > _LONGEST_TRACEBACK:
        traceback = f"{traceback[: _LONGEST_TRACEBACK // 2]}\n[...]\n{traceback[-_LONGEST_TRACEBACK // 2 :]}"
    text, _ = codec.try_dumps(error.args, "")
    args = (
        codec.loads(text)
        if text and len(text) <= MAX_REASON and masked(without_arguments(text)) == text
        else [error_text(error).partition(": ")[2]]
    )
    kind = type(error)
    return codec.dumps(
        {"exc_type": kind.__qualname__, "exc_module": kind.__module__, "exc_message": args, "traceback": traceback},
        "The error",
    )
