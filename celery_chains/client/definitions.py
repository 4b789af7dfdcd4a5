"""Turning what users write into the rows that the store keeps. All checks that need no store are made here."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from celery.canvas import Signature
from kombu.common import Broadcast

from beatstore.commands.triggers import PARENT
from beatstore.commands.updating import needs_tracking
from beatstore.engine.dependencies import MISSING_OK, ParentName
from beatstore.model import Key, On, OverlapScope, micros, new_id
from beatstore.model.errors import InvalidSchedule, InvalidTrigger
from beatstore.model.limits import from_text, to_text
from beatstore.model.rows import LinkRow, TriggerRow
from beatstore.model.states import EntryKind, ParentKind, Stage
from beatstore.model.text import digest, to_json, too_large
from beatstore.model.transitions import Transition
from beatstore.schedules import Calendar
from celery_chains.broker import replies
from celery_chains.broker.recording import Recorder
from celery_chains.client import limits, plans
from celery_chains.client.calls import BROADCAST, limits_of, set_call
from celery_chains.client.fields import ParentHandle
from celery_chains.client.limits import Limit
from celery_chains.client.trigger import Trigger
from celery_chains.core import codec
from celery_chains.core.checks import as_condition, as_duration, as_instant, as_key, checked_name
from celery_chains.core.messages import Call, is_canvas, plain_options
from celery_chains.core.runtime import Runtime
from celery_chains.core.schedules import app_zone, as_schedule

#: The columns of each field that is not kept in one column of its own name.
_COLUMNS = {
    "task": ("task", "message", "canvas"),
    "calendar": ("calendar", "own_calendar"),
    "schedule": ("schedule", "live_schedule"),
    "fire_priority": ("priority",),
    "exclusive": ("exclusive_name",),
    "after": PARENT,
    "on": ("released_on",),
}


def trigger_row(
    runtime: Runtime, trigger: Trigger, recorder: Recorder | None = None, job_id: str | None = None
) -> TriggerRow:
    """A trigger's row. With no `recorder` it is a declaration, which has no caller and so no context."""
    if not isinstance(trigger, Trigger):
        raise InvalidTrigger(f"{trigger!r:.80} is not a Trigger. Write Trigger(name=..., task=..., schedule=...).")
    row = fields_row(runtime, trigger, job_id or new_id(), recorder=recorder)
    row.is_job = job_id is not None
    _set_task(runtime, row, trigger.task, trigger.exclusive, recorder, trigger.limits)
    if not row.tracked and needs_tracking(row):
        raise InvalidTrigger(
            f"{BROADCAST % row.task}, so it takes no overlap policy, exclusive name, limit, handler or recovery."
        )
    return row


def job_row(
    runtime: Runtime, task: Any, *, at: datetime | None = None, hold: bool = False, **fields: Any
) -> TriggerRow:
    """A job's row, from the arguments of `enqueue`."""
    if sum(time is not None for time in (at, fields.get("delay"), fields.get("start_at"))) > 1:
        raise InvalidTrigger("A job has one start time. Give `at`, `delay` or `start_at`, not two of them.")
    if hold and fields.get("after") is not None:
        raise InvalidTrigger("A continuation cannot be held, since it waits already. Hold the top of the tree.")
    if at is not None:
        fields["start_at"] = as_instant(at, "at")
    id, name = new_id(), fields.pop("name", None)
    row = trigger_row(runtime, Trigger(id if name is None else name, task, **fields), Recorder(runtime.app), id)
    if hold:
        Transition.HOLD.apply(row)
    return row


def member_row(
    runtime: Runtime, task: Any, batch_id: str, index: int, recorder: Recorder, given: Sequence[Limit]
) -> TriggerRow:
    id = new_id()
    row = TriggerRow(id, id, "", is_job=True, sender=runtime.name, batch_id=batch_id, batch_index=index)
    try:
        _set_task(runtime, row, task, False, recorder, given)
        if not row.tracked:
            raise InvalidTrigger(f"{BROADCAST % row.task}, so a batch cannot wait for it.")
    except InvalidTrigger as error:
        raise InvalidTrigger(f"Member {index} of the batch: {error}") from None
    return row


