"""Working inside a transaction that belongs to the caller."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from beatstore.db import first_use, versions
from beatstore.db.adapters.base import CallerConnection, TransactionAdapter
from beatstore.db.database import Database
from beatstore.db.dialects import dialect_named
from beatstore.db.savepoints import Savepoint, whole_or_nothing
from beatstore.db.transaction import Tx
from beatstore.model.errors import InvalidSettings
from beatstore.model.text import masked

T = TypeVar("T")

# No row is read, since the caller's snapshot may be older than the store.
_WHERE_ON_POSTGRESQL = (
    "SELECT current_setting('transaction_isolation'), CAST(CAST(to_regclass('{meta}') AS oid) AS bigint), "
    "CAST(current_database() AS text), CAST(EXTRACT(EPOCH FROM pg_postmaster_start_time()) * 1000000 AS bigint)"
)
_WHERE_ON_MYSQL = "SELECT DATABASE(), @@hostname, @@port"
_places: weakref.WeakKeyDictionary[Database, Sequence[Any]] = weakref.WeakKeyDictionary()


def run(database: Database, adapter: TransactionAdapter, work: Callable[[Tx], T], *, writes: bool) -> tuple[T, Tx]:
    """Do `work` in the caller's transaction. Deadlocks and the like reach the caller as its own errors."""
    with adapter.connection() as connection:
        dialect, tx = database.config.dialect, None
        if dialect_named(connection.dialect_name) is dialect:
            join = {"sqlite": _join_sqlite, "postgresql": _join_postgresql, "mysql": _join_mysql}[dialect.name]
            tx = join(database, connection, writes)
        if tx is None:
            raise another_database(connection.label, database)
        channel = tx.channel = Savepoint(tx.channel)
        return whole_or_nothing(tx, channel, work), tx


def another_database(label: str, store: Database) -> InvalidSettings:
    return InvalidSettings(
        f"This connection is to {masked(label)}, but the store is {store.label}, so no scheduler "
        "would see the job. Keep the store in the application's database, or enqueue without using()."
    )


def _own_reader(database: Database, connection: CallerConnection) -> Callable[[Callable[[Tx], Any]], Any]:
    return lambda read: connection.run_blocking(lambda: database.read(read))


def _join_postgresql(database: Database, connection: CallerConnection, writes: bool) -> Tx | None:
    tx, on_fresh_connection = Tx(connection, database.config), _own_reader(database, connection)

    def find_store() -> None:
        _places[database] = tuple(on_fresh_connection(lambda own: own.rows(_WHERE_ON_POSTGRESQL))[0][1:])

    if database not in _places:
        find_store()
    isolation, *place = tx.rows(_WHERE_ON_POSTGRESQL)[0]
    if tuple(place) != _places[database]:
        find_store()  # the server may have restarted
    if isolation in ("repeatable read", "serializable"):
        tx.on_fresh_connection = on_fresh_connection
    return tx if tuple(place) == _places[database] else None


def _join_mysql(database: Database, connection: CallerConnection, writes: bool) -> Tx | None:
    tx, on_fresh_connection = Tx(connection, database.config), _own_reader(database, connection)
    if connection.memo.get(database) is not True:
        wanted = connection.run_blocking(database.open)
        if not tx.rows(tx.dialect.table_exists("{meta}")):
            return None
        try:
            found = versions.identity(tx) or tx.value("SELECT value FROM {meta} WHERE id = 'identity' {share}")
        except Exception as error:
            if not first_use.is_too_new(error):
                raise
            if list(tx.rows(_WHERE_ON_MYSQL)) != list(on_fresh_connection(lambda own: own.rows(_WHERE_ON_MYSQL))):
                return None
            return first_use.InsertOnly(
                connection, database.config, on_fresh_connection, connection.memo.setdefault(database, set())
            )
        if found != wanted:
            return None
        connection.memo[database] = True
    tx.on_fresh_connection = on_fresh_connection  # MySQL does not tell the isolation of the transaction in progress
    return tx


def _join_sqlite(database: Database, connection: CallerConnection, writes: bool) -> Tx | None:
    tx = Tx(connection, database.config)
    file = database.file
    if not database.django_alias and (
        file is None or os.path.realpath(tx.rows("PRAGMA database_list")[0][2]) != os.path.realpath(file)
    ):
        return None
    if writes or versions.found_version(tx) is None:
        _take_write_lock(tx)
    # The caller may hold SQLite's one write lock, so no connection of ours could build the tables.
    versions.check(tx, versions.found_version(tx) or versions.create(tx), database.label)
    return Tx(connection, database.config)  # whose clock is read after the wait for the lock


def _take_write_lock(tx: Tx) -> None:
    """Take SQLite's write lock now, since it waits for it only in a transaction that has not read yet.

    A write also makes Python's driver begin the transaction that it had put off.
    """
    for statement in ("UPDATE {meta} SET id = id WHERE id IS NULL", "BEGIN IMMEDIATE"):
        try:
            tx.execute(statement)
            return
        except Exception as error:
            if "no such table" not in str(error) and "within a transaction" not in str(error):
                raise
