"""Running a trigger's past slots, and stopping that."""

from beatstore import schedules
from beatstore.commands import starting, updating
from beatstore.db.sql import copy_of
from beatstore.db.transaction import Tx
from beatstore.engine import cancelling, firing, lookup, misfires, timing
from beatstore.engine.agenda import Cancellation
from beatstore.engine.settlement import Settlement
from beatstore.model import Outcome, instant, instant_or_none
from beatstore.model.errors import InvalidTrigger
from beatstore.model.rows import FiringRow, TriggerRow
from beatstore.model.states import Backfill
from beatstore.schedules.backdating import reach_back


def fault_of_period(first: int, last: int, now: int) -> tuple[str, str] | None:
    """Which end of a backfill's period is wrong whatever the trigger, and why."""
    if first < 0:
        return "start", "A backfill cannot start before 1970. Give the start of the period to run again."
    if not first <= last <= now + timing.JUST_NOW:
        return "end", "A backfill's start must not be after its end, nor its end in the future."
    return None


def backfill(tx: Tx, ref: lookup.Ref, first: int, last: int, again: bool = False, dry_run: bool = False) -> int:
    """Run the slots from `first` to `last`, both included, and return how many will run."""
    trigger = starting.runnable(tx, ref)
    if trigger.schedule is None or trigger.origin is None:
        raise InvalidTrigger(f"Trigger {trigger.key} has no stored schedule, so it has no past slots to backfill.")
    origin = reach_back(schedules.from_json(trigger.schedule), instant(trigger.origin), instant(first))
    end, calendar = instant_or_none(trigger.end_at), timing.calendar_of(tx, trigger)
    slots = timing.Slots(trigger, schedules.Timetable(schedules.from_json(trigger.schedule), origin, end, calendar))
    ended, found = _ended(tx, trigger, first, last), list[timing.Extra]()
    done = _unfinished(tx, trigger) | {
        slot for slot, outcome, _ in ended if outcome in (Outcome.SUCCEEDED, Outcome.SENT)
    }
    had_one = done | {slot for slot, *_ in ended}
    failed = {slot: run for slot, outcome, run in ended if outcome in (Outcome.FAILED, Outcome.LOST) and not again}
    if not (again or trigger.is_paused or trigger.slot_at is None):
        last = min(last, trigger.slot_at - 1)  # the schedule still owes the rest
    slot = slots.after(first - 1)
    while slot is not None and slot <= min(last, tx.now) and len(found) <= timing.MAX_EXTRA_SLOTS:
        if again or slot not in done:
            kind = Backfill.AGAIN if slot in had_one else Backfill.FIRST
            found.append(timing.Extra(slot, True, kind, failed.get(slot)))
        slot = slots.after(slot)
    starting.add_extra_slots(copy_of(trigger) if dry_run else trigger, found)
    if not dry_run:
        with Settlement(tx) as settlement:
            settlement.wake(trigger)
    return len(found)


def _ended(tx: Tx, trigger: TriggerRow, first: int, last: int) -> list[tuple[int, str, str]]:
    """The slot, outcome and run of each firing that still counts, but for those that were cancelled unstarted."""
    query = (
        "SELECT scheduled_at, outcome, COALESCE(run_id, id) FROM {history} WHERE name = :name AND grp = :grp "
        "AND scheduled_at >= :first AND scheduled_at <= :last AND retried_as IS NULL "
        "AND (outcome <> 'cancelled' OR started_at IS NOT NULL)"
    )
    given = {"name": trigger.name, "grp": trigger.grp, "first": first, "last": last}
    return tx.own_and_latest(lambda reader: list(map(tuple, reader.rows(query, **given))))


def _unfinished(tx: Tx, trigger: TriggerRow) -> set[int | None]:
    return {
        *(each.scheduled_at for each in firing.unfinished(tx, [trigger.id])[trigger.id]),
        *(retry.stands_at for retry in firing.retries_of(tx, [trigger]) if retry.stands_for == trigger.name),
        *(extra.slot for extra in timing.extra_slots(trigger)),
    }


def cancel(tx: Tx, trigger: TriggerRow) -> int:
    """Drop the backfilled slots of a locked trigger that have not started. Returns how many."""
    extra = timing.extra_slots(trigger)
    timing.set_extra_slots(trigger, kept := [each for each in extra if not each.backfill])
    queued = [
        row for row in tx.find(FiringRow, "trigger_id", [trigger.id], "lock") if row.backfill and not row.started_at
    ]
    if slots := {row.scheduled_at for row in queued}:
        slots -= {slot for slot, *_ in _ended(tx, trigger, min(slots), max(slots))}
        misfires.note_backfilled(tx, trigger, [*slots], each=-1)
    with Settlement(tx) as settlement:
        updating.reconsider(settlement, trigger)
        for row in queued:
            cancelling.cancel_firing(settlement, row, trigger, Cancellation("An operator cancelled its backfill."))
    return len(extra) - len(kept) + len(queued)
