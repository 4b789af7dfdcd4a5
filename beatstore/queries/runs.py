"""Runs and their steps, as listings show them. A lone firing has no row, so its run is made from the firing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from beatstore.db.transaction import Tx
from beatstore.engine import run_rows
from beatstore.engine.runs import IS_STEP, IS_UNFIRED_JOB
from beatstore.model import Key, Outcome
from beatstore.model.choices import FAILURES
from beatstore.model.rows import FiringRow, RecordRow, RunRow, TriggerRow
from beatstore.queries.listings import show_blocked, where

_FAILED = f"t.canvas IS NULL AND t.outcome IN ({', '.join(repr(each.value) for each in FAILURES)})"
#: The records of tasks that no retry has replaced.
COUNTED = "t.retried_as IS NULL AND (t.canvas IS NULL OR t.attempts > 0)"


def find(tx: Tx, id: str) -> RunRow | None:
    """The run of the job, firing or batch with this id. One that awaits a trigger's next firing has none yet."""
    if (run := tx.get(RunRow, id)) is None and (step := run_rows.first_step(tx, id)) and step.run:
        run = tx.get(RunRow, step.run)
        if run is None and (first := step if step.run == id else run_rows.first_step(tx, step.run)):
            # Its row is made in the transaction that gives a step a child, which may have come since the first read.
            run = tx.get(RunRow, step.run) or run_rows.as_run(first)
    return None if run is None or run.finished_at == 0 else run


def newest(
    tx: Tx,
    limit: int,
    before: tuple[int, str] | None = None,
    trigger: Key | str | None = None,
    outcome: Outcome | None = None,
    since: int | None = None,
    until: int | None = None,
    group: str | None = None,
) -> list[RunRow]:
    """Runs by their slots, newest first. A `trigger` that is no key is a job's id."""
    which = {"grp": trigger.group, "name": trigger.name} if isinstance(trigger, Key) else {"id": trigger, "grp": group}

    def page(kind: Any, slot: str, *conditions: str) -> list[Any]:
        bounds = [
            *([f"{slot} >= :since"] if since is not None else []),
            *([f"{slot} <= :until"] if until is not None else []),
            *([f"{slot} <= :slot AND ({slot} < :slot OR t.id < :id)"] if before else []),
        ]
        clause, given = where([*conditions, *bounds], **which)
        given |= {"since": since, "until": until, "slot": before and before[0], "id": before and before[1]}
        return tx.select(kind, f"{clause} ORDER BY {slot} DESC, t.id DESC LIMIT {limit}", **given)

    outcomes = ", ".join(f"'{each}'" for each in (FAILURES if outcome == Outcome.FAILED else [outcome]))
    ended = [f"t.outcome IN ({outcomes})"] if outcome else []
    # In the order in which a step moves through the tables, so that none is missed.
    lone: list[Any] = []
    if outcome is None:
        rowless = "t.run_id IS NULL AND NOT EXISTS (SELECT 1 FROM {runs} r WHERE r.id = t.id)"
        unfired = f"{IS_UNFIRED_JOB} AND t.schedule IS NULL"
        lone += page(TriggerRow, "COALESCE(t.slot_at, t.created_at)", rowless, unfired)
        lone += page(FiringRow, "t.scheduled_at", rowless)
    if outcome not in (Outcome.LOST, Outcome.NOT_EXECUTED):
        lone += page(RecordRow, "t.run_at", "t.run_at IS NOT NULL", *ended)
    found = {
        run.id: run
        for run in (
            *map(run_rows.as_run, lone),
            *page(RunRow, "t.scheduled_at", "COALESCE(t.finished_at, 1) > 0", *ended),
        )
    }
    return sorted(found.values(), key=lambda run: (run.scheduled_at, run.id), reverse=True)[:limit]


def _of_run(table: str, columns: str, run: str, also: str) -> str:
    """A query for a run's rows in a table. Its first step has no `run_id` while that is the only one."""
    return (
        f"SELECT {columns} FROM {{{table}}} t WHERE {run} AND {also} "
        f"UNION ALL SELECT {columns} FROM {{{table}}} t WHERE t.id = :run AND t.run_id IS NULL AND {also}"
    )


def ended_steps(tx: Tx, run_id: str, only_failures: bool = False) -> list[int]:
    """The positions in history of the run's tasks that have ended, in that order. A retry hides what it replaced."""
    also = f"{COUNTED} AND {_FAILED}" if only_failures else COUNTED
    return sorted(tx.column(_of_run("history", "t.seq", "t.run_id = :run", also), run=run_id))


def failure_outcomes(tx: Tx, run_id: str) -> list[str]:
    return tx.column(_of_run("history", "t.outcome", "t.run_id = :run", f"{COUNTED} AND {_FAILED}"), run=run_id)


def records_at(tx: Tx, positions: Sequence[int]) -> list[RecordRow]:
    return tx.select(RecordRow, "WHERE t.seq IN :positions ORDER BY t.seq", positions=positions)


def unfinished_steps(tx: Tx, run_id: str, only_parked: bool = False) -> list[str]:
    """The ids of the run's tasks that have no record which counts, oldest first."""
    recorded = "EXISTS (SELECT 1 FROM {history} h WHERE h.trigger_id = t.id AND h.id = t.id AND h.retried_as IS NULL)"
    parked = f"t.stage = 'error' AND NOT {recorded}"
    waiting = (
        parked
        if only_parked
        else f"t.canvas IS NULL AND (t.stage IN ('active', 'held', 'expecting', 'awaiting') OR {parked})"
    )
    ids = tx.column(_of_run("triggers", "t.id", IS_STEP, f"t.last_slot_at IS NULL AND ({waiting})"), run=run_id)
    if not only_parked:
        ids += tx.column(_of_run("firings", "t.id", "t.run_id = :run", "t.attempt > 0"), run=run_id)
    return sorted(set(ids))


def unfinished_among(tx: Tx, ids: Sequence[str]) -> list[TriggerRow | FiringRow]:
    rows: list[TriggerRow | FiringRow] = [
        *show_blocked(tx, tx.find(TriggerRow, "id", ids)),
        *tx.find(FiringRow, "id", ids),
    ]
    found = {row.id: row for row in rows}
    return [found[id] for id in ids if id in found]


def outcomes(tx: Tx, run_id: str) -> Counter[Outcome]:
    """Count a run's tasks by outcome. One that was replaced has succeeded, whatever became of its steps."""
    own = "CASE WHEN t.canvas IS NULL THEN t.outcome ELSE 'succeeded' END AS outcome"
    counted = _of_run("history", own, "t.run_id = :run", COUNTED)
    found = tx.rows(f"SELECT outcome, COUNT(*) FROM ({counted}) s GROUP BY outcome", run=run_id)
    return Counter({Outcome(outcome): count for outcome, count in found})
