"""Keeping the store's view of a worker's attempts true: it is compared with the worker's own, both ways."""

import contextlib
import logging
import math
import os
import signal
import time
import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

from beatstore.engine import claims, completions
from beatstore.engine.completions import Report, ReportKind
from beatstore.maintenance import recovery
from beatstore.model import SECOND, new_id
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.errors import LockBusy, StoreUnavailable
from beatstore.model.states import Cancel
from beatstore.model.text import error_text
from celery_chains.compat import workers
from celery_chains.core.events import log
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.locks import Blocked
from celery_chains.worker import deaths, rerunning
from celery_chains.worker.deliveries import expiry
from celery_chains.worker.markers import LATE_CLAIMS
from celery_chains.worker.spool import MainSpool

#: Seconds that a terminated task has to end by itself, before its process is killed.
KILL_AFTER = 10.0
#: A message may be what kills its process. But so may a time limit while the store is slow, so this takes 17 minutes.
MOST_PUT_BACK = 10
_SLACK = 1.0  # seconds by which the clocks of a primary and its standby may differ


def _exists(pid: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere this is a real signal, and Celery's own word of a death has to do
            os.kill(pid, 0)
    except OSError:
        return False
    return True


def _putting_back(request: Any, cause: str) -> Report | None:
    """The report on a request whose process was lost before its task began, if the store can send it again."""
    if not (header := request.delivery.header) or header.follows:
        return None
    why = f"Its process was lost before it began. {cause}".strip()
    report: Report = request.delivery.put_back(request.id, why, expiry(request.request_dict))
    return replace(report, kind=ReportKind.REFUSED, delay=SECOND, most_refusals=MOST_PUT_BACK)


class Attempts:
    """In the main process. Celery's loop calls `add`, and the node's threads the rest."""

    def __init__(self, dispatcher: Dispatcher, node: NodeRow, worker: Any) -> None:
        self.dispatcher, self.node, self.worker = dispatcher, node, worker
        self.spool = MainSpool.create(dispatcher.runtime.database)
        self.markers = self.spool.markers
        #: The requests that Celery still has and that have a delivery, or may need one while they wait.
        self._requests: weakref.WeakSet[Any] = weakref.WeakSet()
        self._busy = False
        self._unsure_since = math.inf
        self._blocked = Blocked()
        #: Kept since a dead process's claim may reach the store long after Celery has let go of its request.
        self._put_back: deque[Report] = deque(maxlen=LATE_CLAIMS)
        self._unrecordable: set[str] = set()
        # The tokens that were claimed, missing, running and asked to be terminated at the last look.
        self._claimed: set[str] = set()
        self._missing: set[str] = set()
        self._running: set[str] = set()
        self._terminated: set[str] = set()
        self._kill_at: dict[str, float] = {}

    def add(self, request: Any) -> None:
        self._requests.add(request)
        if request.delivery:
            workers.on_result(request, self._on_result)
            self._busy = True

    def _on_result(self, request: Any, reports: list[tuple[Report, bool]] | None) -> None:
        for report, recorded in reports or ():
            self.spool.keep(report, recorded)
        request.left_pool = True  # only now, or its attempt would for a moment be neither running nor reported

    def put_back_unbegun(self, request: Any, error: BaseException) -> Report | None:
        """Have a firing sent again if the pool has failed it before its task began. Returns the report that says so."""
        if not workers.has_processes(self.worker.pool) or self.markers.may_have_begun(request.delivery.token):
            return None
        if report := _putting_back(request, error_text(error)):
            self._put_back.append(report)
            # Another token can undo no claim. Until the process has gone, the task may begin after all.
            self.spool.put(replace(report, token=new_id()))
        return report

    def _undoing_claim(self, token: str) -> Report | None:
        """The report for a claim whose task is sure never to begin. Celery may or may not have failed it yet."""
        if token not in self.markers.never_begun():
            return None
        held = [_putting_back(each, "") for each in self.requests() if each.delivery and each.delivery.token == token]
        return next((report for report in (*self._put_back, *held) if report and report.token == token), None)

    def requests(self) -> list[Any]:
        return workers.members(self._requests)

    def _in_pool(self) -> dict[str, int]:
        """By token, the live pool processes that have accepted a request and not returned its result."""
        found = self.requests() if workers.has_processes(self.worker.pool) else ()
        accepted = (each for each in found if each.delivery and each.worker_pid and not each.left_pool)
        return {each.delivery.token: each.worker_pid for each in accepted if _exists(each.worker_pid)}

    def _alive(self) -> set[str]:
        return self.markers.held() | self._in_pool().keys()

    def record_waiting(self, limit: int) -> bool:
        """Record the reports that wait in the spool. Returns whether there are more than `limit`."""
        if self.spool.unsure:
            self.spool.sort_out(lambda tokens: self.dispatcher.read(partial(claims.holding, tokens=tokens)))
        reports = [report for report in self.spool.waiting() if report.token not in self._blocked]
        if any(report.kind == ReportKind.REVOKED for report in reports):
            alive = self._alive()
            # A task may catch the signal that terminates it, and is not cancelled until it has really stopped.
            surviving = {report.token for report in reports if report.kind == ReportKind.REVOKED} & alive
            reports = [report for report in reports if report.token not in surviving]
            self._kill_in_time(surviving)
        reports.sort(key=lambda report: report.token in self._unrecordable)
        for report in reports[:limit]:
            self._record(report)
        return len(reports) - len(self._unrecordable) > limit

    def _kill_in_time(self, tokens: set[str]) -> None:
        self._kill_at = {token: self._kill_at.get(token, time.monotonic() + KILL_AFTER) for token in tokens}
        for token, pid in self._in_pool().items():
            if self._kill_at.get(token, math.inf) < time.monotonic():
                log(logging.WARNING, f"The pool process {pid} ignores its termination, and is killed.")
                with contextlib.suppress(OSError):
                    os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _record(self, report: Report) -> None:
        """A report that needs a row which is held, or that the store refuses, delays no other."""

        def record(_: object, lock_wait: float) -> None:
            _, tx = self.dispatcher.commit(partial(completions.record, report=report), lock_wait=lock_wait)
            if report.kind in completions.AFTER_RUNNING:
                self.spool.keep(report, recorded=True)
            self.spool.erase(report)
            self._unrecordable.discard(report.token)
            self.dispatcher.follow_up(tx)

        try:
            if report.token not in self._blocked:
                self._blocked.work_around([report.token], record)
        except StoreUnavailable:
            raise
        except Exception as error:
            if report.token not in self._unrecordable:
                log(logging.ERROR, f"A report on {report.id} could not be recorded, and is kept: {error_text(error)}")
            self._unrecordable.add(report.token)

    def compare_last(self, seconds: float) -> None:
        """Have the next `compare` look at all that happened since the last heartbeat that the store has.

        A standby that is promoted may lack the last commits, but it has all that came before that heartbeat.
        """
        self._unsure_since = min(self._unsure_since, time.monotonic() - seconds - _SLACK)

    def compare(self) -> None:
        """At each pulse while there are attempts, and otherwise after each heartbeat."""
        # Both are taken first, so that a message or a heartbeat which comes meanwhile is not overlooked.
        busy, self._busy = self._busy, False
        since, self._unsure_since = self._unsure_since, math.inf
        try:
            if since < math.inf:
                self._restore(since)
            if busy or since < math.inf:
                busy = any(request.delivery for request in self.requests()) | self._end_missing()
        except BaseException:
            busy, self._unsure_since = True, min(since, self._unsure_since)
            raise
        finally:
            self._busy |= busy

    def unsettled(self) -> set[str]:
        """The tokens that Celery or the store may yet ask about."""
        with contextlib.suppress(StoreUnavailable):
            claimed = self.dispatcher.read(lambda tx: recovery.running_on(tx, self.node.id, ""))
            self._claimed = {death.token for death, _ in claimed}
        return self._claimed | {request.delivery.token for request in self.requests() if request.delivery}

    def _restore(self, since: float) -> None:
        """Tell the store again of the claims and the outcomes that it has lost."""
        reports = [report for report in self.spool.recorded_since(since) if report.kind in completions.AFTER_RUNNING]
        # Twice in a row, so that even an attempt with no marker has most likely made its own claim by now.
        before, self._running = self._running, self._alive() - self.markers.claiming()
        running = [each for each in self.requests() if each.delivery and each.delivery.token in before & self._running]
        ids = {*(report.id for report in reports), *(request.id for request in running)}
        stored = self.dispatcher.read(lambda tx: claims.unclaimed(tx, ids)) if ids else {}
        for report in reports:
            if report.attempt >= stored.get(report.id, math.inf):
                self.spool.keep(replace(report, unclaimed=True), recorded=False)
        for request in running:
            if (header := request.delivery.header) and header.attempt == stored.get(request.id):
                task, delivery = request.task, request.delivery
                on_death = deaths.job_for(task, request.whole_request, delivery)
                by = claims.Claimant(delivery.token, self.node.id, rerunning.recovers(task), on_death=on_death)
                with contextlib.suppress(LockBusy):
                    self.dispatcher.run(partial(claims.claim, id=request.id, attempt=header.attempt, by=by))

    def _end_missing(self, last_time: bool = False) -> bool:
        """End the attempts that the store gives this worker and that it does not have. Returns whether it gives any."""
        why = f"Its {'worker' if last_time else 'process on'} {self.node.name} ended without a word from it."
        claimed = self.dispatcher.read(lambda tx: recovery.running_on(tx, self.node.id, why))
        self._claimed = {death.token for death, _ in claimed}
        for request in self.requests():
            if request.delivery and request.delivery.token in self._claimed:
                request.is_in_the_store = True
        # In this order: an attempt is alive from before its claim until its report is recorded or spooled.
        alive = self.markers.held() if last_time else self._alive() | self._retries_undecided()
        missing = self._claimed - alive - {report.token for report in self.spool.waiting()}
        for death, asked in claimed:
            if death.token in missing and (last_time or death.token in self._missing):
                known = self.spool.recorded(death.token) or self.spool.last_report(death.token)
                self._record(known or self._undoing_claim(death.token) or death)
            elif asked == Cancel.TERMINATE and death.token not in self._terminated and not last_time:
                self._terminate(death.id)
        self._missing = missing
        self._terminated = {death.token for death, asked in claimed if asked == Cancel.TERMINATE}
        return bool(claimed)

    def _retries_undecided(self) -> set[str]:
        # A request that was reserved before its task gained a link is of Celery's own class.
        ours = (request for request in self.requests() if hasattr(request, "may_be_retried"))
        return {request.delivery.token for request in ours if request.may_be_retried()}

    def _terminate(self, id: str) -> None:
        """Terminate a task by remote control, since only Celery's own loop may touch its pool."""
        if workers.can_terminate(self.worker.pool):
            self.worker.app.control.revoke(id, terminate=True, destination=[self.worker.hostname])

    def settle_all(self) -> None:
        """Once the pool has stopped. Raises StoreUnavailable if the store still has an attempt as running here."""
        for report in self.spool.waiting():
            self._record(report)
        if self._end_missing(last_time=True) and self._end_missing(last_time=True):
            raise StoreUnavailable("Some attempts could not be recorded.")
