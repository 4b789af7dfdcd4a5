"""Giving a trigger's row its call."""

from collections.abc import Sequence

from beatstore.model import micros
from beatstore.model.errors import InvalidTrigger
from beatstore.model.limits import Use, to_text
from beatstore.model.rows import TriggerRow
from celery_chains.client import limits
from celery_chains.client.limits import Limit
from celery_chains.core.checks import as_duration, as_instant, as_period, checked_name
from celery_chains.core.messages import Call
from celery_chains.core.runtime import Runtime

BROADCAST = "%s goes to a broadcast queue, where it runs on every worker and has no one outcome"


def set_call(runtime: Runtime, row: TriggerRow, call: Call, exclusive: bool | str = False) -> None:
    """Put the call in the row. A one-off's `eta` or `countdown` is held in the store, and not by the broker."""
    if (eta := call.options.pop("eta", None)) is not None:
        row.start_at = max(micros(as_instant(eta, "eta")), row.start_at or 0)
    if not row.recurring and (countdown := call.options.pop("countdown", None)) is not None:
        overdue = isinstance(countdown, int | float) and countdown < 0  # Celery reads that as "now"
        row.delay += 0 if overdue else micros(as_duration(countdown, "countdown"))
    if (event := call.fields.get("wait_for")) is not None:
        if row.wait_for not in (None, event):
            raise InvalidTrigger(f"{call.name} can wait for one event, and is given two.")
        row.wait_for = checked_name(event, "wait_for")
        if (timeout := call.fields["timeout"]) is not None:
            row.timeout = micros(as_period(timeout, "timeout"))
    row.task, row.exclusive_name = call.name, call.exclusive_name(exclusive)
    row.message = call.to_stored(runtime.app, row.pass_result)


def arguments_of(call: Call, pass_result: bool) -> dict[str, object]:
    return limits.arguments(call.task, [*[limits.LATER] * bool(pass_result), *call.args], call.kwargs)


def limits_of(call: Call, pass_result: bool, given: Sequence[Limit] = (), inherited: Sequence[Use] = ()) -> str | None:
    """The task's own limits, those `inherited` from a canvas, which may not apply, and those `given` to this call."""
    own, given = limits.of_task(call.task), [*limits.as_limits(call.fields.get("limits")), *given]
    if not (own or given or inherited):
        return None
    values = arguments_of(call, pass_result)
    limits.check_task(call.task)
    unknown = "" if call.task else ", which this process does not have. Pass that argument by keyword"
    limits.check_names(given, values, f"the task {call.name}{unknown}")
    return to_text([limits.filled(use, values) for use in (*limits.uses(own, True), *inherited, *limits.uses(given))])
