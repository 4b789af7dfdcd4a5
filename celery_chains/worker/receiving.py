"""In the worker's main process: each message that arrives is dropped, refused or passed on with a `Delivery`."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import signals
from celery.exceptions import InvalidTaskError
from kombu.exceptions import ContentDisallowed, DecodeError

from beatstore.engine.completions import ReportKind
from beatstore.engine.history import Ending
from beatstore.maintenance import recovery
from beatstore.model import Outcome, new_id
from beatstore.model.text import error_text
from celery_chains.broker import copies
from celery_chains.broker.header import DELIVERY, HEADER, FiringHeader
from celery_chains.client import limits
from celery_chains.compat import transports, workers
from celery_chains.core.events import log
from celery_chains.worker import deliveries, gate
from celery_chains.worker.attempt import is_foreign
from celery_chains.worker.checking import Checks
from celery_chains.worker.deliveries import Delivery
from celery_chains.worker.tracked_request import TrackedRequest
from celery_chains.worker.worker_node import WorkerNode


class Receiver:
    """Sees each message before Celery makes a request of it."""

    def __init__(self, node: WorkerNode) -> None:
        self.node = node
        self._undo: dict[Any, Callable[[], object]] = {}
        #: The messages that a task's own Strategy has, and has not yet passed on to the pool and so to the gate.
        self.may_bypass: weakref.WeakSet[Any] = weakref.WeakSet()
        self._checks = Checks(node.worker)
        self._mixin = type("TrackedRequest", (TrackedRequest,), {"worker_node": node, "may_bypass": self.may_bypass})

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
        if suspect and not self.node.is_wanted(id, header):
            log(logging.INFO, f"Dropped a message of {task}[{id}]: another delivery has had this attempt.")
            return True
        # Even a worker that acknowledges early may run a task, and stop before it has told the broker.
        came_before = header.copy_of is not None or bool(redelivered and not header.follows)
        return came_before and self._might_repeat(message, header)

    def _might_repeat(self, message: Any, header: FiringHeader) -> bool | None:
        """Whether a copy or a redelivery must not run, since it may have run unclaimed. The store then decides."""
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
            self.node.submit(delivery.put_back(id, why))
            return True

    def drop_stale(self) -> None:
        """Before the broker takes back what has not started. A worker that does not report would run all of it."""
        for request in self.node.attempts.requests():
            header = request.delivery and request.delivery.header
            if header and not (request.time_start or request.acknowledged or self.node.is_wanted(request.id, header)):
                log(
                    logging.INFO, f"Dropped a message of {request.type}[{request.id}]: its attempt is no longer wanted."
                )
                request.message.ack_log_error(logging.getLogger("celery_chains"), Exception)
                request.acknowledged = True

    def on_revoked(self, sender: Any, request: Any, terminated: bool, expired: bool, **_: Any) -> None:
        if not terminated and (packed := getattr(request, DELIVERY, None)):  # see `terminate`
            delivery = Delivery.unpack(packed)
            reason = (
                recovery.why_expired(delivery.header.attempt if delivery.header else request.retries + 1)
                if expired
                else "It was revoked."
            )
            self.node.report(delivery, sender, vars(request), ReportKind.REVOKED, Ending(Outcome.CANCELLED, reason))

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
            node.submit(deliveries.refusal(delivery, id, reason, node.runtime.settings.try_again_after))


def _id_of(message: Any) -> str:
    return str((message.headers or {}).get("id") or message.properties.get("correlation_id"))
