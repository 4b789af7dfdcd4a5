"""`celery beat -S celery_chains.django.Scheduler`."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

from celery import schedules as stock
from django.apps import apps
from django.db import InterfaceError, OperationalError, ProgrammingError, connections

from beatstore.model.errors import StoreUnavailable
from beatstore.model.text import error_text
from celery_chains.beat import scheduler
from celery_chains.beat.poller import Poller
from celery_chains.core.events import log
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.node import PULSE, Node

if TYPE_CHECKING:
    from celery_chains.django.follower import Follower

_CLEANUP = {
    "task": "celery.backend_cleanup",
    "schedule": stock.crontab("0", "4", "*"),
    "options": {"expire_seconds": 12 * 3600},
}


class Scheduler(scheduler.Scheduler):
    """Our scheduler, which also fires django-celery-beat's rows and writes their runs back."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not (apps.ready and apps.is_installed("django_celery_beat")):
            raise SystemExit(
                "celery_chains.django.Scheduler follows django-celery-beat's tables, and django_celery_beat is not "
                "in INSTALLED_APPS. Add it, or start beat with -S celery_chains.Scheduler."
            )
        self._follower: Follower | None = None
        self._to_write: dict[str, Any] = {}
        self._stopping, self._progressed = threading.Event(), False
        self._thread: threading.Thread | None = None
        super().__init__(*args, **kwargs)

    def setup_schedule(self) -> None:
        """An entry of the setting overwrites its row. One with a schedule that no row can hold stays an entry."""
        from django_celery_beat.clockedschedule import clocked  # its package needs Django's apps to be loaded

        kinds = Real, timedelta, stock.crontab, stock.schedule, stock.solar, clocked
        given = (
            {"celery.backend_cleanup": _CLEANUP} if self.app.conf.result_expires else {}
        ) | self.app.conf.beat_schedule
        self._to_write = {
            name: entry
            for name, entry in given.items()
            if isinstance(entry, Mapping) and isinstance(entry.get("schedule"), kinds)
        }
        self.merge_inplace({name: entry for name, entry in given.items() if name not in self._to_write})

    def _choose_store(self) -> None:
        from celery_chains.django import rows

        self.runtime.fallback_url = f"django:{rows.alias()}"

    def _begin(self) -> Poller:
        from celery_chains.django.follower import Follower

        poller = super()._begin()
        dispatcher = Dispatcher(self.runtime, publisher=poller.dispatcher.publisher)
        dispatcher.can_send = lambda firing: False  # that is for the thread that fires
        self._follower = Follower(dispatcher, poller.declarations, poller.reports)
        poller.declarations.rows = self._follower.checked
        return poller

    @property
    def _knows_all_declarations(self) -> bool:
        """Until then it removes nothing, so that an entry which has become a row keeps its place."""
        return self._follower is not None and self._follower.has_compared

    def _on_start(self, poller: Poller, node: Node) -> None:
        self._thread = threading.Thread(target=self._follow, args=[node], name="chains-rows", daemon=True)
        self._thread.start()

    def tick(self, *args: Any, **kwargs: Any) -> float:
        if self._progressed and self._poller:
            self._progressed = False
            self._poller.foreign.clear()  # rows that were due before they had been checked
        return super().tick(*args, **kwargs)

    def _follow(self, node: Node) -> None:
        follower, census, trouble, more = self._follower, node.census, None, True
        assert follower is not None
        # The pause between steps lets others have SQLite's one lock.
        while not self._stopping.wait(0.02 if more else PULSE):
            if node.census != census:  # a scheduler may have died half way, or an operator has reset a trigger
                census, before = node.census, census
                if before is not None:
                    follower.compare_soon()
            try:
                self._write_entries()
                more, trouble, self._progressed = follower.step(), None, True
            except Exception as error:
                connections.close_all()
                if trouble != (trouble := error_text(error)) and not isinstance(error, StoreUnavailable):
                    log(logging.ERROR, f"django-celery-beat's rows cannot be followed just now: {trouble}")
                more = False
        node.try_duty(follower.write_back)
        connections.close_all()

    def _write_entries(self) -> None:
        from django_celery_beat.schedulers import ModelEntry

        for name, entry in list(self._to_write.items()):
            options = dict(entry.get("options") or {})
            if "chains" in options:
                options["headers"] = {**(options.get("headers") or {}), "chains": options.pop("chains")}
            try:
                ModelEntry.from_entry(name, app=self.app, **{**entry, "options": options})
            except (OperationalError, InterfaceError, ProgrammingError):
                raise
            except Exception as error:
                log(logging.ERROR, f"{name} in beat_schedule cannot be written to its row: {error_text(error)}")
            del self._to_write[name]

    def close(self) -> None:
        if self._thread and not self._ticking:
            self._stopping.set()
            self._thread.join(30)
        super().close()
