"""What a process keeps for each Celery app: its settings, its store and its vetoes."""

from __future__ import annotations

import copy
import os
import pkgutil
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from beatstore.db.database import Database
from beatstore.model import micros
from beatstore.model.errors import InvalidSettings
from celery_chains.compat import apps
from celery_chains.core.context import Context
from celery_chains.core.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


class Runtime:
    """One app's state. It reads and opens nothing until it must, since apps are often configured after `Chains`."""

    def __init__(self, app: Celery[Any]) -> None:
        self.app = app
        self.has_client = False
        self.vetoes: list[Callable[[Context], object]] = []
        #: Stands in for `chains_store_url` when beat runs an app that has no use for a shared store.
        self.fallback_url: str | None = None
        #: Called over and over while a caller waits for a job. A Simulation moves its clock here.
        self.pass_time: Callable[[float], float] | None = None

    @property
    def name(self) -> str:
        return (self.app.main or "__main__")[:255]

    @property
    def tasks(self) -> Mapping[str, Any]:
        return self.app.tasks if self.app.finalized or self.app.autofinalize else {}  # type: ignore[attr-defined]

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app)

    @cached_property
    def database(self) -> Database:
        try:
            return self.new_database()
        except InvalidSettings:
            vars(self).pop("settings", None)  # so that mending them takes effect
            raise

    def close(self) -> None:
        """Close the store's idle connections, if it has been opened."""
        if "database" in vars(self):
            self.database.close()

    def new_database(self) -> Database:
        url = self.settings.store_url or self.fallback_url
        if url is None:
            raise InvalidSettings(
                "chains_store_url is not set. Name a database that every scheduler and worker can reach, such as "
                'app.conf.chains_store_url = "postgresql+psycopg:///shop", or on a single host '
                '"sqlite:///chains.sqlite3". The environment variable CHAINS_STORE_URL does the same.'
            )
        if alias := django_alias(url):
            url = _needing_django("beatstore.db.adapters.django:store_url")(alias)
        return Database(url, self.settings.table_prefix, misfire_threshold=micros(self.settings.misfire_threshold))

    @cached_property
    def for_clients(self) -> Runtime:
        """Itself or, if the store is Django's, a twin whose `database` goes through Django's own connection."""
        try:
            if not (alias := django_alias(self.settings.store_url)):
                self.database  # noqa: B018  # which raises while the settings are wrong, so that this is not kept
                return self
            twin, threshold = copy.copy(self), micros(self.settings.misfire_threshold)
            twin.database = django_database(alias, self.settings.table_prefix, misfire_threshold=threshold)
        except InvalidSettings:
            vars(self).pop("settings", None)
            raise
        twin.for_clients = twin
        return twin


def django_alias(url: str | None) -> str | None:
    """Which of Django's databases the store's URL names, if any."""
    name, _, alias = (url or "").partition(":")
    return alias.strip() or "default" if name == "django" else None


def django_database(alias: str, prefix: str, **config: Any) -> Database:
    database: Database = _needing_django("beatstore.db.django_database:DjangoDatabase")(alias, prefix, **config)
    return database


def _needing_django(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except ImportError as error:
        raise InvalidSettings(
            f'chains_store_url is "django", and Django cannot be imported ({error}). Install celery-chains '
            "with its django extra, or give the database's URL."
        ) from None


def fallback_path(schedule_filename: str) -> str:
    """Where beat keeps the store of an app that names none."""
    return f"{os.path.abspath(schedule_filename)}.chains.sqlite3"


def runtime_of(app: Any) -> Runtime:
    app = apps.behind(app)
    runtime: Runtime | None = vars(app).get("_chains")
    if runtime is None:
        runtime = vars(app)["_chains"] = Runtime(app)
        runtimes.add(runtime)
    return runtime
