"""The running thread's own connections in Django, for work that must not wait for ever. It imports no Django."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from beatstore.db import deadlines


def of_thread() -> list[Any]:
    is_in_use = "django.db" in sys.modules and sys.modules["django.conf"].settings.configured
    return list(sys.modules["django.db"].connections.all()) if is_in_use else []


@contextlib.contextmanager
def connecting_within(connections: Sequence[Any], seconds: float) -> Iterator[None]:
    """Limit each try to connect, unless the project does. A driver shows no socket to cut until it has connected."""
    own = [(each, each.settings_dict) for each in connections if each.vendor in ("postgresql", "mysql")]
    for each, settings in own:  # in a copy, since other threads share them
        each.settings_dict = settings | {"OPTIONS": {"connect_timeout": math.ceil(seconds)} | settings["OPTIONS"]}
    try:
        yield
    finally:
        for each, settings in own:
            each.settings_dict = settings


def cut(connections: Sequence[Any]) -> None:
    """From any thread. Their own must `close` them afterwards."""
    for each in connections:
        deadlines.cut(each.connection)


def close(connections: Sequence[Any]) -> None:
    for each in connections:
        each.close()
