"""Letting the threads or greenlets of one process share a round trip and a commit.

Statements that come while one round trip is under way all go in the next. Nothing waits for company.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from beatstore.db.channel import Channel, Statement, Values
from beatstore.db.database import Database
from beatstore.db.transaction import Tx
from beatstore.model.errors import LockBusy, StoreUnavailable

T = TypeVar("T")

# A row that is held must not keep the others waiting.
_IMPATIENT: Statement = ("SELECT set_config('lock_timeout', '10ms', true)", ())


class _GoAlone(Exception):
    """The shared transaction was rolled back, or never began."""


class _Waiter:
    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.answer: Sequence[Any] | Exception | None = None
        self.turn = threading.Lock()  # released when it has its answer, or is to send the next lot
        self.turn.acquire()


class Together(Channel):
    """For work whose statements may each commit alone, and may be done again. It needs psycopg 3's pipeline."""

    paramstyle = "numeric_dollar"

    def __init__(self, database: Database) -> None:
        self.database, self._usable = database, database.config.dialect.name == "postgresql"
        self._lock, self._waiting, self._sending = threading.Lock(), list[_Waiter](), False

    def run(self, work: Callable[[Tx], T]) -> tuple[T, Tx]:
        """Like `Database.run` with `atomic=False`."""
        try:
            if self._usable:
                return work(tx := Tx(self, self.database.config)), tx
        except _GoAlone:
            pass
        return self.database.run(work, atomic=False)

    def execute(self, sql: str, parameters: Values) -> int:
        raise _GoAlone

    def query(self, sql: str, parameters: Sequence[Any]) -> Sequence[Any]:
        mine = _Waiter((sql, parameters))
        with self._lock:
            self._waiting.append(mine)
            follows, self._sending = self._sending, True
        try:
            if follows:
                mine.turn.acquire()
            if mine.answer is None:
                self._send_all()
        except BaseException:  # as when a greenlet is killed
            self._leave(mine)
            raise
        if isinstance(mine.answer, Exception):
            raise type(mine.answer)(*mine.answer.args)
        return mine.answer or []

    def _send_all(self) -> None:
        with self._lock:
            lot, self._waiting = self._waiting, []
        answers: Sequence[Sequence[Any] | Exception] = [_GoAlone()] * len(lot)
        try:
            answers = self.database.read(lambda tx: self._send(tx.channel, lot))
        except Exception as error:
            if isinstance(error, StoreUnavailable) and not isinstance(error, LockBusy):
                answers = [error] * len(lot)
        finally:
            for waiter, answer in zip(lot, answers, strict=True):
                waiter.answer = answer
                if waiter.turn.locked():
                    waiter.turn.release()
            self._hand_on()

    def _send(self, channel: Channel, lot: list[_Waiter]) -> Sequence[Sequence[Any] | Exception]:
        if not channel.pipelined:
            self._usable = False
            return [_GoAlone()] * len(lot)
        return channel.query_each([_IMPATIENT, *(waiter.statement for waiter in lot)])[1:]

    def _hand_on(self) -> None:
        with self._lock:
            self._sending = bool(self._waiting)
            if self._waiting:
                self._waiting[0].turn.release()

    def _leave(self, waiter: _Waiter) -> None:
        with self._lock:
            was_to_send = waiter in self._waiting and not waiter.turn.locked()
            self._waiting = [each for each in self._waiting if each is not waiter]
        if was_to_send:
            self._hand_on()
