"""Prometheus metrics. A thread reads the store, so a scrape costs no query and cannot hold up Flower."""

import logging
import threading
import time
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from beatstore.db.transaction import Tx
from beatstore.model import SECOND, Outcome, State
from beatstore.model.errors import ChainsError
from beatstore.model.states import MisfireReason, NodeKind
from beatstore.model.text import error_text, one_line
from beatstore.queries import limits, stats, tail
from celery_chains.operations.operator import Operator

logger = logging.getLogger("celery_chains.flower")

_EVERY = 1.0  # seconds
_STALE = 30.0
# Counting triggers by state reads an entry for each, so it rests this many times as long as it took.
_REST = 100
_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800)


class Metrics(Collector):
    """Counters follow new rows, from zero when Flower starts, so pruning never lowers them."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self._history, self._misfires = tail.of_history(), tail.of_misfires()
        self._read_at: float | None = None
        self._count_at, self._failed = 0.0, False
        self.firings = Counter("chains_firings", "Firings that have ended.", ["outcome"], registry=None)
        self.missed = Counter("chains_misfires", "Slots later than the misfire threshold.", registry=None)
        self.skipped = Counter("chains_overlap_skips", "Slots dropped by an overlap policy.", registry=None)
        self.lateness = Histogram(
            "chains_lateness_seconds", "From a firing's slot to its start on a worker.", buckets=_BUCKETS, registry=None
        )
        self.triggers = Gauge("chains_triggers", "Stored triggers.", ["state"], registry=None)
        self.overdue = Gauge("chains_oldest_overdue_seconds", "How late the oldest due trigger is.", registry=None)
        self.unsent = Gauge("chains_oldest_unsent_seconds", "How long a firing has waited to be sent.", registry=None)
        self.schedulers = Gauge("chains_live_schedulers", "Schedulers with a recent heartbeat.", registry=None)
        self.workers = Gauge("chains_live_workers", "Reporting workers with a recent heartbeat.", registry=None)
        self.keys = Gauge("chains_limit_keys", "Keys and exclusive names in use.", registry=None)
        self.placed = Gauge("chains_limit_running", "Places that are taken, over all keys.", registry=None)
        self.in_line = Gauge("chains_limit_waiting", "What waits, summed over all keys.", registry=None)
        for outcome in Outcome:
            self.firings.labels(outcome.value)

    def collect(self) -> Iterator[Metric]:
        """While the store cannot be read the gauges are absent, where old values would pass for true ones."""
        up = self._read_at is not None and time.monotonic() - self._read_at < _STALE
        yield GaugeMetricFamily("chains_store_up", "Whether Flower can read the store.", int(up))
        of_limits = self.keys, self.placed, self.in_line
        gauges = (self.triggers, self.overdue, self.unsent, self.schedulers, self.workers, *of_limits) if up else ()
        for metric in (self.firings, self.missed, self.skipped, self.lateness, *gauges):
            yield from metric.collect()

    def start(self) -> None:
        threading.Thread(target=self._keep_reading, name="chains-metrics", daemon=True).start()

    def _keep_reading(self) -> None:
        while True:
            self.refresh()
            time.sleep(0.05 if self._read_at and (self._history.behind or self._misfires.behind) else _EVERY)

    def refresh(self) -> None:
        try:
            self.operator.read(self._read)
        except Exception as error:
            if not self._failed:
                words = str(error) if isinstance(error, ChainsError) else error_text(error)
                logger.warning("The metrics of Chains cannot be read: %s", one_line(words))
            self._read_at, self._failed = None, True
        else:
            self._read_at, self._failed = time.monotonic(), False

    def _read(self, tx: Tx) -> None:
        for outcome, late in self._history.read(tx):
            self.firings.labels(outcome).inc()
            if late is not None:
                self.lateness.observe(max(0, late) / SECOND)
        for reason, slots in self._misfires.read(tx):
            (self.skipped if reason == MisfireReason.OVERLAP else self.missed).inc(slots)
        self.overdue.set(stats.overdue(tx).age / SECOND)
        self.unsent.set(stats.unsent(tx).age / SECOND)
        live = stats.live_counts(tx)
        self.schedulers.set(live.get(NodeKind.SCHEDULER, 0))
        self.workers.set(live.get(NodeKind.WORKER, 0))
        if (began := time.monotonic()) >= self._count_at:
            counts, keys = stats.state_counts(tx), limits.in_use(tx)
            self.keys.set(len(keys))  # not by key: there may be one for each tenant, and a scrape needs no login
            self.placed.set(sum(key.taken for key, _ in keys))
            self.in_line.set(sum(waiting for _, waiting in keys))
            self._count_at = began + min(_REST * (time.monotonic() - began), 300)
            for state in State:
                self.triggers.labels(state.value).set(counts[state])
