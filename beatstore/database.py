"""The store's own connections and transactions."""

from __future__ import annotations

import contextlib
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from beatstore import forking, versions
from beatstore.dialects import Fault, Values, dialect_named
from beatstore.errors import InvalidSettings, StoreUnavailable
from beatstore.text import masked
from beatstore.transaction import Context, Tx

T = TypeVar("T")

_TRIES = 12


class CursorChannel:
    """Our statements go straight to the driver: they are compiled already, and a firing is mostly statements."""

    def __init__(self, cursor: Any, paramstyle: str) -> None:
        self.cursor, self.paramstyle = cursor, paramstyle

    def command(self, sql: str) -> None:
        self.cursor.execute(sql)

    def query(self, sql: str, parameters: Sequence[Any]) -> Sequence[Any]:
        self.cursor.execute(sql, parameters)
        return self.cursor.fetchall()  # type: ignore[no-any-return]

    def execute(self, sql: str, parameters: Values) -> int:
        if len(parameters) == 1:
            self.cursor.execute(sql, parameters[0])
        else:
            self.cursor.executemany(sql, parameters)
        return int(self.cursor.rowcount)


class _Again(StoreUnavailable):
    """The transaction certainly changed nothing, and may do better a second time."""

    def __init__(self, message: str, tries: int) -> None:
        super().__init__(message)
        self.tries = tries


def _parse(url: str | sa.URL) -> sa.URL:
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = None  # the error is not passed on, since it quotes the URL
    if parsed is None or "@" in (parsed.host or ""):
        raise InvalidSettings(
            "chains_store_url is not a database URL. It looks like postgresql+psycopg://HOST/DATABASE or "
            "sqlite:///chains.sqlite3, and any @ or / in its password is written as %40 or %2F."
        )
    usual = {
        "postgres": "postgresql+psycopg",
        "postgresql": "postgresql+psycopg",
        "mysql": "mysql+pymysql",
        "mariadb": "mariadb+pymysql",
    }
    parsed = parsed.set(drivername=usual.get(parsed.drivername, parsed.drivername))
    if parsed.get_backend_name() == "sqlite":
        if parsed.database in (None, "", ":memory:") or "mode=memory" in parsed.database:
            raise InvalidSettings(
                "An in-memory SQLite store would be lost with its process. Name a file, such as "
                "sqlite:///chains.sqlite3, or use celery_chains.testing.Simulation in tests."
            )
        if "uri" not in parsed.query:
            parsed = parsed.set(database=os.path.abspath(parsed.database))
    return parsed


def build_url(driver: str, **parts: Any) -> str:
    return sa.URL.create(driver, **parts).render_as_string(hide_password=False)


class Database:
    """Opens nothing until it is used, and is safe to share between threads and across a fork.

    A throwaway SQLite store need not be `durable`.
    """

    def __init__(self, url: str, prefix: str = "chains_", *, durable: bool = True, **context: Any) -> None:
        if not re.fullmatch(r"([a-z_][a-z0-9_]{0,31})?", prefix):
            raise InvalidSettings(
                f"chains_table_prefix is {prefix!r}. Use up to 32 lower-case letters, digits and underscores."
            )
        self.url = _parse(url)
        self.label = masked(self.url.render_as_string())
        self.context = Context(dialect_named(self.url.get_backend_name()), prefix, **context)
        self.engine = self._create_engine(durable)
        self._identity: str | None = None
        #: One connection stays checked out between transactions: the pool costs as much as a short statement.
        self.spare: list[Any] = []
        forking.databases.add(self)

    def _create_engine(self, durable: bool) -> sa.Engine:
        dialect = self.context.dialect
        try:
            if self.url.get_dialect().is_async:
                raise InvalidSettings(
                    f"chains_store_url names the async driver {self.url.get_driver_name()}. Workers need a "
                    "synchronous one; async code can still enqueue through chains.run_async."
                )
            defaults = dialect.connect_args(self.url.get_driver_name())
            engine = sa.create_engine(
                self.url,
                connect_args={name: value for name, value in defaults.items() if name not in self.url.query},
                isolation_level="AUTOCOMMIT",
                pool_reset_on_return=None,
                pool_use_lifo=True,
                pool_timeout=10,
            )
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            raise InvalidSettings(
                f"The driver for {self.label} is missing ({error}). Install celery-chains with its {dialect.extra} "
                "extra, or name a driver that you have in chains_store_url."
            ) from None

        @sa.event.listens_for(engine, "connect")
        def prepare(connection: Any, record: Any) -> None:
            record.info["begin"] = dialect.prepare(connection)
            if not durable:
                connection.execute("PRAGMA synchronous = OFF")
            record.info["channel"] = dialect.pipeline(connection, record.info["begin"]) or CursorChannel(
                connection.cursor(), engine.dialect.paramstyle
            )

        return engine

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
        while connection := self._take_spare():
            connection.close()
        self.engine.dispose()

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
        dialect, driver = self.context.dialect, self.engine.dialect.loaded_dbapi
        try:
            connection = self._take_spare() or self.engine.raw_connection()
        except (driver.Error, sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise StoreUnavailable(self._explain(getattr(error, "orig", error))) from None
        channel = connection.info["channel"]
        tx, execute, committing, keep = Tx(channel, self.context), channel.command, False, False
        try:
            if atomic:
                (tx.pipeline.hold if tx.pipeline else execute)(connection.info["begin"])
            if patient and (statement := dialect.patience(True)):
                execute(statement)
            yield tx
            tx.flush(wait=not atomic)
            if patient and (statement := dialect.patience(False)):
                execute(statement)
            if atomic:
                committing = True
                execute("COMMIT")
            keep = tx.pipeline is not None
        except BaseException as error:
            ours = isinstance(error, driver.Error)
            # Anything else may have interrupted the driver in the middle of a reply.
            reusable = (ours or type(error).__module__ == "beatstore.errors") and not patient
            if tx.pipeline:
                tx.pipeline.forget()
            alive = reusable and self._roll_back(execute, atomic)
            if not alive:
                connection.invalidate()
            if ours:
                self._translate(error, alive or patient, committing)
            raise
        finally:
            if keep and not self.spare:
                self.spare.append(connection)
            else:
                connection.close()

    def _take_spare(self) -> Any:
        try:
            return self.spare.pop()
        except IndexError:
            return None

    def _roll_back(self, execute: Callable[[str], Any], atomic: bool) -> bool:
        try:
            execute("ROLLBACK" if atomic else "SELECT 1")
        except Exception:
            return False
        return True

    def _translate(self, error: BaseException, alive: bool, committing: bool) -> None:
        driver, fault = self.engine.dialect.loaded_dbapi, self.context.dialect.fault(error)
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
