"""In the worker's main process: what Celery does to a request that the store must hear of."""

import contextlib
import logging
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError

from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.model import Outcome
from beatstore.model.text import error_text
from celery_chains.broker import backend_calls
from celery_chains.compat import tasks, workers
from celery_chains.core import stored
from celery_chains.core.endings import failure_of
from celery_chains.core.events import log
from celery_chains.worker import deaths, deliveries, rerunning
from celery_chains.worker.backend_writes import MAIN_TIMEOUT, UntoldWrites, Writes
from celery_chains.worker.deliveries import Delivery
from celery_chains.worker.worker_node import WorkerNode


class TrackedRequest(workers.RequestMixin):
    """Mixed into each task's own Request class."""

    worker_node: WorkerNode
    #: The receiver's messages that a task's own Strategy has yet to pass on.
    may_bypass: weakref.WeakSet[Any]
    delivery: Delivery | None = None
    #: Whether its worker has seen the store's row of it, and so will tell the store of its death.
    is_in_the_store = False
    left_pool = _failing = _has_looked = _is_sent_again = False
    #: What its task had reported when the pool failed it. That state must not go over the task's own.
    _last_report: Report | None = None

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self.worker_node.track(self)

    def report(self, kind: ReportKind, ending: Ending) -> None:
        if self.delivery is not None:
            self.worker_node.report(self.delivery, self.task, self.whole_request, kind, ending)

    def may_be_retried(self) -> bool:
        """Whether Celery, which is slower than we are to notice a dead process, may yet send a plain run again."""
        retries = self.is_active and getattr(self.task, "retry_on_worker_lost", False)
        return bool(self.delivery and self.delivery.plain and (retries or self._failing))

    def on_sent_again(self) -> None:
        self._is_sent_again = True

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        self.may_bypass.discard(self.message)
        super().on_accepted(*args, **kwargs)

    def revoked(self) -> bool:
        header = self.delivery and self.delivery.header
        doomed = header and (self.id_is_revoked or (self.expires and self.expires < datetime.now(UTC)))
        if doomed:
            self.may_bypass.discard(self.message)
        # Celery would mark the id as revoked in the result backend and in Flower, over the real run.
        if header and doomed and not self.revocation_announced and not self.worker_node.is_wanted(self.id, header):
            self.acknowledge()
            self.give_way_to_twin()
            return True
        with self._sparing_the_backend():
            return super().revoked()

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        if self.delivery is None:
            return super().on_failure(exc_info, *args, **kwargs)
        error = tasks.error_in(exc_info)
        # A process that once survived `terminate` is called terminated when it dies, under whichever task.
        asked = self.was_stopped
        raised = kwargs.get("return_ok")  # by the task itself, as when it has waited for one that died
        died = isinstance(error, WorkerLostError | Terminated) and not asked and not raised
        torn_down = not isinstance(error, Exception) and not asked  # as by sys.exit()
        self.left_pool = True
        overran = isinstance(error, TimeLimitExceeded) and not raised
        if (died or torn_down or overran) and self._finish_unless_running(error):
            return None
        self._failing = True  # Celery takes it off the active requests before it sends a retry
        try:
            if (died or torn_down) and not self._last_report:
                return self._on_death(error, partial(super().on_failure, exc_info, *args, **kwargs))
            with self._sparing_the_backend():
                return super().on_failure(exc_info, *args, **kwargs)
        finally:
            self._failing = False
            self.give_way_to_twin()

    def _on_death(self, error: BaseException, celerys_way: Callable[[], None]) -> None:
        delivery = self.delivery
        assert delivery is not None
        is_stored = bool(delivery.header or delivery.plain)
        has_job = is_stored and deaths.job_for(self.task, self.whole_request, delivery) is not None
        if self._is_ours_to_recover(delivery):
            # The next attempt may be running by now. Celery would store a failure over it, or send its own.
            log(logging.WARNING, f"The process of {self.type}[{self.id}] died: {error_text(error)}")
            self._recover(delivery, error)
            if delivery.is_last and not has_job:
                self._call_errbacks(error)
            return
        try:
            with self._sparing_the_backend(UntoldWrites if has_job else Writes):
                celerys_way()
        finally:
            self._report_death(delivery, error, is_last=not self._is_sent_again)

    def _is_ours_to_recover(self, delivery: Delivery) -> bool:
        task = self.task
        if delivery.header:
            return delivery.header.recover or rerunning.recovers(task)
        return bool(delivery.plain and task.acks_late and not getattr(task, "retry_on_worker_lost", False))

    def _recover(self, delivery: Delivery, error: BaseException) -> None:
        """The store sends it again. A plain run that the store cannot keep, or has not heard of, is sent from here."""
        node, task, request = self.worker_node, self.task, self.whole_request
        if delivery.plain and not delivery.is_last:
            if rerunning.same_again(task, request, delivery) is None:
                if not node.send_again(delivery, task, request):
                    return self.reject(requeue=True)
                self.report(ReportKind.HANDED_ON, Ending(Outcome.LOST, error_text(error)))
                return self.acknowledge()
            if node.dispatcher.in_outage and not self.is_in_the_store:
                self._is_sent_again = node.send_again(delivery, task, request)
        self._report_death(delivery, error, delivery.is_last)
        self.acknowledge()

    def _report_death(self, delivery: Delivery, error: BaseException, is_last: bool) -> None:
        ending = Ending(Outcome.LOST, error_text(error))
        if delivery.step_of and is_last:
            self.worker_node.submit(deliveries.step_failure(delivery, delivery.step_of, ending))
        if delivery.may_run_unclaimed:
            self.report(ReportKind.LET_GO if self._is_sent_again else ReportKind.DIED, ending)

    def _call_errbacks(self, error: BaseException) -> None:
        with self._sparing_the_backend():
            self.mark_as_failure(error if isinstance(error, Exception) else WorkerLostError(error_text(error)))

    def terminate(self, pool: Any, signal: Any = None) -> None:
        if self.time_start and str(self.worker_pid) != str(self.worker_node.worker_info.pid):
            self.report(ReportKind.REVOKED, Ending(Outcome.CANCELLED, "It was terminated."))  # before it can fail
        with self._sparing_the_backend():
            super().terminate(pool, signal)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        with self._sparing_the_backend():
            super().cancel(*args, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        is_told = False
        if not soft and not workers.is_in_cold_shutdown():
            if self._finish_unless_running(TimeLimitExceeded(timeout)):
                return
            requeued = self.task.acks_late and not getattr(
                self.task, "acks_on_timeout", self.task.acks_on_failure_or_timeout
            )
            is_told = self.left_pool and not requeued  # Celery would tell its errbacks here, and in `on_failure` too
            again = ReportKind.RETRY if self.delivery and self.delivery.header else ReportKind.LET_GO
            ending = Ending(Outcome.FAILED, f"TimeLimitExceeded: it ran past its time limit of {timeout} s.")
            ending.failure, ending.in_doubt = failure_of(TimeLimitExceeded(timeout), None), True
            if not self._last_report:
                self.report(again if requeued else ReportKind.ENDED, ending)
        with self._sparing_the_backend(UntoldWrites if is_told else Writes):
            super().on_timeout(soft, timeout)

    def ask_backend(self, ask: Callable[[], Any]) -> Any:
        with contextlib.suppress(backend_calls.Silent):
            return backend_calls.call_aside(self.task, ask, MAIN_TIMEOUT) if self._is_tracked else ask()
        return False

    def _finish_unless_running(self, error: BaseException) -> bool:
        """If the task had ended or not begun when the pool failed it, finish with the request and return True.

        Celery would call its errbacks whether or not they are owed, or run it again.
        """
        if self.delivery is None:
            return False
        first_look, self._has_looked = not self._has_looked, True
        if first_look:  # later, our own report of the time limit would count too
            self._last_report = self.worker_node.attempts.spool.last_report(self.delivery.token)
            if self._last_report and self._last_report.untracked:
                self.delivery, self._last_report = self.delivery._replace(plain=False), None
            elif self._last_report:
                log(logging.WARNING, f"{self.type}[{self.id}] had ended before its process died or ran out of time.")
            else:
                self._last_report = self.worker_node.attempts.put_back_unbegun(self, error)
            self.worker_node.wake()
        if (report := self._last_report) is None or self._is_still_celerys(report):
            return False
        if first_look:
            self.acknowledge()
            self.give_way_to_twin()
            if report.needs_errbacks:
                failure = report.ending.failure
                self._call_errbacks(stored.exception_in(self.task.app, failure) if failure else error)
        return True

    def _is_still_celerys(self, report: Report) -> bool:
        """Whether Celery may owe a requeue, or word to a chord of a success whose write hung."""
        return report.needs_requeue or bool(report.ending.in_doubt and self.chord and not report.needs_errbacks)

    @property
    def _is_tracked(self) -> bool:
        return bool(self.delivery and (self.delivery.header or (self.delivery.plain and self.time_start)))

    def _sparing_the_backend(self, kind: type[Writes] = Writes) -> contextlib.AbstractContextManager[None]:
        """The whole worker would wait for a write from here. Each of these endings also leaves a notice."""
        writes = kind(self.task, self.id, lambda _: self._last_report is not None)
        return writes.taken_over() if self._is_tracked or kind is UntoldWrites else contextlib.nullcontext()
