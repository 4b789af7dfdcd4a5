"""A part of migration 0002: working out runs and retries, of which release 0.1 kept no record. It can be repeated."""

import functools
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Container
from typing import Any

import sqlalchemy as sa
from alembic import op

from beatstore.db.schema import Types
from beatstore.db.transaction import chunks

_ONE_OFF = "schedule IS NULL AND live_schedule IS NULL"
#: The records that a job with another id may have retried.
_REPLACEABLE = (
    "outcome IN ('failed', 'lost', 'cancelled', 'vetoed', 'discarded') AND batch_id IS NULL "
    "AND COALESCE(retried_as, '') <> id"
)


def work_out(prefix: str) -> None:
    _put_steps_in_runs(prefix, _mark_retries(prefix))
    _gather_runs(prefix)


def _run(prefix: str, sql: str, parameters: Any = None) -> Any:
    tables = {table: prefix + table for table in ("triggers", "firings", "history", "batches", "runs")}
    statement = sa.text(sql.format(**tables))
    expanded = statement.bindparams(sa.bindparam("ids", expanding=True)) if ":ids" in sql else statement
    return op.get_bind().execute(expanded, parameters)


def _analyze(prefix: str) -> None:
    """Knowing nothing of a new column, a server may read a whole table for each row of another."""
    if (dialect := op.get_bind().dialect).name != "sqlite":
        analyze = "ANALYZE TABLE" if Types(dialect).mysql else "ANALYZE"
        _run(prefix, analyze + " {triggers}, {firings}, {history}, {runs}")


def _mark_retries(prefix: str) -> dict[str, str]:
    """Mark the records that no longer count. Returns the id that each retry replaces, by its own.

    A member of a batch stays as it is, since its batch has ended with it.
    """
    run = functools.partial(_run, prefix)
    put_back = run(
        "SELECT seq FROM {history} h WHERE trigger_id = id AND outcome IN ('discarded', 'not_executed') AND ("
        "EXISTS (SELECT 1 FROM {history} l WHERE l.id = h.id AND l.seq + 0 > h.seq) OR EXISTS ("
        "SELECT 1 FROM {history} f WHERE f.name = h.name AND f.trigger_id = h.id AND f.seq + 0 > h.seq) OR EXISTS ("
        "SELECT 1 FROM {triggers} t WHERE t.id = h.id AND (t.stage <> 'error' OR h.outcome = 'discarded')))"
    )
    for some in chunks(put_back.scalars().all()):
        run("UPDATE {history} SET retried_as = id WHERE seq IN :ids", {"ids": list(some)})
    _analyze(prefix)
    retries = _told_by_their_parents(prefix) | _told_by_their_children(prefix)
    for some in chunks([{"old": old, "new": new} for new, old in retries.items()]):
        run(f"UPDATE {{history}} SET retried_as = :new WHERE id = :old AND {_REPLACEABLE}", list(some))
        for table in ("{triggers}", "{firings}", "{history}"):
            run(f"UPDATE {table} SET retry_of = :old WHERE id = :new", list(some))
    return retries


def _told_by_their_parents(prefix: str) -> dict[str, str]:
    """A job that was made after a step had ended badly, with its parent, call and payload, is that step's retry.

    Not if that step has a twin that ended badly too: it may be the retry of either.
    """
    run = functools.partial(_run, prefix)
    siblings = (
        "t JOIN (SELECT parent_id AS parent, task AS alike FROM (SELECT parent_id, task FROM {history} UNION ALL "
        "SELECT parent_id, task FROM {triggers}) s WHERE parent_id IS NOT NULL GROUP BY parent_id, task "
        f"HAVING COUNT(*) > 1 AND parent_id IN (SELECT parent_id FROM {{history}} WHERE {_REPLACEABLE})) f "
        "ON f.parent = t.parent_id AND f.alike = t.task"
    )
    ended: dict[tuple[Any, ...], deque[tuple[int, str]]] = defaultdict(deque)
    columns = "id, definition, parent, task, message"
    for at, id, definition, *call in run(
        f"SELECT finished_at, {columns} FROM {{history}} {siblings} WHERE {_REPLACEABLE} ORDER BY seq"
    ):
        ended[*call, *_given(definition)].append((at, id))
    finished = run(f"SELECT outcome, {columns} FROM {{history}} {siblings} WHERE name = id").all()
    waited = {id for outcome, id, *_ in finished if outcome == "discarded"}  # for its parent, as no retry does
    jobs = {id: (*call, *_given(definition)) for _, id, definition, *call in finished if id not in waited}
    unfinished = run(
        f"SELECT id, parent, task, message, payload, inherited IS NULL FROM {{triggers}} {siblings} "
        "WHERE parent_kind IS NULL"
    )
    jobs |= {id: tuple(call) for id, *call in unfinished}
    ended = {call: each for call, each in ended.items() if not _has_twins(each, jobs)}
    retries = {}
    for id in sorted(jobs):
        if (earlier := ended.get(jobs[id])) and _was_made_after(id, *earlier[0]):
            retries[id] = earlier.popleft()[1]
    return retries


