"""In the worker's main process: a `Delivery` for each message that arrives, and reports that only it can make."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import signals
from celery.exceptions import InvalidTaskError, Reject, Terminated, TimeLimitExceeded, WorkerLostError
from kombu.exceptions import ContentDisallowed, DecodeError

from beatstore.engine import claims
from beatstore.engine.completions import ReportKind
from beatstore.engine.history import Ending
from beatstore.maintenance import recovery
from beatstore.model import Outcome, new_id
from beatstore.model.errors import ChainsError
from beatstore.model.text import error_text
from celery_chains.broker import copies
from celery_chains.broker.header import DELIVERY, HEADER, FiringHeader
from celery_chains.client import limits
from celery_chains.compat import transports, workers
from celery_chains.core.endings import failure_of
from celery_chains.core.events import log
from celery_chains.worker import deliveries, gate, rerunning
from celery_chains.worker.attempt import is_foreign
from celery_chains.worker.checking import Checks
from celery_chains.worker.deliveries import Delivery
from celery_chains.worker.worker_node import WorkerNode


class _TrackedRequest(workers.RequestMixin):
    """Mixed into each task's own Request class."""

    receiver: Receiver
    delivery: Delivery | None = None
    left_pool = _failing = False

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self.receiver.node.track(self)

    def report(self, kind: ReportKind, ending: Ending) -> None:
        if self.delivery is not None:
            self.receiver.report(self.delivery, self.task, self.request_dict, kind, ending)

    def may_be_retried(self) -> bool:
        """Whether Celery, which is slower than we are to notice a dead process, has yet to decide on a retry."""
        retries = self.delivery and self.delivery.plain and getattr(self.task, "retry_on_worker_lost", False)
        return bool(retries) and (self.is_active or self._failing)

    def on_retried_after_death(self, error: Exception) -> None:
        if self.delivery and self.delivery.plain:
            self.report(ReportKind.LET_GO, Ending(Outcome.LOST, error_text(error)))

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        self.receiver.may_bypass.discard(self.message)
        super().on_accepted(*args, **kwargs)

    def revoked(self) -> bool:
        header = self.delivery and self.delivery.header
        doomed = header and (self.id_is_revoked or (self.expires and self.expires < datetime.now(UTC)))
        if doomed:
            self.receiver.may_bypass.discard(self.message)
        # Celery would mark the id as revoked in the result backend and in Flower, over the real run.
        if header and doomed and not self.revocation_announced and not self.receiver.is_wanted(self.id, header):
            self.acknowledge()
            self.give_way_to_twin()
            return True
        return super().revoked()

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        if (delivery := self.delivery) is None:
            return super().on_failure(exc_info, *args, **kwargs)
        error, task = getattr(exc_info.exception, "exc", exc_info.exception), self.task
        # A process that once survived `terminate` is called terminated when it dies, under whichever task.
        asked = self.was_stopped
        died = isinstance(error, WorkerLostError | Terminated) and not asked
        self.left_pool = True
        self._failing = True  # Celery takes it off the active requests before it sends a retry
        try:
            if died and delivery.header and (delivery.header.recover or rerunning.recovers(task)):
                # The next attempt may be running by now. Celery would store a failure over it, or send its own.
                log(logging.WARNING, f"The process of {self.type}[{self.id}] died: {error_text(error)}")
                return self.acknowledge()
            comes_back = (task.acks_late and task.reject_on_worker_lost) or getattr(task, "retry_on_worker_lost", False)
            torn_down = not isinstance(error, Exception) and not asked  # as by sys.exit(), which Celery never retries
            if torn_down or (died and not comes_back):
                ending = Ending(Outcome.LOST, error_text(error))
                if delivery.step_of:
                    self.receiver.node.submit(deliveries.step_failure(delivery, delivery.step_of, ending))
                if delivery.plain:  # the store may have been down when it began
                    self.report(ReportKind.DIED, ending)
            rejected = isinstance(error, Reject) and not error.requeue  # type: ignore[attr-defined]
            with self._shown_as_failed(error if rejected else None):
                return super().on_failure(exc_info, *args, **kwargs)
        finally:
            self._failing = False
            self.give_way_to_twin()

    def terminate(self, pool: Any, signal: Any = None) -> None:
        if self.time_start and str(self.worker_pid) != str(self.receiver.node.worker_info.pid):
            self.report(ReportKind.REVOKED, Ending(Outcome.CANCELLED, "It was terminated."))  # before it can fail
        super().terminate(pool, signal)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft and not workers.is_in_cold_shutdown():
            requeued = self.task.acks_late and not getattr(
                self.task, "acks_on_timeout", self.task.acks_on_failure_or_timeout
            )
            again = ReportKind.RETRY if self.delivery and self.delivery.header else ReportKind.LET_GO
            ending = Ending(Outcome.FAILED, f"TimeLimitExceeded: it ran past its time limit of {timeout} s.")
            ending.failure, ending.in_doubt = failure_of(TimeLimitExceeded(timeout), None), True
            self.report(again if requeued else ReportKind.ENDED, ending)
        with self._shown_as_failed(None if soft else TimeLimitExceeded(timeout)):
            super().on_timeout(soft, timeout)

    @contextlib.contextmanager
    def _shown_as_failed(self, error: Exception | None) -> Iterator[None]:
        """Celery tells Flower only after the result backend, and so not at all if that is down."""
        try:
            yield
        except Exception:
            if error and self.delivery:
                self.send_event("task-failed", exception=repr(error), traceback=None)
            raise


