"""What stands in for the workers in a Simulation. It runs each task inline, through the real gate."""

import os
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

from beatstore.engine import claims, links
from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.maintenance import recovery
from beatstore.model import Outcome, micros, new_id
from beatstore.model.rows import FiringRow
from beatstore.model.states import Cancel
from celery_chains.broker import copies
from celery_chains.broker.header import HEADER
from celery_chains.client import limits
from celery_chains.compat import tasks
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.worker import deliveries, gate
from celery_chains.worker.attempt import Attempt
from celery_chains.worker.progress import Progress
from celery_chains.worker.reporter import Reporter
from celery_chains.worker.spool import Spool


class _HoldingBack(Reporter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.held_back: list[Report] = []

    def record(self, report: Report) -> None:
        self.held_back.append(report)


class _TimedAttempt(Attempt):
    """An attempt whose task runs at once, and whose report waits until the clock has reached its end."""

    ends_at = 0
    listens = False
    new_reporter = _HoldingBack
    reporter: _HoldingBack

    def why_stop(self) -> str | None:
        self.listens = True
        return (
            self.dispatcher.read(lambda tx: claims.asked_to_stop(tx, self.id, self.delivery.token))
            if self.firing
            else None
        )

    def new_progress(self) -> Progress:
        return Progress(self.runtime, self.id, self.delivery.token, in_background=False)


class InlineWorker:
    def __init__(self, dispatcher: Dispatcher, folder: Path) -> None:
        self.dispatcher, self.runtime = dispatcher, dispatcher.runtime
        self.clock = self.runtime.database.config.local_time
        self.spool, self.worker_info = (Spool(folder), deliveries.WorkerInfo(new_id(), str(folder), os.getpid()))
        self.durations: dict[str, int] = {}
        self.losses: Counter[str] = Counter()
        self.running: list[_TimedAttempt] = []

    def receive(self, request: dict[str, Any]) -> None:
        copies.unmask(request)
        id, name, task = request["id"], request["task"], self.runtime.tasks.get(request["task"])
        linked, limited = self.dispatcher.read(links.linked_tasks), bool(limits.of_task(task))
        delivery = deliveries.of_message(
            self.worker_info, id, name, request, linked, limited, request.pop("content_type")
        )
        request.pop(HEADER, None)
        if task is None:
            if delivery:
                why = deliveries.unknown_task(name)
                self._record(deliveries.refusal(delivery, id, why, self.runtime.settings.try_again_after))
        elif request["expires"] and micros(datetime.fromisoformat(request["expires"])) < self.clock():
            if delivery:
                why = recovery.why_expired(delivery.header.attempt if delivery.header else request["retries"] + 1)
                self._record(delivery.report(ReportKind.REVOKED, id, Ending(Outcome.CANCELLED, why)))
        elif self.losses[name]:
            self.losses[name] -= 1
            if delivery and Attempt(self.dispatcher, self.spool, delivery, task, request).claim():
                self._record(delivery.report(ReportKind.DIED, id, Ending(Outcome.LOST, "Its worker was killed.")))
        elif delivery is None:
            self._tracer(task)(id, request["args"], request["kwargs"], request)
        else:
            attempt = _TimedAttempt(self.dispatcher, self.spool, delivery, task, request)
            gate.run(attempt, self._tracer(task))
            attempt.progress.write()
            ran = not any(report.ending.outcome == Outcome.VETOED for report in attempt.reporter.held_back)
            attempt.ends_at = self.clock() + self.durations.get(name, 0) * ran
            self.running.append(attempt)

    def _tracer(self, task: Any) -> Any:
        return tasks.new_tracer(task, self.runtime.app, "simulation")

    def _record(self, report: Report, claimed: FiringRow | None = None) -> None:
        self.dispatcher.follow_up(self.dispatcher.record(report, claimed)[1])

    def finish_one(self) -> bool:
        """End a run whose time is up, or that is asked to stop and would notice."""
        attempt = next((attempt for attempt in self.running if attempt.ends_at <= self.clock()), None)
        if attempt is None and self.running:
            claimed = self.dispatcher.read(lambda tx: recovery.running_on(tx, self.worker_info.node, ""))
            asked = {death.token: how for death, how in claimed if how}
            stopping = (
                a
                for a in self.running
                if a.delivery.token in asked and (a.listens or asked[a.delivery.token] == Cancel.TERMINATE)
            )
            if attempt := next(stopping, None):
                attempt.reporter.held_back = [
                    attempt.delivery.report(ReportKind.ENDED, attempt.id, Ending(Outcome.CANCELLED))
                ]
        if attempt is None:
            return False
        self.running.remove(attempt)
        for report in attempt.reporter.held_back:
            self._record(report, attempt.firing)
        return True
