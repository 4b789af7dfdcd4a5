"""The running thread's connections in Django, which django-celery-results writes through. Django is not imported."""

import sys
from typing import Any


def _all() -> list[Any]:
    is_in_use = "django.db" in sys.modules and sys.modules["django.conf"].settings.configured
    return list(sys.modules["django.db"].connections.all()) if is_in_use else []


def used_by(backend: Any) -> list[Any]:
    """Those that this result backend may write through. Each has the driver's own as its `connection`."""
    is_djangos = any(kind.__module__.startswith("django_celery_results.") for kind in type(backend).__mro__)
    return _all() if is_djangos else []


def close() -> None:
    for connection in _all():
        connection.close()
