"""Giving the result backend and Flower a final state where Celery itself leaves none."""

from __future__ import annotations

import logging
from typing import Any

from celery import states
from celery.exceptions import TaskError, TaskRevokedError

from beatstore.model import Outcome
from beatstore.rows import RecordRow
from beatstore.text import error_text
from celery_chains.announcing import log
from celery_chains.publisher import Publisher

_STATES: dict[str, str] = {
    Outcome.CANCELLED: states.REVOKED,
    Outcome.VETOED: states.REVOKED,
    Outcome.LOST: states.FAILURE,
    Outcome.NOT_EXECUTED: states.FAILURE,
}


def show(publisher: Publisher, record: RecordRow, worker: str | None) -> None:
    """Best effort: the store has the truth. Flower hears only of firings that it can credit to a `worker`."""
    if (state := _STATES.get(record.outcome)) is None:
        return
    runtime, reason = publisher.runtime, record.reason or record.outcome
    task, backend = runtime.tasks.get(record.task), runtime.app.backend
    error = TaskRevokedError(reason) if state == states.REVOKED else TaskError(reason)
    try:
        if worker and not publisher.resting:
            fields: dict[str, Any] = {"uuid": record.id, "exception": repr(error)}
            with publisher.producer() as producer:
                events = runtime.app.events.Dispatcher(producer.connection, worker, enabled=False)
                events.publish("task-revoked" if state == states.REVOKED else "task-failed", fields, producer)
        # A state that the task set for itself before it raised Ignore is left alone.
        unfinished = (states.PENDING, states.RECEIVED, states.STARTED, states.RETRY)
        wanted = getattr(backend, "persistent", False) and not (task and task.ignore_result)
        if wanted and runtime.app.conf.result_backend and backend.get_state(record.id) in unfinished:
            backend.store_result(record.id, error, state)
    except Exception as trouble:
        log(
            logging.WARNING,
            f"Celery could not be told that {record.task}[{record.id}] ended: {error_text(trouble)}",
        )
