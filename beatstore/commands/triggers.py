"""Storing triggers and batches. Everything is checked before anything is written."""

import json
from collections.abc import Mapping, Sequence

from beatstore.commands import updating
from beatstore.db.sql import copy_of
from beatstore.db.transaction import CHUNK, Tx, chunks
from beatstore.engine import canvases, dependencies, lookup, run_rows, timing, trigger_state, waiting
from beatstore.engine.history import DEFINITION
from beatstore.engine.settlement import Settlement
from beatstore.model import Key
from beatstore.model.errors import AlreadyExists, InvalidTrigger
from beatstore.model.events import EventKind
from beatstore.model.rows import BatchRow, TriggerRow
from beatstore.model.states import Stage
from beatstore.model.text import to_json, too_large
from beatstore.model.transitions import Transition

PARENT = ("parent_kind", "parent_id", "parent_grp", "parent_name", "parent_list")


def store(
    tx: Tx,
    given: Sequence[TriggerRow],
    *,
    replace: bool = False,
    leave_out_ended: bool = False,
    last_runs: Mapping[Key, int] | None = None,
    with_steps: bool = True,
) -> list[TriggerRow]:
    """Store all of the triggers or none, and return them as stored. The rows given are left untouched.

    Without `with_steps`, a job's canvas stays a plan until it fires.
    """
    new = _distinct(tx, given)
    existing = lookup.by_keys(tx, (key for key, row in new.items() if row.name != row.id), "lock" if replace else "")
    if existing and not replace:
        raise AlreadyExists(f"The trigger {next(iter(existing))} already exists. Pass replace=True to replace it.")
    for key, row in list(new.items()):
        tx.keep_alive()
        if key in existing:
            row = new[key] = _replace(tx, existing[key], row)
        else:
            row.created_at = tx.now
            _start(tx, row, last_runs.get(key) if last_runs else None)
        dependencies.check_fields(row)
        if row.stage == Stage.ACTIVE and row.slot_at is None and row.live_schedule is None:
            if not leave_out_ended:
                raise InvalidTrigger(
                    f"Trigger {key} would never fire: its schedule, end time and calendar leave no slot after now."
                )
            if key not in existing:
                del new[key]
    family = [(row, dependencies.resolve(tx, row, new)) for row in new.values() if row.stage == Stage.AWAITING]
    dependencies.refuse_cycles(tx, family, replaced=bool(existing))
    trigger_state.join_paused_groups(tx, new.values())
    waiting.hear_earlier(tx, new.values())
    with Settlement(tx) as settlement:
        for key, row in new.items():
            if key not in existing:
                tx.add(row)
        for child, parents in family:
            dependencies.attach(settlement, child, parents, again=child.key in existing)
        for row in new.values():
            if with_steps and row.canvas and row.is_job and not row.recurring and row.key not in existing:
                _store_steps(tx, row)
        for key, row in new.items():
            trigger_state.save(tx, row)
            if key in existing:
                updating.reconsider(settlement, row)
        for child, parents in family:
            dependencies.settle_if_finished(settlement, child, parents)
    return list(new.values())


def _store_steps(tx: Tx, job: TriggerRow) -> None:
    """Store the steps of a job's canvas at once. Any other trigger keeps its plan, and stores them at each firing."""
    plan, job.is_parent = json.loads(job.message), True
    if too_large(job.message):  # it is kept only for running all of it again
        job.message = to_json({name: value for name, value in plan.items() if name != "steps"})
    trigger_state.save(tx, job)
    canvases.store_steps(tx, job, plan, job.priority)


def store_batch(tx: Tx, batch: BatchRow, members: Sequence[TriggerRow]) -> BatchRow:
    batch = copy_of(batch)
    batch.stored_at, batch.run_id = tx.now, batch.id
    for some in chunks(members, 5 * CHUNK):
        for member in some:
            member.run_id = batch.id
        tx.forget(store(tx, some))
    tx.add(batch)
    if not members:
        batch.finished_at = tx.now
        tx.emit(EventKind.BATCH_FINISHED, batch)
    tx.add(run := run_rows.as_run(batch))
    if not members:
        tx.emit(EventKind.RUN_FINISHED, run)
    return batch


def _distinct(tx: Tx, given: Sequence[TriggerRow]) -> dict[Key, TriggerRow]:
    rows: dict[Key, TriggerRow] = {}
    for row in given:
        tx.keep_alive()
        copy = copy_of(row)
        if rows.setdefault(row.key, copy) is not copy:
            raise InvalidTrigger(f"The key {row.key} is given twice. Give each trigger a name of its own.")
    return rows


def _start(tx: Tx, row: TriggerRow, since: int | None = None) -> None:
    """Take a new trigger into its first stage. One that is held or parked has been given its stage already."""
    if row.stage == Stage.NEW:
        (Transition.SCHEDULE if row.parent_kind is None else Transition.WAIT).apply(row)
    if row.stage == Stage.ACTIVE:
        timing.set_first_slot(tx, row, since)
    else:
        timing.calendar_of(tx, row)


def _replace(tx: Tx, old: TriggerRow, new: TriggerRow) -> TriggerRow:
    """Give the stored row the new definition. It keeps its id, so its children and unfinished firings carry on."""
    if old.is_job:
        raise AlreadyExists(f"The key {old.key} belongs to a job, which cannot be replaced. Remove or update it.")
    keeps_going = old.stage == Stage.ACTIVE and old.recurring and new.stage == Stage.NEW and new.parent_kind is None
    updating.redefine(tx, old, new, [*DEFINITION, *PARENT, "entry", "tracked"], move=keeps_going)
    old.app, old.reason = new.app or old.app, new.reason
    old.inherited = old.released_by = old.root_id = old.run_id = old.heard = None
    if not keeps_going:
        Transition.REPLACE.apply(old)
        if new.stage != Stage.NEW:
            (Transition.HOLD if new.stage == Stage.HELD else Transition.PARK).apply(old)
        old.origin = old.slot_at = old.blocked = None
        if new.parent_kind is not None and new.recurring:
            old.last_slot_at = None  # its next firing is the one that the parent releases
        _start(tx, old)
    return old
