"""Where a stored call would be sent."""

import json
from typing import Any

from beatstore.model.rows import TriggerRow
from celery_chains.core import codec
from celery_chains.core.messages import Call


def tasks_of(row: TriggerRow) -> list[TriggerRow]:
    """The trigger or, for a canvas, one stand-in for each task in its plan."""
    if not row.canvas:
        return [row]
    steps = {step["task"]: step["message"] for step in json.loads(row.message).get("steps", ()) if "canvas" not in step}
    return [TriggerRow(row.id, row.name, task, row.grp, message) for task, message in steps.items()]


def queue_of(app: Any, task: str, message: str) -> str | None:
    """None if this process cannot tell: it lacks the task and its routes, or the app's router refuses the call."""
    try:
        stored, call = codec.loads(message), Call.of(task, app.tasks)
        options = (call.task_options() if call.task else stored.get("task_options", {})) | stored["options"]
        if call.task is None and "queue" not in options:
            return None
        routed = app.amqp.router.route(options, task, tuple(stored["args"]), stored["kwargs"], call.task)
        # With an exchange or a key of its own, the broker's bindings decide.
        return None if {"exchange", "routing_key"} & options.keys() else str(routed["queue"].name)
    except Exception:  # a router is the app's code
        return None
