"""`celery beat -S celery_chains.Scheduler`."""

import gc
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from celery.utils.time import maybe_make_aware

from beatstore.commands import deploying, switching
from beatstore.db import waking
from beatstore.db.transaction import Tx
from beatstore.maintenance.nodes import Census
from beatstore.model import Key, instant, micros
from beatstore.model.errors import (
    InvalidSettings,
    InvalidTrigger,
    LockBusy,
    NodesAlive,
    SchemaMismatch,
    StoreUnavailable,
)
from beatstore.model.states import NodeKind
from beatstore.model.text import error_text
from celery_chains.beat import entries
from celery_chains.beat.entry_scheduler import EntryScheduler
from celery_chains.beat.poller import Poller
from celery_chains.beat.stock_file import StockFile
from celery_chains.broker import backend_calls
from celery_chains.client import declared
from celery_chains.client.plugins import unfollowed_rows
from celery_chains.compat import check
from celery_chains.core.events import log
from celery_chains.core.runtime import fallback_path, runtime_of
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.node import PULSE, Node

_REVIEW_EVERY = 2.0  # seconds between looks at whether the declarations have changed
_RETRY_REFUSED_EVERY = 30.0


def _within_reach(moment: datetime) -> datetime:
    """People write `datetime.min` for "never ran", which has no instant in most zones."""
    return moment if 1971 <= moment.year < 9000 else datetime(min(max(moment.year, 1971), 9000), 1, 1, tzinfo=UTC)


