"""The commonest completion as one statement: that of a firing which nothing waits for.

It does what `Settlement.end_firing` would, under the same locks and the same fence, or it changes nothing and the
caller settles in full. A test holds the two to the same result.
"""

from beatstore.db.dialects.base import Dialect
from beatstore.db.transaction import Tx
from beatstore.engine import history
from beatstore.engine.completions import Report, ReportKind
from beatstore.model import Outcome
from beatstore.model.events import EventKind
from beatstore.model.rows import FiringRow

_COPIED = "id, task, trigger_id, grp, name, message, scheduled_at, started_at, parent_id, root_id, retry_of, sender"
_REPORTED = ("outcome", "reason", "payload", "payload_error", "result", "result_error", "definition")


def _statement(trigger_is: str, then: str = "") -> str:
    """Each step reads the one before it, which is what orders the locks."""
    return f"""
        WITH t AS (
            SELECT FROM {{triggers}} WHERE id = :trigger AND {trigger_is} AND NOT is_parent FOR UPDATE
        ), ended AS (
            DELETE FROM {{firings}}
            WHERE id = :id AND token = :token AND exclusive_name IS NULL AND holds IS NULL AND run_id IS NULL
                AND cancel = 0 AND EXISTS (SELECT FROM t) AND NOT EXISTS (SELECT FROM {{links}} WHERE parent = :task)
            RETURNING {_COPIED}, attempt, scheduled_at AS run_at, {{now}}
        ){then}
        INSERT INTO {{history}} ({_COPIED}, attempts, run_at, finished_at, {", ".join(_REPORTED)})
        SELECT *, :{", :".join(_REPORTED)} FROM ended RETURNING finished_at
    """


_OF_A_RECURRING_TRIGGER = _statement(
    "stage = 'active' AND blocked IS NULL AND extra_slots IS NULL AND reason IS NULL AND NOT keep_payload "
    "AND has_retries IS NULL"
)
_OF_A_JOB = _statement(
    "stage = 'complete' AND is_job AND schedule IS NULL",
    ", removed AS (DELETE FROM {triggers} WHERE id = (SELECT trigger_id FROM ended))",
)


def may_serve(dialect: Dialect, claimed: FiringRow, report: Report) -> bool:
    """Whether `complete` is worth a try. `claimed` is the firing as its claim returned it."""
    ending = report.ending
    ordinary = report.kind == ReportKind.ENDED and ending.outcome == Outcome.SUCCEEDED
    childless = claimed.alone and claimed.trigger_id is not None and claimed.run_id is None and not claimed.limits
    needs_notice = ending.silent or ending.in_doubt
    return dialect.writable_cte and ordinary and not needs_notice and childless and claimed.id == report.id


def complete(tx: Tx, claimed: FiringRow, report: Report) -> bool:
    """Record a childless firing's outcome in one statement. Returns False if it needs full settlement."""
    record, is_job = history.of_firing(claimed, report.ending, 0), claimed.id == claimed.trigger_id
    if not claimed.keep_result:
        record.result = record.result_error = None
    record.finished_at = tx.value(
        _OF_A_JOB if is_job else _OF_A_RECURRING_TRIGGER,
        id=record.id,
        task=record.task,
        trigger=record.trigger_id,
        token=report.token,
        **{column: getattr(record, column) for column in _REPORTED},
    )
    if record.finished_at is None:
        return False
    tx.emit(EventKind.FINISHED, record)
    if is_job:
        tx.emit(EventKind.FINALIZED, record)  # a job has the id, key and task of its record
    return True
