"""Handles to jobs and batches.

A handle made inside a transaction works in that transaction while it lasts, and by itself afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, TypeVar, Unpack

from beatstore.commands import retrying, starting, stopping, triggers, unique
from beatstore.db.transaction import Tx
from beatstore.engine import lookup
from beatstore.model import Key, Outcome, instant, instant_or_none
from beatstore.model.errors import InvalidTrigger, NotFound
from beatstore.model.rows import BatchRow
from beatstore.model.states import ParentKind
from beatstore.queries import listings
from celery_chains.client import definitions, uniqueness
from celery_chains.client.fields import ContinuationFields, ParentHandle
from celery_chains.client.scopes import Scope
from celery_chains.core import codec
from celery_chains.core.checks import as_key
from celery_chains.core.views import Progress, Record, members

T = TypeVar("T")


class _Handle(ParentHandle):
    def __init__(self, id: str, scope: Scope) -> None:
        self.id = id
        self._scope = scope.while_it_lasts()

    def then(self, task: Any, *, at: datetime | None = None, **fields: Unpack[ContinuationFields]) -> Job:
        """Run `task` once this has ended in a way that `on` names. It may have ended already."""
        return enqueue(self._scope, task, at=at, after=self, **fields)

    def cancel(self, terminate: bool = False) -> bool:
        """The same as `Chains.cancel`."""
        return self._scope.run(lambda tx: stopping.cancel(tx, self.id, terminate))

    def _exists(self, tx: Tx) -> bool:
        raise NotImplementedError

    def _wait(self, look: Callable[[Tx], T | None], timeout: float | timedelta | None) -> T:
        return self._scope.wait(repr(self), look, self._exists, timeout)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handle) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"


class Job(_Handle):
    """One run of a task or a canvas. Its id is its Celery task id."""

    kind = ParentKind.JOB
    #: Whether the call that returned this handle stored the job. A unique one may have been there already.
    created = False

    def _exists(self, tx: Tx) -> bool:
        return listings.is_job(tx, self.id)

    def start(self, payload: Mapping[str, Any] | None = None) -> bool:
        """Let a held job go, with these keys on top of its payload. Returns False if it was not held."""
        text = payload_text(payload)
        return self._scope.run(lambda tx: starting.start(tx, self.id, text))

    def wait(self, timeout: float | timedelta | None = None) -> Record:
        """Wait for any outcome, a discard too, and return its record. Raises TimeoutError."""
        return Record.of(self._wait(lambda tx: listings.outcome_of(tx, self.id), timeout), self._scope)


class Batch(_Handle):
    """A closed set of jobs that counts as one parent.

    `progress()` asks the store. The attributes are as they were when the handle was made.
    """

    kind = ParentKind.BATCH

    def __init__(self, id: str, scope: Scope, row: BatchRow | None = None, missing: bool = False) -> None:
        super().__init__(id, scope)
        self.missing = missing
        self._member_ids: list[str] | None = None
        if row:
            self._row = row

    def _exists(self, tx: Tx) -> bool:
        return tx.get(BatchRow, self.id) is not None

    def _read(self, tx: Tx) -> BatchRow:
        found = tx.own_and_latest(lambda reader: reader.find(BatchRow, "id", [self.id]))
        row = min(found, key=lambda row: row.pending, default=None)
        if row is None:
            if not self.missing:
                raise NotFound(f"There is no batch with the id {self.id!r}. It may have been pruned from history.")
            return BatchRow(self.id, None, 0, tx.now, finished_at=tx.now)
        return row

    @cached_property
    def _row(self) -> BatchRow:
        return self._scope.read(self._read)

    @property
    def name(self) -> str | None:
        return self._row.name

    @property
    def total(self) -> int:
        return self._row.total

    @property
    def pending(self) -> int:
        return self._row.pending

    @property
    def succeeded(self) -> int:
        return self._row.succeeded

    @property
    def failed(self) -> int:
        return self._row.failed

    @property
    def created_at(self) -> datetime:
        return instant(self._row.stored_at)

    @property
    def finished_at(self) -> datetime | None:
        return instant_or_none(self._row.finished_at)

    @property
    def outcome(self) -> Outcome | None:
        return self._row.outcome

    @cached_property
    def jobs(self) -> list[Job]:
        """The members, in the order in which they were given."""
        if (ids := self._member_ids) is None:
            # A snapshot has all of the members or none.
            ids = self._scope.read(
                lambda tx: listings.member_ids(tx, self.id) or tx.latest(lambda now: listings.member_ids(now, self.id))
            )
        return [Job(id, self._scope) for id in ids]

    def progress(self) -> Progress:
        return Progress.of(self._scope.read(self._read))

    def retry(self) -> int:
        """Retry in its place each member that failed or was lost. Returns how many."""
        return self._scope.run(lambda tx: retrying.retry_failed_members(tx, self.id))

    def members(self) -> Iterator[Record]:
        """The records of the members that have one, in order."""
        return members(self._scope, self.id)

    def wait(self, timeout: float | timedelta | None = None) -> Progress:
        """Wait until every member has ended. Raises TimeoutError."""
        return Progress.of(self._wait(self._finished, timeout))

    def _finished(self, tx: Tx) -> BatchRow | None:
        row = self._read(tx) if self.missing else tx.get(BatchRow, self.id)
        return None if row is None or row.pending else row


#: What callers name a trigger by.
Ref = Key | Job | str


def as_ref(given: Ref) -> lookup.Ref:
    return given.id if isinstance(given, Job) else as_key(given)


def payload_text(payload: Mapping[str, Any] | None) -> str:
    if not isinstance(payload, Mapping | None) or not all(isinstance(key, str) for key in payload or ()):
        raise InvalidTrigger(f"A payload is a dict with text as its keys, and {payload!r:.60} is not.")
    return codec.dumps(dict(payload or {}), "The payload")


def enqueue(scope: Scope, task: Any, **fields: Any) -> Job:
    asked = {name: fields.pop(name) for name in uniqueness.FIELDS if name in fields}
    row = definitions.job_row(scope.runtime, task, **fields)
    if how := uniqueness.of(row, **asked):
        job = Job(scope.run(lambda tx: unique.enqueue(tx, row, how)), scope)
    else:
        job = Job(scope.run(lambda tx: triggers.store(tx, [row]))[0].id, scope)
    job.created = job.id == row.id
    return job
