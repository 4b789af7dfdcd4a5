"""Endings that only the store knows of. Whoever waits on the result backend is told by a node, after the commit."""

from collections.abc import Sequence

from beatstore.db.transaction import Tx
from beatstore.engine import history
from beatstore.engine.ownership import OURS
from beatstore.model import Outcome, new_id
from beatstore.model.cluster_rows import NoticeRow
from beatstore.model.rows import FiringRow, RecordRow, TriggerRow

_DUE = f"WHERE t.due_at <= {{now}} AND {OURS} ORDER BY t.due_at LIMIT %d"


def leave(tx: Tx, record: RecordRow, of: TriggerRow | FiringRow) -> None:
    if record.id_is_known:
        tx.add(NoticeRow(new_id(), record.id, tx.now, tx.now, of.app, of.sender))


def any_due(tx: Tx, app: str) -> bool:
    return bool(tx.select(NoticeRow, _DUE % 1, "", "due_at", app=app))


def take(tx: Tx, app: str, limit: int, lease: int) -> list[NoticeRow]:
    """Take the first that are due. They are due again after `lease`, unless they are dropped."""
    taken = tx.select(NoticeRow, _DUE % limit, "lock_free", "due_at", app=app)
    for notice in taken:
        notice.due_at = tx.now + lease
        tx.save(notice)
    return taken


def ending_of(tx: Tx, notice: NoticeRow) -> RecordRow | None:
    """None if it has been pruned, or a retry or a reset has put the step back. History may lack a success's result."""
    record = history.latest(tx, notice.record_id)
    return record if record and record.retried_as != record.id and record.outcome != Outcome.SUCCEEDED else None


def put_off(tx: Tx, id: str, delay: int) -> None:
    tx.execute("UPDATE {notices} SET due_at = :at WHERE id = :id", id=id, at=tx.now + delay)


def drop(tx: Tx, ids: Sequence[str]) -> None:
    tx.execute("DELETE FROM {notices} WHERE id IN :ids", ids=ids)
