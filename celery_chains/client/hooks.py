"""Where Celery first calls us: the signals that `Chains` and the decorators connect."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

from celery import signals

from beatstore.model.errors import InvalidTrigger
from celery_chains.client import eager, plugins
from celery_chains.core import context
from celery_chains.core.messages import ONLY_OURS


@functools.cache
def install() -> None:
    plugins.install()
    signals.task_failure.connect(_on_failure)
    signals.task_postrun.connect(_on_postrun)
    signals.task_internal_error.connect(_on_internal_error)


def refuse_our_fields(usual: Callable[..., Any], name: str, *args: Any, **options: Any) -> Any:
    """Stands in front of the app's `send_task`, where Celery would ignore them."""
    if not ONLY_OURS.isdisjoint(options) and (
        ours := ONLY_OURS.intersection(options).difference(options.get("stamped_headers") or ())
    ):
        raise InvalidTrigger(f"`{min(ours)}` works only through the store. Give the signature of {name} to enqueue.")
    return usual(name, *args, **options)


def _firing_of(task: Any, id: str) -> context.Context | None:
    """None for a task that the firing's own calls by `apply`, even under the same id."""
    firing = context.active.get()
    return firing if firing is not None and firing.id == id and not task.request.is_eager else None


def _on_failure(sender: Any, task_id: str, einfo: Any = None, **_: Any) -> None:
    # By the time of `task_postrun`, Celery has cleared the error's frames.
    if firing := _firing_of(sender, task_id):
        firing._traceback = getattr(einfo, "traceback", None)


def _on_postrun(task: Any, task_id: str, state: str | None = None, retval: Any = None, **_: Any) -> None:
    if (firing := _firing_of(task, task_id)) and firing._on_end:
        firing._on_end(state, retval)
    elif task.request.is_eager and task.app.conf.task_always_eager:
        eager.follow_links(task, state, retval)


def _on_internal_error(task_id: str, exception: BaseException, request: Any = None, **_: Any) -> None:
    # With the result backend down, this is the only word of a step of Celery's own canvas that raised.
    firing = context.active.get()
    if firing and firing.id == task_id and firing._on_end and not (request or {}).get("is_eager"):
        error = _first_caught(exception)
        firing._traceback = "".join(traceback.format_exception(error))
        firing._on_end("FAILURE", error)


def _first_caught(error: BaseException) -> BaseException:
    """The task's own error, if Celery met this one while it was handling that."""
    frame, earlier = error.__traceback__ and error.__traceback__.tb_frame, error.__context__
    while earlier is not None:
        if earlier.__traceback__ and earlier.__traceback__.tb_frame is frame:
            error = earlier
        earlier = earlier.__context__
    return error
