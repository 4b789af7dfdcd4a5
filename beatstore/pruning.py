"""Forgetting old history, a bounded step at a time."""

from __future__ import annotations

from beatstore.transaction import Tx


def prune_log(tx: Tx, table: str, cutoff: int, after: int, limit: int) -> int | None:
    """Delete old rows of `history` or `misfires` beyond position `after`. Returns where to go on, if anywhere.

    The records of a batch's members go with their batch.
    """
    when, member = ("finished_at", "batch_id") if table == "history" else ("recorded_at", "NULL")
    query = f"SELECT seq, {when}, {member} FROM {{{table}}} WHERE seq > :after ORDER BY seq LIMIT {limit}"
    old = [row for row in tx.rows(query, after=after) if row[1] < cutoff]
    if doomed := [seq for seq, _, batch in old if batch is None]:
        tx.execute(f"DELETE FROM {{{table}}} WHERE seq IN :doomed", doomed=doomed)
    return int(old[-1][0]) if len(old) == limit else None


def prune_batches(tx: Tx, cutoff: int, limit: int) -> bool:
    """Delete members of old batches, then the batches. Returns whether there may be more to do."""
    old = tx.column(
        "SELECT b.id FROM {batches} b WHERE b.finished_at < :cutoff "
        "AND NOT EXISTS (SELECT 1 FROM {triggers} t WHERE t.parent_id = b.id) ORDER BY b.finished_at LIMIT 50",
        cutoff=cutoff,
    )
    for id in old:
        # With the lock we see a continuation that was being added, which may yet read the members.
        tx.rows("SELECT 1 FROM {batches} WHERE id = :id {lock}", id=id)
        if tx.rows("SELECT 1 FROM {triggers} WHERE parent_id = :id LIMIT 1", id=id):
            continue
        # Once a member is gone the batch must not be found, or a late continuation would see only some.
        tx.execute("UPDATE {batches} SET finished_at = 0 WHERE id = :id", id=id)
        if doomed := tx.column(f"SELECT seq FROM {{history}} WHERE batch_id = :id LIMIT {limit}", id=id):
            tx.execute("DELETE FROM {history} WHERE seq IN :doomed", doomed=doomed)
        limit -= len(doomed)
        if not limit:
            break
        tx.execute("DELETE FROM {batches} WHERE id = :id", id=id)
    return bool(old)


def prune_exclusives(tx: Tx, limit: int) -> None:
    if free := tx.column(f"SELECT id FROM {{exclusives}} WHERE firing_id IS NULL LIMIT {limit} {{lock_free}}"):
        tx.execute("DELETE FROM {exclusives} WHERE id IN :free AND firing_id IS NULL", free=free)
