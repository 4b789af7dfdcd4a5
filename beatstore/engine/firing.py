"""Step 2: locked triggers become firings and move on, in one transaction, so no slot fires twice."""

from collections import defaultdict
from collections.abc import Iterable

from beatstore.db.transaction import Tx
from beatstore.engine import (
    exclusives,
    history,
    inheritance,
    misfires,
    outbox,
    policies,
    run_rows,
    timing,
    trigger_state,
)
from beatstore.engine.agenda import Agenda, Cancellation
from beatstore.engine.exclusives import Turn
from beatstore.engine.policies import Earlier
from beatstore.model import Overlap, OverlapScope, new_id
from beatstore.model.cluster_rows import RowRunRow
from beatstore.model.events import EventKind
from beatstore.model.rows import FiringRow, RunRow, TriggerRow
from beatstore.model.states import Backfill, BlockedBy, Cancel, EntryKind, FiringState, Stage
from beatstore.model.transitions import Transition

#: What may overlap a trigger's next slot.
Unfinished = list[FiringRow | RunRow | TriggerRow]


def fire(work: Agenda, triggers: Iterable[TriggerRow]) -> list[TriggerRow]:
    """Fire what is due of each trigger and save it. Returns those left with no slot and no firing."""
    tx = work.tx
    ordered = sorted(triggers, key=lambda trigger: (-trigger.priority, trigger.slot_at or 0, trigger.id))
    trigger_state.join_paused_groups(tx, (trigger for trigger in ordered if trigger.group_paused))
    earlier = in_the_way(tx, [t for t in ordered if t.overlap != Overlap.ALLOW_ALL and t.last_slot_at is not None])
    names = exclusives.lock(tx, (t for t in ordered if t.exclusive_name and wants_to_run(tx, t)))
    spent = []
    for trigger in ordered:
        if trigger.stage == Stage.ACTIVE and trigger.blocked != BlockedBy.TURN:
            _step(work, trigger, earlier[trigger.id], names.get(trigger.id))
        more = trigger.slot_at is not None or trigger.extra_slots or trigger.live_schedule
        if trigger.stage == Stage.ACTIVE and not more:
            Transition.RUN_OUT.apply(trigger)
            trigger.blocked = None
        if trigger.stage == Stage.COMPLETE and not (earlier[trigger.id] and trigger.tracked):
            spent.append(trigger)
        trigger_state.save(tx, trigger)
    busy = unfinished(tx, (trigger.id for trigger in spent if trigger.tracked))
    return [trigger for trigger in spent if not busy[trigger.id]]


def unfinished(tx: Tx, trigger_ids: Iterable[str]) -> dict[str, list[FiringRow]]:
    """The firings of each trigger. The caller has the triggers locked, so none can begin or end meanwhile."""
    found: dict[str, list[FiringRow]] = defaultdict(list)
    for firing in tx.find(FiringRow, "trigger_id", trigger_ids, tx.past_snapshot):
        found[str(firing.trigger_id)].append(firing)
    return found


def retries_of(tx: Tx, triggers: list[TriggerRow]) -> list[TriggerRow]:
    ids = (trigger.id for trigger in triggers if trigger.has_retries)
    return tx.find(TriggerRow, "turn_with", ids, tx.past_snapshot, "AND t.stage <> 'error'")


def in_the_way(tx: Tx, triggers: list[TriggerRow]) -> dict[str, Unfinished]:
    """The firings and retries of each trigger and, if its policy looks at whole runs, the runs that outlast them."""
    found: dict[str, Unfinished] = defaultdict(list)
    found.update({id: [*firings] for id, firings in unfinished(tx, (trigger.id for trigger in triggers)).items()})
    retries = retries_of(tx, triggers)
    fired = unfinished(tx, (job.id for job in retries))
    for job in retries:
        found[str(job.turn_with)].extend(fired[job.id] or [job])
    whole = {trigger.id: trigger for trigger in triggers if trigger.overlap_scope == OverlapScope.RUN}
    for run in tx.latest(lambda reader: reader.find(RunRow, "open_for", whole)) if whole else ():
        trigger = whole[str(run.open_for)]
        if run.id not in (trigger.next_run_id, *(each.id for each in found[trigger.id])):
            found[trigger.id].append(run)
    return found


def classify(earlier: Unfinished) -> Earlier:
    if not earlier:
        return Earlier.NONE
    unstarted = any(not isinstance(each, RunRow) and getattr(each, "started_at", None) is None for each in earlier)
    return Earlier.UNSTARTED if unstarted else Earlier.STARTED


