"""Undoing what an ending led to, so that a step which is retried or reset takes its old place.

Upwards, its batch, canvas and run are open again. Downwards, what was discarded waits again, under its old ids.
"""

import json
from collections import Counter

from beatstore.db.transaction import Tx, chunks
from beatstore.engine import endings, history, inheritance, lookup, notices, results, trigger_state
from beatstore.engine.agenda import Agenda
from beatstore.model import Outcome
from beatstore.model.rows import NO_PAYLOAD, BatchRow, FiringRow, JoinRow, RecordRow, TriggerRow
from beatstore.model.states import ParentKind, Stage
from beatstore.model.transitions import Transition

#: What stands in for an old record, for those that waited for it.
Successor = TriggerRow | FiringRow | BatchRow


def unpark(work: Agenda, trigger: TriggerRow) -> None:
    """Prepare a parked one-off for its reset."""
    tx = work.tx
    endings.review_runs_below(work, trigger)
    found = [history.latest(tx, trigger.id)] if trigger.is_job else tx.find(RecordRow, "name", [trigger.name])
    for record in found:
        if (
            record
            and record.trigger_id == trigger.id
            and record.outcome == Outcome.NOT_EXECUTED
            and _supersede(tx, record, trigger.id)
        ):
            history.unlist_run(tx, record)
            if trigger.is_step:
                take_place(work, record, trigger, name := exclusive_name_around(tx, record))
                trigger.exclusive_name = trigger.exclusive_name or name
            elif record.run_id:
                trigger.run_id = record.run_id
                work.review(record.run_id)


def _supersede(tx: Tx, record: RecordRow, by: str) -> bool:
    if (first := history.supersede(tx, record, by)) and by == record.id:
        notices.withdraw(tx, record)
    return first


def exclusive_name_around(tx: Tx, step: RecordRow) -> str | None:
    """The exclusive name that an ended canvas around the step has given up. Its steps then take it one by one."""
    around: RecordRow | None = step
    while around and around.is_step and around.batch_id:
        around = history.latest(tx, around.batch_id)
        if around and (name := json.loads(around.definition or "{}").get("exclusive_name")):
            return str(name)
    return None


def take_place(work: Agenda, old: RecordRow, new: TriggerRow, exclusive_name: str | None = None) -> None:
    """Put `new` where `old`, which has been superseded, was counted and awaited."""
    tx = work.tx
    work.review(new.run_id)
    for child in tx.find(TriggerRow, "parent_id", [old.trigger_id or old.id], "lock", "AND t.stage = 'error'"):
        if (
            child.released_by == old.id
            and child.last_slot_at is None
            and not child.is_step
            and inheritance.disinherit(child)
        ):
            unpark(work, child)
            wait_again(tx, child, new)
    parents: dict[str, Successor] = {old.id: new}
    batches = [old.batch_id] if old.batch_id else []
    while parents or batches:
        if parents:
            # A canvas that runs anew has steps and callbacks of its own.
            found = _revive(work, parents, not (old.id in parents and old.canvas and new.id != old.id))
            parents = {row.id: row for row in found}
            for row in found if exclusive_name else ():
                if row.is_step and not row.canvas:
                    row.exclusive_name = row.exclusive_name or exclusive_name
                    tx.save(row)
            batches += [row.batch_id for row in found if row.batch_id]
        else:
            counts, batches = Counter(batches), []
            for batch in tx.find(BatchRow, "id", counts, "lock"):
                if reopened := _uncount(tx, batch, counts[batch.id]):
                    parents[batch.id] = reopened
                    batches += [reopened.batch_id] if isinstance(reopened, FiringRow) and reopened.batch_id else []


def _uncount(tx: Tx, batch: BatchRow, members: int) -> Successor | None:
    """Take members off a batch's failures. Returns what had ended with it, and is now unfinished again."""
    had_ended, batch.finished_at, batch.failed = batch.finished_at is not None, None, batch.failed - members
    tx.save(batch)
    if not had_ended or batch.canvas is None:
        return batch if had_ended else None
    old = history.latest(tx, batch.id)
    if old is None or old.started_at is None or not _supersede(tx, old, old.id):
        return None  # its canvas never began
    if old.trigger_id:
        tx.get(TriggerRow, old.trigger_id, "lock")  # so that no slot fires beside it unawares
    canvas = FiringRow(old.id, old.task, old.scheduled_at or tx.now, old.trigger_id, old.grp, old.name, old.message)
    place = ("parent_id", "root_id", "run_id", "batch_id", "batch_index", "is_step")
    for column in (*place, "canvas", "sender", "started_at", "retry_of"):
        setattr(canvas, column, getattr(old, column))
    definition = json.loads(old.definition or "{}")
    canvas.payload, canvas.inherited = definition.get("payload", NO_PAYLOAD), definition.get("inherited")
    canvas.attempt, canvas.keep_result, canvas.next_step = old.attempts, old.id == old.trigger_id, batch.total
    Transition.EXPAND.apply(canvas)
    tx.add(canvas)
    tx.forget([canvas])
    return canvas


