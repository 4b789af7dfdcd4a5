"""`beat_schedule` entries as triggers. What cannot be stored stays with the live entry."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from celery.beat import ScheduleEntry

from beatstore.commands import declarations
from beatstore.commands.declarations import Declared
from beatstore.model import MAX_NAME, SECOND, Key, new_id
from beatstore.model.errors import InvalidSchedule, InvalidTrigger
from beatstore.model.rows import UNUSABLE, TriggerRow
from beatstore.model.states import EntryKind
from beatstore.model.text import as_reason, digest, error_text, storable
from beatstore.model.transitions import Transition
from beatstore.schedules import Crontab, Schedule
from celery_chains.client import calls, definitions
from celery_chains.client.trigger import Trigger
from celery_chains.core import packing
from celery_chains.core.messages import ONLY_OURS, Call, plain_options
from celery_chains.core.runtime import Runtime
from celery_chains.core.schedules import app_zone, as_schedule, is_storable

SOURCE = "beat_schedule"


def key_of(name: object, task: object) -> Key:
    """An entry's key, shortened if need be. Celery names an unnamed entry after its arguments, which may be secret."""
    text = storable(str(name))
    text = text if text.strip() and len(text) <= MAX_NAME else f"{text[:230]}~{digest(text)[:16]}"
    if text.startswith(f"{task}(") and text != f"{task}()":
        return Key(f"{str(task)[:230]}~{digest(text)[:16]}")
    return Key(text)


class Entry(ScheduleEntry):
    """Also takes our own schedules, which Celery's entry would try to give an `app`."""

    app: Any

    def __init__(self, *args: Any, **fields: Any) -> None:
        own = fields.pop("schedule") if isinstance(fields.get("schedule"), Schedule) else None
        super().__init__(*args, **fields)
        self.schedule: Any = own or self.schedule

    def default_now(self) -> Any:
        return self.app.now() if isinstance(self.schedule, Schedule) else super().default_now()


def copy_of(entry: Any) -> Any:
    """A shallow copy. `copy.copy` would use the entry's `__reduce__`, which takes the app from its schedule."""
    copy = object.__new__(type(entry))
    vars(copy).update(vars(entry))
    return copy


def refused(key: Key, task: object, reason: str, source: str) -> Declared:
    """A trigger that never fires, so that listings say what is wrong with its declaration."""
    row = TriggerRow(new_id(), key.name, storable(str(task))[:MAX_NAME], key.group, live_schedule=UNUSABLE)
    Transition.PARK.apply(row)
    row.reason = as_reason(reason)
    return Declared(row, digest(UNUSABLE, row.reason), source)


def fault_of(given: object, error: Exception) -> str:
    """Why Celery could make no entry of this item of `beat_schedule`."""
    if isinstance(given, Mapping) and isinstance(error, AttributeError):
        try:
            as_schedule(given.get("schedule"), "UTC")
        except InvalidSchedule as clearer:
            return str(clearer)
    return f"An entry is a dict of task, schedule, args, kwargs, options and relative. {error_text(error)}"


def declare(key: Key, task: object, source: str, build: Callable[[], TriggerRow]) -> Declared:
    try:
        return declarations.as_declared(build(), source)
    except Exception as error:
        return refused(key, task, str(error) if isinstance(error, ValueError) else error_text(error), source)


def declare_entry(runtime: Runtime, entry: Any, reports: bool, track_all: bool = False) -> Declared:
    key = key_of(entry.name, entry.task)
    return declare(key, entry.task, SOURCE, lambda: entry_row(runtime, key, entry, reports, track_all))


def declare_scheduled(runtime: Runtime, trigger: Trigger) -> Declared:
    return declare(trigger.key, trigger.task.task, "@scheduled", lambda: definitions.trigger_row(runtime, trigger))


def entry_row(runtime: Runtime, key: Key, entry: Any, reports: bool, track_all: bool = False) -> TriggerRow:
    options = dict(entry.options)
    fields = options.pop("chains", None)
    if not isinstance(fields or {}, Mapping) or not {"name", "group", "task", "schedule"}.isdisjoint(fields or {}):
        raise InvalidTrigger('"chains" takes a dict of Trigger fields other than name, group, task and schedule.')
    if not isinstance(entry.task, str):
        raise InvalidTrigger('"task" must be the name of a task, such as "shop.tasks.report" or report.name.')
    if entry.schedule is None:
        raise InvalidTrigger("The entry has no schedule.")
    schedule = as_schedule(entry.schedule, app_zone(runtime.app)) if is_storable(entry.schedule) else None
    if misplaced := sorted(ONLY_OURS.intersection(options)):
        raise InvalidTrigger(
            f'`{misplaced[0]}` is no option of Celery. Fields of ours go in "options": {{"chains": ...}}.'
        )
    trigger = Trigger(key.name, entry.task, schedule=schedule, **fields or {})
    row = definitions.fields_row(runtime, trigger, new_id())
    call = Call.of(entry.task, runtime.tasks)
    call.args, call.kwargs, call.options = list(entry.args or ()), dict(entry.kwargs), plain_options(options)
    row.task, row.entry = call.name, EntryKind.STORED
    try:
        if call.needs_packing(runtime.app):
            raise InvalidTrigger("JSON would change its arguments, so they cannot be joined with a result.")
        row.message = call.to_stored(runtime.app)
    except InvalidTrigger:
        row.message, row.entry = json.dumps({**packing.sketch(call.args, call.kwargs), "options": {}}), EntryKind.LIVE
        if row.pass_result:
            raise
    if schedule is None:
        if row.start_at or row.end_at or row.delay or row.calendar or row.own_calendar:
            raise InvalidTrigger("Its schedule decides for itself, so it takes no start_at, end_at, delay or calendar.")
        words = re.sub(r" at 0x[0-9a-f]+", "", repr(entry.schedule))
        row.live_schedule = as_reason(f"Decided by beat: {words}")
    elif isinstance(schedule, Crontab) and (deadline := runtime.app.conf.get("beat_cron_starting_deadline")):
        row.deadline = int(deadline * SECOND)
    row.tracked = track_all or (reports and (fields is not None or _has_one_outcome(runtime, call)))
    if row.tracked or (fields or {}).get("exclusive"):
        row.exclusive_name = call.exclusive_name((fields or {}).get("exclusive", False))
    if row.tracked or trigger.limits:
        row.limits = calls.limits_of(call, row.pass_result, trigger.limits)
    declarations.check_tracking(row)
    return row


def _has_one_outcome(runtime: Runtime, call: Call) -> bool:
    """Whether the entry can be tracked."""
    plain = call.task is not None and not runtime.app.conf.task_always_eager and "task_id" not in call.options
    return plain and not call.is_broadcast(runtime.app)
