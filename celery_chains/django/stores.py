"""The project's Celery apps, and the stores that they keep in Django's databases."""

from celery import current_app

from beatstore.db.database import Database
from celery_chains.core.runtime import Runtime, django_alias, runtime_of, runtimes
from celery_chains.core.settings import Settings


def of_project() -> list[Runtime]:
    """Those of the apps that have a client, or else that of Celery's current app."""
    return [runtime for runtime in list(runtimes) if runtime.has_client] or [runtime_of(current_app)]


def kept_in(alias: str) -> list[Database]:
    found = (each for each in of_project() if django_alias(Settings.of(each.app).store_url) == alias)
    return [*{runtime.settings.table_prefix: runtime.for_clients.database for runtime in found}.values()]
