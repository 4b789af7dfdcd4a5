"""One run of a task that the store has an interest in, from its claim to its report."""

import contextlib
import copy
import logging
import math
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

from celery import states

from beatstore.db.transaction import Tx
from beatstore.engine import adoption, claims, outbox, results, values
from beatstore.engine.admission import CannotWait
from beatstore.engine.adoption import PlainRun
from beatstore.engine.claims import Claimant
from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.model import SECOND, Outcome, instant
from beatstore.model.errors import ChainsError, NotFound, StoreUnavailable
from beatstore.model.rows import NO_PAYLOAD, FiringRow
from beatstore.model.text import as_reason, error_text
from celery_chains.broker import call_context, final_states, result_backend
from celery_chains.broker.header import ERRBACK, FiringHeader
from celery_chains.core import codec, endings, packing, timeouts
from celery_chains.core.context import Context
from celery_chains.core.events import log, only_logging
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.worker import deaths, errbacks, rerunning
from celery_chains.worker.backend_writes import AttemptWrites, Write
from celery_chains.worker.deliveries import Delivery, expiry, step_failure
from celery_chains.worker.limiting import Limiting
from celery_chains.worker.progress import Progress
from celery_chains.worker.reporter import Reporter
from celery_chains.worker.retry_or_replace import RetryOrReplace
from celery_chains.worker.spool import Spool
from celery_chains.worker.task_scope import TaskScope

T = TypeVar("T")

_ASK_EVERY = 0.5  # seconds between looks at the store, however often a task asks whether it is cancelled


