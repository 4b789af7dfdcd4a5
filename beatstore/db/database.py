"""The store's own transactions."""

from __future__ import annotations

import contextlib
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from beatstore.db import deadlines, forking, urls, versions
from beatstore.db.dialects import dialect_named
from beatstore.db.dialects.base import Fault
from beatstore.db.pool import Pool
from beatstore.db.transaction import StoreConfig, Tx
from beatstore.model.errors import ChainsError, InvalidSettings, LockBusy, StoreUnavailable
from beatstore.model.text import masked

T = TypeVar("T")

TRIES = 12


class _Retry(StoreUnavailable):
    """The transaction certainly changed nothing, and may do better a second time."""

    def __init__(self, message: str, tries: int) -> None:
        super().__init__(message)
        self.tries = tries


def check_prefix(prefix: str) -> None:
    if not re.fullmatch(r"([a-z_][a-z0-9_]{0,31})?", prefix):
        raise InvalidSettings(
            f"chains_table_prefix is {prefix!r}. Use up to 32 lower-case letters, digits and underscores, "
            "with no digit first."
        )


def pause_before_retry(tried: int) -> None:
    time.sleep(random.uniform(0, min(0.002 * 2**tried, 0.25)))


class Database:
    """One store. It opens nothing until it is used, and is safe to share between threads and across a fork.

    A throwaway SQLite store need not be `durable`.
    """

    #: Set if its transactions are those of one of Django's connections.
    django_alias: str | None = None
    #: When this process last woke its schedulers, on the monotonic clock.
    woke_at = 0.0

    def __init__(self, url: str, prefix: str = "chains_", *, durable: bool = True, **config: Any) -> None:
        check_prefix(prefix)
        self.url = urls.parse(url)
        self.label, self.file = urls.label_of(self.url), urls.file_of(self.url)
        self.config = StoreConfig(dialect_named(self.url.get_backend_name()), prefix, **config)
        self.pool = Pool(self.url, self.config.dialect, durable)
        self._identity: str | None = None

    def open(self) -> str:
        """Build the tables if there are none, check their version, and return the store's identity."""
        if self._identity is None:
            self._identity = self._retrying(versions.ensure, self.connect, self.label)
        return self._identity

    @property
    def identity(self) -> str | None:
        """None until the store has been opened."""
        return self._identity

    def migrate(self) -> str:
        """Bring the store to this release's schema, and return its version."""
        version = self.found_version()
        if version is not None and not versions.is_usable(version):
            with self.connect(atomic=False) as tx:
                versions.refuse_live_nodes(tx, self.label)
            versions.replay_migrations(self.url, self.config.prefix)
            return versions.REVISION
        self.open()
        return version or versions.REVISION

    def found_version(self) -> str | None:
        """The version of the store's tables, or None if it has none. It builds nothing."""
        return self._retrying(lambda: self._once(versions.found_version, False, None))[0]

    def check_writable(self) -> None:
        """Raise StoreUnavailable unless the store takes writes."""
        self.read(lambda tx: tx.execute("UPDATE {meta} SET id = id WHERE id IS NULL"))

    def is_read_only(self) -> bool:
        """Whether the store's address leads to a server that takes no writes. It builds nothing."""
        try:
            with forking.no_fork():
                return self.pool.open_one_more().read_only
        except (self.pool.driver.Error, InvalidSettings) as error:
            raise self.not_connected(error) from None

    def not_connected(self, error: Exception) -> ChainsError:
        """What to raise if the pool gives no connection. A URL that has worked before is not to blame."""
        if isinstance(error, InvalidSettings):
            return error if self._identity is None else StoreUnavailable(*error.args)
        return StoreUnavailable(explain(self.label, error))

    def has_room(self) -> bool:
        """Whether the server would accept one more connection."""
        began = time.monotonic()
        try:
            self.is_read_only()  # which needs a new connection
        except StoreUnavailable:
            # What silenced it has silenced the idle ones too, and a heartbeat has no time for a second deadline.
            if time.monotonic() - began > deadlines.REPLY_TIMEOUT / 2:
                self.pool.close_idle()
            return False
        return True

    def close(self) -> None:
        self.pool.close_idle()

    def run(self, work: Callable[[Tx], T], *, atomic: bool = True, lock_wait: float | None = None) -> tuple[T, Tx]:
        """Do `work` and commit. After a deadlock it is done again whole, so it must build its own rows.

        With `atomic=False` each statement commits by itself, which saves two round trips. With `lock_wait` it
        raises LockBusy after that many seconds, and not after the usual five.
        """
        if self._identity is None:
            self.open()
        return self._retrying(self._once, work, atomic, lock_wait)

    def _once(self, work: Callable[[Tx], T], atomic: bool, lock_wait: float | None) -> tuple[T, Tx]:
        with self._transaction(atomic, False, lock_wait) as tx:
            return work(tx), tx

    def read(self, work: Callable[[Tx], T]) -> T:
        """Do `work` outside a transaction, and return its result."""
        return self.run(work, atomic=False)[0]

    def _retrying(self, once: Callable[..., T], *arguments: Any) -> T:
        tried = 0
        while True:
            try:
                return once(*arguments)
            except _Retry as retry:
                tried += 1
                if tried >= retry.tries:
                    raise StoreUnavailable(*retry.args) from None
                pause_before_retry(tried)

    @contextlib.contextmanager
    def connect(self, *, atomic: bool = True, may_idle: bool = False) -> Iterator[Tx]:
        """One transaction, of which only the start is retried. With `may_idle` the server lets it stand idle."""
        with contextlib.ExitStack() as stack:
            yield self._retrying(lambda: stack.enter_context(self._transaction(atomic, may_idle, None)))

    def _transaction(
        self, atomic: bool, may_idle: bool, lock_wait: float | None
    ) -> contextlib.AbstractContextManager[Tx]:
        transaction = _Transaction(self, atomic, may_idle, lock_wait)
        return _on_sqlite(transaction) if self.config.dialect.name == "sqlite" else transaction


