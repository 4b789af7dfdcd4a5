"""Checks of the small values that users pass. Each returns the value as we keep it, or raises InvalidTrigger."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from numbers import Real
from typing import Any
from uuid import UUID

from celery import Task
from celery.canvas import Signature

from beatstore import schedules
from beatstore.model import MAX_GROUP, MAX_NAME, Key, On
from beatstore.model.errors import InvalidSchedule, InvalidTrigger
from beatstore.model.text import storable

#: The type that Celery needs for an option of `apply_async`, and its name in a refusal.
_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("queue", "exchange", "routing_key", "serializer", "compression", "shadow"), (str, "text")),
    **dict.fromkeys(("headers", "retry_policy", "chord"), (Mapping, "a dict")),
    **dict.fromkeys(("stamped_headers", "chain"), (list | tuple | set, "a list")),
    "retries": (int, "a whole number"),
}
#: Parameters of `apply_async` that the sender fills in.
_NOT_STORED = ("args", "kwargs", "producer", "publisher", "connection", "router")


def checked_name(value: object, what: str, limit: int = MAX_NAME) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidTrigger(f"{what} must be text that is not empty, not {value!r:.60}.")
    if len(value) > limit:
        raise InvalidTrigger(f"{what} has {len(value):,} characters, and the limit is {limit}.")
    if storable(value) != value:
        raise InvalidTrigger(f"{what} holds a character that no database can store: {value!r}.")
    return str.__str__(value)


def as_group(value: Any) -> str:
    return checked_name(value, "A group", MAX_GROUP)


def as_id(value: Any) -> str:
    """From an id, or from anything that has one."""
    id = getattr(value, "id", value)
    return checked_name(str(id) if isinstance(id, UUID | Key) else id, "An id")


def as_instant(value: Any, field: str) -> datetime:
    try:
        return schedules.aware(datetime.fromisoformat(value.strip()) if isinstance(value, str) else value, field)
    except InvalidSchedule as error:
        raise InvalidTrigger(str(error)) from None
    except ValueError:
        raise InvalidTrigger(f"{field}: {value!r:.60} is not a time such as 2030-01-31T09:00:00Z.") from None


def as_duration(value: Any, field: str) -> timedelta:
    try:
        return schedules.duration(value, field)
    except InvalidSchedule as error:
        raise InvalidTrigger(str(error)) from None


def as_condition(value: Any) -> On:
    if not isinstance(value, On | str):
        raise InvalidTrigger(f"on: {value!r:.60} is not a condition. Use On.SUCCESS, On.FAILURE | On.VETO and so on.")
    if not (on := On(value)):
        raise InvalidTrigger("on names no outcome, so nothing would ever release the continuation.")
    return on


def as_key(value: Any) -> Key:
    if isinstance(value, Key):
        return Key(checked_name(value.name, "A trigger's name"), as_group(value.group))
    if isinstance(value, Task | Signature):
        raise InvalidTrigger(
            "A task cannot stand for a trigger. Give the trigger's name, a Key, a Job or a Batch; "
            "to follow every run of a task, use @continues_after or add_link."
        )
    return Key(checked_name(value, "A trigger's name"))


def as_period(value: Any, field: str) -> timedelta:
    if not (period := as_duration(value, field)):
        raise InvalidTrigger(f"{field} must be longer than zero.")
    return period


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse an option of `apply_async` that no firing could be sent or run with. Unknown ones are the broker's."""
    for name, value in options.items():
        if value is None:
            continue
        if name == "eta" or (name == "expires" and isinstance(value, str | datetime)):
            as_instant(value, name)
        elif name in ("countdown", "expires", "time_limit", "soft_time_limit"):
            as_duration(abs(value) if isinstance(value, Real) else value, name)  # Celery takes one below zero
        elif name == "priority" and not re.fullmatch(r"-?\d{1,9}(\.\d+)?", str(value)):
            raise InvalidTrigger(f"priority: {value!r:.40} is not a priority. Brokers take 0 to 255 at most.")
        elif name in _OPTION_TYPES and not isinstance(value, _OPTION_TYPES[name][0]):
            raise InvalidTrigger(f"{name}: give {_OPTION_TYPES[name][1]}, not {value!r:.60}.")
        elif name in _NOT_STORED:
            raise InvalidTrigger(f"{name} is no option that a stored call can have. Leave it out of the options.")
        elif name == "stamped_headers" and not all(isinstance(stamp, str) and stamp in options for stamp in value):
            raise InvalidTrigger(f"stamped_headers: {value!r:.60} names a stamp that is not among the options.")


def precision_of(time: Any) -> timedelta:
    """The smallest unit that a time was given in. A datetime with no fraction is in seconds."""
    if not isinstance(time, str):
        return timedelta(microseconds=1 if time.microsecond else 1_000_000)
    found = re.search(r"\d[T ](\d\d)(?::?(\d\d))?(?::?(\d\d))?(?:[.,](\d{1,6}))?", time)
    if found and found[4]:
        return timedelta(microseconds=10 ** (6 - len(found[4])))
    return timedelta(seconds=86_400 if not found else 1 if found[3] else 60 if found[2] else 3600)
