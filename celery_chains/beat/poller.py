"""The work of a scheduler, one bounded step at a time. Beat and `Simulation` both drive it."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from celery.schedules import schedule as interval

from beatstore.db import waking
from beatstore.engine import polling
from beatstore.model import SECOND, Key, micros
from beatstore.model.rows import UNUSABLE, FiringRow, TriggerRow
from beatstore.model.states import EntryKind
from celery_chains.beat import entries
from celery_chains.beat.declaring import Declarations
from celery_chains.beat.entry_scheduler import EntryScheduler
from celery_chains.beat.live import LiveSchedules
from celery_chains.broker.sending import options_of, send_stored
from celery_chains.client import declared
from celery_chains.core import codec, tracing
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.locks import Blocked

BATCH = 500  # triggers fired in one transaction
_LOOK_AHEAD = 40 * BATCH  # due ids read at once: ranking them costs as much as there are due
_LONGEST_STEP = 0.5  # seconds after which a step takes no further batch
_PAUSE = waking.SPACING  # seconds after a round, so that triggers falling due one by one are still fired together


class Poller:
    def __init__(self, scheduler: EntryScheduler, dispatcher: Dispatcher, track_all: bool = False) -> None:
        self.scheduler, self.dispatcher, self.runtime = scheduler, dispatcher, dispatcher.runtime
        self.track_all, self.reports = track_all, track_all or declared.reports(self.runtime)
        self.declarations = Declarations(dispatcher)
        self.live = LiveSchedules(dispatcher, scheduler.is_due, scheduler.max_interval)
        self.entries: dict[Key, Any] = {}
        #: Ids of what is due but is for some other scheduler of this app to deal with.
        self.foreign: set[str] = set()
        self._triggers: deque[str] = deque()
        self._firings: deque[str] = deque()
        self._blocked = Blocked()
        self._fresh_until = 0.0
        self._progress = False
        dispatcher.can_send, dispatcher.send = self._can_send, self._send

    def collect(self, last_runs: Mapping[Any, datetime]) -> list[Key]:
        """Read the app's entries, decorators and files. Returns the keys in its code that are new or changed."""
        runtime, items = self.runtime, []
        self.entries = {entries.key_of(entry.name, entry.task): entry for entry in self.scheduler.schedule.values()}
        for entry in self.entries.values():
            items.append(entries.declare_entry(runtime, entry, self.reports, self.track_all))
            items[-1].last_run = micros(last_runs[entry.name]) if entry.name in last_runs else None
        live = [item.row.key for item in items if item.row.live_schedule not in (None, UNUSABLE)]
        self.live.follow({key: self.entries[key] for key in live})
        for name, (task, reason) in self.scheduler.unusable.items():
            items.append(entries.refused(entries.key_of(name, task), task, reason, entries.SOURCE))
        items += [entries.declare_scheduled(runtime, trigger) for trigger in declared.triggers_of(runtime)]
        self.look_at_files()
        return self.declarations.set(items)

    def look_at_files(self) -> bool:
        """Read the schedule files that have changed, and return whether there were any."""
        return any([file.look(self.runtime, self.reports) for file in self.declarations.files])  # noqa: C419

    def step(self) -> float:
        """Fire or send a few batches. Returns how many seconds may pass before the next step."""
        poll = self.runtime.settings.poll_interval
        self.live.step()
        if not (self._triggers or self._firings) or time.monotonic() > self._fresh_until:
            wait = self._look(micros(poll))
            if not (self._triggers or self._firings):
                return max(wait, 0.001)
        if self._firings:
            ids = _take(self._firings)
            self.foreign.update(self.dispatcher.send_due(ids))
        if self._triggers:
            self._fire()
        if self._triggers or self._firings:
            return 0
        # What was due and is locked by someone else would otherwise be asked for in a tight loop.
        return _PAUSE if self._progress else min(poll.total_seconds(), 10 * _PAUSE)

    def _fire(self) -> None:
        give_way = time.monotonic() + _LONGEST_STEP
        while self._triggers and time.monotonic() < give_way:
            self._blocked.work_around(_take(self._triggers), self._fire_some)

    def _fire_some(self, ids: Sequence[str], lock_wait: float) -> None:
        foreign, tx = self.dispatcher.commit(lambda tx: polling.fire_due(tx, ids, self._accepts), lock_wait=lock_wait)
        self.foreign.update(foreign)
        self._progress |= bool(tx.events)
        self.dispatcher.follow_up(tx)

    def _look(self, ahead: int) -> float:
        began = time.monotonic()
        self.dispatcher.mark_sent()
        limit = _LOOK_AHEAD + len(self.foreign) + len(self._blocked)
        due = self.dispatcher.read(lambda tx: polling.due(tx, self.runtime.name, ahead, limit))
        self._triggers = deque(id for id in due.triggers if id not in self.foreign and id not in self._blocked)
        self._firings = deque(
            () if self.dispatcher.publisher.backing_off else (id for id in due.firings if id not in self.foreign)
        )
        if self.foreign:
            self.foreign &= {*due.triggers, *due.firings}
        # A long backlog is ranked again now and then, so that what is urgent does not wait behind it.
        self._fresh_until, self._progress = time.monotonic() + 1 + 10 * (time.monotonic() - began), False
        return due.wait / SECOND

    @property
    def idle(self) -> bool:
        """Whether nothing is due that this scheduler could deal with."""
        self._look(0)
        return not (self._triggers or self._firings)

    def _accepts(self, trigger: TriggerRow) -> bool:
        if trigger.entry == EntryKind.ROW:
            return trigger.name in (self.declarations.rows or ())
        # An entry that this release of the app has dropped stops at once, however long its removal takes.
        return trigger.app is None or trigger.key in self.declarations

    def _can_send(self, firing: FiringRow) -> bool:
        return firing.entry != EntryKind.LIVE or firing.next_message is not None or firing.key in self.entries

    def _send(self, firing: FiringRow, producer: Any) -> None:
        if not firing.entry or firing.next_message is not None or firing.key is None:
            return send_stored(self.runtime, firing, producer)
        own, item = self.entries.get(firing.key), self.declarations.items.get(firing.key)
        entry: Any = (
            entries.copy_of(own)
            if own
            else self.scheduler.Entry(firing.name, schedule=interval(0), app=self.runtime.app)
        )
        if firing.message is not None and not (
            item and (item.row.task, item.row.message) == (firing.task, firing.message)
        ):
            message = codec.loads(firing.message)  # an operator or another release has changed it
            if "packed" in message:
                return send_stored(self.runtime, firing, producer)
            entry.task, entry.args, entry.kwargs = firing.task, message["args"], message["kwargs"]
            entry.options = message["options"]
        # Celery and Sentry both write into these two dicts.
        entry.options = {name: value for name, value in entry.options.items() if name != "chains"}
        entry.options["headers"] = dict(entry.options.get("headers") or {})
        if firing.tracked or "task_id" not in entry.options:
            entry.options["task_id"] = firing.id
        entry.options.update(options_of(firing))
        if not {"argsrepr", "kwargsrepr"}.isdisjoint(entry.options):
            entry.name = firing.name  # which Celery logs
        if (firing.tracked or firing.entry == EntryKind.ROW) and tracing.monitors_crons():
            entry.schedule = None  # or Sentry would open a check-in of its own beside ours, at every send
        self.scheduler.send_entry(entry, producer)


def _take(ids: deque[str]) -> list[str]:
    return [ids.popleft() for _ in range(min(BATCH, len(ids)))]
