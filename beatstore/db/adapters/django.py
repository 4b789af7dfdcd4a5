"""Django's database as the store, and its transactions as ours."""

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.utils.connection import ConnectionDoesNotExist

from beatstore.db import urls
from beatstore.db.adapters.base import CallerConnection
from beatstore.db.channel import CursorChannel
from beatstore.model.errors import InvalidSettings

# Options that Django acts on itself, or that shape only its own cursors and rows.
_DJANGO_OPTIONS = {
    *("assume_role", "isolation_level", "pool", "server_side_binding", "init_command"),
    *("cursor_factory", "connection_factory", "row_factory", "context", "conv", "cursorclass"),
}
_memos: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _url(driver: str, **parts: Any) -> str:
    return sa.URL.create(driver, **parts).render_as_string(hide_password=False)


def store_url(alias: str = DEFAULT_DB_ALIAS) -> str:
    """The URL of one of `DATABASES`, for the driver that Django uses."""
    with blaming_settings(alias):
        urls.parse(url := _url_of(connections[alias]))
    return url


@contextlib.contextmanager
def blaming_settings(alias: str) -> Iterator[None]:
    try:
        yield
    except (ImproperlyConfigured, ConnectionDoesNotExist, InvalidSettings) as error:
        raise InvalidSettings(f'chains_store_url says that the store is DATABASES["{alias}"]. {error}') from None


def is_in_memory(connection: Any) -> bool:
    return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())


def _url_of(connection: Any) -> str:
    given = connection.settings_dict
    if is_in_memory(connection):
        raise InvalidSettings(
            "That SQLite database is in memory, as it is in tests by default, and schedulers and workers need a file. "
            'Use Simulation(app, store_url="django"), or add "TEST": {"NAME": BASE_DIR / "test.sqlite3"} to it.'
        )
    if connection.vendor == "sqlite":
        if (name := str(given["NAME"])).startswith("file:"):
            return f"sqlite:///{name}{'&' if '?' in name else '?'}uri=true"
        return _url("sqlite", database=name)
    if connection.vendor not in ("postgresql", "mysql"):
        raise InvalidSettings(f"The store cannot be kept in {connection.vendor}. Use PostgreSQL, MySQL or SQLite.")
    query, host, port = _query(given["OPTIONS"]), given["HOST"], str(given["PORT"] or "")
    if connection.vendor == "postgresql":  # where, unlike on MySQL, the settings win over the options
        overruled = [name for name in ("user", "password", "host", "port") if given[name.upper()]]
        query = {name: value for name, value in query.items() if name not in overruled}
    if "/" in (host or "") or "," in (host or "") or not (port or "0").isdecimal():
        query, host, port = {"host": host or "", "port": port} | query, None, ""
    return _url(
        f"{connection.vendor}+{connection.Database.__name__.lower().replace('.', '')}",
        username=given["USER"] or None,
        password=given["PASSWORD"] or None,
        host=host or None,
        port=int(port) if port else None,
        database=given["NAME"] or None,
        query=query,
    )


def _query(given: dict[str, Any]) -> dict[str, str]:
    options = {name: value for name, value in given.items() if name not in _DJANGO_OPTIONS}
    if isinstance(tls := options.get("ssl"), dict):
        options |= {name if re.match("ssl.", name) else f"ssl_{name}": value for name, value in tls.items()}
        options["ssl"] = None if "ssl_mode" in options else bool(tls)
    options["ssl"] = options.get("ssl") or None  # to the drivers, a false one is the same as none
    if role := given.get("assume_role"):
        options["options"] = f"{options.get('options', '')} -c role={role}".strip()
    return {name: _text(name, value) for name, value in options.items() if value not in (None, "")}


def _text(name: str, value: object) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise InvalidSettings(
            f"Its option {name} is a {type(value).__name__}, which no URL can carry. Give the option as text, or "
            "set chains_store_url to the database's URL."
        )
    return str(int(value) if isinstance(value, int) else value)


class _DjangoConnection(CursorChannel, CallerConnection):
    def __init__(self, connection: Any, cursor: Any) -> None:
        super().__init__(cursor, "format")
        self.dialect_name = connection.vendor
        self.label = f"Django's database {connection.alias!r} ({connection.settings_dict['NAME']})"
        self.memo = _memos.setdefault(connection, {}).setdefault(connection.settings_dict["NAME"], {})


class DjangoAdapter:
    def __init__(self, alias: str) -> None:
        self.alias = alias  # each thread has a connection of its own

    @contextlib.contextmanager
    def connection(self) -> Iterator[CallerConnection]:
        connection = connections[self.alias]
        inside = connection.in_atomic_block
        with contextlib.nullcontext() if inside else transaction.atomic(self.alias), connection.cursor() as cursor:
            yield _DjangoConnection(connection, cursor)

    def nested(self) -> contextlib.AbstractContextManager[Any]:
        return transaction.atomic(self.alias)  # type: ignore[no-any-return]

    def after_commit(self, callback: Callable[[], None]) -> None:
        if connections[self.alias].in_atomic_block:
            transaction.on_commit(callback, self.alias)
        else:
            callback()

    def transaction(self) -> object | None:
        # Django's transaction is ambient, so whatever block is open is one that the caller will commit.
        return self