def _set_task(
    runtime: Runtime,
    row: TriggerRow,
    task: Any,
    exclusive: bool | str,
    recorder: Recorder | None,
    given: Sequence[Limit] = (),
) -> None:
    reply_to = replies.address(runtime.app) if recorder and row.is_job and not row.recurring else {}
    if not is_canvas(task):
        call = Call.of(task, runtime.tasks)
        call.check(row.pass_result)
        if recorder:
            recorder.record(call, row.id, row.pass_result, row.recurring)
        call.recorded = call.recorded | reply_to
        set_call(runtime, row, call, exclusive)
        row.tracked, row.limits = not call.is_broadcast(runtime.app), limits_of(call, row.pass_result, given)
        return
    uses = limits.uses(given)
    plan = plans.plan_of(runtime, task, recorder, pass_result=row.pass_result, recurring=row.recurring, inherited=uses)
    plans.check_limits(runtime, task, row.pass_result, given)
    row.limits = to_text(uses)
    row.task, row.canvas, row.message = plans.task_of(plan["canvas"]), plan["canvas"], to_json(plan | reply_to)
    if too_large(row.message) and (row.recurring or not row.is_job):
        raise InvalidTrigger(
            f"The canvas of {row.key} would take {len(row.message):,} bytes, and only a job's can take more than "
            "1 MiB. Have a task build it, and call self.replace(canvas)."
        )
    if exclusive is True:
        raise InvalidTrigger(f"The canvas of {row.key} has no task to be named after. Give `exclusive` a name.")
    row.exclusive_name = exclusive or None


def _handler(runtime: Runtime, task: Any, recorder: Recorder | None, recurring: bool) -> str | None:
    """The columns of the job that `on_failure` or `on_late` stores."""
    if task is None:
        return None
    row = TriggerRow(new_id(), "its handler", "", sender=runtime.name, live_schedule="" if recurring else None)
    _set_task(runtime, row, task, False, recorder)
    call = ("task", "message", "canvas", "sender", "tracked")
    fields = ("exclusive_name", "delay", "limits", "wait_for", "timeout")
    return to_json({name: getattr(row, name) for name in (*call, *fields)})


def fields_row(
    runtime: Runtime, trigger: Trigger, id: str, has_parent: bool = False, recorder: Recorder | None = None
) -> TriggerRow:
    """A row with every field of the trigger but its task."""
    if (trigger.on != On.SUCCESS or trigger.pass_result) and trigger.after is None and not has_parent:
        raise InvalidTrigger(
            f"Trigger {trigger.key} sets `on` or `pass_result` but has no parent. Name one in `after`."
        )
    row = TriggerRow(
        id=id,
        name=trigger.name,
        task="",
        grp=trigger.group,
        sender=runtime.name,
        description=trigger.description,
        start_at=micros(trigger.start_at) if trigger.start_at else None,
        end_at=micros(trigger.end_at) if trigger.end_at else None,
        delay=micros(trigger.delay) if trigger.delay else 0,
        jitter=micros(trigger.jitter) if trigger.jitter else 0,
        priority=trigger.fire_priority,
        overlap=trigger.overlap,
        misfire=trigger.misfire,
        wait_for=trigger.wait_for,
        timeout=micros(trigger.timeout) if trigger.timeout else None,
        recover=trigger.recover,
        payload=codec.dumps(trigger.payload, f"The payload of {trigger.key}"),
        keep_payload=trigger.keep_payload,
        pass_result=trigger.pass_result,
        released_on=trigger.on.value,
        overlap_scope=OverlapScope.RUN if trigger.overlap_scope == OverlapScope.RUN else None,
        finish_within=micros(trigger.finish_within) if trigger.finish_within else None,
        pause_after_failures=trigger.pause_after_failures,
    )
    try:
        if trigger.schedule is not None:
            row.schedule = as_schedule(trigger.schedule, app_zone(runtime.app)).for_trigger(trigger.key).to_json()
    except InvalidSchedule as error:
        raise InvalidSchedule(f"Trigger {trigger.key}: {error}") from None
    if isinstance(trigger.calendar, Calendar):
        row.own_calendar = trigger.calendar.in_zone(app_zone(runtime.app)).to_json()
    else:
        row.calendar = trigger.calendar
    row.on_late, row.on_failure = (
        _handler(runtime, task, recorder, row.recurring) for task in (trigger.on_late, trigger.on_failure)
    )
    if isinstance(trigger.after, list):
        row.parent_kind, row.parent_list = ParentKind.JOIN, to_json([*map(_parent_name, trigger.after)])
    elif trigger.after is not None:
        row.parent_kind, row.parent_id, row.parent_grp, row.parent_name = _parent_name(trigger.after)
    return row


