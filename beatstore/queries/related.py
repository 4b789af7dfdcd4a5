"""What belongs to one trigger, firing or batch: its firings, its recent outcomes, its children, its members."""

from collections.abc import Sequence

from beatstore.db.transaction import Tx
from beatstore.model import Key
from beatstore.model.rows import FiringRow, RecordRow, TriggerRow
from beatstore.model.text import digest
from beatstore.queries import listings


def unfinished(tx: Tx, trigger_id: str, limit: int) -> list[FiringRow]:
    """Some unfinished firings of a trigger, oldest first."""
    rows = tx.select(FiringRow, f"WHERE t.trigger_id = :id LIMIT {limit}", id=trigger_id)
    return sorted(rows, key=lambda row: row.scheduled_at)


def recent_outcomes(tx: Tx, keys: Sequence[Key], each: int) -> dict[Key, list[tuple[str, str, int]]]:
    """The id, outcome and end of the last few firings of every key, oldest first, in one query."""
    found: dict[Key, list[tuple[str, str, int]]] = {key: [] for key in keys}
    parts = []
    for n in range(len(keys)):
        in_group, order = tx.dialect.newest_with("grp", f"grp{n}")
        parts.append(
            f"SELECT * FROM (SELECT {n} AS place, seq, id, outcome, finished_at FROM {{history}} t "
            f"WHERE t.name = :name{n} AND {in_group} ORDER BY {order} LIMIT {each}) h{n}"
        )
    values = {f"name{n}": key.name for n, key in enumerate(keys)} | {f"grp{n}": key.group for n, key in enumerate(keys)}
    for place, _, id, outcome, end in sorted(tx.rows(" UNION ALL ".join(parts), **values)) if keys else ():
        found[keys[place]].append((id, outcome, end))
    return found


def triggers_below(tx: Tx, parent_id: str, limit: int) -> list[TriggerRow]:
    rows = tx.select(TriggerRow, f"WHERE t.parent_id = :id LIMIT {limit}", id=parent_id)
    return listings.show_blocked(tx, rows)


def records_below(tx: Tx, parent_id: str, limit: int) -> list[RecordRow]:
    """The records of a parent's children, but for those that a retry has put to wait again or that ended anew."""
    return tx.select(
        RecordRow,
        "WHERE t.parent_id = :id AND NOT EXISTS (SELECT 1 FROM {history} h WHERE h.id = t.id AND h.seq > t.seq) "
        f"AND NOT EXISTS (SELECT 1 FROM {{triggers}} j WHERE j.id = t.id AND j.last_slot_at IS NULL) LIMIT {limit}",
        id=parent_id,
    )


def members(tx: Tx, batch: str, low: int, high: int) -> list[TriggerRow | FiringRow | RecordRow]:
    """Each member whose position is in the range, as it stands now."""
    rest = "WHERE t.batch_id = :batch AND t.batch_index >= :low AND t.batch_index < :high"
    jobs = listings.show_blocked(tx, tx.select(TriggerRow, rest, batch=batch, low=low, high=high))
    firings = tx.find(FiringRow, "id", (job.id for job in jobs))
    # Read last, so that a member which ends meanwhile is not missed.
    ended = listings.member_records(tx, batch, low, high)
    rows: list[TriggerRow | FiringRow | RecordRow] = [*ended, *jobs, *firings]
    latest = {row.batch_index or 0: row for row in rows}
    return [latest[index] for index in sorted(latest)]


def member_under_way(tx: Tx, batch: str) -> TriggerRow | FiringRow | None:
    """The first member that waits for no other."""
    rest = "WHERE t.batch_id = :batch AND t.stage IN ('active', 'expecting', 'complete') ORDER BY t.batch_index LIMIT 1"
    for job in listings.show_blocked(tx, tx.select(TriggerRow, rest, batch=batch)):
        return tx.get(FiringRow, job.id) or job
    return None


def joins_below(tx: Tx, parent_id: str, limit: int) -> list[TriggerRow]:
    """The joins of this parent that still await it or another."""
    ids = tx.column(f"SELECT child_id FROM {{joins}} WHERE parent_id = :id LIMIT {limit}", id=parent_id)
    return tx.find(TriggerRow, "id", ids, also="AND t.stage = 'awaiting'")


def is_stopping(tx: Tx, id: str) -> bool:
    """Whether this firing, or one of this run or batch, has been asked to stop and has not ended."""
    asked = "SELECT 1 FROM {firings} WHERE %s = :id AND cancel > 0 LIMIT 1"
    return any(tx.rows(asked % column, id=id) for column in ("id", "run_id"))


def is_declared(tx: Tx, key: Key) -> bool:
    query = "SELECT 1 FROM {declarations} WHERE id = :id AND app IS NOT NULL"
    return bool(tx.rows(query, id=digest(key.group, key.name)))