@contextlib.contextmanager
def _on_sqlite(transaction: _Transaction) -> Iterator[Tx]:
    with forking.no_fork(), transaction as tx:
        yield tx


class _Transaction:
    """Takes a connection from the pool, and turns the driver's errors into ours."""

    begun = committing = False

    def __init__(self, database: Database, atomic: bool, may_idle: bool, lock_wait: float | None) -> None:
        self.database, self.pool, self.dialect = database, database.pool, database.config.dialect
        self.atomic, self.may_idle, self.lock_wait = atomic, may_idle, lock_wait

    def __enter__(self) -> Tx:
        try:
            self.connection = self.pool.take()
        except (self.pool.driver.Error, InvalidSettings, TimeoutError) as error:
            raise self.database.not_connected(error) from None
        self.channel = self.connection.channel
        self.tx = Tx(self.channel, self.database.config)
        try:
            if self.atomic:
                self.channel.begin(self.connection.begin)
            if self.lock_wait is not None and (statement := self.dialect.lock_wait(self.lock_wait)):
                self.channel.defer(statement, [()])
            if self.may_idle and (statement := self.dialect.allow_idle(True)):
                self.channel.command(statement)
        except BaseException as error:
            self._roll_back(error)
            raise
        self.begun = True
        return self.tx

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            return self._roll_back(error)
        try:
            self.tx.flush(wait=not self.atomic)
            self._restore_limits()
            if self.atomic:
                self.committing = True
                self.channel.command("COMMIT")
        except BaseException as failure:
            self._roll_back(failure)
            raise
        self.connection.give_back(reusable=True)

    def _restore_limits(self) -> None:
        if self.lock_wait is not None and (statement := self.dialect.lock_wait(None)):
            self.channel.command(statement)
        if self.may_idle and (statement := self.dialect.allow_idle(False)):
            self.channel.command(statement)

    def _roll_back(self, error: BaseException) -> None:
        from_driver, alive = isinstance(error, self.pool.driver.Error), False
        fault = self.dialect.fault(error) if from_driver else Fault.OTHER
        self.channel.drop_deferred()
        try:
            # Any other error may have interrupted the driver in the middle of a reply.
            if (from_driver or isinstance(error, ChainsError)) and not self.may_idle and fault is not Fault.READ_ONLY:
                with contextlib.suppress(Exception):
                    self.channel.command("ROLLBACK" if self.atomic else "SELECT 1")
                    self._restore_limits()
                    alive = True
        finally:
            self.connection.give_back(reusable=alive)
        if from_driver:
            self._translate(error, fault, alive or (self.may_idle and self.begun))

    def _translate(self, error: BaseException, fault: Fault, alive: bool) -> None:
        driver, message = self.pool.driver, explain(self.database.label, error)
        if fault in (Fault.CONFLICT, Fault.DUPLICATE):
            raise _Retry(message, TRIES) from None
        if fault is Fault.BUSY and self.dialect.lock:  # with no row locks, it is the whole store that is held
            raise LockBusy(f"Another transaction holds a row of the store at {self.database.label}.") from None
        if fault is Fault.BUSY:
            raise StoreUnavailable(message) from None
        if fault is Fault.READ_ONLY or not alive:
            self.pool.close_idle()  # after a restart or a failover the others are no better
            in_doubt = self.committing and fault is not Fault.READ_ONLY
            raise (StoreUnavailable(message) if in_doubt else _Retry(message, 2)) from None
        if isinstance(error, driver.OperationalError | driver.InterfaceError | driver.InternalError):
            raise StoreUnavailable(message) from None


def explain(label: str, error: BaseException) -> str:
    return f"The store at {label} is unavailable: {masked(' '.join(str(error).split()))}"