def _parent_name(parent: Key | ParentHandle) -> ParentName:
    if isinstance(parent, Key):
        return ParentName(ParentKind.KEY, None, parent.group, parent.name)
    return ParentName(parent.kind, parent.id, None, MISSING_OK if parent.missing else None)


def updated_row(runtime: Runtime, old: TriggerRow, fields: Mapping[str, Any]) -> tuple[TriggerRow, Collection[str]]:
    """A row that holds the changed fields, and the columns that they are in."""
    if not {"name", "group"}.isdisjoint(fields):
        raise InvalidTrigger(f"The key of {old.key} cannot change. Store a new trigger and remove this one.")
    if old.stage != Stage.AWAITING and not {"on", "pass_result"}.isdisjoint(fields):
        raise InvalidTrigger(f"Trigger {old.key} is not awaiting a parent, so `on` and `pass_result` do not apply.")
    trigger = Trigger(old.name, **{"group": old.grp, "task": old.task, "pass_result": old.pass_result, **fields})
    # Whoever edits a trigger has no say in its context, and a declared one has none.
    context = json.loads(old.message).get("context")
    recorder = None if context is None else Recorder(runtime.app, fixed=context)
    new = fields_row(runtime, trigger, old.id, has_parent=True, recorder=recorder)
    columns = {column for field in fields for column in _COLUMNS.get(field, (field,))}
    for column in {"schedule", "live_schedule", "start_at", "end_at", "delay"} - columns:
        setattr(new, column, getattr(old, column))
    stored = codec.loads(old.message)
    options = trigger.task["options"] if isinstance(trigger.task, Signature) and not is_canvas(trigger.task) else {}
    put_off = (new.delay and "delay" in fields) or "countdown" in options
    if put_off and "start_at" not in fields and old.stage == Stage.ACTIVE and not new.recurring:
        new.start_at, columns = None, columns | {"start_at"}  # the old time would win over the new one
    if new.start_at is not None and new.end_at is not None and new.end_at < new.start_at:
        raise InvalidTrigger(f"Trigger {old.key}: end_at would be before start_at.")
    if old.canvas and {"pass_result", "task", "limits"} & fields.keys() and not isinstance(trigger.task, Signature):
        raise InvalidTrigger(
            f"Trigger {old.key} runs a canvas. To change its task, pass_result or limits, give the canvas as `task`."
        )
    given = (
        trigger.limits if "limits" in fields else [Limit._of(use) for use in from_text(old.limits) if not use.of_task]
    )
    if "task" in fields:
        if "eta" in options and "start_at" not in fields:
            new.start_at = None
        if "countdown" in options and "delay" not in fields and not new.recurring:
            new.delay = 0
        exclusive = (
            trigger.exclusive
            if "exclusive" in fields
            else old.exclusive_name == old.task or old.exclusive_name or False
        )
        if is_canvas(trigger.task):
            _set_task(runtime, new, trigger.task, old.task if exclusive is True else exclusive, recorder, given)
        else:
            set_call(runtime, new, call := _updated_call(runtime, new, trigger.task, stored, recorder), exclusive)
            new.limits = limits_of(call, new.pass_result, given)
        becomes_stored = old.entry == EntryKind.LIVE and isinstance(trigger.task, Signature)
        new.entry = EntryKind.STORED if becomes_stored else old.entry
        return new, columns | {"start_at", "delay", "exclusive_name", "entry", "limits"} | (
            {"wait_for"} if new.wait_for else set()
        )
    call = Call.of(old.task, {} if old.canvas else runtime.tasks)
    call.args, call.kwargs = stored["args"], stored["kwargs"]
    if "limits" in fields:  # a large result of its parent is not among the stored arguments
        new.limits = limits_of(call, new.pass_result and (old.inherited is None or "first" in stored), given)
    if "pass_result" in fields:
        if new.pass_result and "packed" in stored:
            raise InvalidTrigger(f"The arguments of {old.key} are not JSON, so they cannot be joined with a result.")
        call.check(new.pass_result)
    if "exclusive" in fields:
        new.exclusive_name = call.exclusive_name(trigger.exclusive)
    return new, columns


