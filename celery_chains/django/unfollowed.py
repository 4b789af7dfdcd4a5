"""Counting django-celery-beat's rows that nothing fires, for a project that runs the plain scheduler."""

from django.db import DatabaseError, connections
from django_celery_beat.models import PeriodicTask

from beatstore.commands import following
from beatstore.engine import lookup
from celery_chains.beat import entries
from celery_chains.core.runtime import Runtime


def count(runtime: Runtime) -> int:
    if runtime.database.read(following.is_followed):
        return 0
    enabled = PeriodicTask.objects.filter(enabled=True).exclude(name="celery.backend_cleanup")
    try:
        keys = [entries.key_of(name, task) for name, task in enabled.values_list("name", "task")]
    except DatabaseError:  # its tables were never made, or are out of reach
        return 0
    finally:
        if not (connection := connections[enabled.db]).in_atomic_block:
            connection.close()
    return len(runtime.database.read(lambda tx: lookup.missing(tx, keys)))
