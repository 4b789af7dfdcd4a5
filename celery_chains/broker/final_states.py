"""Giving the result backend and Flower a final state where Celery itself leaves none."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import TaskError, TaskRevokedError
from celery.utils.saferepr import saferepr

from beatstore.maintenance import nodes
from beatstore.model import SECOND, Outcome
from beatstore.model.errors import ChainsError
from beatstore.model.events import Event, EventKind
from beatstore.model.rows import RecordRow
from beatstore.model.text import error_text
from celery_chains.broker.publisher import Publisher
from celery_chains.compat import task_locks
from celery_chains.core import stored
from celery_chains.core.events import log
from celery_chains.core.runtime import Runtime

_STATES = {
    Outcome.CANCELLED: states.REVOKED,
    Outcome.VETOED: states.REVOKED,
    Outcome.DISCARDED: states.REVOKED,
    Outcome.LOST: states.FAILURE,
    Outcome.NOT_EXECUTED: states.FAILURE,
    Outcome.FAILED: states.FAILURE,
}
_UNFINISHED = (states.PENDING, states.RECEIVED, states.STARTED, states.RETRY)
_EVENTS = {states.SUCCESS: "task-succeeded", states.FAILURE: "task-failed", states.REVOKED: "task-revoked"}


def is_missed_by_celery(event: Event) -> bool:
    """Whether the event is the end of a firing to which Celery itself gives no final state.

    A discard is left to its notice: Flower has never heard of that job, and most successes discard a handler.
    """
    if event.kind == EventKind.FINISHED:
        return (
            event.row.outcome in _STATES
            and event.row.outcome not in (Outcome.FAILED, Outcome.DISCARDED)
            and not (event.row.canvas and event.row.started_at)
        )
    if event.kind == EventKind.CANVAS_ENDED:
        return bool(event.row.id_is_known)
    return event.kind == EventKind.FAILED_SILENTLY


def some_worker(runtime: Runtime) -> str | None:
    """The name of a worker to send a task's event under. Flower would list any other sender as a worker."""
    try:
        return runtime.database.read(lambda tx: nodes.some_worker(tx, runtime.name))
    except ChainsError:
        return None


def show_for_client(runtime: Runtime, events: Iterable[Event]) -> None:
    """Show the firings that a client cancelled between two attempts. They have no message, so no worker will."""
    ended = [event.row for event in events if is_missed_by_celery(event)]
    for record in ended:
        if not record.started_at:
            _release_lock(runtime, record)
    if records := [record for record in ended if record.started_at and record.is_task]:
        publisher, worker = Publisher(runtime), some_worker(runtime)
        for record in records:
            show(publisher, record, worker)
        publisher.close()


def show(publisher: Publisher, record: RecordRow, worker: str | None) -> None:
    """Tell the result backend how a firing ended, and Flower too if there is a `worker`. A failure is only logged."""
    if (state := _state(record)) is None:
        return
    runtime = publisher.runtime
    _release_lock(runtime, record)
    with _only_logging(record):
        if worker and record.is_task and not publisher.backing_off:
            value, traceback = _value(runtime, record, state)
            shown = (
                {"result": saferepr(value, 1024), "runtime": (record.finished_at - (record.started_at or 0)) / SECOND}
                if state == states.SUCCESS
                else {"exception": repr(value), "traceback": traceback}
            )
            with publisher.producer() as producer:
                events = runtime.app.events.Dispatcher(producer.connection, worker, enabled=False)
                events.publish(_EVENTS[state], {"uuid": record.id, "name": record.task, **shown}, producer)
    with _only_logging(record):
        if keeps_results(runtime):
            store(runtime, record, over_any=bool(record.canvas))  # a canvas may end more than once


def keeps_results(runtime: Runtime) -> bool:
    """Whether the app has a backend that can be written by id. `rpc://` only replies to the caller of a task."""
    backend = runtime.app.backend
    return bool(getattr(backend, "persistent", False)) and not isinstance(backend, DisabledBackend | RPCBackend)


def store(runtime: Runtime, record: RecordRow, over_any: bool = False) -> None:
    """Give the backend the final state. One that it has is left alone, such as a task's own before it raised Ignore."""
    task, backend = runtime.tasks.get(record.task), runtime.app.backend
    if (state := _state(record)) is None or (task and record.is_task and task.ignore_result):
        return
    if over_any or backend.get_state(record.id) in _UNFINISHED:
        value, traceback = _value(runtime, record, state)
        backend.store_result(record.id, value, state, traceback)


def _state(record: RecordRow) -> str | None:
    return states.SUCCESS if record.canvas and record.outcome == Outcome.SUCCEEDED else _STATES.get(record.outcome)


def _value(runtime: Runtime, record: RecordRow, state: str) -> tuple[Any, str | None]:
    """The result or the error, and the traceback."""
    if state == states.SUCCESS:
        return stored.result(runtime.database.read, runtime.app, record.result), None
    if state == states.FAILURE and record.canvas:
        cause = runtime.database.read(functools.partial(stored.cause, record=record))
        return stored.exception(runtime.app, cause), stored.traceback(cause)
    return (TaskRevokedError if state == states.REVOKED else TaskError)(record.reason or record.outcome), None


def _release_lock(runtime: Runtime, record: RecordRow) -> None:
    if task_locks.base_of(task := runtime.tasks.get(record.task)):
        with _only_logging(record):
            call = stored.call(runtime.database.read, runtime.app, record.message)
            task_locks.release(task, record.id, call["args"], call["kwargs"], started=bool(record.started_at))


@contextlib.contextmanager
def _only_logging(record: RecordRow) -> Iterator[None]:
    try:
        yield
    except Exception as trouble:
        log(logging.WARNING, f"Celery could not be told that {record.task}[{record.id}] ended: {error_text(trouble)}")
