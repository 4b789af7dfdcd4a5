"""A store that is used as a Django model is: through the calling thread's connection, and in its transaction."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.db import InterfaceError, OperationalError, connections

from beatstore.db import caller_transaction, versions
from beatstore.db.adapters.django import DjangoAdapter, blaming_settings, is_in_memory, store_url
from beatstore.db.database import TRIES, Database, check_prefix, explain, pause_before_retry
from beatstore.db.dialects import dialect_named
from beatstore.db.dialects.base import Fault
from beatstore.db.transaction import StoreConfig, Tx
from beatstore.model.errors import SchemaMismatch, StoreUnavailable

T = TypeVar("T")


class _Brief(Database):
    """It keeps no connection, since one that stayed open would keep a test database from being dropped."""

    def _retrying(self, once: Callable[..., T], *arguments: Any) -> T:
        try:
            return super()._retrying(once, *arguments)
        finally:
            self.close()

    def migrate(self) -> str:
        try:
            return super().migrate()
        finally:
            self.close()


class DjangoDatabase(Database):
    """It follows the alias to whichever database that names just now, such as a test's."""

    def __init__(self, alias: str, prefix: str = "chains_", **config: Any) -> None:
        check_prefix(prefix)
        with blaming_settings(alias):
            vendor, in_memory = connections[alias].vendor, is_in_memory(connections[alias])
        if not in_memory:
            store_url(alias)  # which says what is wrong with it
        self.adapter, self.file, self._identity = DjangoAdapter(alias), None, None
        self.django_alias, self.label = alias, f"Django's database {alias!r}"
        self.config = StoreConfig(dialect_named(vendor), prefix, **config)
        self._beside: dict[object, Database] = {}

    @property
    def _connection(self) -> Any:
        return connections[self.django_alias]

    @property
    def in_transaction(self) -> bool:
        return bool(self._connection.in_atomic_block)

    @property
    def beside(self) -> Database | None:
        """The same store on other connections, unless it is in memory."""
        if is_in_memory(self._connection):
            return None
        if (name := self._connection.settings_dict["NAME"]) not in self._beside:
            self._beside[name] = _Brief(store_url(self.adapter.alias), self.config.prefix)
            self._beside[name].config = self.config
        return self._beside[name]

    def is_same_as(self, alias: str) -> bool:
        """Whether another alias names this database."""
        ours, theirs = self._connection, connections[alias]
        same = (ours.settings_dict[part] == theirs.settings_dict[part] for part in ("ENGINE", "NAME", "HOST", "PORT"))
        return all(same) and not is_in_memory(ours)

    def open(self) -> str:
        self._identity = self._identity or str(self.read(versions.identity))
        return self._identity

    def migrate(self) -> str:
        try:
            return str(self.read(versions.found_version))  # which builds the tables if there are none
        except SchemaMismatch:
            if (beside := self.beside) is None:
                raise
            return beside.migrate()

    def close(self) -> None:
        """The connection is Django's."""

    def run(self, work: Callable[[Tx], T], *, atomic: bool = True, lock_wait: float | None = None) -> tuple[T, Tx]:
        """Inside an `atomic()` block its errors are Django's own. Outside one, it behaves as any store does."""
        tried = 0
        while not self.in_transaction:
            try:
                return self._join(work, atomic)
            except Exception as error:
                tried += 1
                if tried < TRIES and self._fault(error) in (Fault.CONFLICT, Fault.DUPLICATE):
                    pause_before_retry(tried)
                elif not isinstance(error, OperationalError | InterfaceError):
                    raise
                else:
                    self._connection.close_if_unusable_or_obsolete()  # or every later call would fail as well
                    raise StoreUnavailable(explain(self.label, error)) from error
        return self._join(work, atomic)

    def _fault(self, error: BaseException) -> Fault:
        while error.__cause__:
            error = error.__cause__
        return self.config.dialect.fault(error)

    def _join(self, work: Callable[[Tx], T], writes: bool) -> tuple[T, Tx]:
        def in_django(tx: Tx) -> T:
            # Nobody else writes in a Simulation, and Django's MySQL connections take no snapshot by default.
            sees_commits = tx.dialect.name == "mysql" and self._connection.isolation_level == "read committed"
            if self.config.clock or sees_commits:
                tx.on_fresh_connection = None
            return work(tx)

        store = self if self.config.dialect.name == "sqlite" else self.beside
        assert store is not None
        return caller_transaction.run(store, self.adapter, in_django, writes=writes)