def _has_twins(ended: deque[tuple[int, str]], jobs: Container[str]) -> bool:
    first, *others = ended
    return not all(id in jobs and _was_made_after(id, *first) for _, id in others)


def _was_made_after(id: str, ended_at: int, other: str) -> bool:
    """An id begins with its time in milliseconds."""
    return other < id and ended_at < int(id[:13].replace("-", ""), 16) * 1000


def _given(definition: str | None) -> tuple[str, bool]:
    """A job's payload, and whether it had nothing from its parent. A retry took over both."""
    fields = json.loads(definition or "{}")
    return fields.get("payload", "{}"), fields.get("inherited") is None


def _told_by_their_children(prefix: str) -> dict[str, str]:
    """A step that was discarded, and then had another parent, was put back by the retry of the first."""
    put_back = "t JOIN (SELECT DISTINCT id AS step, name AS called FROM {history} WHERE retried_as = id) p ON "
    parents = defaultdict(list)
    for query in (
        f"SELECT id, parent_id FROM {{history}} {put_back} step = id ORDER BY seq",
        # Only a job's firing has its trigger's id.
        f"SELECT step, parent_id FROM {{history}} {put_back} called = name AND step = trigger_id AND step <> id",
        f"SELECT id, COALESCE(released_by, parent_id) FROM {{triggers}} {put_back} step = id",
    ):
        for id, parent in _run(prefix, query):
            parents[id].append(parent)
    changes = {new: old for each in parents.values() for old, new in itertools.pairwise(each) if new not in (old, None)}
    replaceable: set[str] = set()
    for some in chunks(sorted(filter(None, changes.values()))):
        query = f"SELECT id FROM {{history}} WHERE id IN :ids AND {_REPLACEABLE}"
        replaceable.update(_run(prefix, query, {"ids": list(some)}).scalars())
    return {new: old for new, old in changes.items() if old in replaceable}


def _put_steps_in_runs(prefix: str, retries: dict[str, str]) -> None:
    """A step is in the run of its batch, of its parent or of what it retries: mostly that of its chain's first task."""
    run = functools.partial(_run, prefix)
    of_a_one_off = (
        "trigger_id IS NOT NULL AND NOT EXISTS "
        f"(SELECT 1 FROM {{triggers}} t WHERE t.id = {{history}}.trigger_id AND NOT ({_ONE_OFF}))"
    )
    for table, parent, is_step in (
        ("{triggers}", "released_by", _ONE_OFF),
        ("{firings}", "parent_id", "tracked AND keep_result"),
        ("{history}", "parent_id", "trigger_id = id OR outcome = 'discarded' OR " + of_a_one_off),
    ):
        run(f"UPDATE {table} SET run_id = CASE WHEN {is_step} THEN COALESCE(batch_id, root_id, {parent}) END")
    _analyze(prefix)

    # Not if it still waits, if that task is itself a step, or if a plain run or a recurring trigger lies between.
    misled = (
        "t JOIN (SELECT id AS root FROM {history} WHERE run_id IS NOT NULL OR retry_of IS NOT NULL "
        "UNION SELECT root_id FROM {history} WHERE run_id IS NULL AND root_id <> id) r ON r.root = t.run_id"
    )
    parents = {
        id: parent
        for query in (
            f"SELECT id, parent_id FROM {{history}} {misled} ORDER BY seq",
            f"SELECT id, parent_id FROM {{firings}} {misled}",
            f"SELECT id, released_by FROM {{triggers}} {misled}",
            f"SELECT id, parent_id FROM {{triggers}} WHERE stage = 'awaiting' AND {_ONE_OFF}",
        )
        for id, parent in run(query)
        if parent
    } | retries
    runs: dict[str, str | None] = {id: id for id in parents.values() if id not in parents}
    for some in chunks(list(runs)):
        for query in (
            "SELECT id, COALESCE(run_id, id) FROM {history} WHERE id IN :ids ORDER BY seq",
            "SELECT id, COALESCE(run_id, id) FROM {firings} WHERE id IN :ids",
            # What awaits a trigger's next firing has no run yet.
            f"SELECT id, CASE WHEN {_ONE_OFF} THEN "
            "COALESCE(run_id, CASE WHEN is_job AND parent_kind IS NULL THEN id END) END "
            "FROM {triggers} WHERE id IN :ids",
        ):
            runs.update(run(query, {"ids": list(some)}).all())
    for id in parents:
        way_up = []
        while id not in runs:
            way_up.append(id)
            runs[id], id = id, parents[id]  # for now, so that even a cycle ends
        runs.update(dict.fromkeys(way_up, runs[id]))
    for some in chunks(list(parents)):
        for table in ("{triggers}", "{firings}", "{history}"):
            run(f"UPDATE {table} SET run_id = :run WHERE id = :id", [{"id": id, "run": runs[id]} for id in some])


