"""Keeping one delivery to its limits. It starts when the store says so, or waits there, and never runs unchecked."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from celery import group
from celery.backends.base import DisabledBackend

from beatstore.db.transaction import Tx
from beatstore.engine import admission
from beatstore.model import SECOND
from beatstore.model.limits import Use, from_text
from beatstore.model.rows import FiringRow
from celery_chains.client import limits
from celery_chains.core.context import current
from celery_chains.worker import rerunning
from celery_chains.worker.deliveries import Delivery, expiry

_COME_BACK_AFTER = 2  # seconds


class Limiting:
    def __init__(self, task: Any, delivery: Delivery, request: Mapping[str, Any]) -> None:
        self.task, self.delivery, self.request = task, delivery, request
        self.own = limits.of_task(task)
        self.uses: list[Use] = []
        self._start_at = 0.0

    def must_ask(self, claimed: FiringRow) -> bool:
        """Whether the store has yet to hear of the limits as this worker finds them, or to time the start."""
        if claimed.cancel or not (self.own or claimed.limits):
            return False
        values = limits.arguments(self.task, self.request["args"], self.request["kwargs"])
        given = (use for use in from_text(claimed.limits) if not use.of_task)
        self.uses = [limits.filled(use, values) for use in (*limits.uses(self.own, of_task=True), *given)]
        return not admission.is_settled(claimed, self.uses)

    def ask(self, tx: Tx, claimed: FiringRow) -> FiringRow | None:
        """Returns the firing if it may start, after `wait`."""
        header = self.delivery.header
        is_stored = header is not None and header.follows is None
        message = None if is_stored else rerunning.same_again(self.task, self.request, self.delivery)
        wait = admission.admit(tx, claimed.id, self.delivery.token, self.uses, message, is_stored, expiry(self.request))
        self._start_at = time.monotonic() + (wait or 0) / SECOND
        return None if wait is None else claimed

    def wait(self) -> None:
        if (seconds := self._start_at - time.monotonic()) > 0:
            time.sleep(seconds)

    def put_back(self) -> bool:
        """Give the broker a message that the store cannot take. Returns False, after a pause, if it cannot either."""
        with contextlib.suppress(Exception):
            rerunning.send_same(self.task, self.request, self.delivery, countdown=_COME_BACK_AFTER)
            return True
        time.sleep(1)
        return False


def keep_maps_to_limits(app: Any) -> None:
    """`map`, `starmap` and `chunks` call a task as a function. For one with limits, each call becomes a task."""
    for name in ("celery.map", "celery.starmap"):
        mapper = app.tasks[name]
        if "run" not in vars(mapper):
            mapper.run = functools.partial(_map, mapper, mapper.run)


def _map(mapper: Any, usual: Callable[..., Any], task: Any, it: Any) -> Any:
    each, request = mapper.app.signature(task).type, mapper.request
    if request.called_directly or request.is_eager or not it or not limits.of_task(each):
        return usual(task, it)
    calls = group([each.s(*item) if mapper.name == "celery.starmap" else each.s(item) for item in it], app=mapper.app)
    if isinstance(mapper.backend, DisabledBackend) and not (current().trigger or request.chain or request.callbacks):
        calls.apply_async()  # Celery could not gather their results, and nothing waits for them
        return None
    return mapper.replace(calls)
