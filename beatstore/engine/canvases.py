"""A canvas as ordinary jobs. Each chain or group is a job whose firing waits for the batch of its steps.

A plan is a list of steps, in which each comes after the one that it is `inside` or `after`; -1 is the canvas itself.
Its other keys are columns of the step's trigger. A step that is inside nothing is a callback, and no member.
The plan also lists the exclusive `names` of its steps.
"""

import json
from collections import Counter
from typing import Any

from beatstore.db.transaction import CHUNK, Tx
from beatstore.engine import children, outbox, timing, trigger_state, values, waiting
from beatstore.engine.agenda import Agenda
from beatstore.engine.run_rows import create_run
from beatstore.model import DEFAULT_GROUP, new_id
from beatstore.model.rows import DEFAULT_PRIORITY, BatchRow, FiringRow, TriggerRow
from beatstore.model.states import Canvas, ParentKind, Stage
from beatstore.model.transitions import Transition

MAX_STEPS = 500_000
MAX_DEPTH = 1000
TOP = -1


def depth_of(tx: Tx, step: TriggerRow | FiringRow) -> int:
    batch = tx.get(BatchRow, step.batch_id) if step.is_step and step.batch_id else None
    return (batch and batch.depth) or 0


def store_steps(tx: Tx, canvas: TriggerRow | FiringRow, plan: dict[str, Any], priority: int, depth: int = 0) -> None:
    """Store the steps of a canvas, to wait for its start. The rows pass through memory a few at a time."""
    steps: list[dict[str, Any]] = plan["steps"]
    ids, depths = {TOP: canvas.id} | {place: new_id() for place in range(len(steps))}, {TOP: depth + 1}
    totals, placed = Counter(step.get("inside") for step in steps), Counter[int]()
    parents = {step.get("after") for step in steps}
    run_id = canvas.run
    common: dict[str, Any] = {
        "grp": canvas.grp or DEFAULT_GROUP,
        "sender": canvas.app or canvas.sender,
        "recover": canvas.recover,
    }
    common |= {"priority": priority, "run_id": run_id, "created_at": tx.now, "is_job": True, "is_step": True}
    context = json.dumps(plan.get("context", {}), separators=(",", ":"))

    def batch_of(place: int, kind: Canvas | None, name: str | None) -> BatchRow:
        return BatchRow(ids[place], name, totals[place], tx.now, run_id=run_id, canvas=kind, depth=depths[place])

    rows: list[TriggerRow | BatchRow] = [batch_of(TOP, canvas.canvas, plan.get("name"))]
    for place, step in enumerate(steps):
        columns = dict(step)
        inside, after, name = columns.pop("inside", None), columns.pop("after", None), columns.pop("name", None)
        row = TriggerRow(ids[place], ids[place], **columns, **common)
        row.message = f'{{"context":{context},{row.message[1:]}'  # a step's own comes later in the text, and wins
        row.parent_kind = ParentKind.START if after is None else ParentKind.JOB
        row.parent_id, row.is_parent = ids[inside if after is None else after], bool(row.canvas) or place in parents
        if inside is not None:
            row.batch_id, row.batch_index = ids[inside], placed[inside]
            placed[inside] += 1
        if row.canvas:
            depths[place] = depths.get(inside, depth) + 1
            rows.append(batch_of(place, row.canvas, name))
        Transition.WAIT.apply(row)
        rows.append(row)
        if len(rows) >= 2 * CHUNK:
            _write(tx, rows)
    _write(tx, rows)


def _write(tx: Tx, rows: list[TriggerRow | BatchRow]) -> None:
    waiting.hear_earlier(tx, (row for row in rows if isinstance(row, TriggerRow)))
    for row in rows:
        tx.add(row)
        if isinstance(row, TriggerRow):
            trigger_state.save(tx, row)
    tx.forget(rows)
    rows.clear()


def start_steps(work: Agenda, canvas: FiringRow) -> None:
    """Start the next page of the steps that wait for this firing. Any node goes on with the rest, from the outbox."""
    tx, low = work.tx, canvas.next_step or 0
    if canvas.run_id is None:
        create_run(tx, canvas)
        canvas.run_id = canvas.id
    if (batch := tx.get(BatchRow, canvas.id, tx.past_snapshot)) is None:
        trigger = tx.get(TriggerRow, canvas.trigger_id or "")
        store_steps(tx, canvas, json.loads(str(canvas.message)), trigger.priority if trigger else DEFAULT_PRIORITY)
        batch = tx.get(BatchRow, canvas.id)
    assert batch is not None
    if batch.run_id != canvas.run_id:  # it waited for a trigger, whose run nobody knew
        tx.execute("UPDATE {batches} SET run_id = :run WHERE id = :id", run=canvas.run_id, id=batch.id)
    high = low + (outbox.MOST_TAKEN if batch.canvas == Canvas.GROUP else 1)
    rest = "WHERE t.batch_id = :id AND t.batch_index >= :low AND t.batch_index < :high ORDER BY t.batch_index"
    for step in tx.select(TriggerRow, rest, "lock", "batch_id", id=canvas.id, low=low, high=high):
        if step.stage == Stage.AWAITING and step.parent_kind == ParentKind.START:
            step.released_by, step.inherited, step.run_id = canvas.id, canvas.inherited, canvas.run_id
            step.root_id = canvas.root_id or (canvas.id if canvas.attempt else None)
            step.payload = values.payload_below(tx, canvas.run, canvas.payload, step.payload)
            timing.set_release_slot(tx, step)
            Transition.RELEASE.apply(step)
            children.activated(work, step)
    work.were_open.add(canvas.run)
    more = batch.canvas == Canvas.GROUP and high < batch.total
    canvas.next_step, canvas.send_at = high, tx.now if more else None
    tx.save(canvas)
    if not batch.pending:
        work.members.setdefault(batch.id, [])