def _due_slot(tx: Tx, trigger: TriggerRow) -> int | None:
    slot = trigger.slot_at
    due = slot is not None and not trigger.is_paused and timing.due_time(trigger, slot) <= tx.now
    return slot if due else None


def wants_to_run(tx: Tx, trigger: TriggerRow) -> bool:
    return (
        trigger.stage == Stage.ACTIVE
        and trigger.blocked != BlockedBy.TURN
        and (_due_slot(tx, trigger) is not None or bool(timing.ready_extra_slots(trigger)))
    )


def _is_backfill(unfinished: FiringRow | RunRow | TriggerRow) -> bool:
    return not isinstance(unfinished, TriggerRow) and bool(unfinished.backfill)


def _start_extra_slots(work: Agenda, trigger: TriggerRow, name: Turn | None) -> list[FiringRow]:
    tx = work.tx
    waiting = timing.extra_slots(trigger)
    starting = timing.ready_extra_slots(trigger)[: 1 if trigger.serial else policies.STEP]
    if not trigger.serial and any(extra.backfill for extra in starting):  # the rest can still be paused or cancelled
        room = policies.STEP - sum(map(_is_backfill, unfinished(tx, [trigger.id])[trigger.id]))
        starting = starting[: max(room, 0) + sum(not extra.backfill for extra in starting)]
    was_the_one_kept = trigger.overlap == Overlap.BUFFER_ONE and not all(extra.by_hand for extra in starting)
    if was_the_one_kept and not any(extra.backfill for extra in waiting) and (slot := _due_slot(tx, trigger)):
        dropped, trigger.slot_at = policies.pass_over(slot, timing.slots_of(tx, trigger), tx.now)
        misfires.record_skipped(tx, trigger, dropped)
    for extra in starting:
        waiting.remove(extra)
    timing.set_extra_slots(trigger, waiting)
    misfires.note_backfilled(tx, trigger, [extra.slot for extra in starting if extra.backfill == Backfill.FIRST])
    started = []
    for extra in starting:
        if extra.mends and not history.has_failures(tx, extra.mends):
            work.wake(trigger)  # a retry has come first, so it goes on to the next
            continue
        started.append(start(work, trigger, extra.slot, name, extra))
        if extra.mends:
            history.supersede_failures(tx, extra.mends, started[-1].id)
    return started


def _set_aside(tx: Tx, trigger: TriggerRow) -> None:
    """The slots that fall due beside a backfill's firing are not skipped for it, and run before its next."""
    extra = timing.extra_slots(trigger)
    while (slot := _due_slot(tx, trigger)) is not None and len(extra) < 2 * timing.MAX_EXTRA_SLOTS:
        if tx.now - slot > tx.config.misfire_threshold and not trigger.exclusive_name:
            break  # no scheduler was running, which is for the misfire policy
        extra.append(timing.Extra(slot, by_hand=False))
        timing.advance(trigger, timing.slots_of(tx, trigger).after(slot))
    timing.set_extra_slots(trigger, extra)


def _step(work: Agenda, trigger: TriggerRow, earlier: Unfinished, name: Turn | None) -> None:
    tx = work.tx
    if trigger.extra_slots and not (name and name.in_the_way) and not (earlier and trigger.serial):
        earlier += _start_extra_slots(work, trigger, name)
    if backfills := bool(trigger.serial and earlier and all(map(_is_backfill, earlier))):
        _set_aside(tx, trigger)
        backfills = _due_slot(tx, trigger) is None
    slot = _due_slot(tx, trigger)
    if slot is not None and not (name and name.in_the_way):
        try:
            slots = timing.slots_of(tx, trigger)
            decision = policies.decide(trigger, slot, slots, classify(earlier), tx.now, tx.config.misfire_threshold)
        except timing.UNUSABLE_SCHEDULE as error:
            trigger_state.park(tx, trigger, trigger_state.unusable_schedule(error))
            return
        misfires.record_missed(tx, trigger, decision.missed, decision.ran_late)
        misfires.record_skipped(tx, trigger, decision.dropped, earlier)
        if decision.fire:
            cancel_previous(work, trigger, earlier)
        earlier += [start(work, trigger, slot, name) for slot in decision.fire]
        timing.advance(trigger, decision.next_slot)
        trigger.excused_until = decision.excused_until
    if name and (taken := name.in_the_way) and wants_to_run(tx, trigger):
        trigger.turn_for = taken.id
        trigger.blocked, trigger.turn_at = BlockedBy.EXCLUSIVE, _due_slot(tx, trigger) or trigger.turn_at or tx.now
    else:
        trigger.blocked = (
            BlockedBy.OWN_FIRING if earlier and not backfills and policies.waits_its_turn(trigger) else None
        )
    if trigger.finish_within or trigger.next_run_id:
        _expect_run(work, trigger)


