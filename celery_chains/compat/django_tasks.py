"""Django's task framework, or its backport for Django 5, which keeps the same names in another package."""

from importlib import import_module
from typing import Any

_django, _settings = import_module("django"), import_module("django.conf").settings
_BACKPORT = _django.VERSION < (6,) or "django_tasks" in _settings.INSTALLED_APPS
_PACKAGE = "django_tasks" if _BACKPORT else "django.tasks"

task_backends: Any = import_module(_PACKAGE).task_backends
base: Any = import_module(f"{_PACKAGE}.base")
signals: Any = import_module(f"{_PACKAGE}.signals")
TaskResultDoesNotExist: Any = import_module(f"{_PACKAGE}.exceptions").TaskResultDoesNotExist
BaseTaskBackend: Any = import_module(f"{_PACKAGE}.backends.base").BaseTaskBackend
normalize_json: Any = import_module("django_tasks.utils" if _BACKPORT else "django.utils.json").normalize_json


def change(result: Any, **fields: Any) -> None:
    """A result is frozen, and has no other way to be given its `return_value`."""
    for name, value in fields.items():
        object.__setattr__(result, "_return_value" if name == "return_value" else name, value)
