"""The insides of a worker's main process: its requests, its strategies, its pool and its shutdown."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import celery
from billiard.einfo import ExceptionInfo
from celery import states
from celery.concurrency import prefork, solo
from celery.concurrency.base import BasePool
from celery.exceptions import WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker import state

from celery_chains.compat import tasks

if TYPE_CHECKING:
    from celery.worker.request import Request
else:
    Request = object


class RequestMixin(Request):
    """The base of a class that is mixed into a task's own Request class."""

    @property
    def revocation_announced(self) -> bool:
        return bool(self._already_revoked)  # type: ignore[attr-defined]

    @property
    def was_stopped(self) -> bool:
        """Whether the worker itself has revoked or cancelled it."""
        return bool(self._already_revoked or self._already_cancelled)  # type: ignore[attr-defined]

    @property
    def id_is_revoked(self) -> bool:
        return self.id in state.revoked

    @property
    def is_active(self) -> bool:
        return self in state.active_requests

    @property
    def whole_request(self) -> dict[str, Any]:
        """Unlike `request_dict`, with its callbacks and its place in a canvas."""
        context = self._context  # type: ignore[attr-defined]
        return self.request_dict | {
            name: getattr(context, name) for name in ("callbacks", "errbacks", "chain", "chord")
        }

    def give_way_to_twin(self) -> None:
        """Take it off the worker's lists. They hold one request for each id, and `terminate` must find a twin."""
        state.task_ready(self)
        for other in tuple(state.reserved_requests):
            if other.id == self.id:
                state.requests[self.id] = other

    def mark_as_failure(self, error: Any) -> None:
        """Tell the result backend, and call the errbacks."""
        context = self._context  # type: ignore[attr-defined]
        self.task.backend.mark_as_failure(self.id, error, request=context, store_result=self.store_errors)

    def on_sent_again(self) -> None:
        """Called when Celery has requeued the message, or sent the retry that `retry_on_worker_lost` asks for."""

    def reject(self, requeue: bool = False) -> None:
        if requeue and not self.acknowledged:
            self.on_sent_again()
        super().reject(requeue)

    def ask_backend(self, ask: Callable[[], Any]) -> Any:
        """Called as Celery asks the result backend whether a task whose process has died had succeeded."""
        return ask()

    def _success_was_stored(self) -> Any:  # only Celery 5.7 and later call it
        return self.ask_backend(super()._success_was_stored)  # type: ignore[misc]

    def _retry_worker_lost(self, *args: Any) -> bool:  # only Celery 5.7 and later call it
        retried: bool = super()._retry_worker_lost(*args)  # type: ignore[misc]
        if retried:
            self.on_sent_again()
        return retried


def has_request(id: str) -> bool:
    return id in state.requests


def tasks_started() -> int:
    return int(state.all_total_count[0])


def is_reserved(request: Any) -> bool:
    return request in state.reserved_requests


def reserved_requests() -> list[Any]:
    return members(state.reserved_requests)


def members(requests: Any) -> list[Any]:
    """The members of a weak set, copied in one step, since the main thread changes it meanwhile."""
    return [request for held in list(requests.data) if (request := held()) is not None]


def is_in_cold_shutdown() -> bool:
    return state.should_terminate is not None


def is_shutting_down() -> bool:
    return state.should_stop is not None or is_in_cold_shutdown()


def handle_anew(consumer: Any, message: Any) -> None:
    """Give the worker a message that it has not acknowledged, as if it had just arrived."""
    consumer.create_task_handler()(message)


def may_wait_for_tasks(worker: Any) -> bool:
    """Whether a task may be holding up the main loop just now: one that runs there, or fills a pool that blocks."""
    return (worker.hub is None or isinstance(worker.pool, solo.TaskPool)) and bool(state.active_requests)


def has_processes(pool: Any) -> bool:
    """Whether a request's `worker_pid` is that of a pool process."""
    return isinstance(pool, prefork.TaskPool)


class _Runtime(float):
    """A task's run time, which Celery passes from the pool to the main process as it is, with more in it."""

    carried: Any


def carrying(traced: Any, carried: object) -> Any:
    """What a tracer returned, with something for `on_result` in the main process."""
    runtime = _Runtime(traced.runtime or 0)
    runtime.carried = carried
    return traced._replace(runtime=runtime)


class _Death(float):
    """In place of a run time."""


def traced_as_death(why: str) -> Any:
    """What a tracer returns for `on_result` to fail the request, as the pool does when its process has died."""
    return tasks.traced_as(states.FAILURE, WorkerLostError(why))._replace(runtime=_Death())


def on_result(request: Any, callback: Callable[[Any, Any], None]) -> None:
    """Call `callback(request, carried)` when the pool returns the request's result, before Celery sees that."""
    held = weakref.ref(request)  # Celery's pool keeps it for as long as it may call

    def on_success(result: Any, **kwargs: Any) -> Any:
        own: Any = held()
        if isinstance(result, ExceptionInfo):  # of `sys.exit` outside prefork, which Celery would never acknowledge
            return own.on_failure(result)
        failed, value, runtime = result
        if isinstance(runtime, _Death):
            return own.on_failure(value)
        callback(own, getattr(runtime, "carried", None))
        return type(own).on_success(own, (failed, value, runtime and float(runtime)), **kwargs)

    request.on_success = on_success


def before_strategies(consumer: Any, callback: Callable[[], None]) -> None:
    """Call `callback` whenever the worker is about to take up the app's tasks, which may be more than before."""
    usual = consumer.update_strategies

    def update_strategies() -> None:
        callback()
        usual()

    consumer.update_strategies = update_strategies


def keep_to_own_queues(app: Any) -> None:
    """Before Celery 5.7, a worker with no `-Q` would also consume each queue that it sends to, once it reconnects."""
    if celery.VERSION < (5, 7):
        app.amqp.queues.select(list(app.amqp.queues.consume_from))


def can_terminate(pool: Any) -> bool:
    """False for the solo and threads pools."""
    return getattr(pool.terminate_job, "__func__", None) is not BasePool.terminate_job


def has_own_strategy(task: Any) -> bool:
    return bool(task.Strategy != celery.Task.Strategy)


def choose_handler(task: Any, mixin: type, choose: Callable[[Any, Any, Any], Any]) -> Callable[[], None]:
    """Give the task the message handler that `choose(task, usual, mixed)` returns. Returns what undoes that.

    `usual` is Celery's handler, and `mixed` is the same with `mixin` in its Request class.
    """
    start, base = task.start_strategy, symbol_by_name(task.Request)
    request_class = type(base.__name__, (mixin, base), {})

    def start_strategy(*args: Any, **kwargs: Any) -> Any:
        usual = start(*args, **kwargs)
        own, task.Request = task.Request, request_class
        try:
            return choose(task, usual, start(*args, **kwargs))
        finally:
            task.Request = own

    task.start_strategy = start_strategy
    return lambda: setattr(task, "start_strategy", start)


def after_pool_stops(worker: Any, callback: Callable[[], None]) -> None:
    """A bootstep's own `stop` may come before the pool's, while tasks are still running."""
    usual = worker.blueprint.on_stopped

    def on_stopped() -> None:
        callback()
        usual()

    worker.blueprint.on_stopped = on_stopped
