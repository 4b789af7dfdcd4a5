"""What Celery keeps to itself about a task, and the tracer that runs one."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import celery
from billiard.einfo import ExceptionInfo, ExceptionWithTraceback  # type: ignore[attr-defined]
from celery import Task, states
from celery.app import trace
from celery.exceptions import Ignore
from celery.utils.functional import arity_greater

#: Whether Celery records a failure for a task that raises `Reject` without requeue.
RECORDS_REJECTION = celery.VERSION >= (5, 7)
_OWN_PACKAGES = ("celery", "celery_chains", "kombu", "vine")


def bound_to(signature: Any) -> Any:
    """The task that a signature was made from, if any. Its `type` would look one up in the current app."""
    return signature._type


def own_options(task: Any) -> dict[str, Any]:
    """The options that the task's `apply_async` adds from its definition."""
    return {**task._get_exec_options(), "ignore_result": task.ignore_result or None}


def check_arguments(task: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Raise TypeError where the task's `apply_async` would."""
    if task.typing and (header := getattr(task, "__header__", None)):
        header(*args, **kwargs)


def dump_models(task: Any, args: Any, kwargs: Any) -> Any:
    """The arguments with pydantic models as plain values, where this Celery's `apply_async` does that."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    args, kwargs = dump(args, kwargs) if dump else (args, kwargs)
    return list(args), kwargs


def has_own_apply_async(task: Any) -> bool:
    return task is not None and (type(task).apply_async is not Task.apply_async or "apply_async" in vars(task))


def is_called_with_the_error(errback: Any) -> bool:
    """Whether Celery gives an errback the request, the error and the traceback, and not just the task's id."""
    header = getattr(errback, "__header__", None)
    return header is not None and not isinstance(header, functools.partial) and bool(arity_greater(header, 1))


@functools.cache
def wrap_for_all_tasks(method: str, by: Callable[..., Any]) -> None:
    """Send calls of one of Celery's own task methods to `by(usual, task, ...)`, inside any override of it."""
    usual = getattr(Task, method)
    setattr(Task, method, functools.wraps(usual)(lambda *args, **options: by(usual, *args, **options)))


class _WrappedTracer:
    """Celery builds a task's tracer anew in each pool process, and whenever the worker reconnects.

    Deliveries may be waiting in a pool of threads just then, so a new tracer must never stand unwrapped.
    """

    def __init__(self, wrapper: type[Any]) -> None:
        self.wrapper = wrapper

    def __get__(self, task: Any, _: Any = None) -> Any:
        return None if task is None else vars(task).get("__trace__")

    def __set__(self, task: Any, tracer: Any) -> None:
        wrapped = tracer is None or isinstance(tracer, self.wrapper)
        vars(task)["__trace__"] = tracer if wrapped else self.wrapper(task, tracer)


def wrap_tracer(task: Any, wrapper: type[Any]) -> None:
    """Have Celery call `wrapper(task, tracer)` in place of the task's tracer, from now on."""
    tracer = task.__trace__
    type(task).__trace__ = _WrappedTracer(wrapper)
    task.__trace__ = tracer


def new_tracer(task: Any, app: Any, hostname: str | None) -> Any:
    return trace.build_tracer(task.name, task, app=app, hostname=hostname)


def ensure_tracer(task: Any, app: Any) -> None:
    if task.__trace__ is None:
        task.__trace__ = new_tracer(task, app, None)


def is_celerys_own_call(backend: Any) -> bool:
    """Whether Celery is calling this backend as it starts or ends a task. It is not if the task's code lies between."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module in ("celery.app.trace", "celery.worker.request", "celery_chains.compat.workers"):  # as its Request
            return True
        if module.partition(".")[0] not in _OWN_PACKAGES and frame.f_locals.get("self") is not backend:
            break
    return False


def error_in(info: Any) -> BaseException:
    """The error of an ExceptionInfo, which is wrapped until it has crossed from a pool process."""
    error: BaseException = info.exception.exc if isinstance(info.exception, ExceptionWithTraceback) else info.exception
    return error


def traced_as_ignored() -> Any:
    """What a tracer returns for a task that raised `Ignore`. The worker acknowledges it, and records nothing."""
    return traced_as(states.IGNORED, Ignore())


def traced_as(state: str, error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return trace.trace_ok_t(ExceptionInfo(internal=True), trace.TraceInfo(state, error), None, None)