class Scheduler(EntryScheduler):
    """Any number of these may run on one store. Celery builds one first with `lazy=True`, to no effect."""

    def __init__(self, app: Any, *args: Any, schedule_filename: str | None = None, **kwargs: Any) -> None:
        check.require_or_exit("celery", "kombu")
        self.runtime = runtime_of(app)
        self.schedule_filename = schedule_filename or app.conf.beat_schedule_filename
        self._stock_file = StockFile(app, self.schedule_filename)
        self._stock_runs: dict[Any, datetime] = {}
        self._poller: Poller | None = None
        self._node: Node | None = None
        self._alarm: waking.Alarm | None = None
        self._unstored: set[Key] = set()
        self._entries_seen: list[Any] | None = None
        self._census: Census | None = None
        self._review_at = self._retry_at = 0.0
        self._ticking = self._waits_to_migrate = False
        self._deferred: Callable[[], object] | None = None
        backend_calls.connect_late(app)  # Celery builds one to see whether it needs cleaning up
        super().__init__(app, *args, **kwargs)

    def _choose_store(self) -> None:
        if not declared.reports(self.runtime):
            self.runtime.fallback_url = f"sqlite:///{fallback_path(self.schedule_filename)}"

    @property
    def info(self) -> str:
        self._choose_store()
        return f"    . store -> {self.runtime.database.label}"

    def tick(self, *_: Any, **__: Any) -> float:
        """Fire what is due. A wrong setting or schema, or a cycle of links, ends beat; no other error does."""
        poller = self._poller or self._begin()
        pause = self._tick(poller)
        if pause > waking.SPACING and not poller.dispatcher.in_outage and self._alarm and self._alarm.wait(pause):
            return 1e-6  # at 0, Celery would never call `sync`
        return pause

    def _tick(self, poller: Poller) -> float:
        self._ticking = True
        try:
            if not self._migrate_own_file():
                return 1.0
            if time.monotonic() >= self._review_at:
                self._try_review(poller)
            return min(poller.step(), float(self.max_interval))
        except StoreUnavailable:
            return PULSE
        except (InvalidSettings, SchemaMismatch, InvalidTrigger):
            raise
        except Exception as error:
            log(logging.ERROR, f"A tick failed, and will be tried again: {error_text(error)}")
            return 1.0
        finally:
            self._ticking = False
            if deferred := self._deferred:
                self._deferred = None
                deferred()

    def _migrate_own_file(self) -> bool:
        """Nobody else would migrate beat's private store. Returns False while the beat before may still use it."""
        if self.runtime.database.identity is None and self.runtime.settings.store_url is None:
            try:
                self.runtime.database.migrate()
                self.runtime.database.open()
            except NodesAlive as error:
                if not self._waits_to_migrate:
                    log(logging.WARNING, f"{error} Waiting for that.")
                self._waits_to_migrate = True
                return False
        return True

    def _begin(self) -> Poller:
        """Set up at the first tick, so that receivers of `beat_init` have had their say."""
        self._choose_store()
        poller = self._poller = Poller(self, Dispatcher(self.runtime))
        self._node = Node(poller.dispatcher, NodeKind.SCHEDULER, f"beat@{socket.gethostname()}:{os.getpid()}")
        poller.declarations.announce = self._announce
        self._stock_runs = self._stock_file.read()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._finish_tick_before(number)
        return poller

    def _finish_tick_before(self, number: int) -> None:
        """Put the signal off until the tick is over, unless it comes twice.

        Breaking off between a send and its mark would repeat an untracked firing.
        """
        usual = signal.getsignal(number)

        def stop() -> None:
            if not callable(usual):
                raise SystemExit
            usual(number, None)

        def handle(*_: Any) -> None:
            if self._ticking and self._deferred is None:
                self._deferred = stop
            else:
                stop()

        if usual is not signal.SIG_IGN:
            signal.signal(number, handle)

    def last_runs(self) -> dict[Any, datetime]:
        """When entries last ran elsewhere. It counts only for those that the store does not have yet."""
        listed = self.app.conf.beat_schedule.items()
        given = {name: entry.get("last_run_at") for name, entry in listed if isinstance(entry, Mapping)}
        moments = {name: moment for name, moment in given.items() if isinstance(moment, datetime)}
        return {name: maybe_make_aware(_within_reach(moment)) for name, moment in moments.items()} | self._stock_runs

    def _take_over(self, poller: Poller) -> None:
        """Go on from where the stock scheduler stopped, whether for the first time or after a return to it."""
        app, listed = self.runtime.name, self.app.conf.beat_schedule
        if "celery.backend_cleanup" not in listed:  # the stock scheduler makes this one anew at each start
            self._stock_runs.pop("celery.backend_cleanup", None)
        if len(self._stock_runs) > 0 and poller.dispatcher.read(lambda tx: switching.has_entries(tx, app)):
            known = ((self.schedule.get(name), moment) for name, moment in self._stock_runs.items())
            ran = {entries.key_of(entry.name, entry.task): micros(moment) for entry, moment in known if entry}
            poller.dispatcher.run(lambda tx: switching.catch_up(tx, app, ran))
            self._stock_runs = {}

    def _hand_back(self, poller: Poller) -> None:
        """Update the stock scheduler's file. With stale times there, a return to it would fire every entry at once."""
        if self._stock_file.exists:
            ran = poller.dispatcher.read(lambda tx: switching.last_runs(tx, self.runtime.name))
            names = {key: entry.name for key, entry in poller.entries.items() if key in ran}
            self._stock_file.write({name: instant(ran[key]) for key, name in names.items()})

    def _announce(self, tx: Tx, digests: Mapping[Key, str]) -> None:
        assert self._node is not None
        self._node.declared = digests
        deploying.announce(tx, self._node.row, digests, [link.id for link in self._node.links])

    def _entries_changed(self) -> list[Any] | None:
        """The entries, if they have changed. Subclasses and receivers of signals edit them while beat runs."""
        now = [(name, e.task, e.schedule, e.args, e.kwargs, e.options) for name, e in self.schedule.items()]
        try:
            return None if now == self._entries_seen else now
        except Exception:  # arguments need not be comparable
            return now

    @property
    def _knows_all_declarations(self) -> bool:
        return True

    def _on_start(self, poller: Poller, node: Node) -> None:
        def warn() -> None:
            if missed := unfollowed_rows(self.runtime):
                log(logging.WARNING, " ".join(missed))

        node.try_duty(warn)

    def _try_review(self, poller: Poller) -> None:
        try:
            self._review(poller)
        except LockBusy:
            if not self._review_at:  # the store does not have our declarations yet
                raise
            self._review_at = time.monotonic() + _REVIEW_EVERY

    def _review(self, poller: Poller) -> None:
        """Bring the store in step with this scheduler's declarations. Nothing is fired until that has worked once."""
        node, own = self._node, poller.declarations
        assert node is not None
        if starting := not node.joined:
            self._take_over(poller)
        if (seen := self._entries_changed()) is not None:
            self._unstored.update(poller.collect(self.last_runs()))
            self._entries_seen, self._stock_runs, self._census = seen, {}, None
        if poller.look_at_files():
            self._census = None
        if own.unsettled and time.monotonic() >= self._retry_at:
            self._unstored.update(own.refused)
            self._census = None
        if starting:
            own.inherit()
            node.declared = own.digests
            node.join()
            node.start()
            self._alarm = waking.Alarm(self.runtime.database)
        elif self._unstored:
            poller.dispatcher.run(lambda tx: self._announce(tx, own.digests))
        if self._census is None:
            own.store(self._unstored)
            self._unstored, self._retry_at = set(), time.monotonic() + _RETRY_REFUSED_EVERY
        census = node.census or node.read_census()
        if census != self._census and self._knows_all_declarations:
            own.retract(node.row)
            poller.foreign.clear()
            self._census = census
        if starting:
            own.point_out_removed()
            self._on_start(poller, node)
            gc.freeze()  # the modules and declarations are here to stay, and a burst would walk them again and again
            log(logging.INFO, f"{node.row.name} fires from {self.runtime.database.label}.")
        self._review_at = time.monotonic() + min(_REVIEW_EVERY, self.runtime.settings.heartbeat.total_seconds())

    def close(self) -> None:
        """Leave the store. Celery calls this twice, the first time from a signal handler."""
        if (poller := self._poller) and self._node is not None and not self._ticking:
            node, self._node = self._node, None
            if alarm := self._alarm:
                self._alarm = None
                alarm.close()
            node.stop()
            node.leave()
            if node.joined:
                node.try_duty(lambda: self._hand_back(poller))
        super().close()
