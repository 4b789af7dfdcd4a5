"""The verbs of `Chains`, each with a sentence that says what it did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from beatstore import queries
from beatstore.errors import InvalidTrigger, NotFound
from beatstore.model import DEFAULT_GROUP, Key, State
from beatstore.rows import LIVE_ENTRY, TriggerRow
from celery_chains import codec
from celery_chains.handles import Batch, Job
from celery_chains.operating import requests, words
from celery_chains.operating.desk import Desk, find, missing, require
from celery_chains.operating.requests import BadField
from celery_chains.operating.shapes import Shape
from celery_chains.trigger import Trigger

_CALL = ("task", "args", "kwargs", "options")


def _done(changed: bool, yes: str, no: str = "", **more: Any) -> Shape:
    return {"changed": changed, "message": yes if changed else no, **more}


def _stored(desk: Desk, key: Key) -> TriggerRow:
    return desk.read(lambda tx: require(tx, key))


def pause(desk: Desk, key: Key) -> Shape:
    row = _stored(desk, key)
    why_not = "is paused already" if row.state == State.PAUSED else f"is {row.state}, so it cannot be paused"
    return _done(desk.chains.pause(row.key), f"Paused {key}.", f"{key} {why_not}.")


def resume(desk: Desk, key: Key) -> Shape:
    row = _stored(desk, key)
    return _done(desk.chains.resume(row.key), f"Resumed {key}.", f"{key} is {row.state}, not paused.")


def fire(desk: Desk, key: Key) -> Shape:
    id = desk.chains.fire_now(_stored(desk, key).key)
    held_up = f"{key} did not fire now: an unfinished firing is in the way, so this one waits its turn or was skipped."
    return _done(id is not None, f"Fired {key} as {id}.", held_up, id=id)


def reset(desk: Desk, key: Key) -> Shape:
    row = desk.read(lambda tx: find(tx, key))  # a declared trigger that is gone can be reset too
    try:
        changed = desk.chains.reset(row.key if row else key)
    except NotFound:
        raise desk.read(lambda tx: missing(tx, key)) from None
    return _done(changed, f"Reset {key}.", f"{key} is not parked in error, so there is nothing to reset.")


def remove(desk: Desk, key: Key) -> Shape:
    return _done(desk.chains.remove(_stored(desk, key).key), f"Removed {key}.", f"{key} is gone already.")


def start(desk: Desk, key: Key) -> Shape:
    row = _stored(desk, key)
    return _done(Job(row.id, desk.chains).start(), f"Started {key}.", f"{key} is {row.state}, not held.")


#: The verbs that need nothing but a trigger's key.
ON_A_TRIGGER: dict[str, Callable[[Desk, Key], Shape]] = {
    verb.__name__: verb for verb in (pause, resume, fire, reset, remove, start)
}


def backfill(desk: Desk, key: Key, period: requests.Backfill) -> Shape:
    if period.end < period.start:
        raise BadField("end", "it is before start.")
    count = desk.chains.backfill(_stored(desk, key).key, period.start, period.end)
    some = f"{words.counted(count, 'slot')} of {key} will run."
    return _done(count > 0, some, f"{key} has no slot in that period.", count=count)


def pause_group(desk: Desk, group: str) -> Shape:
    return _done(desk.chains.pause_group(group), f"Paused the group {group}.", f"The group {group} is paused already.")


def resume_group(desk: Desk, group: str) -> Shape:
    return _done(desk.chains.resume_group(group), f"Resumed the group {group}.", f"The group {group} is not paused.")


def cancel(desk: Desk, id: str, terminate: bool) -> Shape:
    running = "What is running will be terminated." if terminate else "What is running is asked to stop."
    return _done(desk.chains.cancel(id, terminate), f"Cancelled {id}. {running}", f"{id} has finished already.")


def retry(desk: Desk, id: str) -> Shape:
    try:
        job = desk.chains.retry(id)
    except NotFound:
        if last := desk.read(lambda tx: queries.history(tx, 1, trigger=Key(id)) or queries.history(tx, 1, task=id)):
            ending = f"Its last firing, {last[0].id}, ended as {last[0].outcome}."
            raise NotFound(f"{id} is a name, and retry takes the id of a job or firing. {ending}") from None
        raise
    return _done(True, f"Retrying {id} as the new job {job.id}.", id=job.id)


def update(desk: Desk, key: Key, body: requests.Fields) -> Shape:
    row = _stored(desk, key)
    if not (fields := _arguments(desk, row.key, body, row)):
        raise InvalidTrigger("Nothing to change. Name at least one field, such as overlap.")
    desk.chains.update(row.key, **fields)
    return _done(True, f"Changed {', '.join(sorted(fields))} of {key}.")


def put(desk: Desk, key: Key, body: requests.Fields) -> bool:
    """Store a trigger or replace it. Returns whether it is new."""
    if not body.task:
        raise BadField("task", "it is required. Give the name of a Celery task.")
    new = desk.read(lambda tx: find(tx, key)) is None
    desk.chains.schedule(Trigger(key.name, group=key.group, **_arguments(desk, key, body, None)), replace=True)
    return new


def _arguments(desk: Desk, key: Key, body: requests.Fields, old: TriggerRow | None) -> dict[str, Any]:
    """The body as keyword arguments of `Trigger`. The parts of the call that it leaves out stay as they are."""
    fields = body.given()
    for name in ("name", "group"):
        if fields.pop(name, None) not in (None, getattr(key, name)):
            raise BadField(name, "a key cannot change. Store a new trigger and remove this one.")
    if sent := {name: fields.pop(name) for name in _CALL if name in fields}:
        if old and old.entry == LIVE_ENTRY:
            raise BadField(next(iter(sent)), "this trigger's call is read from its beat_schedule entry. Change that.")
        call = ({"task": old.task, **codec.loads(old.message)} if old else {}) | sent
        fields["task"] = desk.app.signature(*(call.get(name) for name in _CALL))
    kind, group = fields.pop("after_kind", None), fields.pop("after_group", None)
    if body.after is not None:
        handle = {"job": Job, "batch": Batch}.get(kind)
        fields["after"] = handle(body.after, desk.chains) if handle else Key(body.after, group or DEFAULT_GROUP)
    elif kind or group:
        raise BadField("after", "after_kind and after_group describe a parent, so name one.")
    return fields
