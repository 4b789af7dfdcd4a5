"""The listings of `Chains`. Each checks its filters at the call, and then reads a page at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from beatstore.db.transaction import Tx
from beatstore.engine import history, lookup
from beatstore.model import Key, Outcome, State, micros
from beatstore.queries import failures, listings, runs
from celery_chains.client.handles import Batch, Job, Ref, as_ref
from celery_chains.client.scopes import Scope
from celery_chains.client.trigger_info import TriggerInfo
from celery_chains.core.checks import as_group, as_id, as_instant, as_key
from celery_chains.core.messages import Call
from celery_chains.core.runs import Run
from celery_chains.core.views import Firing, MisfireRecord, Record

T = TypeVar("T")

_PAGE = 500


def _period(since: datetime | None, until: datetime | None) -> tuple[int | None, int | None]:
    return (
        None if since is None else micros(as_instant(since, "since")),
        None if until is None else micros(as_instant(until, "until")),
    )


def _task_name(task: Any) -> str | None:
    return None if task is None else Call.of(task, {}).name


class Listings:
    """The part of `Chains` that lists."""

    @property
    def _scope(self) -> Scope:
        raise NotImplementedError

    def _pages(self, page: Callable[[Tx, Any], list[T]]) -> Iterator[T]:
        last = None
        while True:
            rows = self._scope.read(lambda tx: page(tx, last))  # noqa: B023
            yield from rows
            if len(rows) < _PAGE:
                return
            last = rows[-1]

    def triggers(
        self, state: State | str | None = None, group: str | None = None, task: Any = None
    ) -> Iterator[TriggerInfo]:
        """The stored triggers, in the order of their keys."""
        filters = (
            None if state is None else State(state),
            None if group is None else as_group(group),
            _task_name(task),
        )
        rows = self._pages(lambda tx, last: listings.triggers(tx, _PAGE, last and last.key, *filters))
        return (TriggerInfo.of(row, self._scope) for row in rows)

    def history(
        self,
        trigger: Ref | None = None,
        task: Any = None,
        outcome: Outcome | str | None = None,
        batch: Batch | str | None = None,
        run: Run | str | None = None,
        group: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Record]:
        """The records of firings that have ended, newest first. The period is that in which they ended."""
        filters = (
            None if trigger is None else as_ref(trigger),
            _task_name(task),
            None if outcome is None else Outcome(outcome),
            None if batch is None else as_id(batch),
            None if run is None else as_id(run),
            None if group is None else as_group(group),
            *_period(since, until),
        )
        rows = self._pages(lambda tx, last: listings.history(tx, _PAGE, last and last.seq, *filters))
        return (Record.of(row, self._scope.while_it_lasts()) for row in rows)

    def runs(
        self,
        trigger: Ref | None = None,
        outcome: Outcome | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Run]:
        """Runs by their slots, newest first, unfinished ones too. Both ends of the period are included."""
        filters = (
            None if trigger is None else as_ref(trigger),
            None if outcome is None else Outcome(outcome),
            *_period(since, until),
        )
        rows = self._pages(lambda tx, last: runs.newest(tx, _PAGE, last and (last.scheduled_at, last.id), *filters))
        return (Run.of(row, self._scope.while_it_lasts()) for row in rows)

    def misfires(self, trigger: Ref | None = None) -> Iterator[MisfireRecord]:
        """The slots that were missed or skipped, newest first."""
        key = None if trigger is None else self._key_of(trigger)
        return map(MisfireRecord.of, self._pages(lambda tx, last: listings.misfires(tx, _PAGE, last and last.seq, key)))

    def _key_of(self, given: Ref) -> Key:
        if not isinstance(given, Job):
            return as_key(given)
        id = given.id
        row = self._scope.read(lambda tx: lookup.find(tx, id, "") or history.latest(tx, id))
        return (row.key if row else None) or Key(id)

    def batches(self) -> Iterator[Batch]:
        """The batches, newest first."""
        rows = self._pages(lambda tx, last: listings.batches(tx, _PAGE, last and last.id))
        return (Batch(row.id, self._scope, row) for row in rows)

    def running(self, include_queued: bool = False) -> Iterator[Firing]:
        """The firings that a worker is running; with `include_queued`, all that have no outcome yet."""
        rows = self._pages(lambda tx, last: listings.firings(tx, _PAGE, last.id if last else "", not include_queued))
        return map(Firing.of, rows)

    def _to_retry(
        self,
        outcome: Outcome | str,
        task: Any,
        trigger: Ref | None,
        group: str | None,
        since: datetime | None,
        until: datetime | None,
    ) -> Iterator[str]:
        """The ids of the tasks that match, have ended by now, and have not been retried."""
        match = failures.Match(
            Outcome(outcome),
            _task_name(task),
            None if trigger is None else as_ref(trigger),
            None if group is None else as_group(group),
            *_period(since, until),
        )
        last = self._scope.read(listings.last_position)

        def page(each: Outcome, tx: Tx, before: tuple[int, str] | None) -> list[tuple[int, str]]:
            return failures.matching(tx, match, each, before[0] if before else 0, last, _PAGE)

        return (id for each in failures.outcomes_of(match.outcome) for _, id in self._pages(partial(page, each)))
