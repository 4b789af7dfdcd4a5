"""A whole pipeline, from its first step to its last."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from beatstore.commands import retrying, stopping
from beatstore.db.transaction import Tx, chunks
from beatstore.model import Key, Outcome, instant, instant_or_none
from beatstore.model.errors import NotFound
from beatstore.model.rows import FiringRow, RunRow, TriggerRow
from beatstore.queries import runs
from celery_chains.core import stored
from celery_chains.core.store import Store
from celery_chains.core.views import Progress, Record

_PAGE = 200


@dataclass(frozen=True, slots=True)
class Step:
    """A task of a run that has no record yet. It has the fields of `Record` that mean something so far."""

    id: str
    task: str
    state: str  # that of its trigger, or of its firing if it has fired
    reason: str | None
    args: list[Any]
    kwargs: dict[str, Any]
    outcome: None = None
    result: None = None
    traceback: None = None

    @classmethod
    def of(cls, row: TriggerRow | FiringRow, store: Store) -> Step:
        call = stored.call(store.read, store.app, row.message)
        return cls(row.id, row.task, row.state, row.reason, call["args"], call["kwargs"])


@dataclass(frozen=True, slots=True)
class Run:
    """A firing, job or batch that has no parent, with all that descends from it.

    The methods ask the store. The attributes are as they were when it was read.
    """

    id: str
    trigger: Key | None  # None for a batch or a plain run
    outcome: Outcome | None  # None until it ends
    scheduled_at: datetime
    finished_at: datetime | None
    late: bool
    _store: Store = field(repr=False, compare=False)

    @classmethod
    def of(cls, row: RunRow, store: Store) -> Run:
        times = instant(row.scheduled_at), instant_or_none(row.finished_at)
        return cls(row.id, row.key, row.outcome, *times, bool(row.late), store)

    def progress(self) -> Progress:
        """Count its tasks. Those that were discarded are left out, and a parked one has failed."""
        return self._store.read(partial(progress, run_id=self.id))

    def steps(self) -> Iterator[Record | Step]:
        """Its tasks: those that have ended in that order, and then the rest. A retry stands for what it replaced."""
        return self._steps(only_failures=False)

    def failures(self) -> list[Record | Step]:
        """Its tasks that failed, were lost, were not executed or are parked, and have not been retried."""
        return list(self._steps(only_failures=True))

    def _steps(self, only_failures: bool) -> Iterator[Record | Step]:
        store = self._store
        # Read first, so that one which ends meanwhile is not missed.
        ids = store.read(partial(runs.unfinished_steps, run_id=self.id, only_parked=only_failures))
        unfinished = {
            row.id: row for some in chunks(ids) for row in store.read(partial(runs.unfinished_among, ids=some))
        }
        for some in chunks(store.read(partial(runs.ended_steps, run_id=self.id, only_failures=only_failures)), _PAGE):
            for record in store.read(partial(runs.records_at, positions=some)):
                unfinished.pop(record.id, None)
                yield Record.of(record, store)
        yield from (Step.of(row, store) for row in unfinished.values())

    def wait(self, timeout: float | timedelta | None = None) -> Run:
        """Wait until it ends, and return it as it is then. Raises TimeoutError."""

        def ended(tx: Tx) -> RunRow | None:
            return row if (row := runs.find(tx, self.id)) and row.outcome else None

        return Run.of(
            self._store.wait(f"The run {self.id}", ended, lambda tx: bool(runs.find(tx, self.id)), timeout), self._store
        )

    def cancel(self, terminate: bool = False) -> bool:
        """Cancel every step that is unfinished, handlers among them. Returns whether there was any."""
        return self._store.run(lambda tx: stopping.cancel_run(tx, self.id, terminate))

    def retry(self) -> int:
        """Retry in its place each step that failed or was lost. Returns how many."""
        return self._store.run(partial(retrying.retry_run, run_id=self.id))


def require(tx: Tx, id: str) -> RunRow:
    if (row := runs.find(tx, id) or tx.latest(partial(runs.find, id=id))) is None:
        raise NotFound(
            f"There is no run with a step {id!r}. It may have been pruned from history, "
            "or await a trigger that has yet to fire."
        )
    return row


def progress(tx: Tx, run_id: str) -> Progress:
    unfinished, parked = (len(runs.unfinished_steps(tx, run_id, only)) for only in (False, True))
    ended = runs.outcomes(tx, run_id)
    total = unfinished + ended.total() - ended[Outcome.DISCARDED]
    succeeded = ended[Outcome.SUCCEEDED] + ended[Outcome.SENT]
    pending = max(unfinished - parked, 0)
    return Progress(total, pending, succeeded, total - pending - succeeded)