def _gather_runs(prefix: str) -> None:
    """A run has a row once it has more than its first step and what waits for that."""
    failed = "outcome IN ('failed', 'lost', 'not_executed')"
    steps = "SELECT 1 FROM {triggers} t WHERE t.run_id = {runs}.id AND t.stage"
    for statement in (
        "DELETE FROM {batches} WHERE finished_at = 0",  # pruning had begun to take their members
        "UPDATE {batches} SET run_id = id, has_parked = (finished_at IS NULL)",
        "DELETE FROM {runs}",
        "INSERT INTO {runs} (id, scheduled_at, endings, late) SELECT run_id, MIN(moment), 0, FALSE FROM ("
        "SELECT run_id, created_at AS moment FROM {triggers} WHERE stage <> 'awaiting' "
        "UNION ALL SELECT run_id, scheduled_at FROM {firings} "
        "UNION ALL SELECT run_id, COALESCE(scheduled_at, finished_at) FROM {history} "
        "UNION ALL SELECT run_id, stored_at FROM {batches}) s WHERE run_id IS NOT NULL GROUP BY run_id",
    ):
        _run(prefix, statement)
    _analyze(prefix)
    for statement in (
        "UPDATE {history} SET run_id = id WHERE run_id IS NULL AND id IN (SELECT id FROM {runs})",
        "UPDATE {history} SET run_at = COALESCE(scheduled_at, finished_at) WHERE run_id IS NULL AND retried_as IS NULL",
        *(
            f"UPDATE {{runs}} SET {column} = "
            f"COALESCE((SELECT MAX({column}) FROM {{history}} h WHERE h.id = {{runs}}.id), {column})"
            for column in ("task", "trigger_id", "grp", "name", "scheduled_at")
        ),
        "UPDATE {runs} SET endings = 1, "
        "finished_at = COALESCE((SELECT MAX(finished_at) FROM {history} h WHERE h.run_id = {runs}.id), scheduled_at), "
        f"outcome = (SELECT CASE WHEN MAX(CASE WHEN {failed} THEN 1 END) = 1 THEN 'failed' "
        "ELSE COALESCE(MIN(CASE WHEN outcome IN ('cancelled', 'vetoed') THEN outcome END), 'succeeded') END "
        "FROM {history} h WHERE h.run_id = {runs}.id AND h.retried_as IS NULL) "
        f"WHERE NOT EXISTS ({steps} NOT IN ('error', 'awaiting')) "
        "AND NOT EXISTS (SELECT 1 FROM {firings} f WHERE f.run_id = {runs}.id)",
        f"UPDATE {{runs}} SET outcome = 'failed' WHERE outcome IS NOT NULL AND EXISTS ({steps} = 'error')",
        "UPDATE {runs} SET open_for = trigger_id WHERE outcome IS NULL",
    ):
        _run(prefix, statement)