def _updated_call(
    runtime: Runtime, row: TriggerRow, task: Any, stored: dict[str, Any], recorder: Recorder | None
) -> Call:
    """The call after an update. It keeps its context, and what is known of its arguments while they stay the same."""
    call = Call.of(task, runtime.tasks)
    if not isinstance(task, Signature):
        call.args, call.kwargs, call.options = stored["args"], stored["kwargs"], stored["options"]
    call.check(row.pass_result)
    for part in ("args", "kwargs"):
        if getattr(call, part) == stored[part] and f"{part}repr" in stored["options"]:
            call.options.setdefault(f"{part}repr", stored["options"][f"{part}repr"])
    if (call.args, call.kwargs) == (stored["args"], stored["kwargs"]):
        call.recorded = {name: stored[name] for name in ("asked", "packed") if name in stored}
    elif recorder:
        recorder.record(call, row.id, row.pass_result, row.recurring)
    call.recorded = call.recorded | {name: stored[name] for name in ("context", "caller", "reply_to") if name in stored}
    return call


def link_row(
    runtime: Runtime,
    parent: Any,
    child: Any,
    *,
    on: On | str = On.SUCCESS,
    trigger: Key | str | None = None,
    pass_result: bool = False,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    delay: Any = None,
    queue: str | None = None,
) -> LinkRow:
    """A link's row. The child's route is resolved here, so that the parent's worker need not know the child."""
    call, above = Call.of(child, runtime.tasks), Call.of(parent, runtime.tasks).name
    if not isinstance(args, list | tuple) or not isinstance(kwargs or {}, Mapping):
        raise InvalidTrigger(f"The link from {above} to {call.name} needs args as a list and kwargs as a dict.")
    call.args, call.kwargs = [*call.args, *args], {**call.kwargs, **(kwargs or {})}
    call.check(pass_result)
    delay = call.options.pop("countdown", None) if delay is None else delay
    options = call.task_options() | call.options | ({"queue": checked_name(queue, "queue")} if queue else {})
    try:
        routed = runtime.app.amqp.router.route(options, call.name, tuple(call.args), call.kwargs, call.task)
    except KeyError as error:
        raise InvalidTrigger(f"The link from {above} to {call.name} cannot be routed: {error}") from None
    call.options, destination = plain_options(routed), routed["queue"]
    broadcast = isinstance(destination, Broadcast)
    if broadcast:
        call.options["queue"] = routed["queue"].alias  # its name is another in each process
        if call.exclusive_name() or limits_of(call, pass_result):
            raise InvalidTrigger(f"{BROADCAST % call.name}, so it takes no exclusive name or limit.")
    if "wait_for" in call.fields:
        raise InvalidTrigger(
            f"A link runs {call.name} again and again, and an event happens once: it takes no wait_for."
        )
    key = None if trigger is None else as_key(trigger)
    return LinkRow(
        id=digest(above, call.name, key and key.group, key and key.name),
        parent=above,
        child=call.name,
        released_on=as_condition(on).value,
        message=call.to_json(runtime.app, pass_result, queue=_declaration(destination)),
        trigger_grp=key.group if key else None,
        trigger_name=key.name if key else None,
        pass_result=bool(pass_result),
        delay=0 if delay is None else micros(as_duration(delay, "delay")),
        exclusive_name=call.exclusive_name(),
        limits=limits_of(call, pass_result),
        broadcast=broadcast,
    )


def _declaration(queue: Any) -> dict[str, Any]:
    """Enough of a queue for a sender that does not know it to declare it alike."""
    return {
        "exchange": queue.exchange.name,
        "exchange_type": queue.exchange.type,
        "routing_key": queue.routing_key,
        "queue_durable": queue.durable,
        "queue_arguments": queue.queue_arguments,
        "max_priority": queue.max_priority,
    }
