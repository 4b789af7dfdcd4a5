"""Ending and reopening runs, and what follows: handlers, lateness, and pausing a trigger that keeps failing.

A run keeps no counts. It is open while any step can still run, which is asked under its lock. A transaction that
can see for itself that the run goes on, as in each hop and each member but the last, does not touch the row.
"""

from collections.abc import Sequence

from beatstore.db.transaction import Tx
from beatstore.engine import handlers, history, inheritance, outbox, pauses, run_rows
from beatstore.engine.agenda import Agenda
from beatstore.model import Outcome, new_id
from beatstore.model.choices import combined
from beatstore.model.events import EventKind
from beatstore.model.rows import ALL_PAUSED, BatchRow, RecordRow, RunRow, TriggerRow
from beatstore.model.states import Paused, Stage

#: The condition on a trigger `t` that it is a step of the run `:run`. A recurring one begins runs of its own.
IS_STEP = "t.run_id = :run AND t.schedule IS NULL AND t.live_schedule IS NULL"
#: That it is a job which begins a run, and has yet to fire.
IS_UNFIRED_JOB = (
    "t.is_job AND t.last_slot_at IS NULL AND (t.stage IN ('active', 'held', 'expecting') OR t.parent_kind = 'turn')"
)
_CAN_RUN = (
    "SELECT 1 FROM {firings} WHERE run_id = :run",
    "SELECT 1 FROM {firings} WHERE id = :run AND tracked",
    f"SELECT 1 FROM {{triggers}} t WHERE {IS_STEP} AND t.stage IN ('active', 'held', 'expecting')",
    f"SELECT 1 FROM {{triggers}} t WHERE t.id = :run AND {IS_UNFIRED_JOB}",
    # What awaits a step of the same run can run only if that can, but a join may await only other runs.
    f"SELECT 1 FROM {{triggers}} t WHERE {IS_STEP} AND t.stage = 'awaiting' AND t.parent_kind = 'join' AND NOT EXISTS ("
    "SELECT 1 FROM {joins} j LEFT JOIN {triggers} p ON p.id = j.parent_id WHERE j.child_id = t.id "
    "AND j.outcome IS NULL AND (j.parent_id = :run OR p.run_id = :run OR p.stage = 'error'))",
)
# One statement, so that a step which is just handing over to the next is seen as one or the other.
_STANDING = (
    f"SELECT CASE WHEN {' OR '.join(f'EXISTS ({each})' for each in _CAN_RUN)} THEN 'open' "
    f"WHEN EXISTS (SELECT 1 FROM {{triggers}} t WHERE {IS_STEP} AND t.stage = 'error') THEN 'parked' "
    "WHEN EXISTS (SELECT 1 FROM {history} WHERE run_id = :run) OR EXISTS (SELECT 1 FROM {batches} WHERE id = :run) "
    "THEN 'ended' ELSE 'empty' END"
)


def review_listed(work: Agenda) -> None:
    tx = work.tx
    listed, work.runs = work.runs, {}
    for id, first in sorted(listed.items()):
        goes_on = any(_is_alive(work, row) for row in work.signs_of_life[id])
        if goes_on and id in work.were_open:
            if first:
                run_rows.create_run(tx, first)
        elif tx.on_fresh_connection:
            # An old snapshot cannot tell what else is running, so the run is judged after the commit.
            tx.execute("INSERT INTO {reviews} (id, run_id) VALUES (:id, :run)", id=new_id(), run=id)
            tx.emit(EventKind.REVIEW_ASKED, id)
        else:
            _review(work, _lock(tx, id, first), goes_on)


def _is_alive(work: Agenda, row: TriggerRow | BatchRow) -> bool:
    if isinstance(row, BatchRow):
        return row.pending > 0 and not row.has_parked
    return row.id not in work.removed and row.stage != Stage.ERROR


def _lock(tx: Tx, id: str, just_ended: RecordRow | None) -> RunRow:
    if just_ended:
        run_rows.create_run(tx, just_ended)
    elif (run := tx.get(RunRow, id, "lock")) is not None:
        return run
    else:
        first = run_rows.first_step(tx, id)
        # A lone record has been announced as a run that ended. One that knew of its run has not.
        run_rows.create_run(
            tx, first or RunRow(id, tx.now), is_open=not (isinstance(first, RecordRow) and first.run_at)
        )
        tx.execute("UPDATE {history} SET run_id = id, run_at = NULL WHERE id = :id AND run_id IS NULL", id=id)
    return tx.find(RunRow, "id", [id], "lock")[0]


