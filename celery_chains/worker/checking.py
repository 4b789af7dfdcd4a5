"""Holding the copies that arrive while each is checked, so that the worker's other messages go on meanwhile."""

import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from celery_chains.compat import workers
from celery_chains.core.errands import Errands

_PAUSE = 0.01  # seconds


class Checks:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._errands = Errands("chains-checks")
        self._verdicts: weakref.WeakKeyDictionary[Any, Future[bool]] = weakref.WeakKeyDictionary()
        self._held: deque[Any] = deque()
        self._connection: Any = None

    def verdict(self, message: Any, check: Callable[[], bool], is_slow: bool) -> bool | None:
        """What `check` returns or raises. None at first if it is slow: the message is held, and then handled anew."""
        if message in self._verdicts:
            return self._verdicts.pop(message).result()
        if not is_slow:
            return check()
        consumer = self._worker.consumer
        if consumer.connection is not self._connection:  # the broker has taken back what the last one held
            self._connection, self._held = consumer.connection, deque()
        self._verdicts[message] = self._errands.submit(check)
        self._held.append(message)
        if len(self._held) == 1:
            consumer.timer.call_after(_PAUSE, self._release, (self._held, self._connection))
        return None

    def _release(self, held: deque[Any], connection: Any) -> None:
        """It runs on Celery's timer, since no other thread can wake Celery's loop."""
        consumer = self._worker.consumer
        if consumer.connection is not connection or workers.is_shutting_down():
            return
        try:
            while held and self._verdicts[held[0]].done():
                workers.handle_anew(consumer, held.popleft())
        finally:
            if held:
                consumer.timer.call_after(_PAUSE, self._release, (held, connection))
            else:  # or the loop would sleep for a second before it sends the acknowledgements
                consumer.timer.call_after(_PAUSE, lambda: None)
