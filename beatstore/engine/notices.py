"""What the result backend may lack or have wrong. A notice is stored with the change, and lasts until it is told."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from beatstore.db.transaction import Tx
from beatstore.engine import missed_results, ownership, results
from beatstore.engine.history import Ending
from beatstore.model import SECOND, Outcome, new_id
from beatstore.model.cluster_rows import NoticeRow
from beatstore.model.events import EventKind
from beatstore.model.rows import FiringRow, RecordRow, TriggerRow
from beatstore.model.states import FiringState


class Standing(NamedTuple):
    """Where the step of a notice stands now."""

    record: RecordRow  # its newest
    ended_before: bool
    running: bool

    @property
    def is_put_back(self) -> bool:
        """Whether a retry or a reset has made it unfinished again."""
        return self.record.retried_as == self.record.id


def leave(
    tx: Tx, record: RecordRow, of: TriggerRow | FiringRow | None = None, ending: Ending | None = None
) -> NoticeRow | None:
    """For a step that has ended."""
    if not record.id_is_known:
        return None
    notice = NoticeRow(new_id(), record.id, tx.now, tx.now, of.app if of else None, record.sender)
    notice.own_state = (ending and ending.own_state) or None
    if ending and ending.missed_result:
        notice.result_missed = True
        missed_results.keep(tx, record.id, ending.missed_result)
    elif of and record.outcome == Outcome.SUCCEEDED and record.id != record.trigger_id:
        notice.result = results.held_for(record) or "null"
    tx.add(notice)
    if record.outcome != Outcome.DISCARDED:  # most successes discard a handler, and must not wait for the backend
        tx.emit(EventKind.NOTICE, notice)
    return notice


def withdraw(tx: Tx, record: RecordRow) -> None:
    """For an ending that no longer holds, since its step has been put back under the same id."""
    if notice := leave(tx, record):
        tx.emit(EventKind.PUT_BACK, notice)


def result_of(notice: NoticeRow, record: RecordRow) -> str | None:
    """A success's result as it is stored, or None if it is not to be had. History is sure to have only a job's."""
    in_history = record.id == record.trigger_id and not notice.result_missed
    return (results.held_for(record) or "null") if in_history else notice.result


def _due(tx: Tx, app: str, for_worker: bool, limit: int, lock: str = "") -> list[NoticeRow]:
    readable = "" if for_worker else "AND t.result_missed IS NULL"
    rest = f"WHERE t.due_at <= {{now}} AND {ownership.OURS} {readable} ORDER BY t.due_at LIMIT {limit}"
    return tx.select(NoticeRow, rest, lock, "due_at", app=app)


def any_due(tx: Tx, app: str, for_worker: bool) -> bool:
    return bool(_due(tx, app, for_worker, 1))


def take(tx: Tx, app: str, for_worker: bool, limit: int, lease: int) -> list[NoticeRow]:
    """Take the first that are due. They are due again after `lease`, unless they are settled."""
    taken = _due(tx, app, for_worker, limit, "lock_free")
    for notice in taken:
        notice.due_at = tx.now + lease
        tx.save(notice)
    return taken


def running(tx: Tx, ids: Collection[str]) -> set[str]:
    """Those of these firings for which a worker may be storing a state."""
    busy = FiringState.RUNNING, FiringState.DELEGATED
    return {firing.id for firing in tx.find(FiringRow, "id", ids) if firing.state in busy}


def standings(tx: Tx, notices: Sequence[NoticeRow]) -> dict[str, Standing]:
    """By the step's id. One that has been pruned is left out."""
    ids = {notice.record_id for notice in notices}
    busy = running(tx, ids)  # first, so that a step which ends meanwhile is seen as one or the other
    found: dict[str, Standing] = {}
    for record in sorted(tx.find(RecordRow, "id", ids), key=lambda record: record.seq):
        found[record.id] = Standing(record, record.id in found, record.id in busy)
    return found


def settle(tx: Tx, told: Sequence[NoticeRow], as_they_stood: dict[str, Standing]) -> list[NoticeRow]:
    """Drop the notices, unless what the backend was told may have gone over something newer.

    Returns those whose steps have changed meanwhile. They are stored anew, since another process may have dropped them.
    """
    now, changed = standings(tx, told) if as_they_stood else {}, []
    tx.execute("DELETE FROM {notices} WHERE id IN :ids", ids=[notice.id for notice in told])
    for notice in told:
        if (old := as_they_stood.get(notice.record_id)) and (new := now.get(notice.record_id)):
            moved = (old.record.seq, old.is_put_back) != (new.record.seq, new.is_put_back)
            # A worker stores a result before it reports, so that of a running step may just have been erased.
            if moved or (new.is_put_back and new.running):
                tx.add(again := replace(notice, id=new_id(), due_at=tx.now + SECOND))
                changed += [again] * moved
    done = {notice.record_id for notice in told if notice.result_missed} - {notice.record_id for notice in changed}
    missed_results.drop(tx, done)
    return changed


def give_back(tx: Tx, taken: Sequence[NoticeRow], refused: NoticeRow, longest: int) -> None:
    """After the backend has refused one. That waits as long again as it has so far, in case the fault is its own."""
    change = "UPDATE {notices} SET due_at = :at WHERE id IN :ids"
    tx.execute(change, ids=[notice.id for notice in taken], at=tx.now)
    tx.execute(change, ids=[refused.id], at=tx.now + min(max(tx.now - refused.stored_at, SECOND), longest))
