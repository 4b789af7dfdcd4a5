"""When the result backend refuses a task's state, Celery takes that error for the task's own."""

import traceback
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from celery.app.task import Context as Request

from beatstore.engine.completions import Report
from beatstore.engine.history import Ending
from beatstore.model import micros
from beatstore.model.text import error_text
from celery_chains.compat import tasks
from celery_chains.core import packing
from celery_chains.core.events import only_logging
from celery_chains.worker import errbacks
from celery_chains.worker.deliveries import Delivery, expiry


def _calls(error: BaseException) -> list[str]:
    """The functions that it has come through, below the one that has it now."""
    return [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)][1:]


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
        calls, header = _calls(error), self._delivery.header
        if "store_result" in calls:
            self.text = error_text(error)
            # A chord of Celery's must hear of the error, or it would wait for ever.
            self.is_handled = bool(header or self._delivery.plain) and not self._request.get("chord")
            self.can_wait = self.is_handled and calls[0] == "store_result" and bool(header and not header.follows)

    def add_to(self, ending: Ending, task: Any, value: Any) -> None:
        """Have the store tell the backend of the ending later. `value` is what the task returned or raised."""
        if self.text is None:
            return
        ending.silent |= self.is_handled
        ending.in_doubt = True
        if ending.result or ending.result_error:
            with only_logging(f"The result of {task.name} cannot be kept for the result backend"):
                ending.missed_result = packing.pack_result(task.backend, value, ending.result)

    def fail(self, task: Any, own_error: BaseException) -> None:
        """Do what Celery broke off when it could not store the task's error, with the backend or else without."""
        request, trouble = Request(dict(self._request)), f"A failure handler of {task.name} broke off"
        with only_logging(trouble):
            try:
                return tasks.handle_failure(task, request, own_error, with_backend=True)
            except Exception as error:
                if "store_result" not in _calls(error):
                    raise
            for errback in request.errbacks or ():
                with only_logging(trouble):
                    errbacks.call_without_backend(task.app.signature(errback), request, own_error)
            tasks.handle_failure(task, request, own_error, with_backend=False)

    def put_back(self, resend_after: timedelta) -> Report:
        why = f"It waits for the result backend, which track_started needs. {self.text}"
        return self._delivery.put_back(self._request["id"], why, expiry(self._request), micros(resend_after / 4))
