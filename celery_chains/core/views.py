"""What listings return: read-only snapshots of the store's rows."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, partial
from typing import Any

from beatstore.engine import results
from beatstore.model import Key, Outcome, instant, instant_or_none
from beatstore.model.rows import BatchRow, FiringRow, MisfireRow, RecordRow
from beatstore.model.states import FiringState, MisfireReason
from beatstore.queries import listings
from celery_chains.core import stored
from celery_chains.core.lazy import Lazy
from celery_chains.core.store import Store


@dataclass(frozen=True, slots=True)
class Record(Lazy):
    """How one firing ended, or why a continuation never ran."""

    id: str
    trigger: Key | None  # None for a plain run
    task: str
    outcome: Outcome
    reason: str | None
    scheduled_at: datetime | None
    started_at: datetime | None
    finished_at: datetime
    attempts: int
    parent_id: str | None
    batch_id: str | None
    run_id: str
    retry_of: str | None
    retried_as: str | None
    result: Any = field(default=None, repr=False, compare=False)  # reading it may raise
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    traceback: str | None = None  # of a canvas: that of the step which failed

    @classmethod
    def of(cls, row: RecordRow, store: Store) -> Record:
        call = cache(lambda: stored.call(store.read, store.app, row.message))
        times = instant_or_none(row.scheduled_at), instant_or_none(row.started_at), instant(row.finished_at)
        about, retries = (row.id, row.key, row.task, row.outcome, row.reason), (row.retry_of, row.retried_as)
        record = cls(*about, *times, row.attempts, row.parent_id, row.batch_id, row.run, *retries)
        return record._later(
            result=lambda: stored.result(store.read, store.app, results.held_for(row)),
            args=lambda: call()["args"],
            kwargs=lambda: call()["kwargs"],
            traceback=lambda: stored.traceback(store.read(partial(stored.cause, record=row)) if row.canvas else row),
        )


@dataclass(frozen=True, slots=True)
class MisfireRecord:
    """A stretch of slots that were late (`missed`) or that gave way to an earlier firing (`overlap`)."""

    trigger: Key
    task: str
    reason: MisfireReason
    scheduled_at: datetime
    last_scheduled_at: datetime
    count: int
    held_by: str | None  # for an overlap, the unfinished step, as "task[id]"
    # What has become of its slots. The three add up to `count`.
    ran_late: int
    backfilled: int
    dropped: int

    @classmethod
    def of(cls, row: MisfireRow) -> MisfireRecord:
        slots, ran = (instant(row.scheduled_at), instant(row.last_slot_at)), (row.ran_late or 0, row.backfilled or 0)
        return cls(row.key, row.task, row.reason, *slots, row.slots, row.held_by, *ran, max(row.slots - sum(ran), 0))


@dataclass(frozen=True, slots=True)
class TaskProgress:
    """What a task has last told `current().progress`."""

    done: float
    total: float | None
    note: str


@dataclass(frozen=True, slots=True)
class Firing:
    """A firing that has no outcome yet."""

    id: str
    trigger: Key | None
    task: str
    state: FiringState
    scheduled_at: datetime
    started_at: datetime | None
    attempt: int
    parent_id: str | None
    batch_id: str | None
    cancelling: bool
    run_id: str
    progress: TaskProgress | None

    @classmethod
    def of(cls, row: FiringRow) -> Firing:
        times = instant(row.scheduled_at), instant_or_none(row.started_at)
        relatives = row.parent_id, row.batch_id
        progress = TaskProgress(*json.loads(row.progress)) if row.progress else None
        return cls(
            row.id, row.key, row.task, row.state, *times, row.attempt, *relatives, bool(row.cancel), row.run, progress
        )


@dataclass(frozen=True, slots=True)
class Progress:
    """How many of a batch's members, or of a run's tasks, have ended."""

    total: int
    pending: int
    succeeded: int
    failed: int

    @classmethod
    def of(cls, row: BatchRow) -> Progress:
        return cls(row.total, row.pending, row.succeeded, row.failed)


def members(store: Store, batch_id: str, page: int = 500) -> Iterator[Record]:
    """The records of a batch's members, in order."""
    batch = store.read(lambda tx: tx.get(BatchRow, batch_id))
    for low in range(0, batch.total if batch else 0, page):
        rows = store.read(partial(listings.member_records, batch=batch_id, low=low, high=low + page))
        yield from (Record.of(row, store) for row in rows)