def _review(work: Agenda, run: RunRow, goes_on: bool) -> None:
    tx = work.tx
    tx.save(run)
    if goes_on or (standing := tx.value(_STANDING, run=run.id)) == "open":
        run.outcome, run.finished_at, run.open_for = None, None, run.trigger_id
        work.were_open.add(run.id)
        return
    cause = history.decisive(tx, "run_id", run.id) if standing != "empty" else None
    was_open = run.outcome is None or run.id in work.were_open
    if standing == "parked":
        run.outcome = Outcome.FAILED
    else:
        run.outcome = Outcome.CANCELLED if standing == "empty" else combined([cause.outcome] if cause else [])
    if was_open:
        work.were_open.discard(run.id)
        _end(work, run, cause)


def _end(work: Agenda, run: RunRow, cause: RecordRow | None) -> None:
    tx = work.tx
    if run.late_at is not None and run.late_at < tx.now and not outbox.is_all_paused(tx):
        _report_late(work, run)
    run.finished_at, run.open_for, run.late_at, run.endings = tx.now, None, None, run.endings + 1
    tx.emit(EventKind.RUN_FINISHED, run)
    if run.outcome == Outcome.FAILED:
        _start_handler(work, run, run.on_failure, cause)
    if run.trigger_id not in (None, run.id) and (trigger := tx.get(TriggerRow, str(run.trigger_id), "lock")):
        if trigger.pause_after_failures:
            _count_failures(tx, trigger, run)
        if trigger.blocked or trigger.extra_slots or trigger.has_retries or trigger.stage == Stage.COMPLETE:
            work.wake(trigger)


def _count_failures(tx: Tx, trigger: TriggerRow, run: RunRow) -> None:
    """Only a run's first ending counts, but mending the newest run begins the count anew."""
    newer = "SELECT 1 FROM {runs} WHERE name = :name AND grp = :grp AND scheduled_at > :slot AND endings > 0 LIMIT 1"
    tx.save(trigger)
    if run.outcome == Outcome.SUCCEEDED:
        if run.endings == 1 or not tx.rows(newer, name=run.name, grp=run.grp, slot=run.scheduled_at):
            trigger.failed_runs = 0
    elif run.outcome == Outcome.FAILED and run.endings == 1:
        trigger.failed_runs = count = (trigger.failed_runs or 0) + 1
        if count >= (trigger.pause_after_failures or 0) and trigger.stage == Stage.ACTIVE and not trigger.is_paused:
            in_a_row = "Its last run" if count == 1 else f"{count} runs in a row"
            pauses.pause(
                tx, trigger, Paused.BY_FAILURES, f"{in_a_row} failed, so it paused itself. The last was {run.id}."
            )
            tx.emit(EventKind.PAUSED, trigger)


def _report_late(work: Agenda, run: RunRow) -> None:
    run.late, run.late_at = True, None
    work.tx.emit(EventKind.RUN_LATE, run)
    _start_handler(work, run, run.on_late, None)


def _start_handler(work: Agenda, run: RunRow, handler: str | None, cause: RecordRow | None) -> None:
    """Its task sees the run, and the step that failed as its parent."""
    if handler is not None:
        handlers.start(work, handler, (inheritance.shared_about(work.tx, cause) if cause else {}) | {"run": run.id})


def due(tx: Tx, limit: int) -> list[str]:
    """The runs that are late, or that wait to be judged."""
    late = (
        f"SELECT id FROM {{runs}} WHERE late_at <= :moment AND NOT EXISTS ({ALL_PAUSED}) ORDER BY late_at LIMIT {limit}"
    )
    asked = f"SELECT run_id FROM {{reviews}} ORDER BY id LIMIT {limit}"
    return list(
        dict.fromkeys(tx.column(f"SELECT * FROM ({late}) l UNION ALL SELECT * FROM ({asked}) a", moment=tx.now))
    )


def see_to(work: Agenda, ids: Sequence[str]) -> None:
    """Do what `due` found."""
    tx = work.tx
    if asked := tx.rows("SELECT id, run_id FROM {reviews} WHERE run_id IN :ids", ids=ids):
        tx.execute("DELETE FROM {reviews} WHERE id IN :ids", ids=[id for id, _ in asked])
    for _, run_id in asked:
        work.review(run_id)
    for run in tx.find(RunRow, "id", ids, "lock"):
        if run.late_at is not None and run.late_at <= tx.now:
            trigger = tx.get(TriggerRow, run.trigger_id or "")
            tx.save(run)
            if trigger and trigger.is_paused and trigger.next_run_id == run.id:  # its slot is no longer waiting
                run.late_at = None
            else:
                _report_late(work, run)
