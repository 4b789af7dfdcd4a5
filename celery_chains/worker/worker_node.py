"""A worker as a node: its links, its queues, the messages that it holds, and sending what is due."""

import json
import logging
import os
from dataclasses import replace
from typing import Any

from beatstore.db.transaction import Tx
from beatstore.engine import claims, links, polling
from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.maintenance import nodes, resending
from beatstore.model.errors import ChainsError
from beatstore.model.rows import FiringRow
from beatstore.model.states import NodeKind
from celery_chains.broker.header import DELIVERY, FiringHeader
from celery_chains.client import limits
from celery_chains.compat import workers
from celery_chains.core.events import log
from celery_chains.core.runtime import runtime_of
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.node import Node
from celery_chains.worker import deaths, deliveries, gate, rerunning
from celery_chains.worker.attempts import Attempts
from celery_chains.worker.deliveries import Delivery, WorkerInfo
from celery_chains.worker.main_loop import MainLoop

_STEP = 200


class WorkerNode(Node):
    def __init__(self, worker: Any) -> None:
        self.worker = worker
        runtime = runtime_of(worker.app)
        super().__init__(Dispatcher(runtime, worker.hostname), NodeKind.WORKER, worker.hostname, self._queues())
        self.attempts = Attempts(self.dispatcher, self.row, worker)
        self.worker_info = WorkerInfo(self.row.id, str(self.attempts.spool.folder), os.getpid(), worker.time_limit)
        gate.per_process[self.row.id, os.getpid()] = self.dispatcher, self.attempts.spool, self.attempts.markers
        self.linked = frozenset(link.parent for link in self.links)
        self._reached: dict[tuple[str, str, int], int] = {}
        self._foreign: set[str] = set()
        self._started = workers.tasks_started()
        self._main_loop = MainLoop(worker, runtime.settings)

    def _queues(self) -> list[str]:
        return sorted(self.worker.app.amqp.queues.consume_from)

    def join(self) -> None:
        super().join()
        self._relink(self.dispatcher.read(links.linked_tasks))

    def track(self, request: Any) -> None:
        """Give the request its `Delivery`, or None if the store has no interest in it."""
        delivery = deliveries.of_message(
            self.worker_info,
            request.id,
            request.type,
            request.message.headers or {},
            self.linked,
            bool(limits.of_task(request.task)),
            request.content_type,
        )
        if delivery and not isinstance(request, workers.RequestMixin):
            delivery = delivery._replace(is_left_to_celery=True)
        request.delivery = delivery
        self.attempts.add(request)
        if delivery is None:
            request.request_dict.pop(DELIVERY, None)
            return
        request.request_dict[DELIVERY] = delivery.pack()

    def note_received(self, header: FiringHeader) -> None:
        """Remember how far its lane has got, to tell the store with the next heartbeat."""
        if header.app is not None and header.queue is not None:
            self._reached[header.lane] = max(header.taken_at, self._reached.get(header.lane, 0))

    def submit(self, report: Report) -> None:
        """Leave a report for the upkeep thread to record, since Celery's own loop must not wait for the store."""
        if not self.attempts.spool.has(report.token, report.kind):  # what the task itself said comes first
            self.attempts.spool.put(report)
        self.wake()

    def is_wanted(self, id: str, header: FiringHeader) -> bool:
        """Whether the attempt can still be claimed. True if the store cannot tell, since the gate will check again."""
        if header.follows is not None or self.dispatcher.in_outage:  # Celery's own loop must not wait for it
            return True
        try:
            return self.dispatcher.read(lambda tx: claims.is_wanted(tx, id, header.attempt))
        except ChainsError:
            return True

    def report(self, delivery: Delivery, task: Any, request: dict[str, Any], kind: ReportKind, ending: Ending) -> None:
        if delivery.header or delivery.plain:
            plain = rerunning.plain_run(task, request, delivery) if delivery.plain else None
            plain = plain and replace(plain, redelivered=False)  # this must not end some other delivery's run
            unclaimed = bool(delivery.header and delivery.header.follows)
            on_death = deaths.job_for(task, request, delivery) if kind == ReportKind.DIED else None
            self.submit(
                delivery.report(kind, request["id"], ending, plain=plain, unclaimed=unclaimed, on_death=on_death)
            )
        if delivery.step_of and kind in (ReportKind.ENDED, ReportKind.REVOKED):
            self.submit(deliveries.step_failure(delivery, delivery.step_of, ending))

    def send_again(self, delivery: Delivery, task: Any, request: dict[str, Any]) -> bool:
        """Give the broker a plain run whose process has died. Returns whether it took it."""
        counted = delivery._replace(recoveries=delivery.recoveries + 1, is_sent_again=True)

        def send(_: FiringRow, producer: Any) -> None:
            rerunning.send_same(task, request, counted, producer=producer)

        run = FiringRow(request["id"], task.name, 0, tracked=False)
        return bool(self.dispatcher.publisher.publish([run], send).receipts)

    def _relink(self, linked: frozenset[str]) -> None:
        gained, self.linked = linked - self.linked, linked
        for request in (*self.attempts.requests(), *workers.reserved_requests()) if gained else ():
            if request.type in gained and getattr(request, "delivery", None) is None and not request.time_start:
                self.track(request)

    def after_silence(self, seconds: float) -> None:
        self.attempts.compare_last(seconds)

    def on_heartbeat(self, tx: Tx) -> None:
        self._relink(links.linked_tasks(tx))
        stands_still = self._main_loop.stands_still()  # and so serves no queue, and will start nothing that it holds
        waiting = [
            request.id
            for request in (() if stands_still else self.attempts.requests())
            if request.delivery and request.delivery.header and not request.time_start and not request.acknowledged
            if workers.is_reserved(request) or request.eta or request.task.rate_limit
        ]
        resending.confirm_held(tx, waiting, self.upkeep.resender.resend_after, self.upkeep.resender.grace)
        self._note_delegated(tx)
        reached, self._reached = self._reached, {}
        for lane, taken_at in sorted(reached.items()):
            resending.note_received(tx, *lane, taken_at)
        before, self._started = self._started, workers.tasks_started()
        if self._started > before:
            resending.note_passed(tx, self._queues(), self._started - before)
        if (queues := json.dumps([] if stands_still else self._queues())) != self.row.queues:
            nodes.serve(tx, self.row.id, json.loads(queues))
            self.row.queues = queues
        self.attempts.spool.keep_fresh()

    def _note_delegated(self, tx: Tx) -> None:
        """The steps of a replacement that stays Celery's own make no claims, so the store knows only this of them."""
        held, running = set(), {}
        for request in self.attempts.requests():
            if request.delivery and not request.left_pool:
                header = request.delivery.step_of or request.delivery.header
                if header and header.follows and (workers.is_reserved(request) or request.eta):
                    held.add(header.follows)
                    if request.acknowledged and request.delivery.step_of:  # so the broker will not bring it back
                        running[header.follows] = header.attempt - 1
        if held or self.row.delegated:
            text = json.dumps(running) if running else None
            nodes.note_delegated(tx, self.row.id, held, text)
            self.row.delegated = text

    def on_pulse(self) -> None:
        self.attempts.markers.tidy(self.attempts.unsettled)
        if self.attempts.record_waiting(_STEP):
            self.wake()
        self.attempts.compare()
        # Retries and what a dead process left unsent go out even while beat is down.
        due = self.dispatcher.read(lambda tx: polling.due(tx, self.row.app, 0, _STEP + len(self._foreign), False))
        self._foreign.intersection_update(due.firings)
        if ours := [id for id in due.firings if id not in self._foreign]:
            self._foreign.update(self.dispatcher.send_due(ours))
            if len(ours) >= _STEP and not self.dispatcher.publisher.backing_off:
                self.wake()

    def shut_down(self) -> None:
        """Leave the store once the pool has stopped. With attempts unaccounted for, it only falls silent."""
        self.stop()
        if self.try_duty(self.attempts.settle_all) and not self.attempts.markers.held():
            self.leave()
        if waiting := self.attempts.spool.close():
            folder = self.attempts.spool.folder
            log(logging.WARNING, f"{len(waiting)} report(s) wait in {folder} for the next worker on this host.")
