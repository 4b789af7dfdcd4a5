"""`Limit`, and filling in its key from a call's arguments."""

import contextlib
import functools
import inspect
import json
import math
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from beatstore.model import SECOND, micros
from beatstore.model.errors import InvalidTrigger
from beatstore.model.key_rows import LimitRow
from beatstore.model.limits import PREFIX, Use
from beatstore.model.text import digest, storable
from celery_chains.client import plugins
from celery_chains.core.checks import as_duration, checked_name

Rate = str | tuple[int, timedelta | float]

_PERIODS = {"s": 1, "m": 60, "h": 3600}
_LONGEST_SPACING = 3660 * 86_400 * SECOND
#: Stands for an argument that only the worker will have: the parent's result.
LATER = object()


@dataclass(frozen=True)
class Limit:
    """At most `concurrent` attempts at once, and starts no faster than `rate`, for each key, across all workers.

    `key` may name the task's arguments, as in "api:{tenant}". `rate` is "10/s", "100/m", "5/h" or (count, period).
    """

    key: str
    concurrent: int | None = None
    rate: Rate | None = None

    def __post_init__(self) -> None:
        names_in(checked_name(self.key, "A limit's key"))
        if self.concurrent is None and self.rate is None:
            raise InvalidTrigger(f"The limit {self.key} limits nothing. Give `concurrent`, `rate` or both.")
        if self.concurrent is not None and not (type(self.concurrent) is int and 0 < self.concurrent < 2**31):
            raise InvalidTrigger(f"concurrent is a whole number from 1 to 2**31 - 1, and not {self.concurrent!r:.40}.")
        self._use()
        plugins.install()  # so that the app's workers keep to it, whatever else the app uses

    def _use(self, of_task: bool = False) -> Use:
        rate: Any = self.rate
        if isinstance(rate, list | tuple) and len(rate) == 2:
            rate = [rate[0], micros(as_duration(rate[1], "A rate's period")) / SECOND]
        return Use(self.key, None, self.concurrent, None if rate is None else _spacing(rate), rate, of_task)

    @classmethod
    def _of(cls, use: Use) -> "Limit":
        return cls(use.template, use.concurrent, _as_rate(use.rate))


@dataclass(frozen=True, slots=True)
class LimitInfo:
    """A key in use. `running` counts the attempts that hold it, from when they are sent."""

    key: str
    concurrent: int | None
    rate: Rate | None
    running: int
    waiting: int
    exclusive: bool  # it is an exclusive name

    @classmethod
    def of(cls, row: LimitRow, waiting: int) -> "LimitInfo":
        rate = _as_rate(json.loads(row.rate or "null"))
        return cls(row.name, row.concurrent, rate, row.taken, waiting, not row.id.startswith(PREFIX))


def _as_rate(stored: Any) -> Rate | None:
    return (stored[0], timedelta(seconds=stored[1])) if isinstance(stored, list) else stored


def _spacing(rate: Any) -> int:
    count: float = 0
    if isinstance(rate, str) and (found := re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*(?:/\s*([smh])\s*)?", rate.lower())):
        count, period = float(found[1]), _PERIODS[found[2] or "s"]
    elif isinstance(rate, list) and len(rate) == 2 and type(rate[0]) is int and rate[0] < 2**31:
        count, period = rate
    if count <= 0 or not 0 < period * SECOND / count <= _LONGEST_SPACING:
        raise InvalidTrigger(
            f'{rate!r:.40} is not a rate. Write "10/s", "100/m", "5/h" or (count, period), above zero.'
        )
    return math.ceil(period * SECOND / count)


@functools.lru_cache(maxsize=1024)
def names_in(template: str) -> frozenset[str]:
    with contextlib.suppress(ValueError):
        fields = [field for _, *field in string.Formatter().parse(template) if field[0] is not None]
        if all(str(name).isidentifier() and not spec and not conversion for name, spec, conversion in fields):
            return frozenset(str(field[0]) for field in fields)
    raise InvalidTrigger(f'The key {template} may hold only the bare names of arguments, as in "api:{{tenant}}".')


def as_limits(value: Any) -> list[Limit]:
    """From one limit or a list of them, each a `Limit` or its arguments as a dict."""
    given = [] if value is None else value if isinstance(value, list | tuple) else [value]
    try:
        limits = [each if isinstance(each, Limit) else Limit(**each) for each in given[:21]]
    except TypeError:
        raise InvalidTrigger(f"limits takes a Limit or a list of them, and not {value!r:.60}.") from None
    if len(limits) > 20:
        raise InvalidTrigger("A task can have 20 limits, and this one has more.")
    for number in ("concurrent", "rate"):
        keys = [limit.key for limit in limits if getattr(limit, number)]
        if len(set(keys)) < len(keys):
            raise InvalidTrigger(f"Two limits give one key a `{number}` each. To have both, give them a key each.")
    return limits


def of_task(task: Any) -> list[Limit]:
    """Its `limits` option. An attribute of that name with no `Limit` in it is the app's own affair."""
    value = getattr(task, "limits", None)
    given = value if isinstance(value, list | tuple) else [value]
    return as_limits(given) if value and any(isinstance(each, Limit) for each in given) else []


def uses(limits: Iterable[Limit], of_task: bool = False) -> list[Use]:
    return [limit._use(of_task) for limit in limits]


@functools.lru_cache(maxsize=1024)
def _signature(task: Any) -> inspect.Signature:
    return inspect.signature(task.run)


def arguments(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name, with the defaults. Of a task that this process does not have, only the keywords are known."""
    parameters = _signature(task).parameters.values() if task else ()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    places = (each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
    return defaults | dict(zip(places, args, strict=False)) | dict(kwargs)


def filled(use: Use, values: Mapping[str, Any]) -> Use:
    """With its key, if the call has all that the key names."""
    named = {name: values.get(name, LATER) for name in names_in(use.template)}
    if any(value is LATER for value in named.values()):
        return use._replace(key=None)
    key = storable(use.template.format_map({name: str(value) for name, value in named.items()}))
    return use._replace(key=key if len(key) <= 255 else f"{key[:230]}~{digest(key)[:24]}")


def check_names(limits: Iterable[Limit], known: Iterable[str], whose: str) -> None:
    for limit in limits:
        if unknown := sorted(names_in(limit.key).difference(known)):
            raise InvalidTrigger(f"The limit {limit.key} names `{unknown[0]}`, which is no argument of {whose}.")


def check_task(task: Any) -> None:
    if limits := of_task(task):
        parameters = _signature(task).parameters.values()
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        check_names(limits, named, f"the task {task.name}")
