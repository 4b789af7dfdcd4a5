"""Noticing that Celery's main loop stands still. The heartbeat would not, since it has a thread of its own."""

import logging
from datetime import timedelta
from typing import Any

from celery_chains.compat import workers
from celery_chains.core.events import log
from celery_chains.core.settings import Settings

LEAST = timedelta(seconds=20)  # an idle loop may sleep for ten


class MainLoop:
    def __init__(self, worker: Any, settings: Settings) -> None:
        self._worker, self._longest = worker, max(settings.lost_after, LEAST)
        self._most = self._longest // settings.heartbeat
        self._unanswered = 0  # heartbeats and not seconds, since a frozen process counts none

    def stands_still(self) -> bool:
        """Asked at each heartbeat."""
        if workers.may_wait_for_tasks(self._worker):
            self._answer()
            return False
        self._unanswered += 1
        self._worker.consumer.call_soon(self._answer)
        if self._unanswered == self._most + 1 and not workers.is_shutting_down():
            log(
                logging.ERROR,
                f"The main loop of {self._worker.hostname} has stood still for "
                f"{self._longest.total_seconds():g} seconds, so other workers may take what it has "
                "prefetched. Restart it, unless it is waiting for the broker or the result backend.",
            )
        return self._unanswered > self._most

    def _answer(self) -> None:
        self._unanswered = 0
