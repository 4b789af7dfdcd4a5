"""Removing triggers, and cancelling jobs, firings and batches."""

from collections.abc import Sequence

from beatstore.commands import backfilling, declarations
from beatstore.db.transaction import Tx
from beatstore.engine import cancelling, endings, firing, history, links, lookup
from beatstore.engine.agenda import Cancellation
from beatstore.engine.history import Ending
from beatstore.engine.settlement import Settlement
from beatstore.model import Key, Outcome
from beatstore.model.errors import NotFound
from beatstore.model.rows import BatchRow, FiringRow, TriggerRow
from beatstore.model.states import FiringState

_REASON = "An operator cancelled it."


def remove(tx: Tx, doomed: Sequence[TriggerRow]) -> None:
    """Remove these locked triggers. A firing that is unfinished carries on, and settles what waits."""
    unfinished = firing.unfinished(tx, (trigger.id for trigger in doomed))
    with Settlement(tx) as settlement:
        for trigger in doomed:
            if not unfinished[trigger.id]:
                endings.retire(settlement, trigger, "was removed")
            else:
                endings.drop(settlement, trigger)
            for row in unfinished[trigger.id]:
                # Without its entry no scheduler could ever build this message.
                orphan = row.message is None and row.next_message is None and row.queued
                waits = row.state == FiringState.BLOCKED and not trigger.recurring  # so it is listed as not yet run
                if (orphan or waits) and (locked := tx.get(FiringRow, row.id, "lock")) and locked.queued:
                    endings.end_firing(settlement, locked, None, Ending(Outcome.CANCELLED, "Its trigger was removed."))


def remove_one(tx: Tx, ref: lookup.Ref) -> bool:
    """Remove a trigger, so that a file which it was loaded from can store it again. Returns whether there was one."""
    if trigger := lookup.find(tx, ref):
        declarations.forget(tx, trigger.key, only_loaded=True)
        remove(tx, [trigger])
    return trigger is not None


def cancel(tx: Tx, id: str, terminate: bool) -> bool:
    """Cancel a job, a firing or a batch. Returns False if it had finished already."""
    job, how = tx.get(TriggerRow, id, "lock"), Cancellation(_REASON, terminate)
    running, trigger = lookup.firing_and_trigger(tx, id, job.id if job else None)
    with Settlement(tx) as settlement:
        if running:
            cancelling.cancel_firing(settlement, running, trigger, how)
        elif job and job.last_slot_at is None:
            cancelling.cancel_job(settlement, job, how, job.task in links.linked_tasks(tx))
        elif batch := tx.latest(lambda reader: reader.get(BatchRow, id)) or tx.get(BatchRow, id):
            settlement.batches_to_cancel[id] = how
            return bool(
                tx.select(TriggerRow, "WHERE t.batch_id = :id LIMIT 1", tx.past_snapshot, "batch_id", id=batch.id)
            )
        elif not (job or tx.latest(lambda reader: history.latest(reader, id))):
            raise NotFound(f"There is no job, firing or batch with the id {id!r}.")
        else:
            return False
    return True


def cancel_named(tx: Tx, key: Key, terminate: bool) -> bool:
    """Cancel a job or a one-off or, of a recurring trigger, what a backfill has queued."""
    if found := lookup.find(tx, key):
        if found.recurring:
            return bool(backfilling.cancel(tx, found))
        return cancel(tx, next((row.id for row in firing.unfinished(tx, [found.id])[found.id]), found.id), terminate)
    if not tx.rows("SELECT 1 FROM {history} WHERE name = :name AND grp = :grp LIMIT 1", name=key.name, grp=key.group):
        raise NotFound(f"There is no job named {key}.")
    return False


def cancel_run(tx: Tx, id: str, terminate: bool) -> bool:
    """Cancel every step of a run. Returns whether there was any that had not finished."""
    before = len(tx.events)
    with Settlement(tx) as settlement:
        settlement.runs_to_cancel[id] = Cancellation("An operator cancelled its run.", terminate)
    return len(tx.events) > before or any(
        tx.rows(f"SELECT 1 FROM {{firings}} WHERE {column} = :id LIMIT 1", id=id) for column in ("id", "run_id")
    )
