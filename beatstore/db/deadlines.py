"""A deadline for each reply, since a proxy or a frozen server can keep a connection open and never answer.

libpq has no timeout on reads. Shutting the socket down makes any driver fail as it would if the server had gone.
"""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

from beatstore.db import threads

#: Seconds. Well above the longest wait for a lock, and short enough for work to resume within half a minute.
REPLY_TIMEOUT = 20
_TICK = 0.1

#: For each that waits for a reply: the ticks that have passed, its limit, and what to do then. A frozen process
#: counts none.
_waiting: dict[Any, tuple[Iterator[int], float, Callable[[Any], None]]] = {}
_watchers: set[object] = set()


def cut(connection: Any) -> None:
    with contextlib.suppress(Exception), socket.socket(fileno=socket.dup(connection.fileno())) as same:
        same.shutdown(socket.SHUT_RDWR)


def start(connection: Any) -> None:
    """Cut this libpq connection unless `stop` is called in time."""
    watch(connection, REPLY_TIMEOUT, cut)


def watch(waiter: Any, seconds: float, overdue: Callable[[Any], None]) -> None:
    """Call `overdue(waiter)` from another thread, unless `stop` is called in time. It must not wait."""
    _waiting[waiter] = itertools.count(1), seconds, overdue
    if not _watchers:
        _watchers.add(_watch)
        threads.start(_watch)


def stop(waiter: Any) -> None:
    _waiting.pop(waiter, None)


def _watch() -> None:
    """Runs only while something waits, so an idle process has no thread of ours."""
    while True:
        threads.sleep(_TICK)
        for waiter, (ticks, seconds, overdue) in list(_waiting.items()):
            if (next(ticks) - 1) * _TICK >= seconds:
                stop(waiter)
                overdue(waiter)
        if not _waiting:
            _watchers.clear()  # before the second look, or a wait that began just now would have no watcher
            if not _waiting or _watchers:
                return
            _watchers.add(_watch)


if hasattr(os, "register_at_fork"):
    for inherited in (_waiting, _watchers):
        os.register_at_fork(after_in_child=inherited.clear)
