"""What follows the commit of an ending to which Celery itself gives no final state."""

import logging
from collections.abc import Sequence

from celery import states
from celery.utils.saferepr import saferepr

from beatstore.engine import results
from beatstore.maintenance import nodes
from beatstore.model import SECOND, Outcome
from beatstore.model.cluster_rows import NoticeRow
from beatstore.model.errors import ChainsError, NotFound, StoreUnavailable
from beatstore.model.events import Event, EventKind
from beatstore.model.rows import RecordRow
from beatstore.model.text import error_text
from celery_chains.broker import backend_calls, result_backend
from celery_chains.broker.publisher import Publisher
from celery_chains.compat import task_locks
from celery_chains.core import stored
from celery_chains.core.events import log, only_logging
from celery_chains.core.runtime import Runtime

_EVENTS = {states.SUCCESS: "task-succeeded", states.FAILURE: "task-failed", states.REVOKED: "task-revoked"}


def is_missed_by_celery(event: Event) -> bool:
    """Whether the event is the end of a firing to which Celery itself gives no final state.

    A discard is not: Flower has never heard of that job.
    """
    if event.kind == EventKind.FINISHED:
        missed = Outcome.CANCELLED, Outcome.VETOED, Outcome.LOST, Outcome.NOT_EXECUTED
        return event.row.outcome in missed and not (event.row.canvas and event.row.started_at)
    if event.kind == EventKind.CANVAS_ENDED:
        return bool(event.row.id_is_known)
    return event.kind == EventKind.ENDED_SILENTLY


def some_worker(runtime: Runtime) -> str | None:
    """The name of a worker to send a task's event under. Flower would list any other sender as a worker."""
    try:
        return runtime.database.read(lambda tx: nodes.some_worker(tx, runtime.name))
    except ChainsError:
        return None


def show_for_client(runtime: Runtime, events: Sequence[Event]) -> None:
    """Show the firings that a client cancelled between two attempts, of which no worker will hear.

    What it has put back loses its old state before the call returns, since a `get()` may come next.
    """
    ended = [event.row for event in events if is_missed_by_celery(event)]
    for record in ended:
        if not record.started_at:
            _release_lock(runtime, record)
    if records := {record.id: record for record in ended if record.started_at and record.is_task}:
        publisher, worker = Publisher(runtime), some_worker(runtime)
        for record in records.values():
            show(publisher, record, worker)
        publisher.close()
    tell_backend(
        runtime,
        [
            row
            for kind, row in events
            if kind == EventKind.PUT_BACK or (kind == EventKind.NOTICE and row.record_id in records)
        ],
    )


def tell_backend(runtime: Runtime, left: Sequence[NoticeRow], call: result_backend.Call = backend_calls.call) -> None:
    if left and not backend_calls.is_silent(runtime.app):
        try:
            result_backend.tell_own(runtime, left, call)
        except Exception as error:
            log(logging.WARNING, f"A node will tell the result backend later. {error_text(error.__cause__ or error)}")


def show(publisher: Publisher, record: RecordRow, worker: str | None) -> None:
    """Release the task's lock, and tell Flower how it ended if there is a `worker`. A failure is only logged."""
    runtime, state = publisher.runtime, result_backend.STATES[record.outcome]
    _release_lock(runtime, record)
    with only_logging(_untold(record)):
        if worker and record.is_task and not publisher.backing_off:
            try:
                value, traceback = result_backend.value_of(runtime, record, results.held_for(record))
            except (NotFound, StoreUnavailable) as error:
                value, traceback = error, None
            shown = (
                {"result": saferepr(value, 1024), "runtime": (record.finished_at - (record.started_at or 0)) / SECOND}
                if state == states.SUCCESS
                else {"exception": repr(value), "traceback": traceback}
            )
            with publisher.producer() as producer:
                events = runtime.app.events.Dispatcher(producer.connection, worker, enabled=False)
                events.publish(_EVENTS[state], {"uuid": record.id, "name": record.task, **shown}, producer)


def _release_lock(runtime: Runtime, record: RecordRow) -> None:
    if task_locks.base_of(task := runtime.tasks.get(record.task)):
        with only_logging(_untold(record)):
            call = stored.call(runtime.database.read, runtime.app, record.message)
            task_locks.release(task, record.id, call["args"], call["kwargs"], started=bool(record.started_at))


def _untold(record: RecordRow) -> str:
    return f"Celery could not be told that {record.task}[{record.id}] ended"
