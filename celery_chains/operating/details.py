"""Everything about one trigger, job, firing or batch."""

from __future__ import annotations

from dataclasses import asdict

from beatstore import positions, queries, records, surveys
from beatstore.errors import NotFound
from beatstore.model import Key, Outcome
from beatstore.rows import ACTIVE, FiringRow, RecordRow, TriggerRow
from beatstore.text import masked
from beatstore.transaction import Tx
from celery_chains.operating import shapes
from celery_chains.operating.desk import Desk
from celery_chains.operating.explaining import explain
from celery_chains.operating.shapes import Shape

Run = TriggerRow | FiringRow | RecordRow


def _why(desk: Desk, tx: Tx, row: Run) -> Shape:
    why = asdict(explain(desk, tx, row))
    return {"why": masked(" ".join(why["facts"])), **shapes.plain(why)}


def upcoming(tx: Tx, row: TriggerRow, count: int) -> list[int]:
    """The next slots. A paused trigger's are those that it would have if it were resumed now."""
    if row.stage != ACTIVE or row.slot_at is None:
        return []
    slots, found = positions.slots_of(tx, row), list[int]()
    slot = slots.after(tx.now) if row.recurring and row.slot_at < tx.now and row.due_at is None else row.slot_at
    while slot is not None and len(found) < count:
        found.append(slot)
        slot = slots.after(max(slot, tx.now))
    return found


def trigger(desk: Desk, tx: Tx, row: TriggerRow) -> Shape:
    try:
        slots = upcoming(tx, row, 5)
    except (ValueError, ArithmeticError, ImportError):  # the trigger's reason says why its schedule is unusable
        slots = []
    return shapes.trigger(desk, row) | _why(desk, tx, row) | {"upcoming": [shapes.moment(slot) for slot in slots]}


def timeline(desk: Desk, tx: Tx, key: Key, row: TriggerRow | None, limit: int) -> list[Shape]:
    """Its recent firings with its skipped and missed slots among them, latest slot first."""
    ended = queries.history(tx, limit, trigger=key)
    runs: list[Run] = [*(surveys.unfinished(tx, row.id, limit) if row else ()), *ended]
    events = [shapes.job(desk, run) for run in runs]
    for each in queries.misfires(tx, limit, trigger=key):
        events.append(shapes.misfire(desk, each) | {"status": "skipped" if each.reason == "overlap" else "missed"})
    return sorted(events, key=lambda event: event["scheduled_at"] or event["finished_at"], reverse=True)[:limit]


def find_run(tx: Tx, id: str) -> Run | None:
    """A job or firing as it stands now. The reads go the way that it does, so it cannot slip between them."""
    job, firing = tx.get(TriggerRow, id), tx.get(FiringRow, id)
    if firing is None and job and (job.last_slot_at is None or not job.is_job):
        return queries.show_blocked(tx, [job])[0]
    return firing or records.latest(tx, id) or job


def require_run(tx: Tx, id: str) -> Run:
    if (row := find_run(tx, id)) is None:
        raise NotFound(f"There is no job or firing with the id {id!r}. It may have been pruned from history.")
    return row


def job(desk: Desk, tx: Tx, row: Run) -> Shape:
    retryable = isinstance(row, RecordRow) and row.message is not None and row.outcome != Outcome.SENT
    return shapes.job(desk, row) | _why(desk, tx, row) | {"retryable": retryable}
