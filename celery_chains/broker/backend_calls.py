"""Calls of the result backend that can be left for later. One that keeps a process waiting in vain is *silent*.

That process then makes no such call until the backend has answered a question in the background.
"""

import contextlib
import contextvars
import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from beatstore.db import forking
from beatstore.model import new_id
from beatstore.model.errors import StoreUnavailable
from celery_chains.broker import replies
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
_asking: dict[Any, threading.Timer] = {}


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
    except Exception as error:
        if not isinstance(error, TimeoutError) and time.monotonic() - began < _PROMPT:
            raise
        note_silence(owner)
        if isinstance(error, TimeoutError):
            raise Silent from None
        raise


def patience() -> float:
    """How long a task's thread may wait just now. A hard time limit must not strike a task that has returned."""
    return max(min(TIMEOUT, (time_limit_at.get() - time.monotonic()) / 4), _LEAST)


def call_here(owner: Any, work: Callable[[], T]) -> T:
    """`call` with a timeout, for a task's own thread, whose Django connection or tenant the backend may go by."""
    if replies.only_replies(owner.backend):  # which must not leave half a message on the broker's connection
        return work()
    return call(owner, partial(_interrupting, work))


def _interrupting(work: Callable[[], T]) -> T:
    try:
        return timeouts.interrupt_after(patience(), work)
    except TimeoutError:
        if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
            sys.modules["django.db"].connections.close_all()  # a statement that was broken off would fail the next
        raise


def call_aside(owner: Any, work: Callable[[], T], timeout: float) -> T:
    """`call` with a timeout that always holds, for work that any thread can do."""
    return call(owner, partial(timeouts.abandon_after, timeout, work))


def ask(owner: Any) -> None:
    """Raises unless the backend answers."""
    owner.backend.get_task_meta(new_id(), cache=False)


def is_silent(owner: Any) -> bool:
    return bool(_asking) and (asking := _asking.get(_first_owner(owner))) is not None and asking.is_alive()


def note_silence(owner: Any) -> None:
    if not is_silent(owner) and replies.backend_kind(getattr(owner, "app", owner)) != "rpc":
        log(logging.WARNING, "The result backend does not answer. Going on without it.")
        _ask_later(_first_owner(owner))


def _ask_later(owner: Any) -> None:
    """Each time in a new thread, since a backend may keep a connection for each, and never mend a broken one."""

    def ask_now() -> None:
        with contextlib.suppress(Exception), forking.no_fork(forking.BRIEFLY):
            ask(owner)
            return log(logging.INFO, "The result backend answers again.")
        _ask_later(owner)

    timer = threading.Timer(ASK_EVERY, ask_now)
    timer.name, timer.daemon = "chains-backend", True
    timer.start()
    _asking[owner] = timer


def _first_owner(owner: Any) -> Any:
    """The app, unless a task has a backend of its own."""
    app = getattr(owner, "app", owner)
    return app if app is owner or owner.backend is app.backend else owner
