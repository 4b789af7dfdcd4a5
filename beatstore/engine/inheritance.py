"""What a child receives from its parent: a description of it, its payload and, if asked, its result."""

import json
from typing import Any

from beatstore.db.transaction import Tx
from beatstore.engine import results, values
from beatstore.model import Outcome
from beatstore.model.rows import RecordRow, TriggerRow
from beatstore.model.text import to_json

_FIRST = '{"first":'


def describe(parent: RecordRow) -> dict[str, Any]:
    """What a task sees of its parent."""
    return {
        "id": parent.id,
        "task": parent.task if parent.is_task else None,
        "outcome": parent.outcome,
        "error": None if parent.outcome == Outcome.SUCCEEDED else parent.reason,
        "message": parent.message if parent.is_task else None,
        "result": results.held_for(parent),
        "cause": parent.cause,
    } | ({"join": parent.join_id} if parent.join_id else {})


def shared_about(tx: Tx, parent: RecordRow) -> dict[str, Any]:
    about = describe(parent)
    return about | {name: values.share(tx, parent.run, about[name]) for name in ("message", "result") if about[name]}


def withheld(parent: RecordRow, pass_result: bool) -> str | None:
    """Why the parent cannot give a child what it needs, if so."""
    if parent.payload_error:
        return f"Its parent's payload could not be kept: {parent.payload_error}"
    return (
        f"Its parent's result could not be kept: {parent.result_error}" if pass_result and parent.result_error else None
    )


def descend(tx: Tx, child: TriggerRow | RecordRow, parent: RecordRow, own_payload: str) -> str:
    """Put the child in its parent's run. Returns its payload."""
    child.root_id, child.run_id = parent.root_of_children, parent.run
    return values.payload_below(tx, parent.run, parent.payload, own_payload)


def inherit(tx: Tx, child: TriggerRow, parent: RecordRow) -> str | None:
    """Give the child what it needs, so that history can be pruned. Returns why it cannot run, if so."""
    child.released_by, about = parent.id, shared_about(tx, parent)
    if not (child.is_step or parent.task or child.pass_result):
        about["result"] = None
    own, payload = child.payload, descend(tx, child, parent, child.payload)
    asks = child.pass_result and not child.is_step
    trouble = withheld(parent, asks)
    if values.is_too_large(tx, payload):
        trouble = "Its parent's payload and its own are together larger than 1 MiB."
    elif not parent.payload_error:
        child.payload = payload
    may_be_parked = trouble or (asks and about["result"] == results.IN_BACKEND + parent.id)  # the backend may lose it
    child.inherited = to_json(about | {"own_payload": own} if may_be_parked else about)
    return trouble


def disinherit(child: TriggerRow) -> bool:
    """Take back what a parked child was given. False if its parent is not why it is parked."""
    if child.inherited is not None:
        if (own := json.loads(child.inherited).get("own_payload")) is None:
            return False
        child.payload, child.inherited = own, None
    return True


def message_of(trigger: TriggerRow) -> str:
    """The trigger's message, with its parent's result as the first argument if it asked for that."""
    if not trigger.pass_result or trigger.canvas:
        return trigger.message
    result = json.loads(trigger.inherited)["result"] if trigger.inherited else None
    if results.is_reference(result):
        return to_json({"first": result, **json.loads(trigger.message)})
    return with_first(trigger.message, result)


def first_to_read(message: str | None) -> str | None:
    """The reference to the message's first argument, if that has yet to be read and put in."""
    return str(json.loads(message)["first"]) if message and message.startswith(_FIRST) else None


def with_first(message: str, first: str | None) -> str:
    call = json.loads(message)
    call.pop("first", None)
    call["args"].insert(0, None if first is None else json.loads(first))
    return to_json(call)
