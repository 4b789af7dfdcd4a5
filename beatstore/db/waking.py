"""Waking the schedulers when work has been committed, so that it does not wait for their next poll.

The signal is sent after the commit and never inside the transaction, where PostgreSQL would make all who send one
commit one at a time. It may be lost, or the database may have none: polling finds the work all the same.
"""

import contextlib
import select
import time
from typing import Any

from beatstore.db.database import Database
from beatstore.db.pool import Connection, Pool

#: Seconds. A scheduler that has been woken looks again this much later, so a process need not wake it more often.
SPACING = 0.005
_RETRY_AFTER = 5.0
_RENEW_AFTER = 300.0  # a proxy may have dropped the connection without a word


def is_worth_it(database: Database) -> bool:
    """Whether to call `wake` now. If so, the next caller within `SPACING` is told not to."""
    if not database.config.dialect.notifies or database.config.clock or time.monotonic() < database.woke_at + SPACING:
        return False
    database.woke_at = time.monotonic()
    return True


def wake(database: Database) -> None:
    with contextlib.suppress(Exception):  # the work is committed, so its caller must hear of no error
        database.read(lambda tx: tx.channel.command(f"NOTIFY {database.config.prefix}due"))


class Alarm:
    """A scheduler's side, on a connection of its own. It needs psycopg 3, and no pooler in between."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._connection: Connection | None = None
        self._connect_at = 0.0 if database.config.dialect.notifies else float("inf")

    def wait(self, seconds: float) -> bool:
        """Wait that long, or until woken. Returns False at once if it cannot listen."""
        if time.monotonic() >= self._connect_at:
            self._listen()
            return self._connection is not None  # what came meanwhile was not heard
        if self._connection is None:
            return False
        libpq: Any = self._connection.pooled.dbapi_connection.pgconn  # type: ignore[union-attr]
        try:
            (poll := select.poll()).register(libpq.socket, select.POLLIN)
            if poll.poll(seconds * 1000):
                libpq.consume_input()
                while libpq.notifies():
                    pass
        except self.database.pool.driver.Error:
            self.close()
            self._connect_at = time.monotonic() + _RETRY_AFTER
        return True

    def _listen(self) -> None:
        self.close()
        self._connect_at = time.monotonic() + _RETRY_AFTER
        try:
            self._connection = Pool(self.database.url, self.database.config.dialect, True).take()
            if self._connection.channel.pipelined:
                self._connection.channel.command(f"LISTEN {self.database.config.prefix}due")
            else:
                self.close()
            self._connect_at = time.monotonic() + _RENEW_AFTER
        except self.database.pool.driver.Error:
            self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.give_back(reusable=False)
