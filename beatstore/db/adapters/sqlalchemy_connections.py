"""The connections that some work takes from any SQLAlchemy engine, if it must not wait for ever."""

import contextlib
import contextvars
import functools
import math
import time
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Engine, Pool, event

from beatstore.db import deadlines


class Connections:
    """After `seconds` the work gets no new one, since it may try again and again."""

    def __init__(self, seconds: float, to_connect: float) -> None:
        self._until, self._to_connect = time.monotonic() + seconds, to_connect
        self._in_use: dict[Any, Any] = {}
        self._limited: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        _listen()
        outer = _current.set(self)
        try:
            yield
        finally:
            _current.reset(outer)
            for options in self._limited:  # which may be the engine's own
                options.pop("connect_timeout", None)

    def cut(self) -> None:
        """From any thread."""
        for each in list(self._in_use.values()):
            deadlines.cut(each)

    def _before_connect(self, dialect: Any, options: dict[str, Any]) -> None:
        """Limit the try, unless the project does. A driver shows no socket to cut until it has connected."""
        if (left := self._until - time.monotonic()) <= 0:
            raise TimeoutError
        if dialect.driver in ("psycopg2", "mysqldb") and "connect_timeout" not in options:  # they wait in C
            options["connect_timeout"] = math.ceil(min(left, self._to_connect))
            self._limited.append(options)


_current: contextvars.ContextVar[Connections | None] = contextvars.ContextVar("beatstore.watched", default=None)


def _on_connecting(dialect: Any, _record: Any, _arguments: Any, options: dict[str, Any]) -> None:
    if watched := _current.get():
        watched._before_connect(dialect, options)


def _on_taken(connection: Any, record: Any, *_: Any) -> None:
    if watched := _current.get():
        watched._in_use[record] = connection


def _on_returned(_connection: Any, record: Any) -> None:
    if watched := _current.get():
        watched._in_use.pop(record, None)


@functools.cache
def _listen() -> None:
    event.listen(Engine, "do_connect", _on_connecting)
    event.listen(Pool, "connect", _on_taken)  # since an engine asks a new one about the server before it lends it
    event.listen(Pool, "checkout", _on_taken)
    event.listen(Pool, "checkin", _on_returned)
