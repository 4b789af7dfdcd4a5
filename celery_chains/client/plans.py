"""A canvas as the plan that the store keeps, in the form that `beatstore/engine/canvases.py` describes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from beatstore.engine.canvases import TOP
from beatstore.model.errors import InvalidTrigger
from beatstore.model.limits import Use
from beatstore.model.rows import TriggerRow
from beatstore.model.states import Canvas
from celery_chains.broker.header import ERRBACK
from celery_chains.broker.recording import Recorder
from celery_chains.client import flattening, limits
from celery_chains.client.calls import BROADCAST, arguments_of, limits_of, set_call
from celery_chains.client.flattening import Part
from celery_chains.client.limits import Limit
from celery_chains.core import codec
from celery_chains.core.checks import check_options
from celery_chains.core.messages import Call, plain_options
from celery_chains.core.runtime import Runtime

_NO_CALL: dict[str, Any] = {"args": [], "kwargs": {}, "options": {}}


class NotStorable(InvalidTrigger):
    """A step is sound, and Celery could run it, but the store cannot keep it."""


@contextlib.contextmanager
def _as_not_storable() -> Iterator[None]:
    """Raise a refusal as `NotStorable`, so that a replacement is left to Celery."""
    try:
        yield
    except InvalidTrigger as error:
        raise NotStorable(str(error)) from None


def task_of(kind: Canvas) -> str:
    return f"celery.{kind}"


def plan_of(
    runtime: Runtime,
    canvas: Any,
    recorder: Recorder | None,
    *,
    pass_result: bool = False,
    recurring: bool = False,
    only_json: bool = False,
    callbacks: Any = None,
    errbacks: Any = None,
    inherited: Sequence[Use] = (),
) -> dict[str, Any]:
    """The plan of a canvas. Each `inherited` limit applies to the steps that have the arguments of its key."""
    top, parts = flattening.flatten(runtime.app, canvas, pass_result, callbacks, errbacks)
    plan: dict[str, Any] = {**_NO_CALL, "canvas": top.kind, "depth": 1, "steps": []}
    for part in parts:
        step: dict[str, Any] = {"inside": part.inside, "after": part.after, "released_on": part.on.value}
        if part.kind:
            message = codec.encode(_NO_CALL | ({"header": True} if part.is_header else {}))
            step |= {
                "task": task_of(part.kind),
                "canvas": part.kind,
                "message": message,
                "pass_result": part.takes_result,
            }
            plan["depth"] = max(plan["depth"], part.depth)
        else:
            if only_json and Call.of(part.signature, runtime.tasks).serializer(runtime.app) != "json":
                raise NotStorable("Its results would pass through JSON.")
            step |= _task_step(runtime, part, plan, recorder, recurring, inherited)
            if part.inside is not None:  # a group is called after its first task
                (plan if part.inside == TOP else plan["steps"][part.inside]).setdefault("name", step["task"])
        plan["steps"].append({name: value for name, value in step.items() if value is not None and value is not False})
    if names := {step["exclusive_name"] for step in plan["steps"] if "exclusive_name" in step}:
        plan["names"] = sorted(names)
    return plan


def check_limits(runtime: Runtime, canvas: Any, pass_result: bool, given: Sequence[Limit]) -> None:
    """Refuse a limit on a canvas whose key fits none of its tasks."""
    left = list(given)
    for part in flattening.flatten(runtime.app, canvas, pass_result)[1] if left else ():
        if left and not part.kind:
            call, takes_result = _call_of(runtime, part)
            known = arguments_of(call, takes_result).keys()
            left = [limit for limit in left if call.task and not limits.names_in(limit.key) <= known]
    limits.check_names(left, (), "any one task of the canvas")


def _call_of(runtime: Runtime, part: Part) -> tuple[Call, bool]:
    """A step's call, and whether it takes its parent's result."""
    call, immutable = Call.of(part.signature, runtime.tasks), part.signature.get("immutable")
    if not immutable:
        call.args, call.kwargs = [*part.args, *call.args], call.kwargs | part.kwargs
    return call, part.takes_result and not immutable


def _task_step(
    runtime: Runtime,
    part: Part,
    plan: dict[str, Any],
    recorder: Recorder | None,
    recurring: bool,
    inherited: Sequence[Use],
) -> dict[str, Any]:
    (call, takes_result), immutable = _call_of(runtime, part), part.signature.get("immutable")
    row = TriggerRow("", "", "", pass_result=takes_result)
    if part.options:
        call.options = plain_options(call.options | part.options)
    try:
        if "task_id" in call.options:
            raise NotStorable("its signature sets task_id, but the store gives each step its id.")
        if call.is_broadcast(runtime.app):
            raise NotStorable(f"{BROADCAST % 'it'}, so nothing can wait for it.")
        if part.is_errback and not immutable:  # its arguments are not complete until its worker has made the first
            call.task, call.options["headers"] = None, {**call.options.get("headers", {}), ERRBACK: True}
        with _as_not_storable():
            check_options(call.options)
        call.check(row.pass_result)
        if recorder:
            recorder.record(call, None, row.pass_result, recurring)
        if call.recorded and plan.setdefault("context", call.recorded["context"]) == call.recorded["context"]:
            call.recorded = {name: value for name, value in call.recorded.items() if name != "context"}
        call.task = Call.of(part.signature, runtime.tasks).task if part.is_errback else call.task
        with _as_not_storable():
            set_call(runtime, row, call)
        row.limits = limits_of(call, row.pass_result or (part.is_errback and not immutable), inherited=inherited)
    except InvalidTrigger as error:
        raise type(error)(f"The step {call.name} of the canvas: {error}") from None
    columns = ("task", "message", "pass_result", "start_at", "exclusive_name", "limits", "wait_for", "timeout")
    return {name: getattr(row, name) for name in columns} | {"delay": row.delay or None}
