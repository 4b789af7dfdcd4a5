"""Running a finished job again, and putting back below it what its outcome had discarded."""

from __future__ import annotations

import json

from beatstore import positions, records, triggers
from beatstore.errors import InvalidTrigger, NotFound
from beatstore.model import DEFAULT_GROUP, Outcome
from beatstore.rows import AWAITING, JOB, FiringRow, RecordRow, TriggerRow
from beatstore.transaction import Tx

_CARRIED_OVER = (
    "description",
    "priority",
    "exclusive_name",
    "recover",
    "payload",
    "pass_result",
    "inherited",
)


def retry(tx: Tx, id: str, new_id: str) -> None:
    record = _finished(tx, id)
    definition = json.loads(record.definition or "{}")
    job = TriggerRow(new_id, new_id, record.task, record.grp or DEFAULT_GROUP, str(record.message), is_job=True)
    for name in _CARRIED_OVER:
        setattr(job, name, definition.get(name, getattr(job, name)))
    if record.outcome == Outcome.DISCARDED:
        job.payload = record.payload
    job.released_by, job.root_id = record.parent_id, record.root_id
    job.parent_id = record.parent_id  # keeps a parent batch from being pruned
    (job,) = triggers.store(tx, [job])
    for child in tx.find(TriggerRow, "parent_id", [record.trigger_id or id], "lock", "AND t.stage = 'error'"):
        if child.released_by == id and child.last_slot_at is None:
            _wait_again(tx, child, job)
    parents = {id: job}
    while parents:
        parents = _revive(tx, parents)


def _finished(tx: Tx, id: str) -> RecordRow:
    trigger = tx.get(TriggerRow, id)
    if tx.get(FiringRow, id) or (trigger and not (trigger.recurring and trigger.last_slot_at)):
        advice = "It is parked in error: reset it." if trigger and trigger.reason else "Wait for it, or cancel it."
        raise InvalidTrigger(f"{id} has not finished, so it cannot be retried. {advice}")
    if (record := records.latest(tx, id)) is None:
        raise NotFound(f"History has no job or firing with the id {id!r}.")
    if record.message is None:
        raise InvalidTrigger(
            f"The arguments of {id} were not kept, so it cannot be retried. Fire its trigger, or call its task again."
        )
    return record


def _wait_again(tx: Tx, child: TriggerRow, parent: TriggerRow) -> None:
    child.stage, child.reason, child.released_by, child.inherited = AWAITING, None, None, None
    child.parent_kind = JOB if parent.is_job else child.parent_kind
    child.parent_id, child.parent_grp, child.parent_name = parent.id, parent.grp, parent.name
    parent.has_children = True
    tx.save(parent)
    positions.place(tx, child)


def _revive(tx: Tx, parents: dict[str, TriggerRow]) -> dict[str, TriggerRow]:
    """One level of the discarded, under their old ids, so that handles to them work again."""
    below = tx.find(RecordRow, "parent_id", parents, also="AND t.outcome = 'discarded' AND t.trigger_id = t.id")
    ids = {record.id for record in below}
    last = {record.id: record for record in sorted(tx.find(RecordRow, "id", ids), key=lambda record: record.seq)}
    # An earlier retry may have revived one, which is then waiting or has ended anew.
    alive = {trigger.id for trigger in tx.find(TriggerRow, "id", ids)}
    discards = [record for record in below if record.seq == last[record.id].seq and record.id not in alive]
    taken = triggers.by_keys(tx, (record.key for record in discards if record.key and record.name != record.id), "")
    revived = {}
    for record in discards:
        name = record.id if record.key in taken else str(record.name)
        fields = json.loads(record.definition or "{}")
        child = TriggerRow(record.id, name, record.task, str(record.grp), str(record.message), **fields)
        child.created_at = tx.now
        tx.add(child)
        _wait_again(tx, child, parents[str(record.parent_id)])
        revived[child.id] = child
    return revived
