"""The store's own connections, kept between transactions by SQLAlchemy's pool."""

import os
import ssl
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from beatstore.db import deadlines, forking, urls
from beatstore.db.channel import Channel
from beatstore.db.dialects.base import Dialect
from beatstore.model.errors import InvalidSettings
from beatstore.model.text import masked

MOST_OPEN = 15
MOST_IDLE = 5
TIMEOUT = 10.0  # seconds to wait for a connection while all are in use
_LONGEST_LIFE = 1800  # seconds
_IN_USE_BY = "in_use_by"
#: What drivers raise, in place of an error of their own, for an option or a certificate that they cannot use.
_REFUSED_ARGUMENTS = (
    *(TypeError, ValueError, AttributeError),
    *(ssl.SSLError, FileNotFoundError, IsADirectoryError, PermissionError),
    sa.exc.InvalidRequestError,
)


class Connection(NamedTuple):
    """A connection in autocommit mode, taken from the pool."""

    pooled: sa.PoolProxiedConnection
    channel: Channel
    begin: str  # the statement that begins a transaction on it
    #: It is never kept, since it would stay on its standby after the store's address had moved on.
    read_only: bool

    def give_back(self, reusable: bool) -> None:
        if reusable and not self.read_only:
            del self.pooled.info[_IN_USE_BY]
        self.pooled.close()


def _close_unless_reusable(_: Any, entry: sa.pool.ConnectionPoolEntry) -> None:
    # A time limit can strike between any two lines. The collector then returns the connection, transaction and all.
    if entry.info.get(_IN_USE_BY) == os.getpid():
        entry.invalidate()


class Pool:
    """Opens no connection until one is taken. After a fork the child has a pool of its own."""

    def __init__(self, url: sa.URL, dialect: Dialect, durable: bool) -> None:
        self.url, self.dialect, self.durable = url, dialect, durable
        try:
            self.driver: Any = self._engine.dialect.loaded_dbapi
        except ImportError as error:
            install = f"celery-chains with its {dialect.extra} extra" if dialect.extra else "a Python that has it"
            raise InvalidSettings(
                f"The driver for {urls.label_of(url)} is missing ({error}). Install {install}, "
                "or name a driver that you have in chains_store_url."
            ) from None
        except sa.exc.ArgumentError as error:
            raise self._refusal(error) from None
        forking.pools.add(self)

    @cached_property
    def _engine(self) -> sa.Engine:
        defaults = self.dialect.connect_args(self.url.get_driver_name())
        engine = sa.create_engine(
            self.url,
            connect_args={name: value for name, value in defaults.items() if name not in self.url.query},
            isolation_level="AUTOCOMMIT",
            poolclass=sa.QueuePool,
            pool_size=MOST_IDLE,
            max_overflow=MOST_OPEN - MOST_IDLE,
            pool_timeout=TIMEOUT,
            pool_recycle=_LONGEST_LIFE,
            pool_use_lifo=True,
            pool_reset_on_return=None,
        )
        sa.event.listen(engine, "checkin", _close_unless_reusable)
        if not self.dialect.times_out:  # before SQLAlchemy's own first statements
            sa.event.listen(engine, "connect", lambda connection, _: deadlines.start(connection), insert=True)
        return engine

    def take(self) -> Connection:
        """Raises the driver's error, InvalidSettings, or TimeoutError if all connections stay in use."""
        try:
            pooled = self._engine.raw_connection()
        except (sa.exc.DBAPIError, self.driver.Error) as error:
            cause = getattr(error, "orig", None) or error
            raise self._refusal(cause) if self.dialect.blames_url(cause) else cause from None
        except sa.exc.TimeoutError:
            raise TimeoutError(f"all {MOST_OPEN} connections of this process stayed in use.") from None
        except _REFUSED_ARGUMENTS as error:
            raise self._refusal(error) from None
        except RuntimeError as error:
            if "cryptography" not in str(error):  # which PyMySQL needs for MySQL 8's login without TLS
                raise
            raise self._refusal(error, "Install celery-chains with its mysql extra") from None
        try:
            pooled.info[_IN_USE_BY] = os.getpid()
            if "prepared" not in pooled.info:
                pooled.info["prepared"] = self._prepare(pooled.dbapi_connection)
        except BaseException:
            pooled.close()
            raise
        return Connection(pooled, *pooled.info["prepared"])

    def _refusal(self, error: BaseException, fix: str = "Correct chains_store_url") -> InvalidSettings:
        cause = masked(" ".join(str(error).split())).rstrip(".")
        return InvalidSettings(f"The store at {urls.label_of(self.url)} cannot be opened: {cause}. {fix}.")

    def _prepare(self, connection: Any) -> tuple[Channel, str, bool]:
        if self.dialect.skipped_tls(connection, self.url.query):
            raise self.driver.OperationalError("chains_store_url asks for TLS, and the server offers none.")
        begin = self.dialect.prepare(connection)
        if not self.durable:
            connection.execute("PRAGMA synchronous = OFF")
        read_only = self.dialect.is_read_only(connection)
        deadlines.stop(connection)
        return self.dialect.channel(connection, begin, self._engine.dialect.paramstyle), begin, read_only

    def open_one_more(self) -> Connection:
        """Open a new connection, and close it again. Raises as `take` does."""
        connection = Pool(self.url, self.dialect, self.durable).take()
        connection.give_back(reusable=False)
        return connection

    def close_idle(self) -> None:
        self._engine.pool.dispose()

    def before_fork(self) -> None:
        if self.dialect.name == "sqlite":
            self.close_idle()

    def in_child(self) -> None:
        # Kept, since a driver may say goodbye to the server when the parent's connections are collected.
        if engine := vars(self).pop("_engine", None):
            forking.inherited.append(engine)
