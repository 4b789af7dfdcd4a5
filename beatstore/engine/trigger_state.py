"""Saving, parking and removing a trigger, so that what polls and listings read always agrees with its stage."""

from collections.abc import Iterable

from beatstore.db.transaction import Tx
from beatstore.engine import timing
from beatstore.model import Outcome, State
from beatstore.model.events import EventKind
from beatstore.model.rows import RecordRow, TriggerRow
from beatstore.model.states import BlockedBy, Paused, Stage
from beatstore.model.text import as_reason, error_text
from beatstore.model.transitions import Transition


def join_paused_groups(tx: Tx, triggers: Iterable[TriggerRow]) -> None:
    """Pause those of the triggers whose group is paused."""
    exposed = [trigger for trigger in triggers if trigger.stage == Stage.ACTIVE and trigger.paused == Paused.NO]
    if not exposed:
        return
    # The shared lock makes a resume of the group wait for us, or it would miss these triggers.
    query = "SELECT grp FROM {paused_groups} WHERE grp IN :groups {share}"
    paused = set(tx.column(query, groups=sorted({trigger.grp for trigger in exposed})))
    for trigger in exposed:
        if trigger.grp in paused:
            trigger.paused, trigger.paused_at = Paused.BY_GROUP, tx.now


def park(tx: Tx, trigger: TriggerRow, reason: str) -> None:
    Transition.PARK.apply(trigger)
    trigger.reason, trigger.blocked = as_reason(reason), None
    tx.emit(EventKind.ERRORED, trigger)
    save(tx, trigger)


def remove(tx: Tx, trigger: TriggerRow) -> None:
    Transition.REMOVE.apply(trigger)
    tx.remove(trigger)
    tx.emit(EventKind.FINALIZED, trigger)


def save(tx: Tx, trigger: TriggerRow) -> None:
    """Save a changed trigger, with the columns that polls and listings go by."""
    due, active = None, trigger.stage == Stage.ACTIVE
    if not active:
        trigger.state = State.AWAITING if trigger.stage == Stage.EXPECTING else State(trigger.stage)
        due = gives_up_at(trigger)
    elif trigger.is_paused:
        trigger.state = State.PAUSED
    elif trigger.blocked:
        trigger.state = State.BLOCKED
    else:
        trigger.state = State.AWAITING if trigger.lacks_event else State.NORMAL
        due = None if trigger.slot_at is None else timing.due_time(trigger, trigger.slot_at)
    # A serial trigger, and a backfill that is tracked, are woken by the end of a firing that they wait for.
    ready = timing.ready_extra_slots(trigger) if active and trigger.extra_slots and not trigger.serial else ()
    if any(not (extra.backfill and trigger.tracked) for extra in ready):
        due = tx.now
    if trigger.blocked != BlockedBy.EXCLUSIVE:
        trigger.turn_at = trigger.turn_for = None
    trigger.due_at = due
    tx.leave_due(due)
    tx.save(trigger)


def gives_up_at(trigger: TriggerRow) -> int | None:
    """When a job that is held, or a step that expects its event, stops waiting."""
    if not (trigger.stage == Stage.EXPECTING or (trigger.stage == Stage.HELD and trigger.is_job)):
        return None
    timeout = trigger.timeout and (trigger.origin or trigger.created_at) + trigger.timeout
    return min((end for end in (timeout, trigger.end_at) if end is not None), default=None)


def set_reason(tx: Tx, trigger_id: str, reason: str | None) -> None:
    """Say in listings why an active trigger is in trouble, or that it no longer is."""
    tx.execute(
        "UPDATE {triggers} SET reason = :reason WHERE id = :id AND stage = 'active'", id=trigger_id, reason=reason
    )


def reason_after(last: RecordRow | None) -> str | None:
    """The trouble that an active trigger's last firing leaves it in, if any."""
    if last is None or last.outcome != Outcome.NOT_EXECUTED:
        return None
    return as_reason(f"Its last firing was not executed. {last.reason}")


def unusable_schedule(error: Exception) -> str:
    return f"Its schedule cannot be followed: {error_text(error)}"


def untracked_advice(key: object) -> str:
    return (
        f"Trigger {key} is untracked: no worker reports when it ends, so it can have no overlap policy, "
        "exclusive name, limit, recovery or continuation. Add Chains(app) to the app, set chains_store_url, and "
        "restart the workers and beat."
    )
