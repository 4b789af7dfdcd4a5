"""What the columns of a django-celery-beat row mean, as a trigger."""

import functools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

from celery import schedules as stock
from django.conf import settings
from django.db import router
from django.db.models import Q
from django.utils import timezone
from django_celery_beat import models
from kombu.utils.json import loads

from beatstore.commands.declarations import ROWS, Declared
from beatstore.model import Key, Misfire, instant, micros
from beatstore.model.errors import InvalidTrigger
from beatstore.model.rows import TriggerRow
from beatstore.model.states import EntryKind
from beatstore.model.text import digest
from beatstore.schedules import Every, Schedule
from celery_chains.beat import entries
from celery_chains.client import limits
from celery_chains.core.messages import Call
from celery_chains.core.runtime import Runtime
from celery_chains.core.schedules import app_zone, as_schedule, preview

_PAGE = 5000
_SCHEDULES = {
    "interval": (models.IntervalSchedule, ("every", "period")),
    "crontab": (models.CrontabSchedule, ("minute", "hour", "day_of_week", "day_of_month", "month_of_year", "timezone")),
    "solar": (models.SolarSchedule, ("event", "latitude", "longitude")),
    "clocked": (models.ClockedSchedule, ("clocked_time",)),
}


class Row(NamedTuple):
    """The columns that people edit. Each kind of schedule is the tuple of that row's columns, if it has one."""

    id: int
    name: str
    task: str
    args: str | None
    kwargs: str | None
    headers: str | None
    queue: str | None
    exchange: str | None
    routing_key: str | None
    priority: int | None
    expires: datetime | None
    expire_seconds: int | None
    one_off: bool
    start_time: datetime | None
    description: str
    interval: Any
    crontab: Any
    solar: Any
    clocked: Any

    @property
    def key(self) -> Key:
        return entries.key_of(self.name, self.task)

    @property
    def runs_once(self) -> bool:
        return self.one_off or self.clocked is not None


class Past(NamedTuple):
    """The columns that say when a row has run."""

    last_run_at: datetime | None
    total_run_count: int
    date_changed: datetime

    @property
    def last_run(self) -> int | None:
        return None if self.last_run_at is None else micros(_aware(self.last_run_at, _zone_of_last_runs()))


def alias() -> str:
    """The database that the rows are written to. A replica might be behind."""
    return str(router.db_for_write(models.PeriodicTask))


def table() -> Any:
    return models.PeriodicTask.objects.using(alias())


def marker() -> Any:
    """django-celery-beat changes this whenever a row or a schedule changes."""
    return models.PeriodicTasks.objects.using(alias()).values_list("last_update", flat=True).first()


def enabled() -> Iterator[Row]:
    """All of them, a page at a time."""
    page = [*_read(table().order_by("id"), limit=_PAGE)]
    while page:
        yield from (row for row, _ in page)
        page = [*_read(table().filter(id__gt=page[-1][0].id).order_by("id"), limit=_PAGE)]


def once_among(ids: Iterable[int]) -> set[int]:
    once = table().filter(Q(one_off=True) | Q(clocked__isnull=False), id__in=ids, enabled=True)
    return set(once.values_list("id", flat=True))


def with_pasts(rows: Any) -> list[tuple[Row, Past]]:
    """Those of the query's rows that are enabled."""
    return [(row, Past(*past)) for row, past in _read(rows, Past._fields)]


def _read(query: Any, more: tuple[str, ...] = (), limit: int | None = None) -> Iterator[tuple[Row, tuple[Any, ...]]]:
    found, end = list(query.filter(enabled=True).values_list(*Row._fields, *more)[:limit]), len(Row._fields)
    start, schedules = end - len(_SCHEDULES), []
    for place, (model, columns) in enumerate(_SCHEDULES.values(), start):
        ids = {each[place] for each in found} - {None}
        wanted = model.objects.using(alias()).filter(id__in=ids).order_by().values_list("id", *columns)
        schedules.append({each[0]: each[1:] for each in wanted})
    for each in found:
        yield Row(*each[:start], *map(dict.get, schedules, each[start:end])), each[end:]


def _is_tz_aware() -> bool:
    return bool(getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True))


def _zone_of_last_runs() -> Any:
    return timezone.get_default_timezone() if _is_tz_aware() else UTC


def _aware(moment: datetime, zone: Any = UTC) -> datetime:
    """Without `USE_TZ` the columns have no zone, and django-celery-beat reads most of them as UTC."""
    return moment if timezone.is_aware(moment) else moment.replace(tzinfo=zone)


def as_last_run(moment: int) -> datetime:
    return instant(moment) if settings.USE_TZ else instant(moment).astimezone(_zone_of_last_runs()).replace(tzinfo=None)


def is_spent(row: Row, past: Past) -> bool:
    """Whether it is a one-off that has had its run. One that was given a clocked time after its last run has not."""
    is_new = row.clocked and past.last_run and past.last_run < micros(_aware(row.clocked[0]))
    return row.one_off and past.total_run_count > 0 and not is_new


def expiry(row: Row) -> int | None:
    return None if row.expires is None else micros(_aware(row.expires))


