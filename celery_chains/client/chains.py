"""`Chains`: everything that an application or an operator can ask of the store."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from beatstore.commands import backfilling, pausing, retrying, starting, stopping, triggers, unique, updating
from beatstore.commands.loading import Loaded
from beatstore.db.transaction import Tx
from beatstore.engine import history, links, lookup, waiting
from beatstore.model import Key, Outcome, micros, new_id
from beatstore.model.errors import InvalidSchedule, InvalidTrigger, NotFound
from beatstore.model.rows import BatchRow, FiringRow
from beatstore.queries import limits, listings
from beatstore.schedules import Calendar
from celery_chains.broker.recording import Recorder
from celery_chains.client import definitions, handles, hooks, joining, schedule_files
from celery_chains.client.fields import JobFields, LinkFields, UpdateFields
from celery_chains.client.handles import Batch, Job, Ref, as_ref
from celery_chains.client.limits import Limit, LimitInfo, as_limits
from celery_chains.client.listing import Listings
from celery_chains.client.scopes import Scope
from celery_chains.client.trigger import Trigger
from celery_chains.client.trigger_info import TriggerInfo
from celery_chains.compat import apps
from celery_chains.core.checks import as_group, as_id, as_instant, as_key, checked_name, precision_of
from celery_chains.core.context import Context
from celery_chains.core.messages import Call
from celery_chains.core.runs import Run
from celery_chains.core.runs import require as require_run
from celery_chains.core.runtime import runtime_of
from celery_chains.core.schedules import app_zone

if TYPE_CHECKING:
    from celery import Celery

T = TypeVar("T")
Veto = TypeVar("Veto", bound=Callable[[Context], object])

MAX_BATCH = 250_000


class Chains(Listings):
    """The client of an app's store. Making one opens nothing, and makes the app's workers report to the store."""

    def __init__(self, app: Celery[Any]) -> None:
        self.app = app
        self._runtime = runtime_of(app)
        self._runtime.has_client = True
        self._joined: Scope | None = None
        hooks.install()
        apps.intercept(app, "send_task", hooks.refuse_our_fields)

    @property
    def _scope(self) -> Scope:
        return self._joined or joining.default_scope(self._runtime)

    def _within(self, scope: Scope) -> Chains:
        joined = copy.copy(self)
        joined._joined = scope
        return joined

    def using(self, session_or_connection: Any) -> Chains:
        """The same interface inside the caller's SQLAlchemy or Django transaction."""
        return self._within(joining.scope_of(self._runtime, session_or_connection))

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Chains]:
        """The same interface inside one transaction, which commits when the block ends without an error."""
        with self._scope.open() as scope:
            yield self._within(scope)

    async def run_async(self, session_or_connection: Any, work: Callable[[Chains], T]) -> T:
        """Call `work` with this interface inside an AsyncSession's or AsyncConnection's transaction."""
        if not hasattr(session_or_connection, "run_sync"):
            raise TypeError("run_async() takes an AsyncSession or an AsyncConnection. For others, call using().")
        result: T = await session_or_connection.run_sync(lambda joined: work(self.using(joined)))
        return result

    def schedule(self, *given: Trigger, replace: bool = False) -> None:
        """Store all of the triggers or none."""
        rows = [definitions.trigger_row(self._runtime, trigger, Recorder(self.app)) for trigger in given]

        def store(tx: Tx) -> None:
            unique.take_turns_at(tx, (row.key for row in rows if replace))
            triggers.store(tx, rows, replace=replace)

        self._scope.run(store)

    def enqueue(self, task: Any, *, at: datetime | None = None, hold: bool = False, **fields: Unpack[JobFields]) -> Job:
        """Run a task or a canvas once. `fields` are those of `Trigger`."""
        return handles.enqueue(self._scope, task, at=at, hold=hold, **fields)

    def batch(
        self, tasks: Iterable[Any], *, name: str | None = None, limits: Limit | Sequence[Limit] | None = None
    ) -> Batch:
        """Store one job for each signature, together, as one parent. `limits` apply to each."""
        if isinstance(tasks, str | dict) or not isinstance(tasks, Iterable):
            raise InvalidTrigger("batch() takes a list of signatures, such as [task.s(n) for n in numbers].")
        given = list(itertools.islice(tasks, MAX_BATCH + 1))
        if len(given) > MAX_BATCH:
            raise InvalidTrigger(f"A batch can have {MAX_BATCH:,} members, and this one has more. Split it.")
        row = BatchRow(new_id(), None if name is None else checked_name(name, "A batch's name"), len(given), 0)
        recorder, each = Recorder(self.app), as_limits(limits)
        members = [
            definitions.member_row(self._runtime, task, row.id, n, recorder, each) for n, task in enumerate(given)
        ]
        batch = Batch(row.id, self._scope, self._scope.run(lambda tx: triggers.store_batch(tx, row, members)))
        batch._member_ids = [member.id for member in members]
        return batch

    def get_job(self, id: Key | str) -> Job:
        """A job by its id or, while it is unfinished, by the `Key` of its name."""
        if isinstance(key := id, Key):
            found = self._scope.read(
                lambda tx: lookup.find(tx, key, "") or tx.latest(lambda now: lookup.find(now, key, ""))
            )
            if found is None:
                raise NotFound(f"There is no unfinished job named {key}.")
            return Job(lookup.as_job(found).id, self._scope)
        id = as_id(id)
        if not self._scope.read(
            lambda tx: tx.latest(lambda reader: listings.is_job(reader, id)) or listings.is_job(tx, id)
        ):
            raise NotFound(f"There is no job with the id {id!r}. {self._scope.read(partial(_why_no_job, id=id))}")
        return Job(id, self._scope)

    def get_batch(self, id: str, missing_ok: bool = False) -> Batch:
        """The batch with this id. With `missing_ok`, an unknown id stands for a finished, empty batch."""
        row = self._scope.read(Batch(as_id(id), self._scope, missing=missing_ok)._read)
        return Batch(row.id, self._scope, row, missing_ok)

    def add_link(self, parent: Any, child: Any, **options: Unpack[LinkFields]) -> None:
        """After every run of `parent`, run `child`. `options` are those of `continues_after`."""
        row = definitions.link_row(self._runtime, parent, child, **options)
        self._scope.run(lambda tx: links.add(tx, row))

    def remove_link(self, parent: Any, child: Any) -> bool:
        above, below = Call.of(parent, {}).name, Call.of(child, {}).name
        return self._scope.run(lambda tx: links.remove(tx, above, below))

    def get(self, key_or_job: Ref) -> TriggerInfo | None:
        ref = as_ref(key_or_job)
        rows = self._scope.read(
            lambda tx: listings.show_blocked(tx, [row] if (row := lookup.find(tx, ref, "")) else [])
        )
        return TriggerInfo.of(rows[0], self._scope) if rows else None

    def get_run(self, id: Job | Batch | str) -> Run:
        """The run of a job, firing or batch."""
        return Run.of(self._scope.read(partial(require_run, id=as_id(id))), self._scope.while_it_lasts())

    def update(self, key: Ref, **fields: Unpack[UpdateFields]) -> None:
        """Change some fields of a trigger. A changed schedule counts from now."""

        def change(tx: Tx) -> None:
            old = lookup.require(tx, as_ref(key))
            updating.update(tx, old, *definitions.updated_row(self._runtime, old, fields))

        self._scope.run(change)

    def pause(self, key: Ref, reason: str | None = None) -> bool:
        why = checked_name(reason, "A reason") if reason else None
        return self._scope.run(lambda tx: pausing.pause(tx, as_ref(key), why))

    def pause_all(self, reason: str | None = None) -> bool:
        """Stop every node from firing, sending or starting anything. What is running finishes."""
        why = checked_name(reason, "A reason") if reason else ""
        return self._scope.run(lambda tx: pausing.pause_all(tx, why))

    def resume_all(self) -> bool:
        """End `pause_all`. Other pauses stay."""
        return self._scope.run(pausing.resume_all)

    def resume(self, key: Ref) -> bool:
        return self._scope.run(lambda tx: pausing.resume(tx, as_ref(key)))

    def pause_group(self, group: str) -> bool:
        return self._scope.run(lambda tx: pausing.pause_group(tx, as_group(group)))

    def resume_group(self, group: str) -> bool:
        return self._scope.run(lambda tx: pausing.resume_group(tx, as_group(group)))

    def remove(self, key: Ref) -> bool:
        """Remove a trigger, and return whether there was one. A firing of it that is unfinished carries on."""
        return self._scope.run(lambda tx: stopping.remove_one(tx, as_ref(key)))

    def reset(self, key: Ref) -> bool:
        """Take a trigger out of `error`. Returns False if it was not parked."""
        return self._scope.run(lambda tx: starting.reset(tx, as_ref(key)))

    def fire_now(self, key: Ref) -> str | None:
        """One extra firing. Returns its id, or None if the overlap policy dropped it or it must wait its turn."""
        return self._scope.run(lambda tx: starting.fire_now(tx, as_ref(key)))

    def backfill(
        self, key: Ref, start: datetime | str, end: datetime | str, *, again: bool = False, dry_run: bool = False
    ) -> int:
        """Run the slots from `start` to `end`, both included. Returns how many will run.

        Unless `again`, those are left out that have succeeded, were sent or are unfinished.
        """
        first, last = micros(as_instant(start, "start")), micros(as_instant(end, "end"))

        def backfill(tx: Tx) -> int:
            if fault := backfilling.fault_of_period(first, last, tx.now):
                raise InvalidTrigger(fault[1])
            return backfilling.backfill(tx, as_ref(key), first, last + micros(precision_of(end)) - 1, again, dry_run)

        return self._scope.run(backfill)

    def cancel(self, id: Job | Batch | Key | str, terminate: bool = False) -> bool:
        """Cancel a job, also by its `Key`, a firing or a whole batch. Returns False if it had finished already.

        The `Key` of a recurring trigger stands for what a backfill of it has queued.
        A running task is asked to stop; with `terminate` its pool process is ended.
        """
        if isinstance(id, Key):
            return self._scope.run(lambda tx: stopping.cancel_named(tx, as_key(id), terminate))
        return self._scope.run(lambda tx: stopping.cancel(tx, as_id(id), terminate))

    def emit(self, name: str, payload: Mapping[str, Any] | None = None) -> bool:
        """Release every step that waits for this event, now or later. Returns whether it is the first of its name."""
        name, text = checked_name(name, "An event's name"), handles.payload_text(payload)
        return self._scope.run(lambda tx: waiting.emit(tx, name, text))

    def forget(self, name: str) -> bool:
        """Forget that an event was emitted, and return whether it was. Steps that have heard it keep it."""
        return self._scope.run(lambda tx: waiting.forget(tx, checked_name(name, "An event's name")))

    def limits(self) -> list[LimitInfo]:
        """The keys and exclusive names that something holds or waits for."""
        return [LimitInfo.of(*each) for each in self._scope.read(limits.in_use)]

    def retry(self, id: Job | str) -> Job:
        """Run a finished step again as a new job. If it did not succeed, the job takes its place, once."""
        return Job(self._scope.run(lambda tx: retrying.retry(tx, as_id(id))), self._scope)

    def retry_all(
        self,
        outcome: Outcome | str = Outcome.FAILED,
        *,
        task: Any = None,
        trigger: Ref | None = None,
        group: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        dry_run: bool = False,
    ) -> int:
        """Retry each task that matches, has ended by now and has not been retried. Returns how many.

        `failed` includes `lost`. Each is retried in a transaction of its own, so it is safe to interrupt or repeat.
        """
        ids = self._to_retry(outcome, task, trigger, group, since, until)
        return sum(1 for id in ids if dry_run or self._scope.run(partial(retrying.retry_once, id=id)))

    def set_calendar(self, name: str, calendar: Calendar) -> None:
        """Store or change a calendar. The triggers that name it move at once."""
        if not isinstance(calendar, Calendar):
            raise InvalidSchedule(f"{calendar!r:.60} is not a Calendar.")
        name, definition = (checked_name(name, "A calendar's name"), calendar.in_zone(app_zone(self.app)).to_json())
        self._scope.run(lambda tx: updating.set_calendar(tx, name, definition))

    def load(self, path: str | os.PathLike[str]) -> Loaded:
        """Store the triggers of a Quartz.NET schedule file, all or none."""
        return schedule_files.load(self._scope, path)

    def migrate(self) -> str:
        """Build the store's tables or bring them up to date. Returns the schema's version."""
        return self._runtime.for_clients.database.migrate()

    def veto(self, function: Veto) -> Veto:
        """Register `function(context)`, asked on the worker before each first attempt. A reason vetoes it."""
        if not callable(function) or inspect.iscoroutinefunction(function):  # either would veto every firing
            raise InvalidTrigger(f"A veto is a plain function of the context, not async, and {function!r:.60} is not.")
        self._runtime.vetoes.append(function)
        return function


def _why_no_job(tx: Tx, id: str) -> str:
    if tx.get(BatchRow, id):
        return "That is a batch: use get_batch()."
    if firing := tx.get(FiringRow, id) or history.latest(tx, id):
        return f"That is a trigger's firing or a plain run of {firing.task}: see running() and history()."
    return "It may have been pruned from history."
