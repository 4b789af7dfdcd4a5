"""Pausing and resuming triggers, groups and everything. Time spent paused is no misfire."""

from collections.abc import Iterator

from beatstore.commands import updating
from beatstore.db.transaction import Tx, chunks
from beatstore.engine import lookup, misfires, pauses, policies, timing, trigger_state
from beatstore.engine.settlement import Settlement
from beatstore.model.rows import TriggerRow
from beatstore.model.states import Paused, Stage


def pause(tx: Tx, ref: lookup.Ref, reason: str | None = None) -> bool:
    trigger = lookup.require(tx, ref)
    if trigger.stage != Stage.ACTIVE:
        return False
    was_running = not trigger.is_paused
    pauses.pause(tx, trigger, Paused.BY_KEY, reason)
    return was_running


def resume(tx: Tx, ref: lookup.Ref) -> bool:
    """Resume one trigger. It runs even if its group stays paused."""
    trigger = lookup.require(tx, ref)
    if not trigger.is_paused:
        return False
    with Settlement(tx) as settlement:
        _resume(settlement, trigger, Paused.RESUMED if trigger.group_paused else Paused.NO)
    return True


def _resume(settlement: Settlement, trigger: TriggerRow, how: Paused) -> None:
    if trigger.stage == Stage.ACTIVE:
        _pass_over_pause(settlement.tx, trigger)
    trigger.paused, trigger.paused_at, trigger.pause_reason, trigger.failed_runs = how, None, None, None
    updating.reconsider(settlement, trigger)


def _pass_over_pause(tx: Tx, trigger: TriggerRow) -> None:
    just_released = timing.has_pending_release(trigger)
    if not trigger.recurring or just_released:
        trigger.excused_until = tx.now
    if trigger.live_schedule is not None:
        trigger.origin, trigger.slot_at = tx.now, None
    elif trigger.recurring and trigger.slot_at is not None and trigger.slot_at <= tx.now:
        # A pending release is not lost to a pause; other slots of the pause are passed over.
        trigger.slot_at = tx.now if just_released else timing.slots_of(tx, trigger).after(tx.now)


def _members(tx: Tx, group: str, paused: str) -> Iterator[list[TriggerRow]]:
    ids = tx.column(f"SELECT id FROM {{triggers}} WHERE grp = :grp AND {paused}", grp=group)
    return (tx.find(TriggerRow, "id", some, "lock") for some in chunks(sorted(ids)))


def pause_group(tx: Tx, group: str) -> bool:
    """Pause a group. A trigger that is stored at the same moment may be missed here, and is paused when it fires."""
    was_running = not tx.rows("SELECT 1 FROM {paused_groups} WHERE grp = :grp", grp=group)
    tx.execute("INSERT INTO {paused_groups} (grp) VALUES (:grp) " + tx.dialect.upsert("grp", "grp = :grp"), grp=group)
    for some in _members(tx, group, "stage = 'active' AND paused <= 0"):
        for trigger in some:
            if trigger.stage == Stage.ACTIVE and not trigger.is_paused:
                pauses.pause(tx, trigger, Paused.BY_GROUP)
    return was_running


def resume_group(tx: Tx, group: str) -> bool:
    """Resume a group. Triggers that were paused by their own key stay paused."""
    was_paused = bool(tx.execute("DELETE FROM {paused_groups} WHERE grp = :grp", grp=group))
    for some in _members(tx, group, f"paused IN ({Paused.BY_GROUP}, {Paused.RESUMED})"):
        with Settlement(tx) as settlement:
            for trigger in some:
                if trigger.paused == Paused.BY_GROUP:
                    _resume(settlement, trigger, Paused.NO)
                elif trigger.paused == Paused.RESUMED:
                    trigger.paused = Paused.NO
                    tx.save(trigger)
    return was_paused


def pause_all(tx: Tx, reason: str) -> bool:
    add = "INSERT INTO {meta} (id, value) VALUES (:id, :value) "
    was_running = not tx.rows("SELECT 1 FROM {meta} WHERE id = 'paused_at'")
    tx.execute(add + tx.dialect.upsert("id", "id = :id"), id="paused_at", value=str(tx.now))
    if was_running or reason:
        tx.execute(add + tx.dialect.upsert("id", "value = :value"), id="pause_reason", value=reason)
    return was_running


def _keep_overdue(tx: Tx, trigger: TriggerRow, since: int) -> None:
    """Slots that were due before the pause began are not lost to it. If they were late, the misfire policy decides."""
    slot = trigger.slot_at
    if trigger.schedule is None or slot is None or slot > since or timing.has_pending_release(trigger):
        return
    slots, extra = timing.slots_of(tx, trigger), timing.extra_slots(trigger)
    while slot is not None and slot <= since and len(extra) < timing.MAX_EXTRA_SLOTS:
        decision = policies.decide(trigger, slot, slots, policies.Earlier.NONE, since, tx.config.misfire_threshold)
        misfires.record_missed(tx, trigger, decision.missed, decision.ran_late)
        misfires.record_skipped(tx, trigger, decision.dropped)
        extra += [timing.Extra(each, by_hand=False) for each in decision.fire]
        slot, trigger.excused_until = decision.next_slot if decision.next_slot != slot else None, decision.excused_until
    timing.set_extra_slots(trigger, extra)


def resume_all(tx: Tx) -> bool:
    """End `pause_all`. Schedules go on from their next slots, and each timeout and `finish_within` is extended."""
    if (since := tx.value("SELECT value FROM {meta} WHERE id = 'paused_at' {lock}")) is None:
        return False
    tx.execute("DELETE FROM {meta} WHERE id IN ('paused_at', 'pause_reason')")
    tx.all_paused, length = False, tx.now - int(since)
    tx.execute("UPDATE {runs} SET late_at = late_at + :length WHERE late_at >= :since", length=length, since=int(since))
    behind = "due_at <= :at OR stage = 'active' AND (slot_at <= :at OR live_schedule IS NOT NULL)"
    ids = tx.column(f"SELECT id FROM {{triggers}} WHERE {behind} OR timeout IS NOT NULL", at=tx.now)
    for some in chunks(sorted(ids)):
        rows = tx.find(TriggerRow, "id", some, "lock")
        for trigger in rows:
            was_woken = trigger.due_at is not None and trigger.due_at <= tx.now
            if trigger.stage == Stage.ACTIVE and not trigger.is_paused:
                pauses.keep_buffered(tx, trigger, until=int(since))
                _keep_overdue(tx, trigger, int(since))
                _pass_over_pause(tx, trigger)
            elif trigger.timeout and trigger_state.gives_up_at(trigger) is not None:
                trigger.origin = min((trigger.origin or trigger.created_at) + length, tx.now)
            trigger_state.save(tx, trigger)
            trigger.due_at = tx.now if was_woken else trigger.due_at
        tx.forget(rows)
    return True
