"""Which scope a client gets: by default, which for the store "django" is Django's own connection, and from `using`."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

from beatstore.db import caller_transaction
from beatstore.db.adapters.base import TransactionAdapter
from beatstore.db.adapters.sqlalchemy import adapter_for
from beatstore.db.transaction import Tx
from celery_chains.client.scopes import CallerScope, Scope, never_ends
from celery_chains.core.runtime import Runtime, runtime_of

T = TypeVar("T")


class _DjangoScope(CallerScope):
    """Runs every call on the calling thread's connection to Django's database, as a model would."""

    def __init__(self, runtime: Runtime) -> None:
        self.database = cast(Any, runtime.database)  # its class cannot be named without Django
        super().__init__(runtime, self.database.adapter)

    def _in_transaction(self, work: Callable[[Tx], T], writes: bool) -> tuple[T, Tx]:
        return self.runtime.database.run(work, atomic=writes)

    def while_it_lasts(self) -> Scope:
        return _Default(runtime_of(self.app))

    @property
    def _sees_only_commits(self) -> bool:
        """Or else all that a Simulation does happens in the open transaction too."""
        return not self.database.in_transaction or self.runtime.pass_time is not None

    def _committed(self, work: Callable[[Tx], T]) -> T:
        return (self.runtime.database if self._sees_only_commits else self.database.beside).read(work)

    def wait(
        self,
        what: object,
        look: Callable[[Tx], T | None],
        exists: Callable[[Tx], bool],
        timeout: float | timedelta | None,
    ) -> T:
        if not self._sees_only_commits:
            if (found := self.read(look)) is not None:
                return found
            if not self._is_committed(exists):
                raise never_ends(what)
        return super().wait(what, look, exists, timeout)

    def _is_committed(self, exists: Callable[[Tx], bool]) -> bool:
        # On SQLite even the tables may be uncommitted, and building them would wait for this very transaction.
        beside = self.database.beside
        return bool(beside and beside.found_version() and beside.read(exists))


class _Default(Scope):
    """Whatever the app's client would use at each call, so that a handle follows it into a Simulation."""

    def run(self, work: Callable[[Tx], T]) -> T:
        return default_scope(self.runtime).run(work)

    def read(self, work: Callable[[Tx], T]) -> T:
        return default_scope(self.runtime).read(work)

    def wait(self, *args: Any) -> Any:
        return default_scope(self.runtime).wait(*args)

    def while_it_lasts(self) -> Scope:
        return self


def default_scope(runtime: Runtime) -> Scope:
    runtime = runtime.for_clients
    return _DjangoScope(runtime) if runtime.database.django_alias else Scope(runtime)


def scope_of(runtime: Runtime, given: Any) -> Scope:
    """The scope of the caller's session or connection."""
    if _is_djangos(given) and isinstance(scope := default_scope(runtime), _DjangoScope):
        if given.alias == scope.database.django_alias:
            return scope
        if not scope.database.is_same_as(given.alias):
            raise caller_transaction.another_database(f"Django's database {given.alias!r}", scope.database)
    return CallerScope(runtime, _adapter_for(given))


def _is_djangos(given: object) -> bool:
    return "django.db" in sys.modules and hasattr(given, "in_atomic_block")


def _adapter_for(given: object) -> TransactionAdapter:
    if _is_djangos(given):
        from beatstore.db.adapters.django import DjangoAdapter  # Django is an extra

        return DjangoAdapter(given.alias)  # type: ignore[attr-defined]
    if adapter := adapter_for(given):
        return adapter
    hint = " For an async one, await chains.run_async(session, lambda tx: ...)." if hasattr(given, "run_sync") else ""
    raise TypeError(
        f"using() takes a SQLAlchemy Session or Connection, or django.db.connection, not {type(given).__name__}.{hint}"
    )
