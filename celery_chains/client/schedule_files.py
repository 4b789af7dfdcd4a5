"""A schedule file's jobs and triggers as rows for the store. All checks that need no store are made here."""

import os
from datetime import datetime
from typing import Any

from beatstore import schedules
from beatstore.commands import declarations, loading
from beatstore.commands.declarations import Declared
from beatstore.commands.loading import Loaded, Plan
from beatstore.model import SECOND, Key, Misfire, On
from beatstore.model.errors import InvalidTrigger
from beatstore.model.transitions import Transition
from celery_chains.client import definitions
from celery_chains.client.scopes import Scope
from celery_chains.client.trigger import Trigger
from celery_chains.core.runtime import Runtime
from celery_chains.core.schedules import app_zone
from celery_chains.quartz import layout, model, syntax
from celery_chains.quartz.layout import within
from celery_chains.quartz.sources import naming, source_of
from celery_chains.quartz.timing import schedule_of

#: A job's data map is copied into each of its triggers, so a small file could ask for any amount of memory.
MAX_ARGUMENTS = 64 * 1024 * 1024


def load(scope: Scope, path: str | os.PathLike[str]) -> Loaded:
    """Store the file's triggers as made at run time, all or none."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidTrigger(f"{path!r:.80} is not the path of a schedule file.")
    with naming(path):
        plan = read_plan(scope.runtime, path, tracked=True)
        return scope.run(lambda tx: loading.load(tx, None, plan))


def read_plan(runtime: Runtime, path: str | os.PathLike[str], tracked: bool) -> Plan:
    document = layout.document(*syntax.read(path))
    plan = Plan(source_of(path), deletions=document.deletions)
    jobs = {job.key: job for job, _ in document.jobs}
    _refuse_duplicates("job", [job.key for job, _ in document.jobs])
    used = {Key(trigger.job_name, trigger.job_group) for trigger, _ in document.triggers}
    idle = [(job, directives) for job, directives in document.jobs if job.key not in used]
    plan.idle_jobs = [job.key for job, _ in idle if not job.durable]
    held = [(job, directives) for job, directives in idle if job.durable]
    parts: list[tuple[model.Job | model.Trigger, model.Directives]] = [*document.triggers, *held]
    _refuse_duplicates("trigger or held job", [part.key for part, _ in parts])
    planner, size = _Planner(runtime, plan.source, jobs, tracked), 0
    for part, directives in parts:
        with within(f"{type(part).__name__} {str(part.key)[:400]}"):
            item = planner.held(part) if isinstance(part, model.Job) else planner.trigger(part)
            item.keeps_position = directives.schedule_trigger_relative_to_replaced_trigger
            if (size := size + len(item.row.message) + len(item.row.description)) > MAX_ARGUMENTS:
                raise InvalidTrigger("With this one the triggers' arguments pass 64 MiB together, which is the limit.")
        plan.items.append(item)
        plan.on_duplicate[item.row.key] = directives.on_duplicate
    return plan


def _refuse_duplicates(what: str, keys: list[Key]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise InvalidTrigger(f"The key {str(key)[:400]} is given twice. Give each {what} a name of its own.")
        seen.add(key)


class _Planner:
    def __init__(self, runtime: Runtime, source: str, jobs: dict[Key, model.Job], tracked: bool) -> None:
        self.runtime, self.source, self.jobs, self.tracked = runtime, source, jobs, tracked
        self.zone = schedules.zone(app_zone(runtime.app))

    def held(self, job: model.Job) -> Declared:
        item = self._item(job, job, {}, None, description=job.description)
        item.row.is_job = True
        Transition.HOLD.apply(item.row)
        return item

    def trigger(self, given: model.Trigger) -> Declared:
        job, kind, parent = self._job_of(given), given.kind, given.continues_after
        schedule, seconds = schedule_of(kind), given.start_time_seconds_in_future
        counts_from_start = isinstance(schedule, schedules.Every | schedules.CalendarInterval)
        if not seconds:  # in Quartz, an interval first fires at its start, which is now unless it is given
            seconds = 0 if counts_from_start and given.start_time is None and parent is None else None
        endless = isinstance(kind, model.Simple) and kind.repeat_count == -1
        never_ends = given.end_time is not None and given.end_time.year == 9999  # .NET's MaxValue
        return self._item(
            given,
            job,
            given.job_data_map,
            None if seconds is None else seconds * SECOND,
            description=given.description or job.description,
            schedule=schedule,
            start_at=self._aware(given.start_time),
            end_at=None if never_ends else self._aware(given.end_time),
            calendar=given.calendar_name,
            fire_priority=given.priority,
            overlap=given.overlap_policy,
            misfire=model.MISFIRES[kind.misfire_instruction] or (Misfire.SKIP if endless else Misfire.FIRE_ONCE),
            after=parent and parent.key,
            on=On.SUCCESS if given.continuation_condition is None else given.continuation_condition,
        )

    def _item(
        self, named: model.Named, job: model.Job, data: dict[str, Any], start_in: int | None, **fields: Any
    ) -> Declared:
        call = self.runtime.app.signature(job.job_type.partition(",")[0].strip(), kwargs=job.job_data_map | data)
        try:
            trigger = Trigger(named.name, call, group=named.group, recover=job.recover, **fields)
        except InvalidTrigger as error:  # it is named again, with its group
            raise InvalidTrigger(error.problem) from None
        row = definitions.trigger_row(self.runtime, trigger)
        row.tracked &= self.tracked
        declarations.check_tracking(row)
        return declarations.as_declared(row, self.source, job.key, start_in)

    def _job_of(self, trigger: model.Trigger) -> model.Job:
        key = Key(trigger.job_name, trigger.job_group)
        if key in self.jobs:
            return self.jobs[key]
        if key.name in self.runtime.tasks:
            return model.Job.model_construct(name=key.name, group=key.group, job_type=key.name, job_data_map={})
        elsewhere = next((other.group for other in self.jobs if other.name == key.name), None)
        hint = f" A job of that name is in the group {elsewhere}: give that as its job group." if elsewhere else ""
        raise InvalidTrigger(f"Its job {str(key)[:400]} is neither in the file nor a task of the app.{hint}")

    def _aware(self, moment: datetime | None) -> datetime | None:
        return moment.replace(tzinfo=self.zone) if moment and moment.tzinfo is None else moment
