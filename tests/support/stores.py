"""Empty private stores."""

import secrets
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa

from tests.support.needs import need

STORE_KINDS = ("sqlite", "postgres", "mariadb")


@dataclass(frozen=True)
class PrivateStore:
    kind: str
    url: str
    prefix: str

    @property
    def settings(self):
        return {"chains_store_url": self.url, "chains_table_prefix": self.prefix}


@contextmanager
def new_store(kind, url=None):
    """Yield a PrivateStore of one of STORE_KINDS with no tables yet; skip if the database is not configured.

    Afterwards every table whose name starts with its prefix is dropped, so end your transactions first.
    `url` names a server from `servers.py`; nothing is dropped there, as it may be dead by then.
    """
    prefix = f"t{secrets.token_hex(5)}_"
    if url:
        yield PrivateStore(kind, url, prefix)
    elif kind == "sqlite":
        with tempfile.TemporaryDirectory(prefix="chains-store-") as folder:
            yield PrivateStore(kind, f"sqlite:///{folder}/store.sqlite3", prefix)
    elif kind in STORE_KINDS:
        store = PrivateStore(kind, need(kind), prefix)
        try:
            yield store
        finally:
            _drop_tables(store)
    else:
        raise ValueError(f"Unknown store kind {kind!r}: use one of {STORE_KINDS}")


def _drop_tables(store):
    engine = sa.create_engine(store.url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        names = [name for name in sa.inspect(connection).get_table_names() if name.startswith(store.prefix)]
        if not names:
            return
        # The lock timeouts turn a transaction that a test left open into an error, where it would hang.
        if store.kind == "postgres":
            connection.exec_driver_sql("SET lock_timeout = '20s'")
        else:
            connection.exec_driver_sql("SET lock_wait_timeout = 20, foreign_key_checks = 0")
        tables = ", ".join(map(engine.dialect.identifier_preparer.quote, names))
        connection.exec_driver_sql(f"DROP TABLE {tables} CASCADE")
