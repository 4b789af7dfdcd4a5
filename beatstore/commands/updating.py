"""Changing a stored trigger or a calendar, and moving the next slot to match."""

from collections.abc import Collection

from beatstore import schedules
from beatstore.commands import edits
from beatstore.db.transaction import Tx
from beatstore.engine import dependencies, pauses, timing, trigger_state
from beatstore.engine.settlement import Settlement
from beatstore.model import Misfire
from beatstore.model.errors import InvalidSchedule, InvalidTrigger
from beatstore.model.rows import UNUSABLE, BatchRow, TriggerRow
from beatstore.model.states import Stage
from beatstore.model.transitions import Transition

_GRID = ("schedule", "live_schedule", "start_at", "delay")
_BOUNDS = ("end_at", "calendar", "own_calendar")


def redefine(tx: Tx, old: TriggerRow, new: TriggerRow, columns: Collection[str], move: bool) -> None:
    """Copy these columns from `new`. With `move`, also find the next slot again if they bear on it."""
    changed = {column for column in columns if getattr(old, column) != getattr(new, column)}
    stays_live = old.live_schedule and new.live_schedule  # a description may change while its schedule does not
    if move and not changed.isdisjoint(("overlap", *_GRID)):
        pauses.keep_buffered(tx, old)
    before = edits.fields_of(old)
    for column in changed:
        setattr(old, column, getattr(new, column))
    edits.note(old, before)
    if "limits" in changed:
        old.limits_at = tx.now
    if move and not changed.isdisjoint(_GRID) and not stays_live:
        Transition.ADD_SLOTS.apply(old)
        if not (old.schedule and timing.has_pending_release(old) and timing.set_release_slot(tx, old)):
            timing.set_first_slot(tx, old)
    elif move and not changed.isdisjoint(_BOUNDS):
        follow_bounds(tx, old)
    else:
        timing.calendar_of(tx, old)


def follow_bounds(tx: Tx, trigger: TriggerRow) -> None:
    """Move a trigger whose calendar or end has changed. A slot that is due already stays due."""
    slot = trigger.slot_at
    if trigger.schedule is not None and not timing.has_pending_release(trigger):
        since = tx.now if slot is None else min(tx.now, slot - 1)
        Transition.ADD_SLOTS.apply(trigger)
        trigger.slot_at = timing.slots_of(tx, trigger).after(since)
    elif slot is not None:
        if trigger.schedule is None:
            earliest = trigger.origin or 0
        elif trigger.delay or trigger.misfire == Misfire.SKIP:  # under skip, the release's slot may have been dropped
            earliest = slot
        else:
            earliest = trigger.start_at or 0
        trigger.slot_at = timing.first_allowed(tx, trigger, min(slot, max(tx.now, earliest)))


def reconsider(settlement: Settlement, trigger: TriggerRow) -> None:
    """Save a changed trigger. If it was waiting its turn or has nothing left to wait for, look again now."""
    trigger_state.save(settlement.tx, trigger)
    if trigger.stage == Stage.ACTIVE and (trigger.blocked or trigger.extra_slots or trigger.slot_at is None):
        settlement.wake(trigger)


def needs_tracking(row: TriggerRow) -> bool:
    """Whether it has a field that works only if a worker reports how each firing ends."""
    return bool(row.serial or row.recover or row.keep_payload or row.watches_runs or row.canvas or row.limits)


def update(tx: Tx, trigger: TriggerRow, new: TriggerRow, columns: Collection[str]) -> None:
    """Give the locked trigger these columns of `new`."""
    moves = [column for column in (*_GRID, *_BOUNDS) if column in columns]
    if trigger.live_schedule == UNUSABLE:
        raise InvalidTrigger(f"Trigger {trigger.key} stands for a declaration that was refused. Mend that.")
    if trigger.is_job and trigger.stage == Stage.COMPLETE:
        raise InvalidTrigger(f"The job {trigger.key} has fired and cannot be changed. Cancel it and enqueue another.")
    if (trigger.batch_id or trigger.is_step) and new.recurring:
        raise InvalidTrigger(f"The job {trigger.key} is a member of a batch, so it runs once and takes no schedule.")
    if not trigger.tracked and needs_tracking(new):
        raise InvalidTrigger(trigger_state.untracked_advice(trigger.key))
    if trigger.is_step and not {"parent_kind", "released_on", "pass_result", *_BOUNDS}.isdisjoint(columns):
        raise InvalidTrigger(f"The job {trigger.key} is a step of a canvas, which decides whether and when it runs.")
    if (
        trigger.canvas
        and tx.get(BatchRow, trigger.id)
        and ("task" in columns or "pass_result" in columns or new.recurring)
    ):
        raise InvalidTrigger(
            f"The steps of the canvas {trigger.key} are stored already. Cancel it and enqueue another."
        )
    if "wait_for" in columns and new.wait_for != trigger.wait_for:
        raise InvalidTrigger(f"What {trigger.key} waits for cannot be changed. Cancel it and enqueue another.")
    parents = None
    if "parent_kind" in columns:
        if trigger.stage != Stage.AWAITING or new.parent_kind is None:
            raise InvalidTrigger(
                f"`after` can only move an awaiting trigger to another parent, and {trigger.key} is "
                f"{trigger.state}. Use schedule(..., replace=True) to define it anew."
            )
        parents = dependencies.resolve(tx, new, {})
        dependencies.refuse_cycles(tx, [(trigger, parents)], replaced=True)
    schedule_before = trigger.schedule
    redefine(
        tx, trigger, new, columns, move=trigger.stage not in (Stage.AWAITING, Stage.HELD, Stage.EXPECTING, Stage.ERROR)
    )
    if trigger.stage == Stage.ERROR and trigger.schedule != schedule_before and trigger.origin is not None:
        timing.set_first_slot(tx, trigger)  # a reset goes on from here
    dependencies.check_fields(trigger)
    if moves and _stranded(trigger):
        raise InvalidTrigger(f"Trigger {trigger.key} would never fire: its schedule, end and calendar leave no slot.")
    with Settlement(tx) as settlement:
        if parents:
            dependencies.attach(settlement, trigger, parents, again=True)
        reconsider(settlement, trigger)
        if parents:
            dependencies.settle_if_finished(settlement, trigger, parents)


def set_calendar(tx: Tx, name: str, definition: str) -> None:
    """Store a calendar, and move the triggers that name it."""
    tx.calendars[name] = definition
    moved = tx.find(TriggerRow, "calendar", [name], "lock", "AND t.stage = 'active'")
    for trigger in moved:
        had_slot = trigger.slot_at is not None
        follow_bounds(tx, trigger)
        if had_slot and _stranded(trigger):
            raise InvalidSchedule(f"The calendar {name!r} would leave the trigger {trigger.key} no slot at all.")
    tx.execute(
        "INSERT INTO {calendars} (id, definition) VALUES (:name, :definition) "
        + tx.dialect.upsert("id", "definition = :definition"),
        name=name,
        definition=definition,
    )
    with Settlement(tx) as settlement:
        for trigger in moved:
            reconsider(settlement, trigger)


def _stranded(trigger: TriggerRow) -> bool:
    """Whether it has lost its slots for some other reason than that it was meant to end."""
    if trigger.stage != Stage.ACTIVE or trigger.slot_at is not None or trigger.live_schedule is not None:
        return False
    if trigger.schedule is None:
        return True
    return trigger.end_at is None and not getattr(schedules.from_json(trigger.schedule), "count", None)
