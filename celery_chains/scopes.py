"""The transaction that a client's calls run in: one of their own each, an open one, or the caller's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from beatstore.errors import ChainsError
from beatstore.transaction import Event, Tx
from celery_chains.announcing import announce
from celery_chains.runtime import Runtime

if TYPE_CHECKING:
    from beatstore.borrowed import Lender

T = TypeVar("T")


class Scope:
    """Each call commits by itself."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def run(self, work: Callable[[Tx], T]) -> T:
        result, tx = self.runtime.database.run(work)
        announce(self.runtime, tx.events)
        return result

    def read(self, work: Callable[[Tx], T]) -> T:
        return self.runtime.database.read(work)

    def transaction(self) -> object | None:
        """Something that stands for the transaction that calls would now join."""
        return None

    @contextlib.contextmanager
    def open(self) -> Iterator[Scope]:
        self.runtime.database.open()
        with self.runtime.database.connect(patient=True) as tx:
            scope = _Open(self.runtime, tx)
            try:
                yield scope
            finally:
                scope.tx = None
            if scope.broken:
                raise ChainsError("A call in this transaction failed half way, so none of it was committed.")
        announce(self.runtime, scope.events)


class _Joined(Scope):
    def read(self, work: Callable[[Tx], T]) -> T:
        return self.run(work)

    @contextlib.contextmanager
    def open(self) -> Iterator[Scope]:
        yield self


class _Open(_Joined):
    def __init__(self, runtime: Runtime, tx: Tx) -> None:
        super().__init__(runtime)
        self.tx: Tx | None = tx
        self.events: list[Event] = []
        self.broken = False

    def run(self, work: Callable[[Tx], T]) -> T:
        if self.tx is None:
            raise ChainsError("This transaction has ended. Use it only inside its `with` block.")
        tx = Tx(self.tx.channel, self.tx.context)
        try:
            result = work(tx)
            tx.flush()
        except BaseException as error:
            self.broken |= not isinstance(error, ChainsError)  # ours are raised before anything is written
            raise
        self.events += tx.events
        return result

    def transaction(self) -> object | None:
        return self.tx


class Borrowed(_Joined):
    def __init__(self, runtime: Runtime, given: object) -> None:
        super().__init__(runtime)
        self.lender = _lender(given)

    def run(self, work: Callable[[Tx], T]) -> T:
        from beatstore import borrowed

        result, tx = borrowed.run(self.runtime.database, self.lender, work)
        if events := tx.events:
            self.lender.after_commit(lambda: announce(self.runtime, events))
        return result

    def transaction(self) -> object | None:
        return self.lender.transaction()


def _lender(given: object) -> Lender:
    if "django.db" in sys.modules and hasattr(given, "in_atomic_block"):
        from celery_chains.django import DjangoLender

        return DjangoLender(given)
    from beatstore.borrowed import sqlalchemy_lender

    if lender := sqlalchemy_lender(given):
        return lender
    hint = " For an async one, await chains.run_async(session, lambda tx: ...)." if hasattr(given, "run_sync") else ""
    raise TypeError(
        f"using() takes a SQLAlchemy Session or Connection, or django.db.connection, not {type(given).__name__}.{hint}"
    )
