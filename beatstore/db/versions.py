"""Building the tables at first use, checking their version, and migrating them."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import sqlalchemy as sa

from beatstore.db import schema, urls
from beatstore.db.transaction import Tx
from beatstore.model import new_id
from beatstore.model.cluster_rows import IS_LIVE
from beatstore.model.errors import NodesAlive, SchemaMismatch, StoreUnavailable

REVISION = "0002"
RELEASE = "0.2"
#: The oldest release that may use a store of this revision. A migration that only adds leaves it, so upgrades roll.
OLDEST_RELEASE = "0.2"
_SCHEMA_WAIT = 15  # seconds, which is within the deadline for a reply
_DUPLICATE_INDEX = 1061  # MySQL has no CREATE INDEX IF NOT EXISTS


def found_version(tx: Tx) -> str | None:
    if not tx.rows(tx.dialect.table_exists("{version}")):
        return None
    version: str | None = tx.value("SELECT version_num FROM {version}")
    return version


def identity(tx: Tx) -> str | None:
    """The random name that tells this store from every other."""
    name: str | None = tx.value("SELECT value FROM {meta} WHERE id = 'identity'")
    return name


def is_usable(version: str) -> bool:
    """Whether the schema is new enough for this release."""
    return version.isdecimal() and int(version) >= int(REVISION)


def check(tx: Tx, version: str, where: str) -> None:
    """Raise SchemaMismatch if the store is too old for this release, or this release for the store."""
    if not is_usable(version):
        raise SchemaMismatch(
            f"The store at {where} has schema version {version}, and this release needs {REVISION}. "
            "Run: celery -A YOUR_APP chains migrate"
        )
    oldest = tx.value("SELECT value FROM {meta} WHERE id = 'oldest_release'")
    if [*map(int, oldest.split("."))] > [*map(int, RELEASE.split("."))]:
        raise SchemaMismatch(
            f"The store at {where} needs celery-chains {oldest} or later, and this is {RELEASE}. Upgrade it."
        )


def refuse_live_nodes(tx: Tx, where: str) -> None:
    """Before a migration that the running release could not survive."""
    if live := tx.column(f"SELECT name FROM {{nodes}} WHERE {IS_LIVE} ORDER BY name"):
        raise NodesAlive(
            f"The store at {where} cannot be migrated while nodes of the release before use it. Stop these first: "
            f"{', '.join(live)}. One that was killed counts as stopped after chains_lost_after."
        )


def ensure(connect: Callable[..., contextlib.AbstractContextManager[Tx]], where: str) -> str:
    """Build the tables if there are none, check their version, and return the store's identity."""
    with connect(atomic=False) as tx:
        version = found_version(tx)
    if version is None:
        with connect(may_idle=True) as tx, _schema_lock(tx):
            version = found_version(tx) or create(tx)
    with connect(atomic=False) as tx:
        check(tx, version, where)
        return str(identity(tx))


@contextlib.contextmanager
def _schema_lock(tx: Tx) -> Iterator[None]:
    """Let one node at a time build the tables, since many may meet an empty database at once."""
    # On SQLite the transaction is lock enough.
    number = zlib.crc32(f"beatstore {tx.config.prefix}".encode())
    if tx.dialect.name == "postgresql":
        tx.execute(f"SET LOCAL lock_timeout = '{_SCHEMA_WAIT}s'")
        tx.rows(f"SELECT pg_advisory_xact_lock({number})")
    if tx.dialect.name != "mysql":
        yield
        return
    if not tx.value(f"SELECT GET_LOCK('beatstore {number}', {_SCHEMA_WAIT})"):
        raise StoreUnavailable(f"Another node has been building the store's tables for {_SCHEMA_WAIT} seconds.")
    yield  # after an error the connection is closed, which frees the lock
    tx.execute("COMMIT")
    tx.rows(f"SELECT RELEASE_LOCK('beatstore {number}')")


def create(tx: Tx) -> str:
    """Build the tables. MySQL commits each step by itself, so each can be repeated and the version is written last."""
    mariadb = tx.dialect.name == "mysql" and "mariadb" in tx.value("SELECT VERSION()").lower()
    for statement in schema.statements(tx.config.prefix, "mariadb" if mariadb else tx.dialect.name):
        try:
            tx.execute(statement)
        except Exception as error:
            if error.args[:1] != (_DUPLICATE_INDEX,):
                raise
    if identity(tx) is None:
        tx.execute(
            "INSERT INTO {meta} (id, value) VALUES ('identity', :name), ('oldest_release', :oldest)",
            name=new_id(),
            oldest=OLDEST_RELEASE,
        )
    tx.execute("CREATE TABLE IF NOT EXISTS {version} (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
    tx.execute("INSERT INTO {version} (version_num) VALUES (:version)", version=REVISION)
    return REVISION


def replay_migrations(url: sa.URL, prefix: str, up_to: str = "head") -> None:
    from alembic import command, config, util  # slow to import, and only this needs it

    settings = config.Config()
    settings.set_main_option("script_location", str(Path(__file__).parents[1] / "migrations").replace("%", "%%"))
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    try:
        with engine.begin() as connection:
            settings.attributes.update(connection=connection, prefix=prefix)
            command.upgrade(settings, up_to)
    except util.CommandError as error:
        raise SchemaMismatch(f"The store at {urls.label_of(url)} cannot be migrated: {error}") from None
