"""How a firing or a trigger ends: its record is written, and what depends on it goes on the agenda."""

from dataclasses import replace
from functools import partial

from beatstore.db.transaction import Tx
from beatstore.engine import firing, history, links, notices, outbox, retry_turns, trigger_state, values
from beatstore.engine.agenda import Agenda, Ended
from beatstore.engine.history import Ending
from beatstore.model import Outcome
from beatstore.model.events import EventKind
from beatstore.model.rows import NO_PAYLOAD, FiringRow, LinkRow, RecordRow, TriggerRow
from beatstore.model.states import ParentKind, Stage
from beatstore.model.transitions import Transition


def end_firing(work: Agenda, ended: FiringRow, trigger: TriggerRow | None, ending: Ending) -> RecordRow:
    """Turn a firing into its record. `trigger` is None for a plain run, or if it has been removed."""
    tx = work.tx
    if ended.reuses_id:
        _take_place_of_earlier_run(tx, ended)
    record = history.of_firing(ended, ending, tx.now, trigger)
    outbox.remove(work, ended)
    has_children = ended.trigger_id and (trigger is None or trigger.is_parent)
    follows_links = ended.linked and not ended.reuses_id
    below = links.follow(record, partial(tx.find, LinkRow, "parent")) if follows_links else links.NOTHING
    if ended.tracked and (ended.run_id or has_children or any(below)):
        record.run_id, record.run_at = ended.run, None
        work.were_open.add(record.run)
        work.runs[record.run] = work.runs.get(record.run) if ended.run_id else record
    _keep(work, record, ended)
    returned_or_raised = ending.outcome in (Outcome.SUCCEEDED, Outcome.FAILED)
    if returned_or_raised and ending.silent:
        tx.emit(EventKind.ENDED_SILENTLY, record)
    if not returned_or_raised or ending.silent or ending.in_doubt or ended.canvas:
        notices.leave(tx, record, ended, ending)
    if ended.exclusive_id:
        work.freed.append(ended.exclusive_id)
    if record.outcome == Outcome.NOT_EXECUTED:
        _not_executed(work, record, trigger)
        return record
    fires_again = trigger is not None and _move_past(work, trigger, record)
    if ended.trigger_id and trigger is None and record.outcome == Outcome.LOST:
        fires_again = bool(firing.unfinished(tx, [ended.trigger_id])[ended.trigger_id])
    if has_children:
        work.parents[str(ended.trigger_id)] = Ended(record, fires_again, trigger is None or bool(trigger.is_joined))
    if ended.canvas and not (has_children and ended.id == ended.trigger_id):  # its callbacks wait for the firing itself
        work.parents[ended.id] = Ended(record, joined=False)
    if ended.batch_id:
        work.under_way.add(ended.batch_id)
        work.members[ended.batch_id].append(record.outcome == Outcome.SUCCEEDED)
    follow_links(work, record, below)
    return record


def _take_place_of_earlier_run(tx: Tx, ended: FiringRow) -> None:
    """Of the plain runs under one id, the last counts."""
    if (earlier := history.latest(tx, ended.id)) and earlier.trigger_id is None:
        history.supersede(tx, earlier, ended.id)
        history.unlist_run(tx, earlier)
        ended.run_id = earlier.run_id


def follow_links(work: Agenda, ended: RecordRow, below: links.Followed) -> None:
    """Make the children of the links that an ending runs. They are released as any continuation is."""
    for record in below.discards:
        record.payload = values.payload_below(work.tx, ended.run, record.payload, NO_PAYLOAD)
        _add(work, record)
    for link, parent in below.runs:
        child = links.new_child(link, ended, work.tx.now)
        Transition.WAIT.apply(child)
        child.parent_kind, child.parent_id = ParentKind.JOB, parent.id
        work.tx.add(child)
        work.linked.append((child, parent))


def _keep(work: Agenda, record: RecordRow, ended: FiringRow) -> None:
    """Add the record to history. Children are given its result, so only a late child needs it here."""
    kept = record if ended.keep_result else replace(record, result=None, result_error=None)
    if ended.trigger_id is None and record.outcome == Outcome.SUCCEEDED:
        kept.message = None
    work.tx.add(kept)
    work.tx.emit(EventKind.FINISHED, kept)
    if ended.canvas:
        work.tx.emit(EventKind.CANVAS_ENDED, record)


def _move_past(work: Agenda, trigger: TriggerRow, record: RecordRow) -> bool:
    """Move the trigger past the firing that ended. Returns whether it can still have another outcome."""
    if trigger.stage == Stage.COMPLETE:
        fires_once = trigger.is_job and not trigger.recurring
        if not (others := not fires_once and bool(firing.unfinished(work.tx, [trigger.id])[trigger.id])):
            drop(work, trigger)
        return others
    if trigger.keep_payload and not record.payload_error:
        trigger.payload = values.whole_payload(work.tx, record.payload)
    if trigger.stage == Stage.ACTIVE:
        trigger.reason = None
    if trigger.blocked or trigger.extra_slots or trigger.has_retries:
        work.wake(trigger)
    else:
        work.tx.save(trigger)
    return True


