"""Running a finished step again. One that did not succeed is replaced by its retry, wherever it counted."""

import json
from collections.abc import Iterator
from dataclasses import replace
from operator import methodcaller

from beatstore.commands import reopening, triggers
from beatstore.db.transaction import Tx
from beatstore.engine import history, inheritance, links
from beatstore.engine.settlement import Settlement
from beatstore.model import DEFAULT_GROUP, Outcome, new_id, releases
from beatstore.model.errors import InvalidTrigger, NotFound
from beatstore.model.rows import BatchRow, FiringRow, LinkRow, RecordRow, RunRow, TriggerRow
from beatstore.model.states import BlockedBy, Paused

_CARRIED_OVER = (
    *("description", "priority", "exclusive_name", "limits", "recover", "payload", "pass_result", "inherited"),
    *("wait_for", "timeout", "heard"),
)


def retry(tx: Tx, id: str, as_id: str | None = None) -> str:
    """Do the work of the finished `id` again. Returns the id of the job that does, however often it is asked."""
    record = history.latest(tx, id)
    if already := _retried_as(tx, record):
        return already
    record = _finished(tx, id, record)
    if record.canvas and record.started_at and record.outcome != Outcome.SUCCEEDED:
        if not retry_failed_members(tx, id):
            culprit = f"its step {record.cause_id}" if record.cause_id else "the step that stopped it"
            advice = "reset" if record.outcome == Outcome.FAILED else "retry"
            raise InvalidTrigger(f"No task of the canvas {id} ran and failed. To go on, {advice} {culprit}.")
        return id
    job, in_place = _job_for(tx, record, as_id), record.outcome != Outcome.SUCCEEDED
    if in_place and not history.supersede(tx, record, job.id):  # somebody else was quicker
        return str(tx.value("SELECT retried_as FROM {history} WHERE seq = :seq {lock}", seq=record.seq))
    name = reopening.exclusive_name_around(tx, record) if in_place else None
    if in_place:
        job.run_id, job.is_step, job.stands_at = record.run, record.is_step, record.scheduled_at
        job.batch_id, job.batch_index = record.batch_id, record.batch_index
        job.stands_for = None if record.name == record.id else record.name
        job.exclusive_name = job.exclusive_name or name
        job.paused = Paused.RESUMED  # also if its group is paused
        for step in _steps_of(tx, id, "TRUE") if record.canvas else ():  # the new job has steps of its own
            history.supersede(tx, step, job.id)
    owner = _wait_its_turn(tx, job) if in_place else None
    (job,) = triggers.store(tx, [job])
    with Settlement(tx) as settlement:
        reopening.take_place(settlement, record if in_place else replace(record, batch_id=None), job, name)
        if owner:
            settlement.wake(owner)
        if not job.stands_for:
            _stand_in_for_links(tx, record, job)
    return job.id


def _wait_its_turn(tx: Tx, job: TriggerRow) -> TriggerRow | None:
    """Have a retry keep to the overlap policy of its run's trigger. Returns that, if the retry has to wait."""
    run = tx.get(RunRow, str(job.run_id)) or history.latest(tx, str(job.run_id))
    owner = tx.get(TriggerRow, str(run.trigger_id), "lock") if run and run.trigger_id not in (None, run.id) else None
    if run is None or owner is None:
        return None
    job.turn_with, owner.has_retries = owner.id, True
    tx.save(owner)
    in_line = "SELECT 1 FROM {triggers} WHERE turn_with = :owner AND run_id = :run AND blocked = 'turn' LIMIT 1"
    if run.outcome is None and not tx.rows(in_line, owner=owner.id, run=run.id):
        return None  # its run is under way
    job.blocked = BlockedBy.TURN
    return owner


def retried_as(tx: Tx, id: str) -> str | None:
    return _retried_as(tx, history.latest(tx, id))


def _retried_as(tx: Tx, record: RecordRow | None) -> str | None:
    """The id of the record's retry. That of a canvas or a discarded step has the same id, and may have succeeded."""
    if record is None or record.outcome != Outcome.SUCCEEDED:
        return record.retried_as if record else None
    query = "SELECT id FROM {history} WHERE id = :id AND retried_as = :id"
    return next(iter(tx.own_and_latest(lambda reader: reader.column(query, id=record.id))), None)


def _steps_of(tx: Tx, batch_id: str, which: str) -> Iterator[RecordRow]:
    """The records that count in a batch or canvas and meet the condition, at any depth."""
    batches, rest = [batch_id], f"AND {which} AND t.retried_as IS NULL"
    while batches:
        found = tx.own_and_latest(methodcaller("find", RecordRow, "batch_id", batches, also=rest))
        batches = [record.id for record in found if record.canvas]
        yield from found


