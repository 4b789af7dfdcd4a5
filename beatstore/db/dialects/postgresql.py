"""PostgreSQL, directly or through a pooler."""

import functools
import json
import re
import select
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from beatstore.db import deadlines
from beatstore.db.channel import Channel, CursorChannel, Values
from beatstore.db.dialects.base import CONNECT_TIMEOUT, IDLE_IN_TRANSACTION, LOCK_WAIT, Dialect, Fault, Write

_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
#: A connection that fails has no SQLSTATE, only the words of libpq, the server or a pooler.
_BAD_OPTION = re.compile(
    r"invalid (connection option|\S+ value|value for parameter|command-line argument|port number)"
    r"|unrecognized configuration parameter|unsupported startup parameter|requires a value|could not match \d+ "
    r"|weak sslmode|(definition of service|service file) .* not found|root certificate file|setsockopt"
)


class _WatchedChannel(CursorChannel):
    def _send(self, method: Callable[..., object], *arguments: Any) -> None:
        deadlines.start(self.cursor.connection)
        try:
            method(*arguments)
        finally:
            deadlines.stop(self.cursor.connection)


class PostgreSQL(Dialect):
    name, extra = "postgresql", "postgres"
    drivers = ("psycopg", "psycopg2", "pg8000")
    clock = "CAST(date_part('epoch', clock_timestamp()) * 1000000 AS bigint)"
    given_time = "CAST(:now AS bigint)"
    share = "FOR SHARE"
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    times_out = False
    writable_cte = locks_go_unnoticed = notifies = True
    _LIMITS = (f"lock_timeout = '{LOCK_WAIT}s'", f"idle_in_transaction_session_timeout = '{IDLE_IN_TRANSACTION}s'")
    # The hot tables swing between empty and huge. A prepared plan made while one is empty would scan it
    # whole for as long as the plan is kept, so the planner is held to plain index scans.
    # For the same reason its estimates swing, and it may take to planning a completion anew each time.
    _PLANS = (
        *(f"enable_{way} = off" for way in ("seqscan", "bitmapscan", "hashjoin", "mergejoin")),
        *("jit = off", "plan_cache_mode = force_generic_plan"),
    )

    def connect_args(self, driver: str) -> dict[str, Any]:
        if not driver.startswith("psycopg"):
            return {}
        return {
            "connect_timeout": CONNECT_TIMEOUT,
            "client_encoding": "utf8",
            "keepalives_idle": 5,
            "keepalives_interval": 2,
            "keepalives_count": 3,
            "tcp_user_timeout": 10_000,
        }

    def blames_url(self, error: BaseException) -> bool:
        return _BAD_OPTION.search(str(error)) is not None

    def prepare(self, connection: Any) -> str:
        cursor = connection.cursor()
        cursor.execute("SELECT pg_backend_pid()")
        if cursor.fetchone()[0] == getattr(getattr(connection, "info", None), "backend_pid", None):
            cursor.execute("; ".join(f"SET {setting}" for setting in self._LIMITS + self._PLANS))
            return self.begin
        # A pooler such as PgBouncer answered with a process id of its own making. The session is shared
        # with strangers, so nothing may outlast a transaction.
        if hasattr(connection, "prepare_threshold"):
            connection.prepare_threshold = None
        return "; ".join([self.begin, *(f"SET LOCAL {setting}" for setting in self._LIMITS)])

    def channel(self, connection: Any, begin: str, paramstyle: str) -> Channel:
        if begin == self.begin and hasattr(connection, "pgconn") and hasattr(select, "poll"):
            from beatstore.db.pipeline import Pipeline  # needs psycopg 3, which is an extra

            if Pipeline.is_supported():
                return Pipeline(connection)
        return _WatchedChannel(connection.cursor(), paramstyle)

    def allow_idle(self, on: bool) -> str | None:
        return "SET LOCAL idle_in_transaction_session_timeout = 0" if on else None

    def lock_wait(self, seconds: float | None) -> str | None:
        return None if seconds is None else f"SET LOCAL lock_timeout = {round(seconds * 1000)}"

    def is_read_only(self, connection: Any) -> bool:
        cursor = connection.cursor()
        cursor.execute("SHOW transaction_read_only")
        return bool(cursor.fetchone()[0] == "on")

    def fault(self, error: BaseException) -> Fault:
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        known = {
            "40001": Fault.CONFLICT,
            "40P01": Fault.CONFLICT,
            "23505": Fault.DUPLICATE,
            "55P03": Fault.BUSY,
            "25006": Fault.READ_ONLY,
        }
        return known.get(str(code), Fault.OTHER)

    def member(self, parameter: str) -> str:
        return f"= ANY({parameter})"

    def members(self, values: Sequence[Any]) -> Any:
        return list(values)

    def once(self, expression: str) -> str:
        return f"(SELECT {expression})"

    def newest_with(self, column: str, parameter: str) -> tuple[str, str]:
        # Given a plain equality, PostgreSQL may keep a plan that was made for a common value, and read the whole
        # table backwards for a rare one.
        return f"t.{column} BETWEEN :{parameter} AND :{parameter}", f"t.{column} DESC, t.seq DESC"

    def table_exists(self, table: str) -> str:
        return f"SELECT 1 FROM pg_class WHERE relname = '{table}' AND pg_table_is_visible(oid)"

    def statements(self, writes: Sequence[Write]) -> Iterator[tuple[str, Values]]:
        """All the writes as one statement, each with its rows in a single JSON parameter."""
        parameters = [
            _dumps([row[0] for row in values])
            if verb == "delete"
            else _dumps([{c: v for c, v in zip(columns, row, strict=True) if v is not None} for row in values])
            for verb, _, columns, values in writes
        ]
        yield _as_one_statement(tuple([write[:3] for write in writes])), [tuple(parameters)]


@functools.lru_cache(maxsize=256)
def _as_one_statement(writes: tuple[tuple[str, str, tuple[str, ...]], ...]) -> str:
    parts, given = [], "CAST(? AS text)::json"
    for verb, table, columns in writes:
        source, names = f"json_populate_recordset(NULL::{table}, {given})", ", ".join(columns)
        if verb == "delete":
            parts.append(f"DELETE FROM {table} WHERE id = ANY(ARRAY(SELECT json_array_elements_text({given})))")
        elif verb == "insert":
            parts.append(f"INSERT INTO {table} ({names}) SELECT {names} FROM {source}")
        else:
            changes = ", ".join(f"{column} = v.{column}" for column in columns[1:])
            # A plain join planned on a small table would walk all of it for ever after. Saved rows are locked,
            # so the address that the subquery finds still holds when the row is updated.
            place = f"LATERAL (SELECT x.ctid FROM {table} x WHERE x.id = v.id OFFSET 0) x"
            parts.append(f"UPDATE {table} t SET {changes} FROM {source} v, {place} WHERE t.ctid = x.ctid")
    before = ", ".join(f"w{number} AS ({part})" for number, part in enumerate(parts[:-1]))
    return f"WITH {before} {parts[-1]}" if before else parts[-1]
