"""Celery's own writes of a tracked task's state. One that fails or takes long is left to the store's notices.

Celery then goes on as if it had worked, so the task's hooks, callbacks and events stay as they are.
"""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

from celery import current_task, states
from celery.app.task import Context as Request
from celery.backends.base import DisabledBackend
from kombu.exceptions import EncodeError

from beatstore.engine.history import Ending
from beatstore.model.text import error_text
from celery_chains.broker import backend_calls
from celery_chains.compat import apps, tasks
from celery_chains.core import packing, timeouts
from celery_chains.core.events import log, only_logging
from celery_chains.worker import deaths

#: Seconds that a worker's main process waits. It neither takes messages nor ends overdue tasks meanwhile.
MAIN_TIMEOUT = 1.0
_OVERDUE = 1.5  # times its timeout, after which a write is taken to be past breaking off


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
            self._intercept(self.task.backend)
        outer = _current.set(self)
        try:
            yield
        finally:
            _current.reset(outer)

    def _intercept(self, backend: Any) -> None:
        if not isinstance(backend, DisabledBackend):
            apps.intercept(backend, "store_result", _on_store)
            apps.skip_result_subscription(backend, _is_celerys_own_call)  # nobody waits for its callbacks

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


class UntoldWrites(Writes):
    """Those for a failure that something else tells the task's errbacks and its canvas of."""

    def _intercept(self, backend: Any) -> None:
        apps.intercept(backend, "mark_as_failure", _on_untold)
        super()._intercept(backend)


class Writer(Protocol):
    """The attempt whose writes these are."""

    def is_void(self, state: str) -> bool: ...

    def needs_no_backend(self, value: Any) -> bool:
        """Whether the store could make up for all that Celery tells the backend of this result."""

    def on_marked(self, state: str, value: Any, traceback: str | None) -> None:
        """The task's ending is known and can be made up for, and Celery has yet to call its hooks."""

    def on_stuck_write(self, write: Write) -> None:
        """Called in another thread, for a last state whose write cannot be broken off."""

    def on_late_write(self) -> None:
        """Called in another thread, when a write that was left to itself has ended."""


class AttemptWrites(Writes):
    """Those from the thread that runs the task."""

    #: Whether Celery is in the middle of failing the task.
    needs_errbacks = False

    def __init__(self, task: Any, id: str, attempt: Writer, hears_marks: bool) -> None:
        super().__init__(task, id, attempt.is_void)
        self._attempt, self._hears_marks = attempt, hears_marks

    def _intercept(self, backend: Any) -> None:
        if self._hears_marks:
            apps.intercept(backend, "mark_as_done", _on_done)
            apps.intercept(backend, "mark_as_failure", _on_failure)
        super()._intercept(backend)

    def _try(self, write: Write) -> object:
        left = False

        def run() -> object:
            try:
                return write.run()
            finally:
                if left:
                    contextvars.Context().run(self._attempt.on_late_write)  # the task and its time limit are over

        try:
            with timeouts.watchdog(backend_calls.task_timeout() * _OVERDUE, partial(self._go_on_without, write)):
                return run() if write.is_needed else backend_calls.call_for_task(self.task, run, write.value)
        finally:
            left = True

    def _go_on_without(self, write: Write) -> None:
        self.missed, self.needs_errbacks = True, write.state == states.FAILURE
        with only_logging(f"{self.task.name}[{self.id}] waits for the result backend, and is not ended"):
            if not timeouts.is_green():  # where it would start a greenlet, which this thread never runs
                backend_calls.note_silence(self.task)
            if write.state != states.STARTED:
                self._attempt.on_stuck_write(write)

    def mark(self, run: Callable[[], object], state: str, value: Any, traceback: str | None = None) -> None:
        """Have Celery mark the task as done or failed, which it does whether or not it keeps results."""
        if state == states.SUCCESS and self._attempt.needs_no_backend(value):
            self._attempt.on_marked(state, value, None)  # first, or the backend could have a success that is `lost`
            run()
            return
        if state == states.FAILURE:
            self.needs_errbacks = True
            self._attempt.on_marked(state, value, traceback)  # an errback may run here, and die
        run()
        self.needs_errbacks = False
        self._attempt.on_marked(state, value, traceback)

    def add_to(self, ending: Ending, value: Any) -> None:
        """Have the store tell the backend of the ending, if it was missed. `value` is what the task returned."""
        if self.missed:
            ending.in_doubt = True
            if ending.result or ending.result_error:
                with only_logging(f"The result of {self.task.name} cannot be kept for the result backend"):
                    ending.missed_result = packing.pack_result(self.task.backend, value, ending.result)


_current: contextvars.ContextVar[Writes | None] = contextvars.ContextVar("celery_chains.writes", default=None)


def _is_celerys_own_call() -> bool:
    """Not for a task that this one calls by `apply`, which may even have its id."""
    is_inner_call = bool(current_task and current_task.request.is_eager)
    return (
        (writes := _current.get()) is not None and not is_inner_call and tasks.is_celerys_own_call(writes.task.backend)
    )


def _on_store(usual: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A task's own `update_state` passes, since the store could not make up for it."""
    run, writes = partial(usual, *args, **options), _current.get()
    if not (writes and args[:1] == (writes.id,) and _is_celerys_own_call()):
        return run()
    (_, value, state, *_), request = args, options.get("request")
    is_needed = bool(request and (request.chord or (request.chain and state in states.PROPAGATE_STATES)))
    return writes.write(Write(run, state, value, options.get("traceback"), is_needed))


def _on_untold(usual: Callable[..., Any], *args: Any, **options: Any) -> None:
    if isinstance(_current.get(), UntoldWrites) and options.get("request") and _is_celerys_own_call():
        options["request"] = Request(vars(options["request"]) | dict.fromkeys(deaths.TOLD))
    usual(*args, **options)


def _on_marked(state: str, usual: Callable[..., Any], *args: Any, **options: Any) -> None:
    run, writes = partial(usual, *args, **options), _current.get()
    if isinstance(writes, AttemptWrites) and args[:1] == (writes.id,) and _is_celerys_own_call():
        writes.mark(run, state, *args[1 : 3 if state == states.FAILURE else 2])
    else:
        run()


_on_done, _on_failure = partial(_on_marked, states.SUCCESS), partial(_on_marked, states.FAILURE)