def _expect_run(work: Agenda, trigger: TriggerRow) -> None:
    """A slot that is blocked gets its run now, so that it can be late although it never starts."""
    slot = _due_slot(work.tx, trigger) if trigger.blocked and trigger.finish_within else None
    if slot is None:
        work.review(trigger.next_run_id)
        trigger.next_run_id = None
    elif trigger.next_run_id is None:
        trigger.next_run_id = _next_id(trigger)
        run_rows.watch(work.tx, trigger, trigger.next_run_id, slot, slot, is_new=trigger.next_run_id != trigger.id)


def _next_id(trigger: TriggerRow) -> str:
    return trigger.next_run_id or (trigger.id if trigger.is_job and trigger.last_slot_at is None else new_id())


def cancel_previous(work: Agenda, trigger: TriggerRow, earlier: Unfinished) -> None:
    if trigger.overlap != Overlap.CANCEL_PREVIOUS:
        return
    how = Cancellation("A newer firing of its trigger took its place.")
    if trigger.overlap_scope == OverlapScope.RUN:
        work.runs_to_cancel |= dict.fromkeys((str(each.run) for each in earlier), how)
        return
    for firing in work.tx.find(FiringRow, "id", (firing.id for firing in earlier), "lock"):
        if firing.state in (FiringState.RUNNING, FiringState.WAITING) and not firing.cancel:
            firing.cancel, firing.reason = Cancel.STOP, how.reason
            work.tx.save(firing)
            if firing.canvas:
                work.batches_to_cancel[firing.id] = how


def start(
    work: Agenda, trigger: TriggerRow, slot: int, name: Turn | None, extra: timing.Extra | None = None
) -> FiringRow:
    """Make the firing of one slot, give it the exclusive `name` if any, and put it in the outbox or start its steps."""
    tx = work.tx
    first = trigger.last_slot_at is None
    firing = FiringRow(
        id=_next_id(trigger),
        task=trigger.task,
        scheduled_at=trigger.stands_at or slot,
        trigger_id=trigger.id,
        grp=trigger.grp,
        name=trigger.stands_for or trigger.name,
        backfill=True if extra and extra.backfill else None,
        message=None if trigger.entry == EntryKind.LIVE else inheritance.message_of(trigger),
        payload=trigger.payload,
        batch_id=trigger.batch_id,
        batch_index=trigger.batch_index,
        retry_of=trigger.retry_of,
        is_step=trigger.is_step,
        canvas=trigger.canvas,
        exclusive_name=trigger.exclusive_name,
        limits=trigger.limits,
        limits_at=(trigger.limits_at or trigger.created_at) if trigger.limits else None,
        turn=-trigger.priority,
        recover=trigger.recover,
        keep_result=not trigger.recurring or (trigger.is_job and first),
        alone=not (trigger.is_parent or name or trigger.keep_payload or policies.waits_its_turn(trigger)),
        tracked=trigger.tracked,
        app=trigger.app,
        sender=trigger.app or trigger.sender,
        entry=trigger.entry,
        reason=None if trigger.tracked else trigger.reason,  # so that sending it clears the trigger's
    )
    if first or not trigger.recurring:
        firing.inherited, firing.parent_id, firing.root_id = (trigger.inherited, trigger.released_by, trigger.root_id)
    if trigger.tracked and not trigger.recurring:
        firing.run_id = trigger.run_id
    if firing.run_id is None and (trigger.watches_runs or trigger.next_run_id):
        is_new = firing.id not in (trigger.id, trigger.next_run_id)
        run_rows.watch(
            tx, trigger, firing.id, slot, tx.now if extra and extra.by_hand else slot, is_new, firing.backfill
        )
        firing.run_id = firing.id
    trigger.last_slot_at, trigger.next_run_id = max(slot, trigger.last_slot_at or slot), None
    if name:
        exclusives.take(tx, name.own, firing)
    if trigger.entry == EntryKind.ROW and not (extra and (extra.by_hand or extra.backfill)):
        tx.add(RowRunRow(firing.id, str(trigger.app), trigger.name, trigger.id, tx.now))
    tx.add(firing)
    if firing.canvas:
        Transition.EXPAND.apply(firing)
        firing.attempt, firing.started_at = 0, tx.now
        work.canvases.append(firing)
    else:
        outbox.queue(work, firing, tx.now)
    tx.emit(EventKind.FIRED, firing)
    return firing
