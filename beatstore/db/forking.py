"""Keeping connections and held locks from crossing a fork."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Protocol

from beatstore.db.dialects.base import LOCK_WAIT

BRIEFLY = 2.0  # seconds; work that takes longer is waiting for a server, which holds no lock that a child needs


class _Pool(Protocol):
    def before_fork(self) -> None: ...

    def in_child(self) -> None: ...


pools: weakref.WeakSet[_Pool] = weakref.WeakSet()
#: What this process has from its parent, and must neither use nor close.
inherited: list[object] = []
# Lists, since changing one is atomic and a lock might itself be held at the fork.
_busy: list[tuple[int, float]] = []  # a thread, and until when a fork waits for it
_forking: list[int] = []


@contextlib.contextmanager
def no_fork(seconds: float = LOCK_WAIT + 1) -> Iterator[None]:
    """Keep other threads from forking during the block's first seconds, and wait for a fork that is under way.

    A child has the locks that other threads held at the fork, and nobody there to release them. That goes for
    Python's locks on imports and cached properties, and for SQLite's one record of its file locks.
    """
    thread = threading.get_ident()
    nested = any(other == thread for other, _ in list(_busy))
    _busy.append(entry := (thread, time.monotonic() + seconds))
    while _forking and not nested:
        _busy.remove(entry)
        time.sleep(0.001)
        _busy.append(entry := (thread, time.monotonic() + seconds))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            _busy.remove(entry)


def _before() -> None:
    _forking.append(thread := threading.get_ident())
    while any(other != thread and until > time.monotonic() for other, until in list(_busy)):
        time.sleep(0.001)
    for pool in list(pools):
        pool.before_fork()


def _in_child() -> None:
    _forking.clear()
    _busy.clear()
    for pool in list(pools):
        pool.in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_forking.pop, after_in_child=_in_child)
