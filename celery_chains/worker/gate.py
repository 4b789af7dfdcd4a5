"""The gate stands in front of Celery's tracer, so a delivery that it turns away leaves no trace.

A hook inside the tracer would come too late: `task_prerun` and `track_started` would have spoken by then,
over the state of the real run.
"""

import contextlib
import contextvars
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from celery import Task, chain, signals, states
from celery.app.task import Context as Request
from celery.exceptions import Ignore

from beatstore.model.errors import StoreUnavailable
from celery_chains.broker import backend_calls
from celery_chains.broker.header import DELIVERY, HEADER, RECOVERIES, SENT_AGAIN
from celery_chains.client import hooks
from celery_chains.compat import apps, task_locks, tasks, workers
from celery_chains.core import context
from celery_chains.core.messages import OUR_FIELDS
from celery_chains.core.runtime import Runtime, runtime_of, runtimes
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.worker import deaths, limiting
from celery_chains.worker.attempt import Attempt
from celery_chains.worker.deliveries import Delivery
from celery_chains.worker.markers import Marker, Markers
from celery_chains.worker.retry_or_replace import RetryOrReplace
from celery_chains.worker.spool import Spool

_running: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("celery_chains.attempt", default=None)
#: By worker node and process id: the dispatcher, the spool and the marker that the process uses.
per_process: dict[tuple[str, int], tuple[Dispatcher, Spool, Marker | Markers]] = {}