class Receiver:
    """Sees each message before Celery makes a request of it."""

    def __init__(self, node: WorkerNode) -> None:
        self.node = node
        self._undo: dict[Any, Callable[[], object]] = {}
        #: The messages that a task's own Strategy has, and has not yet passed on to the pool and so to the gate.
        self.may_bypass: weakref.WeakSet[Any] = weakref.WeakSet()
        self._checks = Checks(node.worker)
        self._mixin = type("TrackedRequest", (_TrackedRequest,), {"receiver": self})

    def install(self) -> None:
        """Put the gate in front of each task that lacks it. An app may register more at any time."""
        gate.install(self.node.runtime.app)
        for task in self.node.runtime.tasks.values():
            if task not in self._undo:
                self._undo[task] = workers.choose_handler(task, self._mixin, self._handler)
        signals.task_revoked.connect(self.on_revoked)
        signals.task_unknown.connect(self.on_unknown)

    def uninstall(self) -> None:
        signals.task_revoked.disconnect(self.on_revoked)
        signals.task_unknown.disconnect(self.on_unknown)
        while self._undo:
            self._undo.popitem()[1]()

    def _handler(self, task: Any, untouched: Callable[..., Any], with_delivery: Callable[..., Any]) -> Any:
        """The task's message handler. A message that the store has no interest in goes straight to Celery's."""
        node, name, limited = self.node, task.name, bool(limits.of_task(task))

        def handle(message: Any, body: Any, ack: Any, reject: Any, callbacks: Any) -> Any:
            headers = message.headers or {}
            if HEADER not in headers:
                # One that will wait outside Celery's own lists must be known to us, in case it gains a link.
                waits = headers.get("eta") or task.rate_limit
                if not (limited or name in node.linked or waits or headers.get("stamps") or DELIVERY in headers):
                    return untouched(message, body, ack, reject, callbacks)
            elif header := FiringHeader.from_json(headers[HEADER]):
                copies.unmask(headers)
                if header.store == node.runtime.database.identity:
                    node.note_received(header)  # also of a copy, which may be a probe
                if (unwanted := self._turns_away(message, header)) is None:
                    return None
                if unwanted:
                    return ack(logging.getLogger("celery_chains"), node.worker.consumer.connection_errors)
                transports.survive_dead_connection(message.channel)
                if workers.has_own_strategy(task):
                    self.may_bypass.add(message)
                    ack = partial(self._acknowledge, message, ack)
            try:
                return with_delivery(message, body, ack, reject, callbacks)
            except (InvalidTaskError, ContentDisallowed, DecodeError) as error:
                self.refuse(message, f"Workers cannot read its message: {error_text(error)}")
                raise

        return handle

    def _acknowledge(self, message: Any, ack: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """End a firing that its task's Strategy is done with and the gate never saw, or it would be sent for ever."""
        id = _id_of(message)
        delivery = deliveries.of_message(self.node.worker_info, id, "", message.headers, ())
        if delivery and message in self.may_bypass:
            why = "Its task's own Strategy took it past the gate, so it may have run. Call that task with delay()."
            self.node.submit(delivery.report(ReportKind.ENDED, id, Ending(Outcome.LOST, why), unclaimed=True))
        return ack(*args, **kwargs)

    def _turns_away(self, message: Any, header: FiringHeader) -> bool | None:
        """Whether to drop the message now, as a duplicate or another store's, before it causes an event.

        None for a copy that is being checked, and will be handled anew.
        """
        id, task = _id_of(message), message.headers.get("task")
        if is_foreign(self.node.dispatcher, header, task, id):
            return True
        redelivered = (message.delivery_info or {}).get("redelivered")
        suspect = header.again or header.copy_of or redelivered or workers.has_request(id)
        if suspect and not self.is_wanted(id, header):
            log(logging.INFO, f"Dropped a message of {task}[{id}]: another delivery has had this attempt.")
            return True
        return header.copy_of is not None and self._might_repeat(message, header)

    def _might_repeat(self, message: Any, header: FiringHeader) -> bool | None:
        """Whether a copy must not run, since the first message may have run unclaimed. The store then decides."""
        id, task = _id_of(message), message.headers.get("task")
        resender = self.node.upkeep.resender
        check = partial(resender.may_have_run, header)
        try:
            if ran := self._checks.verdict(message, check, resender.needs_look(header)):
                log(logging.WARNING, f"Dropped a copy of {task}[{id}]: a worker that does not report may have run it.")
            return ran
        except Exception as error:  # of the store or of the broker
            why = f"Its worker could not check a copy, and put it back: {error_text(error)}"
            delivery = Delivery(self.node.worker_info, new_id(), header, plain=False, step_of=None)
            self.node.submit(delivery.put_back({"id": id}, why))
            return True

    def drop_stale(self) -> None:
        """Before the broker takes back what has not started. A worker that does not report would run all of it."""
        for request in self.node.attempts.requests():
            header = request.delivery and request.delivery.header
            if header and not (request.time_start or request.acknowledged or self.is_wanted(request.id, header)):
                log(
                    logging.INFO, f"Dropped a message of {request.type}[{request.id}]: its attempt is no longer wanted."
                )
                request.message.ack_log_error(logging.getLogger("celery_chains"), Exception)
                request.acknowledged = True

    def is_wanted(self, id: str, header: FiringHeader) -> bool:
        """Whether the attempt can still be claimed. True if the store cannot tell, since the gate will check again."""
        if header.follows is not None or self.node.dispatcher.in_outage:  # Celery's own loop must not wait for it
            return True
        try:
            return self.node.dispatcher.read(lambda tx: claims.is_wanted(tx, id, header.attempt))
        except ChainsError:
            return True

    def report(self, delivery: Delivery, task: Any, request: dict[str, Any], kind: ReportKind, ending: Ending) -> None:
        if delivery.header or delivery.plain:
            plain = rerunning.plain_run(task, request, request["args"], request["kwargs"]) if delivery.plain else None
            unclaimed = bool(delivery.header and delivery.header.follows)
            self.node.submit(delivery.report(kind, request["id"], ending, plain=plain, unclaimed=unclaimed))
        if delivery.step_of and kind in (ReportKind.ENDED, ReportKind.REVOKED):
            self.node.submit(deliveries.step_failure(delivery, delivery.step_of, ending))

    def on_revoked(self, sender: Any, request: Any, terminated: bool, expired: bool, **_: Any) -> None:
        if not terminated and (packed := getattr(request, DELIVERY, None)):  # see `terminate`
            delivery = Delivery.unpack(packed)
            reason = (
                recovery.why_expired(delivery.header.attempt if delivery.header else request.retries + 1)
                if expired
                else "It was revoked."
            )
            self.report(delivery, sender, vars(request), ReportKind.REVOKED, Ending(Outcome.CANCELLED, reason))

    def before_unknown(self, usual: Callable[..., None], body: Any, message: Any, error: Exception) -> None:
        """Celery would store a failure, although the store tries again and another worker may know the task."""
        header, consumer = FiringHeader.from_json((message.headers or {}).get(HEADER)), self.node.worker.consumer
        if header is None or header.follows:
            return usual(body, message, error)
        copies.unmask(message.headers)
        id, name = _id_of(message), message.headers["task"]
        log(logging.ERROR, f"Received {name}[{id}], an unregistered task. Import it in the workers of its queue.")
        message.reject_log_error(logging.getLogger("celery_chains"), consumer.connection_errors)
        signals.task_unknown.send(sender=consumer, message=message, exc=error, name=name, id=id)

    def on_unknown(self, message: Any, name: str, **_: Any) -> None:
        self.refuse(message, deliveries.unknown_task(name))

    def refuse(self, message: Any, reason: str) -> None:
        id, node = _id_of(message), self.node
        if delivery := deliveries.of_message(node.worker_info, id, "", message.headers or {}, ()):
            node.submit(deliveries.refusal(delivery, id, reason, node.runtime.settings.resend_after))


def _id_of(message: Any) -> str:
    return str((message.headers or {}).get("id") or message.properties.get("correlation_id"))
