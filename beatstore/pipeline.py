"""Several statements in one round trip, on a psycopg connection of our own.

A round trip costs more than most of our statements do, so BEGIN travels with the first reads of a transaction and
COMMIT with its last writes. psycopg's own pipeline spends in Python what it saves on the wire, so this one drives
libpq through `psycopg.pq`.
"""

from __future__ import annotations

import select
from collections.abc import Sequence
from typing import Any

from psycopg import Connection, OperationalError, capabilities, errors
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus

from beatstore.dialects import Statement, Values

_MAX_PREPARED = 200


def _text(value: Any) -> bytes | None:
    if value is None:
        return None
    if isinstance(value, list):
        quoted = (str(item).replace("\\", "\\\\").replace('"', '\\"') for item in value)
        value = '{"' + '","'.join(quoted) + '"}' if value else "{}"
    return str(value).encode()


class Pipeline:
    paramstyle = "numeric_dollar"

    def __init__(self, connection: Connection[Any]) -> None:
        self._connection, self._libpq = connection, connection.pgconn
        self._loader = Transformer(connection)
        self._held: list[Statement] = []
        self._prepared: dict[str, bytes] = {}

    @staticmethod
    def is_supported() -> bool:
        return capabilities.has_pipeline()

    def hold(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        """Send this with the next statement, which is where its error will be raised."""
        self._held.append((sql, parameters))

    def forget(self) -> None:
        self._held.clear()

    def command(self, sql: str) -> None:
        self._round_trip([(sql, ())])

    def query(self, sql: str, parameters: Sequence[Any]) -> Sequence[Any]:
        return self.query_each([(sql, parameters)])[0]

    def query_each(self, statements: Sequence[Statement]) -> list[Sequence[Any]]:
        found: list[Sequence[Any]] = []
        for result in self._round_trip(statements):
            if result.ntuples:
                self._loader.set_pgresult(result)
            found.append(self._loader.load_rows(0, result.ntuples, tuple) if result.ntuples else [])
        return found

    def execute(self, sql: str, parameters: Values) -> int:
        return sum(result.command_tuples or 0 for result in self._round_trip([(sql, each) for each in parameters]))

    def _round_trip(self, statements: Sequence[Statement]) -> list[Any]:
        libpq, held, self._held = self._libpq, self._held, []
        preparing: list[str | None] = []  # for each result to come: the statement that it prepares
        libpq.enter_pipeline_mode()
        for sql, parameters in (*held, *statements):
            values = [_text(value) for value in parameters]
            if (name := self._prepared.get(sql)) is None and len(self._prepared) < _MAX_PREPARED:
                name = self._prepared[sql] = b"chains_%d" % hash(sql)
                libpq.send_prepare(name, sql.encode())
                preparing.append(sql)
            if name is None:
                libpq.send_query_params(sql.encode(), values)
            else:
                libpq.send_query_prepared(name, values)
            preparing.append(None)
        libpq.pipeline_sync()
        results = self._receive()
        libpq.exit_pipeline_mode()
        for prepares, result in zip(preparing, results, strict=True):
            if prepares and result.status != ExecStatus.COMMAND_OK:
                del self._prepared[prepares]
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
        return [result for prepares, result in zip(preparing, results, strict=True) if not prepares][len(held) :]

    def _receive(self) -> list[Any]:
        libpq, results = self._libpq, []
        while libpq.flush():  # the server stops reading while its own replies are not read
            self._wait(select.POLLIN | select.POLLOUT)
        while True:
            while libpq.is_busy():
                self._wait(select.POLLIN)
            if (result := libpq.get_result()) is None:
                if self._connection.broken:
                    raise OperationalError(libpq.get_error_message())
            elif result.status == ExecStatus.PIPELINE_SYNC:
                return results
            else:
                results.append(result)

    def _wait(self, events: int) -> None:
        """Through `select`, so that signals are handled and other greenlets run meanwhile."""
        poll = select.poll()
        poll.register(self._libpq.socket, events)
        poll.poll()
        self._libpq.consume_input()
