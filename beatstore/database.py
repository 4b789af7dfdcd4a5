"""The store's own transactions."""

from __future__ import annotations

import contextlib
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from beatstore import forking, versions
from beatstore.addresses import address_of
from beatstore.dialects import Fault
from beatstore.errors import InvalidSettings, StoreUnavailable
from beatstore.pool import Pool
from beatstore.text import masked
from beatstore.transaction import Context, Tx

T = TypeVar("T")

_TRIES = 12


class _Again(StoreUnavailable):
    """The transaction certainly changed nothing, and may do better a second time."""

    def __init__(self, message: str, tries: int) -> None:
        super().__init__(message)
        self.tries = tries


class Database:
    """Opens nothing until it is used, and is safe to share between threads and across a fork.

    A throwaway SQLite store need not be `durable`.
    """

    def __init__(self, url: str, prefix: str = "chains_", *, durable: bool = True, **context: Any) -> None:
        if not re.fullmatch(r"([a-z_][a-z0-9_]{0,31})?", prefix):
            raise InvalidSettings(
                f"chains_table_prefix is {prefix!r}. Use up to 32 lower-case letters, digits and underscores."
            )
        self.address = address = address_of(url)
        self.label, self.context = address.label, Context(address.dialect, prefix, **context)
        self.pool = Pool(address, durable)
        self._identity: str | None = None
        forking.databases.add(self)

    def open(self) -> str:
        """Build the tables if there are none, check their version, and return the store's identity."""
        if self._identity is None:
            self._identity = self._retrying(lambda: versions.ensure(self))
        return self._identity

    @property
    def identity(self) -> str | None:
        """None until the store has been opened."""
        return self._identity

    def close(self) -> None:
        self.pool.drop_idle()

    def run(self, work: Callable[[Tx], T], *, atomic: bool = True) -> tuple[T, Tx]:
        """Do `work` and commit. After a deadlock it is done again whole, so it must build its own rows.

        With `atomic=False` each statement commits by itself, which saves two round trips.
        """
        self.open()

        def once() -> tuple[T, Tx]:
            with self.connect(atomic=atomic) as tx:
                return work(tx), tx

        return self._retrying(once)

    def read(self, work: Callable[[Tx], T]) -> T:
        return self.run(work, atomic=False)[0]

    def _retrying(self, once: Callable[[], T]) -> T:
        tried = 0
        while True:
            try:
                return once()
            except _Again as again:
                tried += 1
                if tried >= again.tries:
                    raise StoreUnavailable(*again.args) from None
                time.sleep(random.uniform(0, min(0.002 * 2**tried, 0.25)))

    def connect(self, *, atomic: bool = True, patient: bool = False) -> contextlib.AbstractContextManager[Tx]:
        """One transaction, not retried. A `patient` one may stand idle while the caller's code runs."""
        return (self._on_sqlite if self.context.dialect.name == "sqlite" else self._transaction)(atomic, patient)

    @contextlib.contextmanager
    def _on_sqlite(self, atomic: bool, patient: bool) -> Iterator[Tx]:
        with forking.sqlite_in_use(), self._transaction(atomic, patient) as tx:
            yield tx

    @contextlib.contextmanager
    def _transaction(self, atomic: bool, patient: bool) -> Iterator[Tx]:
        dialect, driver, pool = self.context.dialect, self.address.driver, self.pool
        try:
            connection = pool.take()
        except (driver.Error, TimeoutError) as error:
            raise StoreUnavailable(self._explain(error)) from None
        tx, execute, committing = Tx(connection.channel, self.context), connection.channel.command, False
        try:
            if atomic:
                (tx.pipeline.hold if tx.pipeline else execute)(connection.begin)
            if patient and (statement := dialect.patience(True)):
                execute(statement)
            yield tx
            tx.flush(wait=not atomic)
            if patient and (statement := dialect.patience(False)):
                execute(statement)
            if atomic:
                committing = True
                execute("COMMIT")
        except BaseException as error:
            ours = isinstance(error, driver.Error)
            # Anything else may have interrupted the driver in the middle of a reply.
            reusable = (ours or type(error).__module__ == "beatstore.errors") and not patient
            if tx.pipeline:
                tx.pipeline.forget()
            alive = False
            try:
                alive = reusable and self._roll_back(execute, atomic)
            finally:
                (pool.give if alive else pool.drop)(connection)
            if ours:
                self._translate(error, alive or patient, committing)
            raise
        pool.give(connection)

    def _roll_back(self, execute: Callable[[str], Any], atomic: bool) -> bool:
        try:
            execute("ROLLBACK" if atomic else "SELECT 1")
        except Exception:
            return False
        return True

    def _translate(self, error: BaseException, alive: bool, committing: bool) -> None:
        driver, fault = self.address.driver, self.context.dialect.fault(error)
        message = self._explain(error)
        if fault in (Fault.CONFLICT, Fault.DUPLICATE):
            raise _Again(message, _TRIES) from None
        if fault is Fault.BUSY:
            raise StoreUnavailable(message) from None
        if not alive:
            self.close()  # after a restart of the server the idle connections are dead too
            raise (StoreUnavailable(message) if committing else _Again(message, 2)) from None
        if isinstance(error, driver.OperationalError | driver.InterfaceError | driver.InternalError):
            raise StoreUnavailable(message) from None

    def _explain(self, error: BaseException) -> str:
        return f"The store at {self.label} is unavailable: {masked(' '.join(str(error).split()))}"