def wait_again(tx: Tx, child: TriggerRow, parent: Successor) -> None:
    Transition.WAIT.apply(child)
    child.reason = child.released_by = child.inherited = child.slot_at = child.origin = None
    child.parent_id, child.run_id = parent.id, None if child.recurring else parent.run
    if not isinstance(parent, BatchRow) and child.parent_kind != ParentKind.START:
        child.parent_grp, child.parent_name = parent.grp, parent.name
        child.parent_kind = ParentKind.JOB if getattr(parent, "is_job", True) else child.parent_kind
    if isinstance(parent, TriggerRow):
        parent.is_parent = True
        tx.save(parent)
    trigger_state.save(tx, child)


def _revive(work: Agenda, parents: dict[str, Successor], steps_too: bool) -> list[TriggerRow]:
    """Store again the discarded children of these parents, under their old ids so that handles to them work."""
    tx = work.tx
    # Spelled so that no planner prefers the index on outcomes, and reads every discard for each level.
    discarded = "AND COALESCE(t.outcome, '') = 'discarded' AND t.trigger_id = t.id"
    below = tx.own_and_latest(lambda reader: reader.find(RecordRow, "parent_id", parents, also=discarded))
    parent_of = {record.id: parents[str(record.parent_id)] for record in below}
    revived = _store_again(
        tx, [record for record in below if not _is_join(record) and (steps_too or not record.is_step)]
    )
    for child in revived:
        wait_again(tx, child, parent_of[child.id])
    return revived + _reopen_joins(work, parents)


def _is_join(record: RecordRow) -> bool:
    return bool(json.loads(record.definition or "{}").get("parent_kind") == ParentKind.JOIN)


def _reopen_joins(work: Agenda, parents: dict[str, Successor]) -> list[TriggerRow]:
    """Have the joins that still wait, or were discarded, wait for these once more. Returns the latter."""
    tx = work.tx
    rows = tx.find(JoinRow, "record_id", parents, "lock")
    ids = {row.child_id for row in rows}
    joins = {row.id: row for row in tx.find(TriggerRow, "id", ids, "lock") if row.stage == Stage.AWAITING}
    ended = tx.own_and_latest(lambda reader: reader.find(RecordRow, "id", ids - joins.keys()))
    revived = _store_again(tx, [record for record in ended if record.outcome == Outcome.DISCARDED])
    for child in revived:
        Transition.WAIT.apply(child)
        child.run_id = None if child.recurring else results.parents_of(tx, child.id)[0].run_id
        joins[child.id] = child
    for row in rows:
        if row.child_id in joins:
            child = joins[row.child_id]
            parent, child.unmet = parents[str(row.record_id)], (child.unmet or 0) + 1
            row.parent_id, row.outcome, row.record_id, row.about = parent.id, None, None, None
            if isinstance(parent, TriggerRow):
                parent.is_parent = parent.is_joined = True
                tx.save(parent)
            tx.save(row)
            trigger_state.save(tx, child)
            work.review(child.run_id)
    return revived


def _store_again(tx: Tx, discards: list[RecordRow]) -> list[TriggerRow]:
    discards = _still_discarded(tx, discards)
    named = [record.key for record in discards if record.key and record.name != record.id]
    taken, stored = set(lookup.by_keys(tx, named, tx.past_snapshot)), []
    for record in discards:
        if _supersede(tx, record, record.id):
            name = record.id if record.key in taken else str(record.name)
            fields = json.loads(record.definition or "{}")
            child = TriggerRow(record.id, name, record.task, str(record.grp), str(record.message), **fields)
            child.created_at, child.sender = tx.now, record.sender
            child.batch_id, child.batch_index = record.batch_id, record.batch_index
            taken.add(child.key)
            tx.add(child)
            stored.append(child)
    return stored


def _still_discarded(tx: Tx, discards: list[RecordRow]) -> list[RecordRow]:
    """The last record of each, unless an earlier retry revived it and it is waiting or has run since."""
    ids = {record.id for record in discards}
    ids -= {trigger.id for trigger in tx.find(TriggerRow, "id", ids, tx.past_snapshot)}
    named = [record for record in discards if record.name != record.id]
    ids -= set(tx.own_and_latest(lambda reader: _fired_under_other_ids(reader, named)))
    found = tx.own_and_latest(lambda reader: reader.find(RecordRow, "id", ids))
    last = {record.id: record for record in sorted(found, key=lambda record: record.seq)}
    return [record for record in last.values() if record.outcome == Outcome.DISCARDED]


def _fired_under_other_ids(tx: Tx, discards: list[RecordRow]) -> list[str]:
    """The ids of those that have fired since. They are not jobs, so their firings have ids of their own."""
    query = "SELECT DISTINCT trigger_id FROM {history} WHERE name IN :names AND trigger_id IN :ids AND id <> trigger_id"
    fired = []
    for some in chunks(discards, 400):
        ids = [record.id for record in some]
        fired += tx.column(query, ids=ids, names=[*ids, *(record.name for record in some)])
    return fired
