"""Work that waits for a server, done off the threads that must not."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from beatstore.db import forking

T = TypeVar("T")


class Errands:
    """One at a time, in order. Unlike a ThreadPoolExecutor's, its thread does not keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._name, self._started = name, False
        self._waiting: queue.Queue[tuple[Callable[[], Any], Future[Any]]] = queue.Queue()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._waiting.put((work, future))
        if not self._started:
            self._start()
        return future

    def _start(self) -> None:
        self._started = True
        threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        while _has_worked(*self._waiting.get()):
            pass
        self._start()  # result backends and Django keep a connection for each thread, and may never mend a broken one


def _has_worked(work: Callable[[], T], future: Future[T]) -> bool:
    try:
        with forking.no_fork(forking.BRIEFLY):
            future.set_result(work())
    except Exception as error:
        future.set_exception(error)
        return False
    return True
