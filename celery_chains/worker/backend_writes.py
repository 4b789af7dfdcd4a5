"""Celery's own writes of a tracked task's state. One that fails or takes long is left to the store's notices.

Celery then goes on as if it had worked, so the task's hooks, callbacks and events stay as they are.
"""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from celery import states
from celery.backends.base import DisabledBackend
from kombu.exceptions import EncodeError

from beatstore.db import deadlines, threads
from beatstore.engine.history import Ending
from beatstore.model.text import error_text
from celery_chains.broker import backend_calls
from celery_chains.compat import apps, tasks
from celery_chains.core import packing, timeouts
from celery_chains.core.events import log, only_logging

#: Seconds that a worker's main process waits. It neither takes messages nor ends overdue tasks meanwhile.
MAIN_TIMEOUT = 1.0


class Write(NamedTuple):
    run: Callable[[], object]
    state: str
    value: Any
    traceback: str | None
    #: Whether a canvas of Celery's own depends on it. The store cannot make up for what Celery writes next.
    is_needed: bool


class Writes:
    """Those of one delivery, from a worker's main process. A state that `is_void` is not written."""

    #: Whether the backend lacks the last of them.
    missed = False

    def __init__(self, task: Any, id: str, is_void: Callable[[str], bool]) -> None:
        self.task, self.id, self._is_void = task, id, is_void

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        with contextlib.suppress(Exception):  # a backend that cannot be built is for Celery to report
            if not isinstance(backend := self.task.backend, DisabledBackend):
                apps.intercept(backend, "store_result", _on_store)
                apps.skip_result_subscription(backend, _is_celerys_own_call)  # nobody waits for its callbacks
        outer = _current.set(self)
        try:
            yield
        finally:
            _current.reset(outer)

    def write(self, write: Write) -> None:
        try:
            if not self._is_void(write.state):
                self._try(write)
            self.missed = False
        except EncodeError:  # the value is to blame, and Celery fails the task
            raise
        except Exception as error:
            self.missed = True
            if write.is_needed:
                raise
            if not isinstance(error, backend_calls.Silent):  # which has been logged once
                about = f"{self.task.name}[{self.id}]"
                log(logging.WARNING, f"The result backend missed a state of {about}: {error_text(error)}")

    def _try(self, write: Write) -> object:
        return write.run() if write.is_needed else backend_calls.call_aside(self.task, write.run, MAIN_TIMEOUT)


class AttemptWrites(Writes):
    """Those from the thread that runs the task. `on_stuck` gets a last state whose write cannot be broken off."""

    def __init__(self, task: Any, id: str, is_void: Callable[[str], bool], on_stuck: Callable[[Write], None]) -> None:
        super().__init__(task, id, is_void)
        self._on_stuck = on_stuck
        self._lock, self._under_way = threading.Lock(), list[Write]()

    def _try(self, write: Write) -> object:
        if not timeouts.is_green():  # no other thread may use a greenlet's store
            self._under_way.append(write)
            deadlines.watch(self, backend_calls.patience() + 1, lambda _: threads.start(self._end_without_it))
        try:
            return write.run() if write.is_needed else backend_calls.call_here(self.task, write.run)
        finally:
            deadlines.stop(self)
            with self._lock:
                self._under_way.clear()

    def _end_without_it(self) -> None:
        with self._lock, only_logging(f"{self.task.name}[{self.id}] waits for the result backend, and is not ended"):
            for write in self._under_way:
                self.missed = True
                backend_calls.note_silence(self.task)
                if write.state != states.STARTED:
                    self._on_stuck(write)

    def add_to(self, ending: Ending, value: Any) -> None:
        """Have the store tell the backend of the ending, if it was missed. `value` is what the task returned."""
        if self.missed:
            ending.in_doubt = True
            if ending.result or ending.result_error:
                with only_logging(f"The result of {self.task.name} cannot be kept for the result backend"):
                    ending.missed_result = packing.pack_result(self.task.backend, value, ending.result)


_current: contextvars.ContextVar[Writes | None] = contextvars.ContextVar("celery_chains.writes", default=None)


def _is_celerys_own_call() -> bool:
    return (writes := _current.get()) is not None and tasks.is_celerys_own_call(writes.task.backend)


def _on_store(usual: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A task's own `update_state` passes, since the store could not make up for it."""
    run, writes = partial(usual, *args, **options), _current.get()
    if not (writes and args[:1] == (writes.id,) and _is_celerys_own_call()):
        return run()
    (_, value, state, *_), request = args, options.get("request")
    is_needed = bool(request and (request.chord or (request.chain and state in states.PROPAGATE_STATES)))
    return writes.write(Write(run, state, value, options.get("traceback"), is_needed))
