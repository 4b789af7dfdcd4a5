"""One unit of work on a connection that it is given. It never commits, rolls back or retries."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from beatstore.db.channel import Channel, Values
from beatstore.db.dialects.base import IDLE_IN_TRANSACTION, Dialect, Write
from beatstore.db.sql import compile_sql, plain_values, shape, with_marks
from beatstore.model import micros
from beatstore.model.events import Event, EventKind
from beatstore.model.rows import FiringRow, Row

R = TypeVar("R", bound=Row)
T = TypeVar("T")

# MariaDB turns a longer list into a subquery, which no index hint reaches.
CHUNK = 900
_STATEMENT_WEIGHT = 2_000_000
_LONGEST_IDLE = IDLE_IN_TRANSACTION / 4
_BY_ID = "WHERE t.id = :id"


@dataclass
class StoreConfig:
    """What every transaction on one store shares."""

    dialect: Dialect
    prefix: str
    misfire_threshold: int = micros(timedelta(seconds=60))
    clock: Callable[[], int] | None = None  # replaces the database's clock

    def local_time(self) -> int:
        return self.clock() if self.clock else time.time_ns() // 1000


class Tx:
    """Runs statements, and holds back changed rows so that they are written together.

    Rows given to `add`, `save` and `remove` are written before the next statement that names their table,
    or at `flush`. A row that was locked is the same object whenever it is read again.

    Locks are taken in this order: node, unique key, trigger, its firing, the triggers that wait for it, batch, run,
    event, exclusive name, limit. Ending a canvas or a run, and handing on a name, go against it; such a rare deadlock
    is retried.
    """

    #: Says whether this process can publish a firing after the commit. Those that it will are put in `outgoing`.
    can_send: Callable[[FiringRow], bool] | None = None
    #: Runs a read on another connection. Set where this one's plain reads may come from an old snapshot.
    on_fresh_connection: Callable[[Callable[[Tx], Any]], Any] | None = None
    _now: int | None = None
    _has_due = False
    #: Whether `pause_all` is in force, once that is known.
    all_paused: bool | None = None

    def __init__(self, channel: Channel, config: StoreConfig) -> None:
        self.channel, self.config, self.dialect = channel, config, config.dialect
        self.events: list[Event] = []
        self.outgoing: list[FiringRow] = []
        self.apps_with_nodes: dict[str, bool] = {}  # by name: does it have nodes?
        self.shared: dict[tuple[str, str], str] = {}  # by run and text: the reference to it
        self.calendars: dict[str, str | None] = {}
        self._own_clock = config.clock is not None or self.dialect.clock is None
        self._keep_alive_at = time.monotonic() + _LONGEST_IDLE
        self._known: dict[tuple[str, str], tuple[Row, tuple[Any, ...]]] = {}
        self._changes: dict[str, dict[Row, str]] = {}

    @property
    def now(self) -> int:
        """The database's clock, read once."""
        if self._now is None:
            self._now = self.config.local_time() if self._own_clock else int(self.value("SELECT {now}"))
        return self._now

    def read_clock(self) -> None:
        """Bring `now` up to date, after a wait for a lock."""
        self._now = None

    def emit(self, kind: EventKind, row: Any) -> None:
        self.events.append(Event(kind, row))

    def leave_due(self, at: int | None) -> None:
        """Note that something is left for a scheduler at that instant. If it is now, one is woken after the commit."""
        if not self._has_due and at is not None and at <= self.now:
            self._has_due = True
            self.emit(EventKind.DUE, None)

    def latest(self, read: Callable[[Tx], T]) -> T:
        """Read what is committed now, taking no locks."""
        return read(self) if self.on_fresh_connection is None else self.on_fresh_connection(read)

    def own_and_latest(self, read: Callable[[Tx], list[T]]) -> list[T]:
        """Read what this transaction sees, its own writes included, and what others have committed since."""
        return read(self) if self.on_fresh_connection is None else read(self) + self.on_fresh_connection(read)

    @property
    def past_snapshot(self) -> str:
        """The `lock` for a read that must see what is committed now, and needs a lock for no other reason."""
        return "lock" if self.on_fresh_connection else ""

    @property
    def unwritten(self) -> list[tuple[Row, str]]:
        """The rows that are held back, each with "insert", "update" or "delete"."""
        return [change for table in self._changes.values() for change in table.items()]

    def _bind(self, sql: str, given: dict[str, Any]) -> tuple[str, tuple[Any, ...]]:
        self._keep_alive_at = time.monotonic() + _LONGEST_IDLE
        compiled = compile_sql(sql, self.dialect, self.config.prefix, self.channel.paramstyle, self._own_clock)
        if self._changes and not compiled.tables.isdisjoint(self._changes):
            self.flush(compiled.tables, wait=False)
        if self._own_clock:
            given.setdefault("now", self.now)
        for name in compiled.lists:
            given[name] = self.dialect.members(given[name])
        return compiled.text, plain_values(compiled.values(given))

    def rows(self, sql: str, /, **parameters: Any) -> Sequence[Any]:
        return self.channel.query(*self._bind(sql, parameters))

    def column(self, sql: str, /, **parameters: Any) -> list[Any]:
        return [row[0] for row in self.rows(sql, **parameters)]

    def value(self, sql: str, /, **parameters: Any) -> Any:
        rows = self.rows(sql, **parameters)
        return rows[0][0] if rows else None

    def execute(self, sql: str, /, **parameters: Any) -> int:
        text, values = self._bind(sql, parameters)
        return self.channel.execute(text, [values])

    def select(self, kind: type[R], rest: str, /, lock: str = "", index: str = "", **parameters: Any) -> list[R]:
        """Rows of `kind`, whose table is `t` in `rest`. Only rows read with a `lock` may be saved."""
        return self._made(kind, self.rows(_select(kind, rest, lock, index, self.dialect), **parameters), lock)

    def lock_each(self, *wanted: tuple[type[Row], str, str, str]) -> list[list[Any]]:
        """Lock rows in this order, in one round trip if possible. Each is a kind, column, value and condition."""
        statements = [
            self._bind(_select(kind, f"WHERE t.{column} = :one {also}", "lock", column, self.dialect), {"one": value})
            for kind, column, value, also in wanted
        ]
        found = zip(wanted, self.channel.query_each(statements), strict=True)
        return [self._made(each[0], values, "lock") for each, values in found]

    def _made(self, kind: type[R], found: Sequence[Any], lock: str) -> list[R]:
        if found and self._now is None:
            self._now = found[0][-1]
        *_, id_at, build = shape(kind)
        if not lock:
            return [build(values[:-1]) for values in found]
        rows: list[Any] = []
        for values in found:
            self.keep_alive()
            key = (kind.TABLE, values[id_at])
            if (known := self._known.get(key)) is None:
                known = self._known[key] = (build(values[:-1]), values)
            rows.append(known[0])
        return rows

    def find(self, kind: type[R], column: str, values: Iterable[Any], lock: str = "", also: str = "") -> list[R]:
        """Rows of `kind` whose indexed `column` holds one of the values."""
        wanted = sorted(set(values))
        if len(wanted) == 1:
            return self.select(kind, f"WHERE t.{column} = :one {also}", lock, column, one=wanted[0])
        rest = f"WHERE t.{column} IN :many {also}"
        return [row for some in chunks(wanted) for row in self.select(kind, rest, lock, column, many=some)]

    def get(self, kind: type[R], id: str, lock: str = "") -> R | None:
        rows = self.select(kind, _BY_ID, lock, id=id)
        return rows[0] if rows else None

    def lock_or_add(self, blanks: Iterable[R]) -> dict[str, R]:
        """Lock the rows that have these ids, adding those that are missing. It waits for whoever is adding one."""
        rows: dict[str, R] = {}
        for some in chunks([row for _, row in sorted({row.id: row for row in blanks}.items())]):
            kind = type(some[0])
            table, (columns, values_of, *_) = self.config.prefix + kind.TABLE, shape(kind)
            add = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))}) "
            add = with_marks(add + self.dialect.upsert("id", f"id = {table}.id"), self.channel.paramstyle)
            self.flush([kind.TABLE], wait=False)
            self.channel.defer(add, [plain_values(values_of(row)) for row in some])
            rows |= {row.id: row for row in self.find(kind, "id", (row.id for row in some), "lock")}
        return rows

    def keep_alive(self) -> None:
        """Send a statement if none has gone for a while. Call it in long loops: the server ends an idle transaction."""
        if time.monotonic() > self._keep_alive_at:
            self.rows("SELECT 1")

    def add(self, row: Row) -> None:
        self.keep_alive()
        self._changes.setdefault(row.TABLE, {})[row] = "insert"

    def save(self, row: Row) -> None:
        self.keep_alive()
        self._changes.setdefault(row.TABLE, {}).setdefault(row, "update")

    def remove(self, row: Row) -> None:
        changes = self._changes.setdefault(row.TABLE, {})
        if changes.get(row) == "insert":
            del changes[row]
        else:
            changes[row] = "delete"

    def forget(self, rows: Iterable[Row]) -> None:
        """Write the rows and let go of them, to bound the memory of a large transaction. They are never saved again."""
        self.flush()
        for row in rows:
            self._known.pop((row.TABLE, row.id), None)

    def flush(self, tables: Iterable[str] | None = None, wait: bool = True) -> None:
        """Write the rows that are held back. Without `wait`, the last writes may travel with the next statement."""
        if not self._changes:
            return
        together: list[Write] = []
        weight = 0
        for table in [table for table in self._changes if tables is None or table in tables]:
            for write, size in self._writes(table, self._changes.pop(table)):
                # An insert may reuse the key of a deleted row, so the two must not share a statement.
                reuses = write.verb == "insert" and any(
                    other.verb == "delete" and other.table == write.table and table != FiringRow.TABLE
                    for other in together
                )
                if together and (reuses or weight + size > _STATEMENT_WEIGHT):
                    self._send(together)
                    together, weight = [], 0
                together.append(write)
                weight += size
        if together:
            self._send(together, wait)

    def _send(self, writes: list[Write], wait: bool = True) -> None:
        for text, values in self.dialect.statements(writes):
            send = self.channel.execute if wait else self.channel.defer
            send(with_marks(text, self.channel.paramstyle), [plain_values(each) for each in values])

    def _writes(self, table: str, changes: dict[Row, str]) -> Iterator[tuple[Write, int]]:
        name = self.config.prefix + table
        by_verb: dict[str, list[Row]] = {"delete": [], "update": [], "insert": []}
        for row, verb in changes.items():
            by_verb[verb].append(row)
        for some in chunks(by_verb["delete"]):
            for row in some:
                self._known.pop((table, row.id), None)
            yield Write("delete", name, ("id",), [(row.id,) for row in some]), 40 * len(some)
        for verb in ("update", "insert"):
            for rows, weight in _by_weight(by_verb[verb]):
                columns, values_of, _, id_at, _ = shape(type(rows[0]))
                values = [values_of(row) for row in rows]
                changed = self._changed(table, rows, values) if verb == "update" else []
                self._known.update({(table, row.id): (row, now) for row, now in zip(rows, values, strict=True)})
                if changed:
                    places = [id_at, *changed]
                    columns = tuple(columns[place] for place in places)
                    values = [tuple([row[place] for place in places]) for row in values]
                if changed or verb == "insert":
                    yield Write(verb, name, columns, values), weight

    def _changed(self, table: str, rows: list[Row], values: Values) -> list[int]:
        """The places of the columns that differ from what was read, in any of the rows."""
        before = zip(*(self._known[table, row.id][1] for row in rows), strict=False)
        after = zip(*values, strict=True)
        return [place for place, (new, old) in enumerate(zip(after, before, strict=False)) if new != old]


def _select(kind: type[Row], rest: str, lock: str, index: str, dialect: Dialect) -> str:
    table = f"{{{kind.TABLE}}}"
    hint = dialect.using("PRIMARY" if index == "id" else f"{table}_{index}") if index else ""
    return f"SELECT {shape(kind).select}, {{now}} FROM {table} t {hint} {rest} {f'{{{lock}}}' if lock else ''}"


def chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _by_weight(rows: list[Row]) -> Iterator[tuple[list[Row], int]]:
    some: list[Row] = []
    weight = 0
    for row in rows:
        some.append(row)
        weight += row.weight()
        if weight > _STATEMENT_WEIGHT or len(some) == CHUNK:
            yield some, weight
            some, weight = [], 0
    if some:
        yield some, weight