def _not_executed(work: Agenda, record: RecordRow, trigger: TriggerRow | None) -> None:
    if trigger is None:
        if record.trigger_id and not firing.unfinished(work.tx, [record.trigger_id])[record.trigger_id]:
            work.parents[record.trigger_id] = Ended(record, gone=f"{history.label(record)} was removed")
        if record.batch_id:
            work.members[record.batch_id].append(False)
    elif trigger.stage == Stage.COMPLETE and not trigger.recurring:
        trigger.last_slot_at = None  # so that a job fires under its own id again
        park(work, trigger, str(record.reason), record)
    else:
        trigger.reason = trigger_state.reason_after(record)
        work.tx.emit(EventKind.ERRORED, trigger)
        work.wake(trigger)


def park(work: Agenda, trigger: TriggerRow, reason: str, record: RecordRow | None = None) -> None:
    """Put a trigger in `error`. Its children and its batch wait for a reset, but a canvas counts it as failed."""
    tx = work.tx
    trigger_state.park(tx, trigger, reason)
    review_runs_below(work, trigger)
    _pass_turn_on(work, trigger)
    if trigger.is_step:
        if record is None:
            _add(work, record := history.of_trigger(trigger, Outcome.NOT_EXECUTED, reason, tx.now))
            notices.leave(tx, record, trigger)
        work.parents[trigger.id] = Ended(record, joined=False)
        if trigger.batch_id:
            work.members[trigger.batch_id].append(False)
        return
    if record and trigger.is_parent:  # a debounced job that waits its turn goes ahead
        work.parents[trigger.id] = Ended(record, joined=False)
    if trigger.batch_id:
        tx.execute("UPDATE {batches} SET has_parked = TRUE WHERE id = :id", id=trigger.batch_id)


def review_runs_below(work: Agenda, trigger: TriggerRow) -> None:
    """For a trigger that is parked, or no longer: it bears on its own run, and on those of the joins that await it."""
    waiting = "SELECT t.run_id FROM {joins} j JOIN {triggers} t ON t.id = j.child_id WHERE j.parent_id = :id"
    work.review(None if trigger.recurring else trigger.run_id)
    for run_id in work.tx.column(waiting, id=trigger.id) if trigger.is_joined else ():
        work.review(run_id)


def end_trigger(work: Agenda, trigger: TriggerRow, record: RecordRow, gone: str | None = None) -> None:
    """End a trigger that has no firing, with a record of its own."""
    counted = trigger.is_step and trigger.stage == Stage.ERROR
    if trigger.is_parent and record.run_id is None:
        record.run_id, record.run_at = record.id, None
        work.runs[record.id] = record
    _add(work, record)
    if trigger.is_job:
        notices.leave(work.tx, record, trigger)
    drop(work, trigger)
    if trigger.is_parent:
        work.parents[trigger.id] = Ended(record, joined=bool(trigger.is_joined), gone=gone)
    if trigger.batch_id and not counted:
        work.members[trigger.batch_id].append(False)


def retire(work: Agenda, trigger: TriggerRow, why: str) -> None:
    """Remove a trigger that has no firing and will have no outcome."""
    gone = f"{trigger.key} {why}"
    if trigger.is_job and trigger.last_slot_at is None:  # whoever waits for the job must learn of it
        end_trigger(work, trigger, history.of_trigger(trigger, Outcome.CANCELLED, f"It {why}.", work.tx.now), gone)
        return
    drop(work, trigger)
    work.review(None if trigger.recurring else trigger.run_id)
    if trigger.is_parent:
        work.parents[trigger.id] = Ended(None, joined=bool(trigger.is_joined), gone=gone)


def _add(work: Agenda, record: RecordRow) -> None:
    work.tx.add(record)
    work.tx.emit(EventKind.FINISHED, record)
    work.review(record.run_id)


def drop(work: Agenda, trigger: TriggerRow) -> None:
    work.woken.pop(trigger.id, None)
    work.removed.add(trigger.id)
    work.review(trigger.next_run_id)
    trigger_state.remove(work.tx, trigger)
    _pass_turn_on(work, trigger)
    if trigger.has_retries:
        retry_turns.grant(work, trigger)


def _pass_turn_on(work: Agenda, retry: TriggerRow) -> None:
    if retry.turn_with and (trigger := work.tx.get(TriggerRow, retry.turn_with, "lock")):
        work.wake(trigger)
