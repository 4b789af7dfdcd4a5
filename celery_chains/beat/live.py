"""Schedules that only their `beat_schedule` entry can follow: custom `is_due`, `nowfun` and `relative`."""

import functools
import logging
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from beatstore.db.transaction import Tx
from beatstore.engine import lookup, polling, trigger_state
from beatstore.model import SECOND, Key, State, instant
from beatstore.model.errors import LockBusy
from beatstore.model.text import as_reason, error_text
from beatstore.queries import listings
from celery_chains.beat import entries
from celery_chains.core.events import log
from celery_chains.node.dispatcher import Dispatcher

_IDLE = 5.0  # seconds until the next look at one that is paused, blocked or raising


def _other_trouble(tx: Tx, key: Key) -> str | None:
    """The reason that a trigger should show once its schedule answers again."""
    return trigger_state.reason_after(listings.last_record(tx, key))


class LiveSchedules:
    """Asks each entry whether it is due, outside any transaction: it may be slow, or use a database of its own."""

    def __init__(self, dispatcher: Dispatcher, is_due: Callable[[Any], Any], longest_wait: float) -> None:
        self.dispatcher, self.is_due, self.longest_wait = dispatcher, is_due, longest_wait
        self._entries: Mapping[Key, Any] = {}
        self._ask_at: dict[Key, int] = {}
        self.next_at: int | None = None

    def follow(self, live: Mapping[Key, Any]) -> None:
        self._entries, self._ask_at = live, {key: self._ask_at.get(key, 0) for key in live}
        self.next_at = min(self._ask_at.values(), default=None)

    def step(self) -> None:
        clock = self.dispatcher.runtime.database.config.local_time
        if self.next_at is None or self.next_at > clock():
            return
        for key in [key for key, at in self._ask_at.items() if at <= clock()]:
            try:
                wait = min(self._ask(key, clock), self.longest_wait)
            except LockBusy:
                wait = _IDLE
            self._ask_at[key] = clock() + max(int(wait * SECOND), 1000)
        self.next_at = min(self._ask_at.values())

    def _ask(self, key: Key, clock: Callable[[], int]) -> float:
        dispatcher, entry = self.dispatcher, entries.copy_of(self._entries[key])
        row = dispatcher.read(lambda tx: lookup.find(tx, key, ""))
        if row is None or row.live_schedule is None or row.app != dispatcher.runtime.name:
            return _IDLE
        if row.state != State.NORMAL and not (row.state == State.BLOCKED and row.slot_at is None):
            return _IDLE
        reason: str | None
        try:
            entry.last_run_at = instant(polling.last_live_slot(row)).astimezone(entry.default_now().tzinfo)
            due, wait = self.is_due(entry)
        except Exception as error:
            due, wait, reason = False, _IDLE, as_reason(f"Its schedule raised {error_text(error)}")
            if reason != row.reason:
                log(logging.ERROR, f"Trigger {key} is not fired. {reason}")
        else:
            reason = row.reason and dispatcher.read(lambda tx: _other_trouble(tx, key))
        if reason != row.reason:
            dispatcher.run(lambda tx: trigger_state.set_reason(tx, row.id, reason))
        if due:
            dispatcher.run(functools.partial(polling.fire_live, seen=row, asked_at=clock()))
        return float(wait) if isinstance(wait, Real) else self.longest_wait
