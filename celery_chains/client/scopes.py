"""The transaction that a client's calls run in: one of their own each, an open one, or the caller's."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from celery.utils.imports import symbol_by_name

from beatstore.db import caller_transaction, waking
from beatstore.db.adapters.base import TransactionAdapter
from beatstore.db.channel import Channel
from beatstore.db.savepoints import Savepoint, whole_or_nothing
from beatstore.db.transaction import Tx
from beatstore.engine import polling
from beatstore.model.errors import ChainsError, InvalidTrigger, NotFound, StoreUnavailable
from beatstore.model.events import Event, EventKind
from celery_chains.broker import final_states
from celery_chains.core.events import announce
from celery_chains.core.runtime import Runtime

T = TypeVar("T")


def _after_commit(runtime: Runtime, events: list[Event], may_block: bool = True) -> None:
    if any(event.kind == EventKind.DUE for event in events) and waking.is_worth_it(runtime.database):
        if may_block:
            waking.wake(runtime.database)
        else:
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=waking.wake, args=[runtime.database], name="chains-wake", daemon=True).start()
    announce(runtime, Scope(runtime), events)
    if runs := [event.row for event in events if event.kind == EventKind.REVIEW_ASKED]:
        with contextlib.suppress(StoreUnavailable):  # any node would do it a little later
            Scope(runtime).run(lambda tx: polling.see_to_runs(tx, runs))
    final_states.show_for_client(runtime, events)
    _run_if_eager(runtime)


def _run_if_eager(runtime: Runtime) -> None:
    if runtime.app.conf.task_always_eager:
        symbol_by_name("celery_chains.testing.eager:run_due_jobs")(runtime)


def never_ends(what: object) -> NotFound:
    return NotFound(
        f"{what} is not in the store, so the wait might never end: it is not yet committed, was "
        "rolled back, or has been pruned from history."
    )


class Scope:
    """Runs each call in a transaction of its own."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def __deepcopy__(self, _: object) -> Scope:
        return self  # Django copies what a test class keeps, such as a Job

    def run(self, work: Callable[[Tx], T]) -> T:
        result, tx = self.runtime.database.run(work)
        _after_commit(self.runtime, tx.events)
        return result

    def read(self, work: Callable[[Tx], T]) -> T:
        return self.runtime.database.read(work)

    @property
    def app(self) -> Any:
        return self.runtime.app

    def wait(
        self,
        what: object,
        look: Callable[[Tx], T | None],
        exists: Callable[[Tx], bool],
        timeout: float | timedelta | None,
    ) -> T:
        """Wait until `look` finds something among what is committed."""
        runtime, pause = self.runtime, 0.002
        left = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        left = math.inf if left is None else left
        if not isinstance(left, int | float) or math.isnan(left):
            raise InvalidTrigger(f"timeout: give a timedelta, a number of seconds or None, not {timeout!r:.60}.")
        while True:
            began = time.monotonic()
            _run_if_eager(runtime)
            if (found := self._committed(look)) is not None:
                return found
            if timeout is None and not self._committed(exists):
                raise never_ends(what)
            if left <= 0:
                raise TimeoutError(f"{what} has no outcome yet. Is it committed, and are beat and a worker running?")
            if runtime.pass_time:
                left -= runtime.pass_time(left)
            else:
                time.sleep(min(pause, left))
                pause, left = min(pause * 1.5, 0.1), left - (time.monotonic() - began)

    def _committed(self, work: Callable[[Tx], T]) -> T:
        return self.runtime.database.read(work)

    def while_it_lasts(self) -> Scope:
        """For a handle: this scope while its present transaction lasts, and then one transaction a call."""
        return Scope(self.runtime) if self.transaction() is None else _WhileItLasts(self)

    def transaction(self) -> object | None:
        """Something that stands for the transaction that calls would now join."""
        return None

    @contextlib.contextmanager
    def open(self) -> Iterator[Scope]:
        self.runtime.database.open()
        try:
            with self.runtime.database.connect(may_idle=True) as tx:
                scope = _Open(self.runtime, tx)
                try:
                    yield scope
                except Exception as error:
                    if error is scope.failure:
                        raise
                    raise _FromTheBlock(error) from None
                finally:
                    scope.tx = None
                if scope.failure:
                    raise scope.failure
        except _FromTheBlock as carrier:
            own = carrier.args[0]
        else:
            _after_commit(self.runtime, scope.events)
            return
        raise own