class Translator:
    """Makes the declarations of one app's rows."""

    def __init__(self, runtime: Runtime, reports: bool) -> None:
        self.runtime, self.reports = runtime, reports
        self._of_task = functools.cache(self._what_the_code_adds)
        self._schedule = functools.lru_cache(maxsize=1024)(self._make_schedule)

    def _what_the_code_adds(self, task: str) -> str:
        call, app = Call(task, self.runtime.tasks.get(task)), self.runtime.app
        own = call.task_options(), getattr(call.task, "exclusive", None), limits.of_task(call.task)
        return repr((own, self.reports, app_zone(app), _is_tz_aware(), app.conf.get("beat_cron_starting_deadline")))

    def digest_of(self, row: Row) -> str:
        """A row's digest, without making its trigger. A one-off that has run is armed again if this changes."""
        if row.runs_once:
            return digest(repr(row._replace(description="")))
        return digest(repr(row), self._of_task(row.task))

    def declare(self, row: Row, past: Past, now: int, stored: TriggerRow | None) -> Declared:
        """A row's declaration. One that makes no trigger is declared as a parked one."""
        since = self._counts_from(row, past)
        item = entries.declare(row.key, row.task, ROWS, lambda: self._trigger(row, past, since, now, stored))
        if item.row.entry == EntryKind.ROW:
            item.digest, item.last_run = self.digest_of(row), since
            if row.start_time and past.last_run is None and item.row.schedule and item.row.start_at is None:
                item.last_run = self._before_a_slot(row, now)
            elif item.row.misfire == Misfire.FIRE_ONCE and isinstance(every := self._schedule_of(row), Every):
                # Its last run may be out of date or wiped, so however overdue it looks, it runs once.
                item.last_run = max(since, now - micros(every.interval))
        return item

    def _counts_from(self, row: Row, past: Past) -> int:
        if past.last_run is None and row.start_time:
            return micros(_aware(row.start_time)) - 1
        return past.last_run or micros(_aware(past.date_changed, timezone.get_default_timezone()))

    def _before_a_slot(self, row: Row, now: int) -> int:
        """A row that has never run is due at once when its start time has passed."""
        schedule, moment = self._schedule_of(row), instant(now)
        if isinstance(schedule, Every):
            return micros(moment - schedule.interval)
        back = (moment - timedelta(minutes=2**doublings) for doublings in range(23))
        return micros(next((at for at in back if preview(schedule, at, 1, end_at=moment)), moment))

    def _trigger(self, row: Row, past: Past, since: int, now: int, stored: TriggerRow | None) -> TriggerRow:
        headers = _json(row, "headers", dict)
        options = {name: getattr(row, name) for name in ("queue", "exchange", "routing_key", "priority")}
        options = {name: value for name, value in options.items() if value not in (None, "")}
        if expires := (row.expires and _aware(row.expires)) or row.expire_seconds:
            options["expires"] = expires
        if "chains" in headers:
            options["chains"] = headers.pop("chains")
        options["headers"] = headers | {"periodic_task_name": row.name}
        args, kwargs, schedule = _json(row, "args", list), _json(row, "kwargs", dict), self._schedule_of(row)
        entry = SimpleNamespace(task=row.task, args=args, kwargs=kwargs, options=options, schedule=schedule)
        trigger = entries.entry_row(self.runtime, row.key, entry, self.reports)
        if trigger.entry == EntryKind.LIVE:
            raise InvalidTrigger("Its arguments are larger than 1 MiB, or cannot be stored for another reason.")
        trigger.entry, trigger.end_at = EntryKind.ROW, expiry(row) or trigger.end_at
        start = row.start_time and micros(_aware(row.start_time))
        if row.runs_once:
            trigger.schedule, trigger.start_at = None, max(self._only_slot(row, past, since, now), start or 0)
            return trigger
        trigger.description = trigger.description or row.description[:10_000]
        if start and (start > now or (stored and stored.start_at == start)):
            trigger.start_at = start
        return trigger

    def _only_slot(self, row: Row, past: Past, since: int, now: int) -> int:
        if row.clocked and not (row.interval or row.crontab or row.solar):
            return micros(_aware(row.clocked[0]))
        if row.start_time and past.last_run is None and (row.interval or since < now):
            return since + 1
        if not (slots := preview(self._schedule_of(row), instant(since), 1)):
            raise InvalidTrigger("Its schedule names no time.")
        return micros(slots[0])

    def _schedule_of(self, row: Row) -> Schedule:
        return self._schedule(row.interval, row.crontab, row.solar, row.clocked is not None)

    def _make_schedule(self, interval: Any, crontab: Any, solar: Any, is_clocked: bool) -> Schedule:
        zone = app_zone(self.runtime.app)
        if interval:
            return Every(timedelta(**{interval[1]: interval[0]}))
        if crontab:
            return as_schedule(stock.crontab(*crontab[:5]), str(crontab[5]) if _is_tz_aware() else zone)
        if solar:
            return as_schedule(stock.solar(solar[0], float(solar[1]), float(solar[2])), zone)
        if is_clocked:
            return Every(1)  # an entry needs one, and the one-off drops it
        raise InvalidTrigger("It has no interval, crontab, solar or clocked schedule.")


def _json(row: Row, column: str, kind: type) -> Any:
    try:
        value = loads((getattr(row, column) or "").strip() or "null")
    except ValueError as error:
        raise InvalidTrigger(f"Its {column} are not JSON: {error}.") from None
    if value and not isinstance(value, kind):
        raise InvalidTrigger(f"Its {column} must be a JSON {'list' if kind is list else 'object'}.")
    return value or kind()
