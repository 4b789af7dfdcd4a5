"""The store as a running task reads it through `current()`."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from kombu.utils.functional import retry_over_time

from beatstore.db.transaction import Tx
from beatstore.model.errors import StoreUnavailable
from celery_chains.client.scopes import Scope
from celery_chains.core.events import log

T = TypeVar("T")

_TIMEOUT = 3600  # seconds; not for ever, since a result backend that is set up wrongly also looks unavailable


class TaskScope(Scope):
    """A read waits out an outage. It hides behind a field such as `parent.result`, and must not fail the task."""

    def read(self, work: Callable[[Tx], T]) -> T:
        result: T = retry_over_time(
            partial(super().read, work),
            StoreUnavailable,
            errback=_next_pause,  # type: ignore[arg-type]  # the stubs lack one of the arguments that kombu passes
            interval_start=0.25,
            interval_step=0.25,
            interval_max=5,
            timeout=_TIMEOUT,
        )
        return result


def _next_pause(error: Exception, pauses: Iterator[float], failures: int) -> float:
    if not failures:
        log(logging.WARNING, f"A task waits to read the store. {error}")
    return next(pauses)
