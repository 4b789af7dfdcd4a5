"""The commonest completion as one PostgreSQL statement: a firing that nothing waits for, and that ends no batch.

It does what `Settlement.end_firing` would, under the same locks and the same fence, or else it changes nothing and
the caller takes the long way. A test holds the two to the same result.
"""

from __future__ import annotations

from beatstore import records
from beatstore.completions import ENDED, Report
from beatstore.model import Outcome
from beatstore.rows import COMPLETE, FiringRow, TriggerRow
from beatstore.transaction import Tx

# Each step reads the one before it, which is what orders the locks.
_COMPLETE = """
WITH t AS (
    SELECT id, stage FROM {triggers}
    WHERE id = :trigger AND NOT has_children AND (
        stage = 'complete' AND is_job AND schedule IS NULL
        OR stage = 'active' AND blocked IS NULL AND extra_slots IS NULL AND reason IS NULL AND NOT keep_payload
    )
    FOR UPDATE
), f AS (
    SELECT id, batch_id FROM {firings} x
    WHERE id = :id AND token = :token AND exclusive_name IS NULL AND EXISTS (SELECT FROM t)
        AND NOT EXISTS (SELECT FROM {links} WHERE parent = :task)
    FOR UPDATE
), counted AS (
    UPDATE {batches} SET succeeded = succeeded + :won, failed = failed + 1 - :won
    WHERE id = (SELECT batch_id FROM f) AND succeeded + failed + 1 < total
    RETURNING id
), ended AS (
    DELETE FROM {firings} WHERE id = (SELECT id FROM f WHERE batch_id IS NULL OR EXISTS (SELECT FROM counted))
    RETURNING *
), dropped AS (
    DELETE FROM {triggers} WHERE id = (SELECT id FROM t WHERE stage = 'complete' AND EXISTS (SELECT FROM ended))
)
INSERT INTO {history} (
    id, task, trigger_id, grp, name, scheduled_at, started_at, attempts, parent_id, root_id, batch_id, batch_index,
    message, finished_at, outcome, reason, payload, payload_error, result, result_error, definition
)
SELECT
    id, task, trigger_id, grp, name, scheduled_at, started_at, attempt, parent_id, root_id, batch_id, batch_index,
    message, {now}, :outcome, :reason, :payload, :payload_error, :result, :result_error, :definition
FROM ended
RETURNING finished_at, (SELECT stage FROM t)
"""


def may_serve(dialect: str, claimed: FiringRow, report: Report) -> bool:
    ordinary = report.kind == ENDED and report.ending.outcome in (Outcome.SUCCEEDED, Outcome.FAILED)
    return ordinary and dialect == "postgresql" and claimed.alone and claimed.id == report.id


def complete(tx: Tx, claimed: FiringRow, report: Report) -> bool:
    """It needs no transaction around it. `claimed` is the firing as its claim returned it."""
    record = records.of_firing(claimed, report.ending, 0)
    if not claimed.keep_result:
        record.result = record.result_error = None
    told = ("id", "task", "outcome", "reason", "payload", "payload_error", "result", "result_error", "definition")
    given = {name: getattr(record, name) for name in told}
    won = int(record.outcome == Outcome.SUCCEEDED)
    found = tx.rows(_COMPLETE, trigger=claimed.trigger_id, token=report.token, won=won, **given)
    if not found:
        return False
    record.finished_at, stage = found[0]
    tx.tell("finished", record)
    if stage == COMPLETE:
        tx.tell("finalized", TriggerRow(record.id, str(record.name), record.task, str(record.grp)))
    return True