def retry_failed_members(tx: Tx, batch_id: str) -> int:
    """Retry each task in a batch or canvas that failed or was lost, at any depth. Returns how many."""
    found = _steps_of(tx, batch_id, "COALESCE(t.outcome, '') IN ('failed', 'lost')")
    failed = dict.fromkeys(record.id for record in found if not record.canvas)
    for id in failed:
        retry(tx, id)
    return len(failed)


def retry_run(tx: Tx, run_id: str) -> int:
    """Retry each task of a run that failed or was lost. Returns how many."""
    rest = "AND t.outcome IN ('failed', 'lost') AND t.retried_as IS NULL AND t.canvas IS NULL"
    failed = {
        record.id: None
        for column in ("id", "run_id")
        for record in tx.own_and_latest(methodcaller("find", RecordRow, column, [run_id], also=rest))
    }
    for id in sorted(failed):
        retry(tx, id)
    return len(failed)


def retry_once(tx: Tx, id: str) -> bool:
    """Retry a step that did not succeed. Returns False if it has been retried already, or cannot be."""
    record = history.latest(tx, id)
    if record is None or record.retried_as or record.outcome == Outcome.SUCCEEDED:
        return False
    try:
        _job_for(tx, _finished(tx, id, record))
    except InvalidTrigger:
        return False
    mine = new_id()
    return retry(tx, id, mine) == mine


def _job_for(tx: Tx, record: RecordRow, id: str | None = None) -> TriggerRow:
    id, definition = id or new_id(), json.loads(record.definition or "{}")
    job = TriggerRow(id, id, record.task, record.grp or DEFAULT_GROUP, str(record.message), is_job=True)
    for name in _CARRIED_OVER:
        setattr(job, name, definition.get(name, getattr(job, name)))
    if job.pass_result and job.inherited is None:
        # One that was cancelled while it waited may have a parent that has succeeded since.
        parent = history.latest(tx, record.cause_id or definition.get("parent_id") or record.parent_id or "")
        while parent and parent.retried_as not in (None, parent.id):
            parent = history.latest(tx, str(parent.retried_as))
        at_hand = parent and parent.outcome == Outcome.SUCCEEDED and record.outcome == Outcome.CANCELLED
        if not (parent and at_hand) or inheritance.inherit(tx, job, parent):
            advice = f"Retry {parent.id} first." if parent and not at_hand else "Enqueue it again."
            raise InvalidTrigger(f"{record.id} takes its parent's result, and was never given one. {advice}")
    job.timeout = job.timeout if job.wait_for else None  # a job that was held is not held again
    if record.outcome == Outcome.DISCARDED:
        job.payload = record.payload
    if not record.is_task:
        if "steps" not in json.loads(job.message):
            raise InvalidTrigger(
                f"The plan of the canvas {record.id} was not kept, so it cannot run anew. Enqueue it again."
            )
        job.canvas = record.canvas
    job.parent_id = job.released_by = job.released_by or record.parent_id
    job.root_id, job.sender, job.retry_of = job.root_id or record.root_id, record.sender, record.id
    return job


def _stand_in_for_links(tx: Tx, record: RecordRow, job: TriggerRow) -> None:
    """Add a continuation for each link that follows only the old trigger, and so would not follow the new job."""
    below = tx.find(LinkRow, "parent", [record.task])
    followed = record.outcome not in (Outcome.DISCARDED, Outcome.NOT_EXECUTED)
    served = {link.child for link in below if link.trigger_name is None}
    for link in below:
        ours = link.only_after == record.key and link.child not in served
        if ours and not (followed and releases(link.released_on, record.outcome)):
            served.add(link.child)
            child = links.new_child(link, record, tx.now)
            tx.add(child)
            reopening.wait_again(tx, child, job)


def _finished(tx: Tx, id: str, record: RecordRow | None) -> RecordRow:
    lock = tx.past_snapshot  # only a locking read sees past the caller's snapshot
    trigger = tx.get(TriggerRow, id, lock)
    if tx.get(FiringRow, id, lock) or (trigger and not (trigger.recurring and trigger.last_slot_at)):
        advice = "It is parked in error: reset it." if trigger and trigger.reason else "Wait for it, or cancel it."
        raise InvalidTrigger(f"{id} has not finished, so it cannot be retried. {advice}")
    if (record := record or history.latest(tx, id)) is None:
        if tx.get(BatchRow, id):
            raise InvalidTrigger(
                f"{id} is a batch, and only a job can be retried. Call the batch's retry(), or retry a member."
            )
        raise NotFound(f"History has no job or firing with the id {id!r}.")
    if record.message is None and not record.canvas:
        raise InvalidTrigger(
            f"The arguments of {id} were not kept, so it cannot be retried. Fire its trigger, or call its task again."
        )
    return record
