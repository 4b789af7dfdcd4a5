"""What the store asks of a database, with the answers that most of them share."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from beatstore.db.channel import Channel, CursorChannel, Values

LOCK_WAIT = 5  # seconds
# A node that is frozen in the middle of a transaction loses its locks after this many seconds.
IDLE_IN_TRANSACTION = 8
CONNECT_TIMEOUT = 5


class Write(NamedTuple):
    """Rows to delete, update or insert. For an update the first column is the id."""

    verb: str
    table: str
    columns: tuple[str, ...]
    values: Values


class Fault(enum.Enum):
    """What a driver's error means to the store."""

    CONFLICT = enum.auto()  # lost a race with another transaction; doing it all again will do
    DUPLICATE = enum.auto()
    BUSY = enum.auto()  # waited too long for a lock
    READ_ONLY = enum.auto()  # a standby, or a primary that has been demoted
    OTHER = enum.auto()


class Dialect:
    """One database's SQL and errors. The statements made here mark their parameters with `?`."""

    name: ClassVar[str]
    extra: ClassVar[str]  # of our package, which installs the driver
    drivers: ClassVar[tuple[str, ...]]  # those that the store works with; the extra installs the first
    clock: ClassVar[str | None]  # the time in microseconds; None if this host's clock is the database's
    given_time = ":now"  # stands in for `clock`
    lock = "FOR UPDATE"
    lock_free = "FOR UPDATE SKIP LOCKED"
    share: ClassVar[str]
    begin: ClassVar[str]
    #: Whether the driver gives up by itself on a server that does not answer.
    times_out = True
    #: Whether an UPDATE can return its rows.
    returning = True
    #: Whether one statement can change several tables.
    writable_cte = False
    #: Whether a REPEATABLE READ transaction notices that another one changed a row, but not that it locked it.
    locks_go_unnoticed = False
    #: Whether it has LISTEN and NOTIFY.
    notifies = False
    #: Whether a serial number is handed out again once the newest rows are deleted.
    reuses_serials = False

    def connect_args(self, driver: str) -> dict[str, Any]:
        raise NotImplementedError

    def blames_url(self, error: BaseException) -> bool:
        """Whether the driver could not connect because of one of the URL's options."""
        return False

    def skipped_tls(self, connection: Any, options: Mapping[str, Any]) -> bool:
        """Whether the driver connected without the TLS that the URL's options ask for."""
        return False

    def prepare(self, connection: Any) -> str:
        """Set up a new connection of our own, and return the statement that begins its transactions."""
        raise NotImplementedError

    def channel(self, connection: Any, begin: str, paramstyle: str) -> Channel:
        """The channel for a connection that `prepare` has set up."""
        return CursorChannel(connection.cursor(), paramstyle)

    def allow_idle(self, on: bool) -> str | None:
        """The statement that lets a transaction stand idle while users' code runs inside it, or ends that."""
        return None

    def lock_wait(self, seconds: float | None) -> str | None:
        """The statement that shortens a transaction's waits for row locks or, given None, ends that."""
        return None

    def is_read_only(self, connection: Any) -> bool:
        return False

    def fault(self, error: BaseException) -> Fault:
        raise NotImplementedError

    def member(self, parameter: str) -> str:
        """The condition "is in this list parameter"."""
        raise NotImplementedError

    def members(self, values: Sequence[Any]) -> Any:
        """The values as the parameter of `member`."""
        raise NotImplementedError

    def using(self, index: str) -> str:
        """The hint, after a table's name, to read it by this index."""
        return ""

    def once(self, expression: str) -> str:
        """The expression, spelled so that a clock in it is read once and can bound an index scan."""
        return expression

    def newest_with(self, column: str, parameter: str) -> tuple[str, str]:
        """The condition "column equals parameter" and the order "newest first", spelled for the column's index."""
        return f"t.{column} = :{parameter}", "t.seq DESC"

    def beyond_key(self) -> str:
        """The condition "after the key (:grp, :name)", spelled so that an index serves it."""
        return "(t.grp, t.name) > (:grp, :name)"

    def upsert(self, key: str, changes: str) -> str:
        return f"ON CONFLICT ({key}) DO UPDATE SET {changes}"

    def table_exists(self, table: str) -> str:
        raise NotImplementedError

    def statements(self, writes: Sequence[Write]) -> Iterator[tuple[str, Values]]:
        """Each statement with one set of parameters, or with several for `executemany`."""
        for write in writes:
            if write.verb == "insert":
                marks = ", ".join("?" * len(write.columns))
                yield f"INSERT INTO {write.table} ({', '.join(write.columns)}) VALUES ({marks})", write.values
            elif write.verb == "update":
                yield self._update(write)
            else:
                yield self._delete(write)

    def _update(self, write: Write) -> tuple[str, Values]:
        changes = ", ".join(f"{column} = ?" for column in write.columns[1:])
        return f"UPDATE {write.table} SET {changes} WHERE id = ?", [(*row[1:], row[0]) for row in write.values]

    def _delete(self, write: Write) -> tuple[str, Values]:
        return f"DELETE FROM {write.table} WHERE id = ?", write.values
