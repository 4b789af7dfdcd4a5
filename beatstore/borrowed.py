"""Working inside a transaction that belongs to the caller."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from beatstore import versions
from beatstore.database import Database
from beatstore.dialects import Fault, SQLite, Values, dialect_named
from beatstore.errors import AlreadyExists, InvalidSettings
from beatstore.text import masked
from beatstore.transaction import Channel, Tx

T = TypeVar("T")


class Lender(Protocol):
    """The caller's session or connection."""

    def borrow(self) -> contextlib.AbstractContextManager[Loan]: ...

    def after_commit(self, callback: Callable[[], None]) -> None: ...

    def transaction(self) -> object | None:
        """Something that stands for the transaction in progress, if there is one."""


class Loan(Channel, Protocol):
    dialect_name: str
    #: Lasts as long as the connection underneath, and remembers which stores it was found to reach.
    memo: dict[Any, Any]

    @property
    def label(self) -> str: ...


def run(database: Database, lender: Lender, work: Callable[[Tx], T]) -> tuple[T, Tx]:
    """Do `work` in the caller's transaction. Deadlocks and the like reach the caller as its own errors."""
    with lender.borrow() as loan:
        tx = Tx(loan, database.context)
        _check_same_store(database, loan, tx)
        if tx.dialect.name == "mysql":
            tx.elsewhere = database.read
        try:
            result = work(tx)
            tx.flush()
        except Exception as error:
            if tx.dialect.fault(error.__cause__ or error) is Fault.DUPLICATE:
                raise AlreadyExists("Another transaction has just stored a trigger with the same key.") from error
            raise
        return result, tx


def _check_same_store(database: Database, loan: Loan, tx: Tx) -> None:
    if dialect_named(loan.dialect_name) is not tx.dialect:
        same = False
    elif tx.dialect.name == "sqlite":
        same = SQLite.same_file(tx.rows("PRAGMA database_list")[0][2], database.url.database or "")
        if same:
            _begin_on_sqlite(database, loan, tx)
    elif not (same := loan.memo.get(database, False)):
        wanted = database.open()
        same = bool(tx.rows(tx.dialect.table_exists("{meta}"))) and versions.identity(tx) == wanted
        loan.memo[database] = same
    if not same:
        raise InvalidSettings(
            f"This connection is to {masked(loan.label)}, but the store is {database.label}, so no scheduler "
            "would see the job. Keep the store in the application's database, or enqueue without using()."
        )


def _begin_on_sqlite(database: Database, loan: Loan, tx: Tx) -> None:
    # The caller may hold SQLite's one write lock, so no connection of ours could build the tables.
    version = versions.found_version(tx) or versions.create(tx, database.engine.dialect)
    versions.check(version, database.label)
    # A write takes that lock before we read, and makes Python's driver begin its transaction at last.
    tx.execute("UPDATE {meta} SET id = id WHERE id IS NULL")


class _SQLAlchemyLoan:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.paramstyle = connection.dialect.paramstyle
        self.dialect_name = connection.dialect.name
        self.memo = connection.info

    @property
    def label(self) -> str:
        return self.connection.engine.url.render_as_string()

    def query(self, sql: str, parameters: Sequence[Any]) -> Sequence[Any]:
        return [tuple(row) for row in self.connection.exec_driver_sql(sql, tuple(parameters))]

    def execute(self, sql: str, parameters: Values) -> int:
        return self.connection.exec_driver_sql(sql, parameters).rowcount


class ConnectionLender:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Loan]:
        if self.connection._is_autocommit_isolation():
            raise InvalidSettings(
                "This connection is in AUTOCOMMIT mode, so it has no transaction to join. "
                "Use a transactional connection, or call chains directly."
            )
        yield _SQLAlchemyLoan(self.connection)

    def after_commit(self, callback: Callable[[], None]) -> None:
        callback()  # a Connection tells of a commit only before it happens

    def transaction(self) -> object | None:
        return self.connection.get_transaction()


class SessionLender:
    def __init__(self, session: sa.orm.Session) -> None:
        self.session = session

    def borrow(self) -> contextlib.AbstractContextManager[Loan]:
        return ConnectionLender(self.session.connection()).borrow()

    def after_commit(self, callback: Callable[[], None]) -> None:
        if _Callbacks not in self.session.info:
            self.session.info[_Callbacks] = _Callbacks(self.session)
        transaction = self.session.get_nested_transaction() or self.session.get_transaction()
        self.session.info[_Callbacks].waiting.append((transaction, callback))

    def transaction(self) -> object | None:
        return self.session.get_transaction()


class _Callbacks:
    """Calls what waits on a session once its outermost transaction commits, unless a savepoint took it back."""

    def __init__(self, session: sa.orm.Session) -> None:
        self.waiting: list[tuple[Any, Callable[[], None]]] = []
        self.committed: set[Any] = set()
        sa.event.listen(session, "after_commit", self.on_commit)
        sa.event.listen(session, "after_transaction_end", self.on_end)

    def on_commit(self, session: sa.orm.Session) -> None:
        self.committed.add(session.get_nested_transaction() or session.get_transaction())

    def on_end(self, session: sa.orm.Session, ended: sa.orm.SessionTransaction) -> None:
        own = [callback for transaction, callback in self.waiting if transaction is ended]
        self.waiting = [item for item in self.waiting if item[0] is not ended]
        if ended not in self.committed:
            return
        self.committed.remove(ended)
        for callback in own:
            if ended.parent is None:
                callback()
            else:
                self.waiting.append((ended.parent, callback))


def sqlalchemy_lender(given: object) -> Lender | None:
    if isinstance(given, sa.Connection):
        return ConnectionLender(given)
    from sqlalchemy.orm import Session, scoped_session

    if isinstance(given, scoped_session):
        given = given()
    return SessionLender(given) if isinstance(given, Session) else None
