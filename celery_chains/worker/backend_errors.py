"""When the result backend refuses a task's state, Celery takes that error for the task's own."""

import traceback
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from beatstore.engine.completions import Report
from beatstore.model import micros
from beatstore.model.text import error_text
from celery_chains.worker.deliveries import Delivery


class BackendError:
    """The error that one attempt met, if it met any."""

    text: str | None = None
    #: Whether the store speaks for the attempt, in place of Celery.
    is_handled = False
    #: Whether the task has not run, since `track_started` failed, and the store can send it again.
    can_wait = False

    def __init__(self, delivery: Delivery, request: Mapping[str, Any]) -> None:
        self._delivery, self._request = delivery, request

    def note(self, error: BaseException) -> None:
        """`error` is on its way out of Celery's tracer, where its traceback begins."""
        calls = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        header = self._delivery.header
        if "store_result" in calls:
            self.text = error_text(error)
            # A chord of Celery's must hear of the error, or it would wait for ever.
            self.is_handled = bool(header or self._delivery.plain) and not self._request.get("chord")
            self.can_wait = self.is_handled and calls[0] == "store_result" and bool(header and not header.follows)

    def put_back(self, resend_after: timedelta) -> Report:
        why = f"It waits for the result backend, which track_started needs. {self.text}"
        report = self._delivery.put_back(self._request["id"], why)
        report.delay = micros(resend_after / 4)
        return report
