"""Results that the result backend missed and that history cannot hold. Each is kept until the backend has it.

One may be larger than a statement can be, so it is stored in pieces.
"""

from collections.abc import Collection

from beatstore.db.transaction import Tx
from beatstore.model.errors import StoreUnavailable
from beatstore.model.text import MAX_VALUE_BYTES


class NotYetGiven(StoreUnavailable):
    def __init__(self, record_id: str) -> None:
        super().__init__(f"The result backend missed the result of {record_id}, and no worker has given it that yet.")


def keep(tx: Tx, record_id: str, text: str) -> None:
    drop(tx, [record_id])  # plain runs may share an id
    add = "INSERT INTO {missed_results} (id, place, piece, stored_at) VALUES (:id, :place, :piece, :at)"
    for place, start in enumerate(range(0, len(text), MAX_VALUE_BYTES)):
        tx.execute(add, id=record_id, place=place, piece=text[start : start + MAX_VALUE_BYTES], at=tx.now)


def has(tx: Tx, record_id: str) -> bool:
    return bool(tx.rows("SELECT 1 FROM {missed_results} WHERE id = :id AND place = 0", id=record_id))


def read(tx: Tx, record_id: str) -> str:
    """Empty if it has been dropped."""
    return "".join(tx.column("SELECT piece FROM {missed_results} WHERE id = :id ORDER BY place", id=record_id))


def drop(tx: Tx, record_ids: Collection[str]) -> None:
    if record_ids:
        tx.execute("DELETE FROM {missed_results} WHERE id IN :ids", ids=sorted(record_ids))
