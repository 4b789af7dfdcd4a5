"""Unique and debounced jobs. Callers of one key take turns at its row, and so never race to store its job."""

from collections.abc import Iterable
from typing import NamedTuple

from beatstore.commands import triggers, updating
from beatstore.db.sql import copy_of
from beatstore.db.transaction import CHUNK, Tx
from beatstore.engine import lookup, timing, trigger_state
from beatstore.engine.history import DEFINITION
from beatstore.model import Key
from beatstore.model.key_rows import UniqueRow
from beatstore.model.rows import BatchRow, FiringRow, TriggerRow
from beatstore.model.states import ParentKind, Stage
from beatstore.model.text import digest


class Unique(NamedTuple):
    id: str
    until_finish: bool
    debounce: int | None
    debounce_max: int | None


def enqueue(tx: Tx, job: TriggerRow, how: Unique) -> str:
    """Store the job, unless the key has one. Returns the id of whichever it is.

    That job stays locked, so it cannot be fired or claimed until this transaction has ended.
    """
    key, job = tx.lock_or_add([UniqueRow(how.id)])[how.id], copy_of(job)
    old = _unfinished(tx, key.job_id)
    if how.debounce is None:
        if old and (key.until_finish or isinstance(old, TriggerRow) or not _has_started(tx, old)):
            return old.id
    elif isinstance(old, TriggerRow) and not (old.canvas and tx.get(BatchRow, old.id)):
        _put_off(tx, old, job, how)
        return old.id
    else:
        job.start_at = _start(tx, tx.now, how)
        if old := old or _unfinished(tx, key.earlier_id):
            job.parent_kind, job.parent_id = ParentKind.TURN, old.id
    triggers.store(tx, [job], with_steps=how.debounce is None)
    key.job_id, key.until_finish = job.id, how.until_finish
    key.earlier_id = job.parent_id if job.parent_kind == ParentKind.TURN else None
    tx.save(key)
    return job.id


def _unfinished(tx: Tx, id: str | None) -> TriggerRow | FiringRow | None:
    """The job, or its firing once it has one, locked. A parked job counts as ended, or it would swallow every call."""
    # We look before we lock: where a caller's isolation locks the gap of a missing row, that would hold up all inserts.
    query = "SELECT 1 FROM {triggers} WHERE id = :id UNION ALL SELECT 1 FROM {firings} WHERE id = :id"
    if id is None or not tx.own_and_latest(lambda reader: reader.column(query, id=id)):
        return None
    job = tx.get(TriggerRow, id, "lock")
    if job and job.last_slot_at is None:
        return None if job.stage == Stage.ERROR else job
    return tx.get(FiringRow, id, "lock")


def _has_started(tx: Tx, job: FiringRow) -> bool:
    """Whether the job, or any task of a canvas, has started. It locks a canvas's steps, unless they are too many."""
    if not job.canvas or job.attempt:
        return job.started_at is not None
    query = f"SELECT id FROM {{triggers}} WHERE run_id = :run LIMIT {CHUNK}"
    if len(ids := set(tx.own_and_latest(lambda reader: reader.column(query, run=job.run)))) >= CHUNK:
        return True
    fired = [step.id for step in tx.find(TriggerRow, "id", ids, "lock") if step.last_slot_at is not None]
    ran = "SELECT 1 FROM {history} WHERE run_id = :run AND attempts > 0 LIMIT 1"
    return any(step.attempt and step.started_at for step in tx.find(FiringRow, "id", fired, "lock")) or bool(
        tx.own_and_latest(lambda reader: reader.column(ran, run=job.run))
    )


def _start(tx: Tx, first_call: int, how: Unique) -> int:
    start = tx.now + (how.debounce or 0)
    return start if how.debounce_max is None else min(start, first_call + how.debounce_max)


def _put_off(tx: Tx, old: TriggerRow, new: TriggerRow, how: Unique) -> None:
    new.start_at, new.released_on = _start(tx, old.created_at, how), old.released_on
    if old.blocked and new.start_at > tx.now:
        old.blocked = None  # it gives up its place in the line for its exclusive name
    updating.redefine(tx, old, new, DEFINITION, move=False)
    if old.stage == Stage.ACTIVE:
        timing.set_first_slot(tx, old)
    trigger_state.save(tx, old)


def take_turns_at(tx: Tx, keys: Iterable[Key]) -> None:
    """Wait for whoever is storing a trigger under one of these keys, so that we then find and replace it."""
    tx.lock_or_add(UniqueRow(digest("key", key.group, key.name)) for key in lookup.missing(tx, list(keys)))
