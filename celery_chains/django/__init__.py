"""The Django app. Its names are loaded at their first use, since they need Django's models or its tasks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_chains.django.backend import TasksBackend
    from celery_chains.django.scheduler import Scheduler

__all__ = ["Scheduler", "TasksBackend"]
_HOMES = {"Scheduler": "scheduler", "TasksBackend": "backend"}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'celery_chains.django' has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
