"""Creating, replacing and changing a trigger from the fields of a request."""

from collections.abc import Callable
from typing import Any

from beatstore.db.transaction import Tx
from beatstore.engine import lookup
from beatstore.model import DEFAULT_GROUP, Key
from beatstore.model.errors import AlreadyExists, InvalidTrigger
from beatstore.model.rows import TriggerRow
from beatstore.model.states import Canvas, EntryKind
from beatstore.model.text import error_text
from celery_chains.client import plans
from celery_chains.client.handles import Batch, Job
from celery_chains.client.trigger import Trigger
from celery_chains.core import codec
from celery_chains.core.checks import check_options
from celery_chains.core.schedules import as_schedule
from celery_chains.operations import requests
from celery_chains.operations.operator import Operator, find, require
from celery_chains.operations.requests import BadField, Changed
from celery_chains.operations.serializers import Json, version_of

_CALL = ("task", "args", "kwargs", "options")


def _unchanged(key: Key, version: str | None) -> Callable[[Tx], None]:
    def check(tx: Tx) -> None:
        if version is not None and ((row := lookup.find(tx, key)) is None or version_of(row) != version):
            raise Changed(
                f"{key} has changed since you read it, so nothing was stored. Read it again, and redo your edit."
            )

    return check


def update(operator: Operator, key: Key, body: requests.TriggerBody) -> Json:
    row = operator.read(lambda tx: require(tx, key))
    if not (fields := _arguments(operator, row.key, body, row)):
        raise InvalidTrigger("Nothing to change. Name at least one field, such as overlap.")
    names = ", ".join(sorted(body.given().keys() - {"version", "name", "group"}))
    operator.doing("change", key, names, _unchanged(row.key, body.version)).update(row.key, **fields)
    return {"changed": True, "message": f"Changed {names} of {key}."}


def create(operator: Operator, key: Key, body: requests.TriggerBody) -> Json:
    trigger = _trigger(operator, key, body)
    try:
        operator.doing("create", key, str(getattr(trigger.task, "task", ""))).schedule(trigger)
    except AlreadyExists:
        raise AlreadyExists(f"There is a trigger {key} already. Change that, or choose another name.") from None
    return {"changed": True, "message": f"Stored {key}.", "name": key.name, "group": key.group}


def _trigger(operator: Operator, key: Key, body: requests.TriggerBody) -> Trigger:
    if not body.task:
        raise BadField("task", "it is required. Give the name of a Celery task.")
    return Trigger(key.name, group=key.group, **_arguments(operator, key, body, None))


def put(operator: Operator, key: Key, body: requests.TriggerBody) -> bool:
    """Store a trigger or replace it. Returns whether it is new."""
    trigger, new = _trigger(operator, key, body), operator.read(lambda tx: find(tx, key)) is None
    operator.doing("create" if new else "replace", key, check=_unchanged(key, body.version)).schedule(
        trigger, replace=True
    )
    return new


def _arguments(operator: Operator, key: Key, body: requests.TriggerBody, old: TriggerRow | None) -> dict[str, Any]:
    """The body as keyword arguments of `Trigger`. The parts of the call that it leaves out stay as they are."""
    fields = body.given()
    fields.pop("version", None)
    if tz := fields.pop("tz", None):
        if fields.get("schedule") is None:
            raise BadField("tz", "it is the zone of a schedule, so give that too.")
        fields["schedule"] = as_schedule(fields["schedule"], tz)
    for name in ("name", "group"):
        if fields.pop(name, None) not in (None, getattr(key, name)):
            raise BadField(name, "a key cannot change. Store a new trigger and remove this one.")
    for name in ("task", "on_late", "on_failure"):
        if isinstance(fields.get(name), dict):
            fields[name] = _signature(operator, name, fields[name])
    sent = {name: fields.pop(name) for name in _CALL if name in fields}
    for name in ("link", "link_error"):
        if callbacks := sent.get("options", {}).get(name):  # as listings show them, their arguments may be hidden
            _signature(operator, "options", {"task": "any", "options": {name: callbacks}})
    if sent and old and old.entry == EntryKind.LIVE:
        raise BadField(next(iter(sent)), "this trigger's call is read from its beat_schedule entry. Change that.")
    if isinstance(sent.get("task"), dict) or (sent and old and old.canvas and "task" not in sent):
        if parts := [name for name in _CALL[1:] if sent.get(name)]:
            raise BadField(parts[0], "a signature or canvas has its own. Give all of it as `task`.")
        fields |= {"task": sent["task"]} if "task" in sent else {}
    elif sent:
        if str(sent.get("task")) in map(plans.task_of, Canvas):
            raise BadField("task", "that is only what a canvas is listed as. Give the canvas itself, as an object.")
        call = ({"task": old.task, **codec.loads(old.message)} if old else {}) | sent
        if "packed" in call and len(both := {"args", "kwargs"} & sent.keys()) == 1:
            raise BadField(both.pop(), "the stored arguments are not JSON, so give both args and kwargs.")
        fields["task"] = operator.app.signature(*(call.get(name) for name in _CALL))
    kind, group = fields.pop("after_kind", None), fields.pop("after_group", None)

    def parent(given: str | requests.ParentBody) -> Key | Job | Batch:
        one = given if isinstance(given, requests.ParentBody) else None
        name, its_kind, its_group = (one.after, one.after_kind, one.after_group) if one else (str(given), kind, group)
        handle = {"job": Job, "batch": Batch}.get(str(its_kind))
        return handle(name, operator.scope) if handle else Key(name, its_group or DEFAULT_GROUP)

    if body.after is not None:
        fields["after"] = [*map(parent, body.after)] if isinstance(body.after, list) else parent(body.after)
    elif kind or group:
        raise BadField("after", "after_kind and after_group describe a parent, so name one.")
    return fields


def _signature(operator: Operator, field: str, given: dict[str, Any]) -> Any:
    """A signature from its JSON, with the keys that Celery needs filled in at every level."""

    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(whole, value)]
        kwargs = value.get("kwargs") or {}
        inner = {
            name: whole(kwargs[name])
            for name in ("tasks", "header", "body")
            if value.get("subtask_type") and name in kwargs
        }
        args, options = value.get("args") or [], dict(value.get("options") or {})
        if not isinstance(args, list) or not isinstance(kwargs, dict):
            raise TypeError("its args are not a list, or its kwargs not an object")
        if value["task"] in map(plans.task_of, Canvas) and not inner:
            raise TypeError("a canvas has a subtask_type and tasks")
        check_options(options)
        options |= {name: whole(options[name]) for name in ("link", "link_error") if options.get(name)}
        return {**value, "task": value["task"], "args": args, "kwargs": kwargs | inner, "options": options}

    try:
        return operator.app.signature(whole(given))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise BadField(field, f"it is not a signature as Celery writes one in JSON ({error_text(error)}).") from None