class Gate:
    """Stands in for one task's tracer."""

    def __init__(self, task: Any, trace: Callable[..., Any]) -> None:
        self.task, self.trace = task, trace

    def __call__(self, id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        if not request or (packed := request.get(DELIVERY)) is None:
            return self.trace(id, args, kwargs, request)
        delivery = Delivery.unpack(packed)
        # Celery would copy our headers into every message that the task makes from its request.
        request = dict(request)
        for name in (DELIVERY, HEADER, RECOVERIES, SENT_AGAIN):
            request.pop(name, None)
        dispatcher, spool, marker = _of_this_process(self.task, delivery, request["hostname"])
        if not marker.hold(delivery.token):
            return workers.traced_as_death("Worker exited prematurely, before it was known to have begun the task.")
        try:
            traced = run(Attempt(dispatcher, spool, delivery, self.task, request), self.trace)
        finally:
            marker.let_go(delivery.token)
        return workers.carrying(traced, reports) if (reports := spool.to_return()) else traced


def run(attempt: Attempt, trace: Callable[..., Any]) -> Any:
    """Claim the attempt, run its task through `trace`, and report. Returns what a tracer does."""
    if not attempt.claim():
        return tasks.traced_as_ignored()
    if marker := attempt.spool.marker:
        marker.begin()
    outer_limit = backend_calls.time_limit_at.set(attempt.time_limit_at)
    outer = _running.set(attempt), context.active.set(attempt.context)
    try:
        if early_ending := attempt.early_ending(_vetoes(attempt.runtime)):
            attempt.end(early_ending)
            _leave_chord(attempt, str(early_ending.reason))
            return tasks.traced_as_ignored()
        request = attempt.request
        with (
            task_locks.not_asked(retries_of=attempt.id if attempt.delivery.header else ""),
            attempt.writes.taken_over() if attempt.is_tracked else contextlib.nullcontext(),
        ):
            traced = trace(attempt.id, request["args"], request["kwargs"], request)
        if traced.info is None:  # Celery's own deduplication returns without a signal
            attempt.on_end(states.SUCCESS, traced.retval)
        attempt.conclude()
        return tasks.traced_as_ignored() if attempt.would_mislead() else traced
    except BaseException as error:
        if type(error).__name__ != "GreenletExit":
            raise
        return tasks.traced_as_ignored()  # Celery's green pools would announce a terminated task as a success
    finally:
        _running.reset(outer[0])
        context.active.reset(outer[1])
        attempt.conclude()
        # Not before: Celery would take whatever is sent while the task is current for the task's own child.
        attempt.follow_up()
        backend_calls.time_limit_at.reset(outer_limit)
        attempt.progress.end()
        # These refer back to it, and the task's values should go now, not at a collection.
        del attempt.context, attempt.writes


def _leave_chord(attempt: Attempt, reason: str) -> None:
    """A chord of Celery's would wait for ever for a member that ends without running."""
    if attempt.request.get("chord"):
        with contextlib.suppress(Exception):  # the result backend may be down
            attempt.task.backend.mark_as_revoked(attempt.id, reason, request=Request(dict(attempt.request)))


def _vetoes(runtime: Runtime) -> list[Any]:
    if runtime.has_client:
        return runtime.vetoes
    # A spawned pool process runs a copy of the app, beside the one that its modules made.
    return [veto for other in runtimes if other.name == runtime.name for veto in other.vetoes]


def _of_this_process(task: Any, delivery: Delivery, worker: str) -> tuple[Dispatcher, Spool, Marker | Markers]:
    place = delivery.worker_info.node, os.getpid()
    if place not in per_process:
        folder = Path(delivery.worker_info.spool)
        *_, inherited = per_process.get((delivery.worker_info.node, delivery.worker_info.pid), [None])  # if forked
        marker = Marker(folder, inherited if isinstance(inherited, Markers) else None)
        per_process[place] = Dispatcher(runtime_of(task.app), worker), Spool(folder, marker), marker
    return per_process[place]


def install(app: Any) -> None:
    intercept(app)
    for task in app.tasks.values():
        tasks.wrap_tracer(task, Gate)


def intercept(app: Any) -> None:
    """Let a running attempt see the messages that its task sends under its own id."""
    hooks.install()
    apps.intercept(app, "send_task", _on_send)
    tasks.wrap_for_all_tasks("replace", _replace)
    tasks.wrap_for_all_tasks("on_replace", _on_replace)
    limiting.keep_maps_to_limits(app)
    for task in app.tasks.values():
        task_locks.prepare(task)
        if app.conf.task_always_eager:
            apps.intercept(task, "apply", _on_apply)


def _on_send(
    usual: Callable[..., Any], name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    attempt = _running.get()
    if attempt is not None and not more and options.get("task_id") == attempt.id:
        sent = attempt.next_attempt.on_send(usual, name, args, kwargs, options)
        attempt.on_marked(states.RETRY, None, None)  # which stands, whatever the task or its hooks go on to do
        return sent
    return usual(name, args, kwargs, *more, **options)


def _on_apply(usual: Callable[..., Any], args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
    """An eager app's retry goes to the store too, or it would run inside the attempt before it."""
    attempt = _running.get()
    if attempt is not None and options.get("task_id") == attempt.id and options.get("retries"):
        return attempt.runtime.app.send_task(attempt.task.name, args, kwargs, **options)
    return usual(args, kwargs, *more, **options)


def _next_attempt_of(task: Any) -> RetryOrReplace | None:
    attempt = _running.get()
    return attempt.next_attempt if attempt and attempt.id == task.request.id and not task.request.is_eager else None


def _replace(usual: Callable[[Any, Any], Any], task: Any, sig: Any) -> Any:
    """Celery would first tie a canvas to the result backend, which one that the store keeps has no need of."""
    if (next_attempt := _next_attempt_of(task)) and _must_wait_in_the_store(task, sig):
        sig = chain(sig)
    if next_attempt and _ends_under_another_id(sig):
        sig |= _passing_on(task)
    if next_attempt and next_attempt.may_store(sig):
        return task.on_replace(sig)
    if next_attempt and _last_step(sig) is not sig and _last_step(sig).get("subtask_type") == "group":
        sig |= _passing_on(task)  # Celery misses a group that is the body of a chord
    return usual(task, sig)


def _passing_on(task: Any) -> Any:
    """A last step that only takes the firing's id, and so ends it."""
    return task.app.tasks["celery.accumulate"].s(index=0)


def _must_wait_in_the_store(task: Any, sig: Any) -> bool:
    """Whether a replacement by one signature needs what only a step of its own can wait for."""
    other = None if sig.get("subtask_type") or sig["task"] == task.name else task.app.tasks.get(sig["task"])
    return bool(
        getattr(other, "exclusive", False) or (not sig.get("subtask_type") and OUR_FIELDS & sig["options"].keys())
    )


def _ends_under_another_id(sig: Any) -> bool:
    last = _last_step(sig)
    return not last.get("subtask_type") and bool(last["options"].get("task_id"))


def _last_step(sig: Any) -> Any:
    while (kind := sig.get("subtask_type")) in ("chain", "chord") and (sig.tasks if kind == "chain" else sig.body):
        sig = sig.tasks[-1] if kind == "chain" else sig.body
    return sig


def _on_replace(usual: Callable[[Any, Any], Any], task: Any, sig: Any) -> Any:
    if next_attempt := _next_attempt_of(task):
        if next_attempt.storing:
            if next_attempt.store(sig):
                raise Ignore("Replaced by a canvas")
            return Task.replace(task, sig)
        next_attempt.on_replace(sig)
    return usual(task, sig)


def install_in_pool_process(app: Any) -> None:
    app = runtime_of(app).app
    tasks.ensure_tracer(app.tasks[deaths.TASK], app)  # a spawned process has built its tracers without it
    install(app)
    signals.worker_process_shutdown.connect(_mark_before_exit, dispatch_uid="celery_chains")


def _mark_before_exit(**_: Any) -> None:
    for (_node, pid), (dispatcher, *_others) in list(per_process.items()):
        if pid == os.getpid():
            with contextlib.suppress(StoreUnavailable):
                dispatcher.mark_sent()
