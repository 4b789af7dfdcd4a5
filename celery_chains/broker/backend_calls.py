"""Calls of the result backend that can be left for later. One that keeps a process waiting in vain is *silent*.

That process then makes no such call until the backend has answered a question in the background.
"""

import contextlib
import contextvars
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from celery import Task

from beatstore.db import deadlines, forking
from beatstore.db.adapters import django_connections
from beatstore.model import new_id
from beatstore.model.errors import StoreUnavailable
from celery_chains.broker import backend_kinds
from celery_chains.core import timeouts
from celery_chains.core.events import log

T = TypeVar("T")

TIMEOUT = 5.0  # seconds that a task's thread gives the backend
ASK_EVERY = 10.0  # longer than that, so that work mostly goes on while a backend answers and takes no write
_PROMPT = 1.0  # an error that takes longer counts as silence
_LEAST = 0.05

#: When the running task's hard time limit strikes, on the monotonic clock.
time_limit_at = contextvars.ContextVar("celery_chains.time_limit_at", default=math.inf)

#: The thread that asks each silent backend. A forked process has none alive, and finds out for itself.
_asking: dict[Any, threading.Thread] = {}


class Silent(StoreUnavailable):
    def __init__(self) -> None:
        super().__init__("The result backend does not answer.")


def connect_late(app: Any) -> None:
    """Have a SQL backend make its tables at its first use. It would connect as it is built, which each thread does."""
    app.conf.database_create_tables_at_setup = False


def call(owner: Any, work: Callable[[], T]) -> T:
    """Raises Silent at once if the backend is. `owner` is an app or a task, and `work` uses its backend."""
    if is_silent(owner):
        raise Silent
    began = time.monotonic()
    try:
        return work()
    except TimeoutError:
        note_silence(owner)
        raise Silent from None
    except Exception:
        if time.monotonic() - began >= _PROMPT:
            note_silence(owner)
        raise


def task_timeout() -> float:
    """How long a task's thread may wait just now. A hard time limit must not strike a task that has returned."""
    return max(min(TIMEOUT, (time_limit_at.get() - time.monotonic()) / 4), _LEAST)


def call_for_task(owner: Any, work: Callable[[], T], value: Any = None) -> T:
    """`call` with a timeout, from a task's thread. `value` is what it stores, if that is the task's own."""
    if backend_kinds.only_replies(owner):  # which must not leave half a message on the broker's connection
        return work()
    if backend_kinds.needs_another_thread(owner.backend, value):
        return call_aside(owner, work, task_timeout())
    return call(owner, partial(backend_kinds.cutting_off, owner, partial(_interrupting, work), task_timeout()))


def call_for_node(owner: Any, work: Callable[[], T]) -> T:
    """`call` from a thread that nothing else waits for."""
    return call(owner, partial(backend_kinds.cutting_off, owner, work, deadlines.REPLY_TIMEOUT))


def _interrupting(work: Callable[[], T]) -> T:
    try:
        return timeouts.interrupt_after(task_timeout(), work)
    except TimeoutError:
        django_connections.close(django_connections.of_thread())  # a broken-off statement would fail the next
        raise


def call_aside(owner: Any, work: Callable[[], T], timeout: float) -> T:
    """`call` with a timeout that always holds, for work that any thread can do."""
    return call(
        owner, partial(timeouts.abandon_after, timeout, partial(backend_kinds.cutting_off, owner, work, timeout))
    )


def ask(owner: Any) -> None:
    """Raises unless the backend answers."""
    owner.backend.get_task_meta(new_id(), cache=False)


def is_silent(owner: Any) -> bool:
    return bool(_asking) and (asking := _asking.get(_first_owner(owner))) is not None and asking.is_alive()


def note_silence(owner: Any) -> None:
    if not is_silent(owner) and not backend_kinds.only_replies(owner):  # which has nothing to be asked for
        log(logging.WARNING, "The result backend does not answer. Going on without it.")
        _asking[_first_owner(owner)] = _start(partial(_keep_asking, _first_owner(owner)))


def _keep_asking(owner: Any) -> None:
    """Each time in a new thread, since a backend may keep a connection for each, and that may never answer again."""
    answered, waiting = threading.Event(), list[threading.Thread]()

    def ask_once() -> None:
        with contextlib.suppress(Exception), forking.no_fork(forking.BRIEFLY):
            backend_kinds.cutting_off(owner, partial(ask, owner), TIMEOUT)
            answered.set()

    while not answered.wait(ASK_EVERY * max(len(waiting), 1)):  # ever more seldom, if they pile up
        waiting = [*filter(threading.Thread.is_alive, waiting), _start(ask_once)]
    log(logging.INFO, "The result backend answers again.")


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="chains-backend", daemon=True)
    thread.start()
    return thread


def _first_owner(owner: Any) -> Any:
    """The app, unless a task has a backend of its own."""
    return owner.app if isinstance(owner, Task) and owner.backend is owner.app.backend else owner
