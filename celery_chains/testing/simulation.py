"""The real store code on a private database, with a clock that is moved by hand."""

import contextlib
import math
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self
from unittest import mock

from celery.backends.cache import CacheBackend

from beatstore.commands import deploying
from beatstore.db.database import Database
from beatstore.engine import polling
from beatstore.model import SECOND, instant, micros, new_id
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.states import NodeKind
from celery_chains.beat.poller import Poller
from celery_chains.beat.scheduler import Scheduler
from celery_chains.client import declared
from celery_chains.client.chains import Chains
from celery_chains.client.fields import Duration
from celery_chains.compat import apps, check
from celery_chains.core.checks import as_duration, as_instant
from celery_chains.core.messages import Call
from celery_chains.core.runtime import django_alias, django_database, runtime_of
from celery_chains.core.settings import Settings
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.notifier import Notifier
from celery_chains.node.upkeep import Upkeep
from celery_chains.testing.broker import InlineProducer, InlinePublisher
from celery_chains.testing.worker import InlineWorker
from celery_chains.worker import gate


class Simulation:
    """A context manager with no broker and no threads. The app's own `Chains` is pointed at it meanwhile.

    To run it on another database than a throwaway SQLite file, give `store_url` and an unused `table_prefix`.
    With "django" it uses the store of the test database, inside the test's transaction.
    """

    chains: Chains

    def __init__(
        self,
        app: Any,
        now: datetime | str | None = None,
        *,
        store_url: str | None = None,
        table_prefix: str | None = None,
    ) -> None:
        check.require("celery", "kombu")
        self._runtime = runtime_of(app)
        self._now = micros(datetime.now(UTC).replace(microsecond=0) if now is None else as_instant(now, "now"))
        if now is None and store_url:  # or a job that was stored a moment ago would not be due yet
            self._now += SECOND
        self._store_url, self._table_prefix = store_url, table_prefix
        self._cleanup = contextlib.ExitStack()

    @property
    def now(self) -> datetime:
        return instant(self._now)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="chains-simulation-")))
            self._take_over_app(folder)
            self.chains = Chains(self._runtime.app)
            publisher = InlinePublisher(self._runtime, self._producer)
            self._beat = Dispatcher(self._runtime, publisher=publisher)
            self._worker = InlineWorker(Dispatcher(self._runtime, publisher=publisher), folder)
            self._node = NodeRow(new_id(), NodeKind.SCHEDULER, "simulation", self._runtime.name, 0)
            self.restart()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _take_over_app(self, folder: Path) -> None:
        runtime, app, keep = self._runtime, self._runtime.app, self._cleanup.enter_context
        app.loader.import_default_modules()
        app.finalize()
        settings = Settings.of(app)
        config: dict[str, Any] = {"misfire_threshold": micros(settings.misfire_threshold), "clock": lambda: self._now}
        if alias := django_alias(self._store_url):
            database = django_database(alias, self._table_prefix or settings.table_prefix, **config)
        else:
            url = self._store_url or f"sqlite:///{folder / 'store.sqlite3'}"
            prefix = "chains_" if self._table_prefix is None else self._table_prefix
            database = Database(url, prefix, durable=self._store_url is not None, **config)
        self._cleanup.callback(database.close)
        ours = {"settings": settings, "database": database, "pass_time": self._pass_time, "has_client": True}
        ours["for_clients"] = runtime
        keep(mock.patch.dict(vars(runtime), ours))
        self._producer = InlineProducer(lambda: self._now)
        backend: Any = CacheBackend(app=app, backend="memory")
        backend.task_keyprefix += backend.key_t(new_id())  # all such backends of a process share one memory
        keep(apps.standing_in(app, lambda: self.now.astimezone(app.timezone), self._producer, backend))
        keep(mock.patch.dict(app.conf.changes, task_always_eager=False))
        keep(apps.as_current(app))
        gate.intercept(app)

    def restart(self) -> None:
        """Load the app's declarations again, as a restart of beat and the workers would."""
        runtime = self._runtime
        declared.check_limits(runtime)
        links = declared.links_of(runtime)
        scheduler = Scheduler(runtime.app, lazy=True)
        scheduler.merge_inplace(runtime.app.conf.beat_schedule)
        self._poller = Poller(scheduler, self._beat, track_all=True)
        self._node.started_at = self._now
        self._beat.run(lambda tx: deploying.sync_links(tx, self._node, links, lambda link: True, starting=True))
        self._poller.declarations.store(set(self._poller.collect(scheduler.last_runs())))
        self._poller.declarations.retract(self._node)

    def advance(self, duration: Duration = 0) -> None:
        """Move the clock, running everything that falls due on the way, in order."""
        self._run_until(self._now + micros(as_duration(duration, "duration")), with_scheduler=True)
        upkeep = Upkeep(self._beat)
        for _ in (*upkeep.sweep(), *upkeep.prune_now()):
            self._run_until(self._now, with_scheduler=True)
        notifier = Notifier(self._beat, in_worker=True)
        while notifier.notify_some():
            pass

    def outage(self, duration: Duration) -> None:
        """Move the clock with no scheduler running. Workers carry on; the next `advance` finds what was missed."""
        self._run_until(self._now + micros(as_duration(duration, "duration")), with_scheduler=False)

    def takes(self, task: Any, duration: Duration) -> None:
        """Make the task's runs last this long on the clock. Its code still runs at the start of each.

        A run that looked at `current().cancelled` stops when it is asked to; any other runs on.
        """
        self._worker.durations[Call.of(task, {}).name] = micros(as_duration(duration, "duration"))

    def lose_next(self, task: Any) -> None:
        """Kill the worker under the task's next run, before the task's own code has done anything."""
        self._worker.losses[Call.of(task, {}).name] += 1

    def _run_until(self, end: int, with_scheduler: bool) -> None:
        while True:
            while self._do_one_thing(with_scheduler):
                pass
            if self._now >= end:
                return
            self._now = min(end, self._next_event(with_scheduler) or end)

    def _do_one_thing(self, with_scheduler: bool) -> bool:
        if self._worker.finish_one():
            return True
        if request := self._producer.next_request():
            self._worker.receive(request)
            return True
        if not with_scheduler:
            ids = self._beat.read(lambda tx: polling.due(tx, self._runtime.name, 0, 500, False)).firings
            return (bool(ids) and len(self._worker.dispatcher.send_due(ids)) < len(ids)) or self._see_to_runs()
        self._poller.live.step()
        if self._poller.idle:
            return (bool(self._producer.waiting) and self._producer.waiting[0][0] <= self._now) or self._see_to_runs()
        self._poller.step()
        return True

    def _see_to_runs(self) -> bool:
        return bool(list(Upkeep(self._beat).see_to_runs()))

    def _next_event(self, with_scheduler: bool) -> int | None:
        times = [
            self._beat.read(lambda tx: polling.next_due(tx, with_scheduler)),
            self._poller.live.next_at if with_scheduler else None,
            self._producer.waiting[0][0] if self._producer.waiting else None,
            *(attempt.ends_at for attempt in self._worker.running),
        ]
        return min((time for time in times if time is not None), default=None)

    def _pass_time(self, limit: float) -> float:
        """Lets `job.wait()` move the clock. Returns the seconds that have passed."""
        if self._do_one_thing(with_scheduler=True):
            self.advance(0)
            return 0
        upcoming = self._next_event(with_scheduler=True)
        if upcoming is None and math.isinf(limit):
            raise TimeoutError("Nothing is left to happen in the Simulation, so the wait would never end.")
        seconds = limit if upcoming is None else min(limit, (upcoming - self._now) / SECOND)
        self.advance(seconds)
        return seconds
