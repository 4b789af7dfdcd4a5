"""Forgetting old history, a bounded step at a time."""

from beatstore.db.transaction import Tx
from beatstore.model import SECOND

DAY = 86_400 * SECOND


def prune_log(tx: Tx, table: str, cutoff: int, after: int, limit: int) -> int | None:
    """Delete old rows of `history` or `misfires` beyond position `after`. Returns where to go on, if anywhere.

    The records of a run that has a row go with that.
    """
    columns = "finished_at, run_id, id, trigger_id" if table == "history" else "recorded_at, NULL, id, NULL"
    page = tx.rows(f"SELECT seq, {columns} FROM {{{table}}} WHERE seq > :after ORDER BY seq LIMIT {limit}", after=after)
    old = [row for row in page if row[1] < cutoff]
    lone = [row for row in old if row[2] is None]
    needed = _needed(tx, [row[3] for row in lone], [row[4] for row in lone if row[4]]) if table == "history" else ()
    if doomed := [seq for seq, _, _, id, trigger_id in lone if id not in needed and trigger_id not in needed]:
        tx.execute(f"DELETE FROM {{{table}}} WHERE seq IN :doomed", doomed=doomed)
    # Rows are only roughly in order of time, so it takes a whole page of young ones to end the walk.
    return int(page[-1][0]) if old and len(page) == limit else None


def _needed(tx: Tx, ids: list[str], trigger_ids: list[str]) -> set[str]:
    """Those that are parked jobs, the parents of parked continuations, or the parents of unfinished joins."""
    query = (
        "SELECT released_by FROM {triggers} WHERE parent_id IN :triggers AND stage = 'error' "
        "UNION ALL SELECT id FROM {triggers} WHERE id IN :ids AND stage = 'error' "
        "UNION ALL SELECT j.run_id FROM {joins} j JOIN {triggers} t ON t.id = j.child_id WHERE j.run_id IN :ids"
    )
    return set(tx.column(query, ids=ids, triggers=trigger_ids or ids)) if ids else set()


# A recurring continuation needs its parent's run only until it has settled into its schedule.
_UNSETTLED = (
    "NOT (t.schedule IS NOT NULL AND t.last_slot_at IS NOT NULL AND NOT EXISTS "
    "(SELECT 1 FROM {firings} f WHERE f.trigger_id = t.id AND f.parent_id = t.released_by))"
)
_UNNEEDED = (
    f"NOT EXISTS (SELECT 1 FROM {{triggers}} t WHERE t.run_id = r.id AND {_UNSETTLED}) "
    "AND NOT EXISTS (SELECT 1 FROM {triggers} t WHERE t.id = r.id AND t.stage = 'error') "
    f"AND NOT EXISTS (SELECT 1 FROM {{joins}} j JOIN {{triggers}} t ON t.id = j.child_id "
    f"WHERE j.run_id = r.id AND {_UNSETTLED}) "
    "AND NOT EXISTS (SELECT 1 FROM {reviews} v WHERE v.run_id = r.id)"
)


def prune_runs(tx: Tx, cutoff: int, limit: int) -> bool:
    """Delete some records of old runs, and the runs that have none left. Returns whether there may be more to do."""
    old = f"SELECT r.id FROM {{runs}} r WHERE r.finished_at < :cutoff AND {_UNNEEDED}"
    progressed = False
    for id in tx.column(f"{old} ORDER BY r.finished_at LIMIT 50", cutoff=cutoff):
        # With the locks we see a continuation that was being added, which may yet read the members.
        if not tx.rows("SELECT 1 FROM {runs} WHERE id = :id {lock_free}", id=id):
            continue
        batches = tx.column(f"SELECT id FROM {{batches}} WHERE run_id = :id LIMIT {limit}", id=id)
        if batches and len(tx.rows("SELECT 1 FROM {batches} {by_id} WHERE id IN :ids {lock_free}", ids=batches)) < len(
            batches
        ):
            continue
        if not tx.rows(f"{old} AND r.id = :id", cutoff=cutoff, id=id):
            continue
        progressed = True
        # Once a step is gone its run and its batch must not be found, or a late continuation would see only some.
        tx.execute("UPDATE {runs} SET finished_at = 0 WHERE id = :id", id=id)
        if batches:
            tx.execute("DELETE FROM {batches} WHERE id IN :ids", ids=batches)
        if (limit := limit - len(batches)) and (
            doomed := tx.column(f"SELECT seq FROM {{history}} WHERE run_id = :id LIMIT {limit}", id=id)
        ):
            tx.execute("DELETE FROM {history} WHERE seq IN :doomed", doomed=doomed)
            limit -= len(doomed)
        if not limit:
            break
        tx.execute("DELETE FROM {runs} WHERE id = :id", id=id)
    return progressed


