"""Ways not to wait for long on a library that has no timeout of ours."""

import contextlib
import contextvars
import importlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from kombu.utils.compat import detect_environment

from beatstore.db import deadlines, threads
from celery_chains.core.errands import Errands

T = TypeVar("T")

_AGAIN = 0.25  # seconds between further alarms, since a library may wait as it tidies up, or try again

#: Threads are used again, since a result backend opens a connection for each.
_idle: list[Errands] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


class _TimeIsUp(BaseException):
    """No Exception, which a library would take for a reason to try again."""


def is_green() -> bool:
    """Whether gevent or eventlet has patched this process."""
    return detect_environment() != "default"


def has_alarm() -> bool:
    """Whether a signal can break off this thread."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and hasattr(signal, "SIGALRM") and signal.getsignal(signal.SIGALRM) is not None


def interrupt_after(seconds: float, work: Callable[[], T]) -> T:
    """Run `work` here, and break it off with TimeoutError, as Celery does at a soft time limit.

    Nothing can break off a thread other than the main one, or a driver that waits inside its C code.
    """
    try:
        if is_green():
            with importlib.import_module(detect_environment()).Timeout(seconds, _TimeIsUp):
                return work()
        return _with_alarm(seconds, work) if has_alarm() else work()
    except _TimeIsUp:
        raise TimeoutError from None


def _with_alarm(seconds: float, work: Callable[[], T]) -> T:
    working = rang = False

    def on_alarm(*_: object) -> None:
        nonlocal rang
        if working:
            rang = True
            raise _TimeIsUp

    handler = signal.signal(signal.SIGALRM, on_alarm)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN)
    try:
        working = True
        return work()
    except Exception as error:
        if rang:  # so it comes of being broken off
            raise _TimeIsUp from error
        raise
    finally:
        working = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def abandon_after(seconds: float | None, work: Callable[[], T]) -> T:
    """Run `work` in another thread, and if it takes longer, raise TimeoutError and leave it to itself."""
    try:
        errands = _idle.pop()
    except IndexError:
        errands = Errands("chains-waits")
    future = errands.submit(partial(contextvars.copy_context().run, work))
    try:
        return future.result(seconds)
    finally:
        future.add_done_callback(lambda _: _idle.append(errands))


@contextlib.contextmanager
def watchdog(seconds: float, overdue: Callable[[], object]) -> Iterator[None]:
    """Call `overdue` in a thread of the operating system if the block takes longer. Leaving the block waits for it."""
    turns, finished = itertools.count(), False

    def run() -> None:
        nonlocal finished
        try:
            if next(turns) == 0:
                overdue()
        finally:
            finished = True

    deadlines.watch(run, seconds, threads.start)
    try:
        yield
    finally:
        deadlines.stop(run)
        has_begun = next(turns) > 0
        while has_begun and not finished:  # no lock, which would hold up every greenlet
            time.sleep(0.01)
