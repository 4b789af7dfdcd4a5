"""What `manage.py check` says of our settings. It opens no connection."""

import difflib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from django.conf import settings
from django.core.checks import Error, Warning

from beatstore.model.errors import InvalidSettings
from celery_chains.core.runtime import Runtime, django_alias
from celery_chains.core.settings import Settings
from celery_chains.django import stores

_BACKENDS = ("celery_chains.django.TasksBackend", "celery_chains.django.backend.TasksBackend")


def our_backends() -> list[Any]:
    """Those in `TASKS`."""
    aliases = [alias for alias, each in getattr(settings, "TASKS", {}).items() if each.get("BACKEND") in _BACKENDS]
    return [import_module("celery_chains.django.backend").tasks.task_backends[alias] for alias in aliases]


def check_settings(**_: Any) -> list[Any]:
    return [*_unknown_names(), *(found for runtime in stores.of_project() for found in _of_app(runtime))]


def _unknown_names() -> Iterator[Any]:
    known = [f"CELERY_CHAINS_{name.upper()}" for name in Settings.model_fields]
    for name in dir(settings):
        if name.startswith("CELERY_CHAINS_") and name not in known:
            hint = f"Did you mean {difflib.get_close_matches(name, known, 1, 0)[0]}?"
            yield Warning(f"{name} is no setting of celery-chains.", hint, id="celery_chains.W001")


def _of_app(runtime: Runtime) -> Iterator[Any]:
    fresh = Runtime(runtime.app)  # so that nothing is kept from before a test database is made
    try:
        if fresh.settings.store_url is None:
            yield Warning(
                f"The Celery app {runtime.name!r} has no chains_store_url.",
                'Set CELERY_CHAINS_STORE_URL = "django", and import the app in the project\'s __init__.py.',
                id="celery_chains.W002",
            )
            return
        fresh.for_clients  # noqa: B018
    except InvalidSettings as error:
        yield Error(str(error), id="celery_chains.E001")
        return
    if not django_alias(fresh.settings.store_url) and any(each.app is runtime.app for each in our_backends()):
        yield Warning(
            "Tasks are not enqueued in Django's transactions, since the store is given by its URL.",
            'Set CELERY_CHAINS_STORE_URL = "django".',
            id="celery_chains.W003",
        )
