"""Starts and stops a worker's node along with the worker."""

import contextlib
from typing import Any

from celery import bootsteps

from beatstore.model.errors import ChainsError, StoreUnavailable
from beatstore.model.text import one_line
from celery_chains.broker.consumers import REPORTS
from celery_chains.client import declared
from celery_chains.compat import apps, check, workers
from celery_chains.core.runtime import runtime_of
from celery_chains.node.node import PULSE
from celery_chains.worker.receiving import Receiver
from celery_chains.worker.worker_node import WorkerNode


class ChainsStep(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)  # so that the first processes are forked before our threads start

    def include_if(self, worker: Any) -> bool:
        check.require_or_exit("celery", "kombu")
        return declared.reports(runtime_of(worker.app))

    def create(self, worker: Any) -> None:
        """Store the links before anything is consumed. With the store down, the node joins when it can."""
        try:
            declared.check_limits(runtime_of(worker.app))
            self.node = WorkerNode(worker)
            with contextlib.suppress(StoreUnavailable):
                self.node.join()
        except ChainsError as error:
            raise SystemExit(f"celery-chains cannot start this worker. {one_line(str(error))}") from None
        self.receiver = Receiver(self.node)
        self.receiver.install()
        workers.after_pool_stops(worker, self._leave)  # running tasks need the heartbeat until then

    def start(self, worker: Any) -> None:
        workers.keep_to_own_queues(worker.app)
        workers.before_strategies(worker.consumer, self.receiver.install)
        apps.intercept(worker.consumer, "on_unknown_task", self.receiver.before_unknown)
        self.node.start()

    def register_with_event_loop(self, worker: Any, hub: Any) -> None:
        """Celery often looks at a dying process just too soon, and then not for five seconds.

        An attempt counts as running until Celery has seen its process end, and read what that had sent.
        """
        if workers.has_processes(worker.pool):
            hub.call_repeatedly(PULSE, worker.pool.maintain_pool)

    def close(self, worker: Any) -> None:
        """Celery calls it as any shutdown begins, while the broker's connection is still open."""
        self.receiver.drop_stale()

    def info(self, worker: Any) -> Any:
        return {REPORTS: True}

    def _leave(self) -> None:
        self.node.shut_down()
        self.receiver.uninstall()
