"""Everything about one trigger, job, firing or batch."""

from dataclasses import asdict
from datetime import UTC, datetime

from beatstore.commands import retrying
from beatstore.db.transaction import Tx
from beatstore.engine import history, timing
from beatstore.model import Key, Outcome
from beatstore.model.errors import NotFound
from beatstore.model.rows import FiringRow, RecordRow, RunRow, TriggerRow
from beatstore.model.states import MisfireReason, Stage
from beatstore.model.text import masked
from beatstore.queries import listings, related, runs
from beatstore.queries.shapes import Step
from beatstore.schedules import zone
from celery_chains.core.runs import progress
from celery_chains.core.schedules import as_schedule
from celery_chains.core.schedules import preview as preview_of
from celery_chains.operations import requests, serializers
from celery_chains.operations.explaining import explain
from celery_chains.operations.operator import Operator
from celery_chains.operations.serializers import Json


def _why(operator: Operator, tx: Tx, row: Step) -> Json:
    why = asdict(explain(operator, tx, row))
    return {"why": masked(" ".join(why["facts"])), **serializers.plain(why)}


def upcoming(tx: Tx, row: TriggerRow, count: int) -> list[int]:
    """The next slots. A paused trigger's are those that it would have if it were resumed now."""
    if row.stage != Stage.ACTIVE or row.slot_at is None:
        return []
    slots, found = timing.slots_of(tx, row), list[int]()
    slot = slots.after(tx.now) if row.recurring and row.slot_at < tx.now and row.due_at is None else row.slot_at
    while slot is not None and len(found) < count:
        found.append(slot)
        slot = slots.after(max(slot, tx.now))
    return found


def trigger(operator: Operator, tx: Tx, row: TriggerRow) -> Json:
    try:
        slots = upcoming(tx, row, 5)
    except timing.UNUSABLE_SCHEDULE:  # the trigger's reason says why its schedule is unusable
        slots = []
    return (
        serializers.trigger(operator, row)
        | _why(operator, tx, row)
        | {"upcoming": [serializers.moment(slot) for slot in slots]}
    )


def preview(operator: Operator, asked: requests.Preview) -> Json:
    """A schedule in words, with its next slots in its own zone."""
    schedule, local = as_schedule(asked.schedule, asked.tz or operator.zone.key), operator.acting_for("", "")
    local.zone = zone(getattr(schedule, "tz", None) or asked.tz or operator.zone.key)
    slots = preview_of(schedule, datetime.now(UTC), asked.count)
    return {
        "text": schedule.describe(),
        "items": [{"scheduled_at": slot.isoformat(), "local": local.clock(slot)} for slot in slots],
    }


def timeline(operator: Operator, tx: Tx, key: Key, row: TriggerRow | None, limit: int) -> list[Json]:
    """Its recent firings with its skipped and missed slots among them, latest slot first."""
    ended = listings.history(tx, limit, trigger=key)
    steps: list[Step] = [*(related.unfinished(tx, row.id, limit) if row else ()), *ended]
    events = [serializers.job(operator, step) for step in steps]
    for each in listings.misfires(tx, limit, trigger=key):
        events.append(
            serializers.misfire(operator, each)
            | {"status": "skipped" if each.reason == MisfireReason.OVERLAP else "missed"}
        )
    return sorted(events, key=lambda event: event["scheduled_at"] or event["finished_at"], reverse=True)[:limit]


def find_step(tx: Tx, id: str) -> Step | None:
    """A job or firing as it stands now. The reads go the way that it does, so it cannot slip between them."""
    job, firing = tx.get(TriggerRow, id), tx.get(FiringRow, id)
    if firing is None and job and (job.last_slot_at is None or not job.is_job):
        return listings.show_blocked(tx, [job])[0]
    return firing or history.latest(tx, id) or job


def require_step(tx: Tx, id: str) -> Step:
    if (row := find_step(tx, id)) is None:
        raise NotFound(f"There is no job or firing with the id {id!r}. It may have been pruned from history.")
    return row


def job(operator: Operator, tx: Tx, row: Step) -> Json:
    retryable = (
        isinstance(row, RecordRow)
        and row.message is not None
        and row.outcome != Outcome.SENT
        and not retrying.retried_as(tx, row.id)
    )
    event = serializers.plain(row.wait_for) if isinstance(row, TriggerRow) and row.lacks_event else None
    return (
        serializers.job(operator, row, whole=True) | _why(operator, tx, row) | {"retryable": retryable, "event": event}
    )


def run(operator: Operator, tx: Tx, row: RunRow, most: int = 20) -> Json:
    """A run with its progress, its first failures, and the first of its tasks that are unfinished."""
    failed = runs.records_at(tx, runs.ended_steps(tx, row.id, only_failures=True)[:most])
    parked, unfinished = (
        runs.unfinished_among(tx, runs.unfinished_steps(tx, row.id, only)[:most]) for only in (True, False)
    )
    return serializers.run(operator, row) | {
        "retryable": sum(outcome != Outcome.NOT_EXECUTED for outcome in runs.failure_outcomes(tx, row.id)),
        "progress": asdict(progress(tx, row.id)),
        "failures": [serializers.job(operator, step) for step in (*failed, *parked)],
        "unfinished": [serializers.job(operator, step) for step in unfinished],
    }
