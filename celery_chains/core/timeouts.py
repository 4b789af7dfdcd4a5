"""Two ways not to wait for long on a library that has no timeout of ours. Both raise TimeoutError."""

import importlib
import os
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

from kombu.utils.compat import detect_environment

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


def interrupt_after(seconds: float, work: Callable[[], T]) -> T:
    """Run `work` here, and break it off as Celery does at a soft time limit.

    Nothing can break off a thread other than the main one, or a driver that waits inside its C code.
    """
    try:
        if is_green():
            with importlib.import_module(detect_environment()).Timeout(seconds, _TimeIsUp):
                return work()
        can_signal = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
        return _with_alarm(seconds, work) if can_signal and signal.getsignal(signal.SIGALRM) is not None else work()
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


def abandon_after(seconds: float, work: Callable[[], T]) -> T:
    """Run `work` in another thread, and leave it to itself if it takes longer."""
    try:
        errands = _idle.pop()
    except IndexError:
        errands = Errands("chains-waits")
    future = errands.submit(work)
    try:
        return future.result(seconds)
    finally:
        future.add_done_callback(lambda _: _idle.append(errands))
