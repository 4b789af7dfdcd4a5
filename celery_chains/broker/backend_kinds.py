"""What it takes to stop waiting for each kind of result backend. An `owner` is an app or a task."""

import datetime
import json
import time
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from celery import Task

from beatstore.db.adapters import django_connections, sqlalchemy_connections
from celery_chains.broker import replies
from celery_chains.core import timeouts

T = TypeVar("T")

_SCALARS = (bytes, datetime.date, datetime.datetime, datetime.time, datetime.timedelta, Decimal, UUID)
_SQLALCHEMY = "celery.backends.database"
_TO_CONNECT = 5.0  # seconds at most


def only_replies(owner: Any) -> bool:
    """An app is not made to build its backend for this, since that may connect."""
    return replies.only_replies(owner.backend) if isinstance(owner, Task) else replies.backend_kind(owner) == "rpc"


def needs_another_thread(backend: Any, value: Any) -> bool:
    """Whether a call cannot be broken off in this thread, and another may make it.

    None may if it runs code that is not Celery's, which can go by the thread's Django connection or tenant.
    """
    kind = type(backend).__module__
    if timeouts.is_green() or not kind.startswith("celery.backends."):
        return False
    may_wait_in_c = kind == _SQLALCHEMY
    return (may_wait_in_c or not timeouts.has_alarm()) and _is_plain(value)


def _is_plain(value: Any) -> bool:
    """Whether encoding it runs no code of its own, as a lazy query would."""
    try:
        json.dumps(value.args if isinstance(value, BaseException) else value, default=_as_scalar)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _as_scalar(value: object) -> None:
    if type(value) not in _SCALARS:
        raise TypeError


def cutting_off(owner: Any, work: Callable[[], T], timeout: float) -> T:
    """Run `work`. A wait of a SQL backend ends in any thread or greenlet, as its connection is cut."""
    modules = [kind.__module__ for kind in type(owner.backend).__mro__]
    if _SQLALCHEMY in modules:
        return _cutting_off_sqlalchemy(work, timeout)
    if any(module.startswith("django_celery_results.") for module in modules):
        return _cutting_off_django(work, timeout)
    return work()


def _cutting_off_sqlalchemy(work: Callable[[], T], timeout: float) -> T:
    connections = sqlalchemy_connections.Connections(timeout, _TO_CONNECT)
    with timeouts.watchdog(timeout, connections.cut), connections.watched():
        return work()


def _cutting_off_django(work: Callable[[], T], timeout: float) -> T:
    connections, began = django_connections.of_thread(), time.monotonic()
    try:
        with (
            timeouts.watchdog(timeout, partial(django_connections.cut, connections)),
            django_connections.connecting_within(connections, min(timeout, _TO_CONNECT)),
        ):
            return work()
    finally:
        if time.monotonic() - began >= timeout:
            django_connections.close(connections)