class Attempt:
    new_reporter: type[Reporter] = Reporter
    firing: FiringRow | None = None
    _unadopted: PlainRun | None = None
    _unclaimed = False
    _final_state: tuple[str, Any] | None = None
    _success: Ending | None = None
    _has_tried = _reported = False
    _stop_reason: str | None = None
    #: The whole text of a payload that the store shares among children, or why it is not to be had.
    _shared_payload: str | NotFound | None = None

    def __init__(
        self, dispatcher: Dispatcher, spool: Spool, delivery: Delivery, task: Any, request: Mapping[str, Any]
    ) -> None:
        self.dispatcher, self.runtime, self.spool = dispatcher, dispatcher.runtime, spool
        self.delivery, self.task, self.request = delivery, task, request
        self.id: str = request["id"]
        self.context = Context(self.id, task.name, args=tuple(request["args"]), kwargs=request["kwargs"])
        self.context._on_end, self.context._why_stop = self.on_end, self.why_stop
        self.progress = self.new_progress()
        self.context._store = TaskScope(self.runtime)
        self.next_attempt = RetryOrReplace(self.runtime, delivery, request)
        self.limiting = Limiting(task, delivery, request)
        # Now, since tools take their headers out of a request as they read them.
        self._call_context = call_context.to_pass_on(self.runtime.app, request) if delivery.linked else {}
        self.reporter = self.new_reporter(dispatcher, spool, delivery, task.name, self.id)
        self._began = self._asked_at = time.monotonic()
        time_limit = (request.get("timelimit") or [None])[0] or task.time_limit or delivery.worker_info.time_limit
        self.time_limit_at = self._began + (time_limit or math.inf)
        self.writes = AttemptWrites(task, self.id, self, hears_marks=spool.marker is not None)

    @property
    def is_tracked(self) -> bool:
        """Whether the store will hear how it ends. It is known once the attempt is claimed."""
        return bool(self.firing or self._unadopted or self._unclaimed)

    def new_progress(self) -> Progress:
        return Progress(self.runtime, self.id, self.delivery.token)

    def claim(self) -> bool:
        """Claim the attempt, or adopt the plain run. Returns whether the task should run."""
        delivery = self.delivery
        while True:
            try:
                if (delivery.header and not self._claim(delivery.header)) or (delivery.plain and not self._adopt()):
                    return False
                break
            except CannotWait:
                if self.limiting.put_back():
                    return False
        self.limiting.wait()
        if firing := self.firing:
            self.reporter.firing = firing
            context = self.context
            context.trigger, context.scheduled_at = firing.key, instant(firing.scheduled_at)
            context.attempt = self.next_attempt.attempt = firing.attempt
            context._inherited, context._run_id, context._on_progress = firing.inherited, firing.run, self.progress.say
            self.next_attempt.limits = self.limiting.uses
            self.next_attempt.claimed = self.delivery.header is not None
            if isinstance(payload := self._shared_payload or firing.payload, str) and payload != NO_PAYLOAD:
                context.payload = codec.loads(payload)
            self._stop_reason = firing.reason if firing.cancel else None
        return True

    def _claimant(self) -> Claimant:
        """For one try."""
        delivery, marker = self.delivery, self.spool.marker
        again, self._has_tried = self._has_tried or marker is None or marker.exists, True
        recover = rerunning.recovers(self.task) if delivery.header else bool(self.task.acks_late)
        on_death = deaths.job_for(self.task, self.request, delivery)
        return Claimant(delivery.token, delivery.worker_info.node, recover, again, on_death)

    def _claim(self, header: FiringHeader) -> bool:
        first: list[Any] = []

        def claim(tx: Tx) -> FiringRow | None:
            ours, by = header.store == self.runtime.database.identity, self._claimant()
            firing = claims.claim(tx, self.id, header.attempt, by, header.follows is not None) if ours else None
            if firing and values.is_layered(firing.payload):
                try:
                    self._shared_payload = values.whole_payload(tx, firing.payload)
                except NotFound as error:
                    self._shared_payload = error
            if firing and self.request.get(ERRBACK):
                first[:] = errbacks.first_arguments(tx, self.task, firing.inherited)
                self.limiting.request = {**self.request, "args": [*first, *self.request["args"]]}
            return firing

        try:
            if header.follows is not None:  # in one transaction, so that it is not claimed unless it can run or wait
                claimed, self.firing = self._commit(lambda tx: self._admitted(tx, claim(tx)))
            elif (claimed := self.dispatcher.read(claim)) and self.limiting.must_ask(claimed):
                self.firing = self._commit(lambda tx: self.limiting.ask(tx, claimed))
            else:
                self.firing = claimed
        except Exception as error:
            self.reporter.note_trouble(error)
            if header.follows is not None and (self.limiting.own or isinstance(error, CannotWait)):
                raise CannotWait from None
            self._unclaimed = header.follows is not None  # the store could not send that message again
            if not self._unclaimed:
                why = "Its worker could not reach the store, and put it back."
                self.spool.put(self.delivery.put_back(self.id, why, expiry(self.request)))
            return self._unclaimed
        if first:
            self.request = {**self.request, "args": [*first, *self.request["args"]]}
        if claimed is None and not is_foreign(self.dispatcher, header, self.task.name, self.id):
            self._explain_refusal(header)
        return self.firing is not None

    def _admitted(self, tx: Tx, claimed: FiringRow | None) -> tuple[FiringRow | None, FiringRow | None]:
        """The firing as it was claimed, and again if its limits let it start."""
        return claimed, self.limiting.ask(tx, claimed) if claimed and self.limiting.must_ask(claimed) else claimed

    def _commit(self, work: Callable[[Tx], T]) -> T:
        """A place that this frees is taken at once, and that firing is sent before the task starts."""
        result, tx = self.dispatcher.commit(work)
        with contextlib.suppress(StoreUnavailable):
            self.dispatcher.follow_up(tx)
        return result

    def _explain_refusal(self, header: FiringHeader) -> None:
        with contextlib.suppress(ChainsError):
            if self.dispatcher.read(
                lambda tx: outbox.is_all_paused(tx) and claims.is_wanted(tx, self.id, header.attempt)
            ):
                why = "Everything was paused, so its worker put it back."
                return self.reporter.record(self.delivery.put_back(self.id, why, expiry(self.request)))
        record = self.reporter.in_history()
        if record and record.outcome == Outcome.CANCELLED and not record.started_at:  # by a client, while it was queued
            final_states.show(self.dispatcher.publisher, record, self.dispatcher.worker)
        why = f"it has ended as {record.outcome}" if record else "another delivery has this attempt"
        log(logging.INFO, f"Dropped a message of {self.task.name}[{self.id}]: {why}.")

    def _adopt(self) -> bool:
        run = rerunning.plain_run(self.task, self.request, self.delivery)

        def adopt(tx: Tx) -> tuple[FiringRow | bool, FiringRow | None]:
            adopted = adoption.adopt(tx, self.id, run, self._claimant())
            if adopted is True and run.is_limited:  # another run has its id just now
                raise CannotWait
            return adopted, self._admitted(tx, adopted)[1] if isinstance(adopted, FiringRow) else None

        try:
            adopted, self.firing = self._commit(adopt)
        except Exception as error:
            self.reporter.note_trouble(error)
            if run.is_limited:
                raise CannotWait from None
            self._unadopted = run
            self.context.scheduled_at, self.context.attempt = datetime.now(UTC), run.attempt
            return True
        if not adopted:
            log(logging.INFO, f"Dropped a redelivery of {self.task.name}[{self.id}]: it has been run again already.")
        if adopted is True:
            self.reporter.note_untracked()
        return adopted is True or self.firing is not None

    def early_ending(self, vetoes: list[Callable[[Context], object]]) -> Ending | None:
        """How the firing ends without running its task, if it was cancelled or is vetoed."""
        if self._stop_reason is not None:
            return Ending(Outcome.CANCELLED, self._stop_reason)
        if isinstance(self._shared_payload, NotFound):
            return Ending(Outcome.NOT_EXECUTED, str(self._shared_payload))
        for veto in vetoes if self.context.attempt == 1 and self.task.name != deaths.TASK else ():
            try:
                reason = veto(self.context)
            except Exception as error:  # an error is never permission
                return Ending(Outcome.VETOED, f"A veto raised {error_text(error)}")
            if reason:
                return Ending(Outcome.VETOED, as_reason(reason) if isinstance(reason, str) else "A veto said no.")
        return None

    def why_stop(self) -> str | None:
        if self._stop_reason is None and self.firing and time.monotonic() - self._asked_at >= _ASK_EVERY:
            self._asked_at = time.monotonic()
            try:
                self._stop_reason = self.dispatcher.read(
                    lambda tx: claims.asked_to_stop(tx, self.id, self.delivery.token)
                )
            except ChainsError:
                return None
        return self._stop_reason

    def on_end(self, state: str | None, value: Any) -> None:
        """Report the task's final state. With none, the task was torn down, which is for its worker to report."""
        if state is not None and self._final_state is None:
            self._final_state = state, value
        self.conclude()

    def conclude(self, record: Callable[[Report], None] | None = None) -> None:
        """Report, unless that is done. A soft time limit may have broken off an earlier call."""
        if self._reported or not (self._final_state or self.next_attempt.kind):
            return
        state, value = self._final_state or (states.RETRY, None)
        if state != states.SUCCESS and self.spool.has(self.delivery.token, ReportKind.REVOKED):
            self.reporter.superseded = True
            return  # the failure is only the signal that terminated it
        self._end_with(self._report_on(state, value), record or self.reporter.record)

    def end(self, ending: Ending) -> None:
        self._end_with(self._report(ending, ReportKind.ENDED), self.reporter.record)

    def _end_with(self, report: Report, record: Callable[[Report], None]) -> None:
        if self.is_tracked:
            record(report)
        self._reported = True
        if self.delivery.step_of and report.kind == ReportKind.ENDED and report.ending.outcome != Outcome.SUCCEEDED:
            record(step_failure(self.delivery, self.delivery.step_of, report.ending))

    def _report_on(self, state: str, value: Any) -> Report:
        next_attempt = self.next_attempt
        next_attempt.on_end(state, value, self.task.acks_late)
        if next_attempt.kind is None:
            ending = self._ending_of(state, value)
            self.writes.add_to(ending, value)
            if ending.result_error and result_backend.keeps_result(self.task, self.request):
                ending.result, ending.result_error = results.IN_BACKEND + self.id, None
            report = self._report(ending, ReportKind.ENDED)
            report.needs_errbacks = self.writes.needs_errbacks or (state == states.REJECTED and not value.requeue)
            return report
        cause = error_text(value) if isinstance(value, BaseException) else "the task asked for it"
        why = f"Attempt {next_attempt.attempt} gave way to another: {cause}"
        return self._report(Ending(Outcome.CANCELLED, why), next_attempt.kind, next_attempt.message, next_attempt.delay)

    def _ending_of(self, state: str, value: Any) -> Ending:
        """A result is encoded once, before any hook can change it."""
        if state != states.SUCCESS:
            return endings.ending_of(state, value, self.context._traceback)
        self._success = self._success or endings.ending_of(state, value)
        return copy.copy(self._success)

    def _report(self, ending: Ending, kind: ReportKind, message: str | None = None, delay: int = 0) -> Report:
        if self._unadopted:
            self._unadopted.age = int((time.monotonic() - self._began) * SECOND)
        ending = endings.with_payload(ending, self.context.payload)
        if self.firing and self._shared_payload and ending.payload:  # so that the store needs no more copies
            gone = isinstance(self._shared_payload, NotFound)
            ending.payload = (
                None if gone else values.relayered(self.firing.payload, str(self._shared_payload), ending.payload)
            )
        if self.delivery.linked:
            ending.context, _ = codec.try_dumps(self._call_context, "")
        report = self.delivery.report(kind, self.id, ending, next_message=message, delay=delay)
        report.trigger_id = self.firing.trigger_id if self.firing else None
        report.plain, report.unclaimed = self._unadopted, self._unclaimed
        report.needs_requeue = self.next_attempt.needs_requeue
        return report

    def is_void(self, state: str | None) -> bool:
        """Whether it is the success that follows `retry(throw=False)`. Celery would never store over that."""
        return state == states.SUCCESS and self.next_attempt.kind == ReportKind.RETRY

    def needs_no_backend(self, value: Any) -> bool:
        ending = self._ending_of(states.SUCCESS, value)
        is_kept = value is None or packing.is_enough(ending.result, self.task.backend, value)
        return is_kept and not self.request.get("chord")

    def on_marked(self, state: str, value: Any, traceback: str | None) -> None:
        if self.spool.marker and self.is_tracked and not self._reported:
            self.context._traceback = traceback
            with only_logging(f"The ending of {self.reporter.name} could not be noted"):
                self.reporter.leave_fallback(self._report_on(state, value))

    def on_stuck_write(self, write: Write) -> None:
        self.context._traceback, self._final_state = write.traceback, (write.state, write.value)
        if timeouts.is_green():  # other nodes send what this releases
            self.conclude(self.reporter.record_beside_greenlets)
        else:
            self.conclude()
            self.reporter.follow_up()
        self.reporter.superseded = True

    def on_late_write(self) -> None:
        self.reporter.wait_while_running()
        self.reporter.correct_backend()

    def would_mislead(self) -> bool:
        """Whether the event that Celery is about to send is wrong. Flower would keep it over the true last one."""
        state = self._final_state[0] if self._final_state else None
        if state == states.RETRY:
            return self.reporter.superseded or self.reporter.has_ended_firing()
        return self.is_void(state)

    def follow_up(self) -> None:
        self.reporter.follow_up()
        if self.reporter.superseded and self.would_mislead():  # Celery has just stored RETRY over it
            self.reporter.correct_backend()


def is_foreign(dispatcher: Dispatcher, header: FiringHeader, task: str, id: str) -> bool:
    database = dispatcher.runtime.database
    if database.identity in (None, header.store):
        return False
    log(
        logging.ERROR,
        f"{task}[{id}] was not run: it was fired from the store {header.where} ({header.store}), but this worker "
        f"reports to {database.label} ({database.identity}). Give every node the same chains_store_url and "
        "chains_table_prefix, or give each store queues of its own.",
    )
    return True