def prune_joins(tx: Tx, cutoff: int, limit: int) -> bool:
    """Delete the rows of joins of which nothing is left. Returns whether there may be more."""
    query = (
        f"SELECT id, child_id FROM {{joins}} WHERE stored_at < :cutoff ORDER BY stored_at LIMIT {limit} {{lock_free}}"
    )
    if old := tx.rows(query, cutoff=cutoff):
        uses = "SELECT id FROM {triggers} WHERE id IN :ids UNION ALL SELECT id FROM {history} WHERE id IN :ids"
        used = set(tx.column(uses, ids=sorted({child for _, child in old})))
        if kept := [id for id, child in old if child in used]:
            tx.execute("UPDATE {joins} SET stored_at = :at WHERE id IN :ids", ids=kept, at=(cutoff + tx.now + 1) // 2)
        if doomed := [id for id, child in old if child not in used]:
            tx.execute("DELETE FROM {joins} WHERE id IN :ids", ids=doomed)
    return len(old) == limit


def _prune_where(tx: Tx, table: str, condition: str, limit: int, **values: int) -> bool:
    """The condition is asked again under the locks. Returns whether there may be more."""
    if found := tx.column(f"SELECT id FROM {table} WHERE {condition} LIMIT {limit} {{lock_free}}", **values):
        tx.execute(f"DELETE FROM {table} WHERE id IN :found AND {condition}", found=found, **values)
    return len(found) == limit


def prune_limits(tx: Tx, limit: int) -> bool:
    """Forget the keys and exclusive names that nothing holds or waits for, once their rate has nothing to remember."""
    idle = "taken = 0 AND NOT has_line AND COALESCE(sent_at + spacing, 0) <= :moment"
    return _prune_where(tx, "{limits}", idle, limit, moment=tx.now)


def prune_uniques(tx: Tx, limit: int) -> bool:
    gone = " AND ".join(
        f"NOT EXISTS (SELECT 1 FROM {table} j WHERE j.id = {{uniques}}.{column})"
        for table, column in (("{triggers}", "job_id"), ("{firings}", "job_id"), ("{firings}", "earlier_id"))
    )
    return _prune_where(tx, "{uniques}", gone, limit)


def prune_dead_nodes(tx: Tx, limit: int) -> bool:
    return _prune_where(tx, "{dead_nodes}", "died_at < :cutoff", limit, cutoff=tx.now - DAY)


def prune_audit(tx: Tx, cutoff: int, limit: int) -> bool:
    return _prune_where(tx, "{audit}", "recorded_at < :cutoff", limit, cutoff=cutoff)


def prune_notices(tx: Tx, cutoff: int, limit: int) -> bool:
    return _prune_where(tx, "{notices}", "stored_at < :cutoff", limit, cutoff=cutoff)


def prune_missed_results(tx: Tx, cutoff: int, limit: int) -> bool:
    return _prune_where(tx, "{missed_results}", "stored_at < :cutoff", limit, cutoff=cutoff)


def prune_events(tx: Tx, cutoff: int, limit: int) -> bool:
    return _prune_where(tx, "{events}", "stored_at < :cutoff", limit, cutoff=cutoff)


def prune_shared(tx: Tx, cutoff: int, limit: int) -> bool:
    """Delete old shared values of runs of which nothing is left. Returns whether there may be more."""
    query = (
        f"SELECT id, run_id FROM {{shared}} WHERE stored_at < :cutoff ORDER BY stored_at LIMIT {limit} {{lock_free}}"
    )
    old = tx.rows(query, cutoff=cutoff)
    for id, run_id in old:
        uses = (
            f"SELECT 1 FROM {{{table}}} WHERE run_id = :run LIMIT 1" for table in ("triggers", "firings", "history")
        )
        if any(tx.rows(use, run=run_id) for use in uses):
            tx.execute("UPDATE {shared} SET stored_at = :at WHERE id = :id", id=id, at=(cutoff + tx.now + 1) // 2)
        else:
            tx.execute("DELETE FROM {shared} WHERE id = :id", id=id)
    return len(old) == limit
