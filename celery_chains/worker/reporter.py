"""Getting an attempt's reports into the store, whatever becomes of its process or of the store meanwhile."""

import contextlib
import logging
import time
from functools import partial

from celery.exceptions import SoftTimeLimitExceeded

from beatstore.db.transaction import Tx
from beatstore.engine import completions, history, notices
from beatstore.engine.admission import CannotWait
from beatstore.engine.completions import AFTER_RUNNING, Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.model import Outcome
from beatstore.model.errors import ChainsError, StoreUnavailable
from beatstore.model.events import EventKind
from beatstore.model.rows import FiringRow, RecordRow
from beatstore.model.text import error_text
from celery_chains.core.events import log
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.worker.deliveries import Delivery
from celery_chains.worker.spool import Spool


class Reporter:
    #: The firing as it was claimed.
    firing: FiringRow | None = None
    #: Whether something else has settled the attempt, so that what Celery goes on to say of it may be wrong.
    superseded = False
    _fallback: Report | None = None

    def __init__(self, dispatcher: Dispatcher, spool: Spool, delivery: Delivery, task: str, id: str) -> None:
        self.dispatcher, self.spool, self.delivery, self.id = dispatcher, spool, delivery, id
        self.name = f"{task}[{id}]"
        self._committed: list[Tx] = []

    def leave_fallback(self, report: Report) -> None:
        """Have the main process record this if the pool process dies, or is killed at a time limit."""
        if self.spool.marker and report.kind in AFTER_RUNNING and report != self._fallback:
            self._fallback = report
            self.spool.marker.leave_fallback(report)

    def note_untracked(self) -> None:
        """Tell the main process that a death of this run, whose id is taken, is for Celery alone to deal with."""
        note = self.delivery.report(ReportKind.LET_GO, self.id, Ending(Outcome.CANCELLED), untracked=True)
        self.leave_fallback(note)
        self.spool.keep(note, recorded=True)

    def record(self, report: Report) -> None:
        """Commit the report. If the store cannot take it now, leave it to the main process and free the pool slot."""
        self.leave_fallback(report)
        try:
            counted, tx = self.dispatcher.record(report, None if self.delivery.linked else self.firing)
        except BaseException as error:
            self.spool.put(report)
            if not isinstance(error, Exception):
                raise
            self.note_trouble(error)
            return
        self._committed.append(tx)
        self.superseded = not counted and report.id == self.id
        if report.id == self.id:
            self.spool.keep(report, recorded=True)
        if not counted and report.kind == ReportKind.ENDED and not self._is_on_record(report):
            why = "the firing is no longer this attempt's"
            log(logging.WARNING, f"The outcome of {self.name} does not count: {why}.")

    def record_beside_greenlets(self, report: Report) -> None:
        """Commit it from a thread of the operating system, which must use none of the greenlets' connections."""
        self.spool.put(report)
        with contextlib.closing(self.dispatcher.runtime.new_database()) as database:
            self._committed.append(database.run(partial(completions.record, report=report))[1])

    def note_trouble(self, error: BaseException) -> None:
        if not isinstance(error, ChainsError | CannotWait | SoftTimeLimitExceeded):  # the dispatcher logs an outage
            log(logging.ERROR, f"The store failed on {self.name}: {error_text(error)}")

    def in_history(self) -> RecordRow | None:
        try:
            return self.dispatcher.read(lambda tx: history.latest(tx, self.id))
        except ChainsError:
            return None

    def _is_on_record(self, report: Report) -> bool:
        """Whether history has this ending already. A report is repeated if the connection breaks after its commit."""
        record, attempt = self.in_history(), self.firing.attempt if self.firing else None
        return record is not None and record.outcome == report.ending.outcome and attempt in (None, record.attempts)

    def has_ended_firing(self) -> bool:
        events = (event for tx in self._committed for event in tx.events)
        return any(kind == EventKind.FINISHED and row.id == self.id for kind, row in events)

    def follow_up(self) -> None:
        """Send and announce what has been committed."""
        while self._committed:
            with contextlib.suppress(StoreUnavailable):
                self.dispatcher.follow_up(self._committed.pop(0))

    def correct_backend(self) -> None:
        """After a write that may have gone over the firing's last state."""
        if record := self.in_history():
            with contextlib.suppress(StoreUnavailable):
                self.dispatcher.run(lambda tx: notices.leave(tx, record))

    def wait_while_running(self) -> None:
        """A running attempt, this or a later one, may have stored its last state and not yet reported."""
        while True:
            with contextlib.suppress(StoreUnavailable):
                if not self.dispatcher.read(lambda tx: notices.running(tx, [self.id])):
                    return
            time.sleep(1)