class _WhileItLasts(Scope):
    def __init__(self, made_by: Scope) -> None:
        super().__init__(made_by.runtime)
        self._made_by, self._made_in = made_by, made_by.transaction()

    def _now(self) -> Scope:
        # Joining a later transaction of the same session could lose work that nobody knows to commit.
        return self._made_by if self._made_in is self._made_by.transaction() else Scope(self.runtime)

    def run(self, work: Callable[[Tx], T]) -> T:
        return self._now().run(work)

    def read(self, work: Callable[[Tx], T]) -> T:
        return self._now().read(work)

    def while_it_lasts(self) -> Scope:
        return self


class _FromTheBlock(Exception):
    """Carries the caller's own error through the rollback, where a driver's would be taken for the store's."""


class _Open(Scope):
    """Runs every call in one transaction of ours, for `Chains.transaction`."""

    def __init__(self, runtime: Runtime, tx: Tx) -> None:
        super().__init__(runtime)
        self.tx: Tx | None = tx
        self.events: list[Event] = []
        #: After an error of the database the transaction may be gone, even if the caller catches it.
        self.failure: Exception | None = None
        self._depth = 0

    def run(self, work: Callable[[Tx], T]) -> T:

        channel = Savepoint(self._channel())
        tx = Tx(channel, self.runtime.database.config)
        try:
            result = whole_or_nothing(tx, channel, work)
        except self.runtime.database.pool.driver.Error as error:
            self.failure = error
            raise
        self.events += tx.events
        return result

    def _channel(self) -> Channel:
        if self.tx is None:
            raise ChainsError("This transaction has ended. Use it only inside its `with` block.")
        if self.failure:
            raise self.failure
        return self.tx.channel

    def read(self, work: Callable[[Tx], T]) -> T:
        return self.run(work)

    def transaction(self) -> object | None:
        return self.tx

    @contextlib.contextmanager
    def open(self) -> Iterator[Scope]:
        self._depth += 1
        savepoint, earlier = Savepoint(self._channel(), f"chains_block_{self._depth}"), len(self.events)
        savepoint.take()
        try:
            yield self
        except BaseException:
            del self.events[earlier:]
            if not self.failure:
                savepoint.end(keep=False)
            raise
        if not self.failure:
            savepoint.end(keep=True)


class CallerScope(Scope):
    """Runs every call in the caller's transaction, for `Chains.using`."""

    def __init__(self, runtime: Runtime, adapter: TransactionAdapter) -> None:
        super().__init__(runtime)
        self.adapter = adapter

    def run(self, work: Callable[[Tx], T]) -> T:
        return self._join(work, writes=True)

    def read(self, work: Callable[[Tx], T]) -> T:
        return self._join(work, writes=False)

    def _join(self, work: Callable[[Tx], T], writes: bool) -> T:
        result, tx = self._in_transaction(work, writes)
        if (events := tx.events) or (writes and self.runtime.app.conf.task_always_eager):
            # Another connection than the caller's may be slow to come, and the caller may be an event loop.
            is_callers = bool(self.runtime.database.django_alias)
            self.adapter.after_commit(lambda: _after_commit(self.runtime, events, may_block=is_callers))
        return result

    def _in_transaction(self, work: Callable[[Tx], T], writes: bool) -> tuple[T, Tx]:
        return caller_transaction.run(self.runtime.database, self.adapter, work, writes=writes)

    def transaction(self) -> object | None:
        return self.adapter.transaction()

    @contextlib.contextmanager
    def open(self) -> Iterator[Scope]:
        self.run(lambda tx: None)  # on SQLite a savepoint that came before the first write would commit by itself
        with self.adapter.nested():
            yield self
