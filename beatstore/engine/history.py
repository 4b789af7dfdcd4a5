"""History records: how they are made, and the definition that lets a retry build a trigger again."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import methodcaller
from typing import Any

from beatstore.db.transaction import Tx
from beatstore.model import On, Outcome
from beatstore.model.choices import FAILURES
from beatstore.model.keys import is_random
from beatstore.model.rows import FiringRow, RecordRow, TriggerRow
from beatstore.model.text import as_reason, to_json

_FIELDS = [field.name for field in fields(TriggerRow)]
#: The columns of a trigger that its author chose, other than its key and its parent.
DEFINITION = ["task", *_FIELDS[_FIELDS.index("message") : _FIELDS.index("parent_kind")]]
_KEPT = [
    *(name for name in DEFINITION if name not in ("task", "message")),
    *("is_job", "is_step", "app", "entry", "inherited", "parent_kind", "parent_id", "parent_list", "heard"),
]
_OF_RUN = ("id", "run_id")
_UNMENDED = "%s = :run AND COALESCE(outcome, '') IN ('failed', 'lost') AND retried_as IS NULL"
_BLANK = TriggerRow("", "", "")


@dataclass
class Ending:
    """How a firing ended. `payload` is None if the task did not get to change it."""

    outcome: Outcome
    reason: str | None = None
    result: str | None = None
    result_error: str | None = None
    payload: str | None = None
    payload_error: str | None = None
    #: Celery knows nothing of this success or failure, so only the store does.
    silent: bool = False
    #: Celery knows of it, but the result backend may have missed it.
    in_doubt: bool = False
    #: Its task raised Ignore, as one does that stores a state itself.
    own_state: bool = False
    #: The result as the backend that missed it would have stored it, if `result` cannot stand for that.
    missed_result: str | None = None
    context: str | None = None
    failure: str | None = None
    cause_id: str | None = None


def _chosen(source: TriggerRow | FiringRow, names: Iterable[str]) -> dict[str, Any]:
    return {
        name: bool(value) if isinstance(getattr(_BLANK, name), bool) else value
        for name in names
        if (value := getattr(source, name)) != getattr(_BLANK, name)
    }


def of_firing(firing: FiringRow, ending: Ending, now: int, trigger: TriggerRow | None = None) -> RecordRow:
    definition = _chosen(firing, ("exclusive_name", "limits", "recover", "payload", "inherited"))
    if trigger and firing.parent_id:
        definition |= _chosen(trigger, ("released_on",))
    if trigger and ending.outcome != Outcome.SUCCEEDED:  # its retry takes its place
        definition |= _chosen(trigger, ("description", "priority"))
    return RecordRow(
        id=firing.id,
        task=firing.task,
        outcome=ending.outcome,
        finished_at=now,
        trigger_id=firing.trigger_id,
        grp=firing.grp,
        name=firing.name,
        reason=ending.reason and as_reason(ending.reason),
        scheduled_at=firing.scheduled_at,
        started_at=firing.started_at,
        attempts=firing.attempt - firing.queued,
        parent_id=firing.parent_id,
        root_id=firing.root_id,
        run_id=firing.run_id,
        batch_id=firing.batch_id,
        batch_index=firing.batch_index,
        message=firing.message,
        sender=firing.sender,
        payload=ending.payload or firing.payload,
        result=ending.result,
        payload_error=ending.payload_error,
        result_error=ending.result_error,
        of_a_schedule=firing.of_a_schedule,
        context=ending.context,
        definition=to_json(definition) if definition else None,
        is_step=firing.is_step,
        canvas=firing.canvas,
        run_at=None if firing.run_id else firing.scheduled_at,
        cause_id=ending.cause_id,
        failure=ending.failure,
        retry_of=firing.retry_of,
        was_resent=(firing.trigger_id is None and firing.sends + firing.recoveries > 0) or None,
        token=None if firing.trigger_id or is_random(firing.id) else firing.token,
    )


def of_trigger(trigger: TriggerRow, outcome: Outcome, reason: str, now: int) -> RecordRow:
    """The record of a trigger that ended without a firing."""
    return RecordRow(
        id=trigger.id,
        task=trigger.task,
        outcome=outcome,
        finished_at=now,
        trigger_id=trigger.id,
        grp=trigger.grp,
        name=trigger.stands_for or trigger.name,
        reason=as_reason(reason),
        scheduled_at=trigger.stands_at or trigger.slot_at,
        parent_id=trigger.released_by,
        root_id=trigger.root_id,
        run_id=trigger.run_id,
        batch_id=trigger.batch_id,
        batch_index=trigger.batch_index,
        message=trigger.message,
        sender=trigger.sender,
        payload=trigger.payload,
        definition=to_json(_chosen(trigger, _KEPT)),
        is_step=trigger.is_step,
        canvas=trigger.canvas,
        run_at=None if trigger.run_id else trigger.slot_at or now,
        retry_of=trigger.retry_of,
    )


def latest(tx: Tx, id: str) -> RecordRow | None:
    """The newest record with this id. A job has several if it was not executed or discarded, and later ran."""
    found = tx.own_and_latest(lambda reader: reader.select(RecordRow, "WHERE t.id = :id", id=id))
    return max(found, key=lambda record: record.seq, default=None)


def decisive(tx: Tx, column: str, id: str) -> RecordRow | None:
    """Of a batch's or a run's records that still count, the first that gives it its outcome, unless all is well."""
    for outcomes in (FAILURES, (Outcome.CANCELLED, Outcome.VETOED)):
        # Spelled so that no planner prefers the index on outcomes alone.
        outcome = "t.outcome" if column == "run_id" else "COALESCE(t.outcome, '')"
        rest = f"WHERE t.{column} = :id AND {outcome} IN :outcomes AND t.retried_as IS NULL"
        given = {"id": id, "outcomes": [each.value for each in outcomes]}
        order = "t.seq + 0" if outcomes is FAILURES else "t.outcome, t.seq + 0"
        if found := tx.own_and_latest(
            methodcaller("select", RecordRow, f"{rest} ORDER BY {order} LIMIT 1", "", column, **given)
        ):
            first: RecordRow = found[0]
            return first
    return None


def unlist_run(tx: Tx, record: RecordRow) -> None:
    """It is no longer a run by itself, since a newer record of its id will be."""
    tx.execute("UPDATE {history} SET run_at = NULL WHERE seq = :seq", seq=record.seq)


def supersede(tx: Tx, record: RecordRow, by: str) -> bool:
    """From now on `by` counts in the record's place. Returns False if something else does already."""
    change = "UPDATE {history} SET retried_as = :by WHERE seq = :seq AND retried_as IS NULL"
    return bool(tx.execute(change, by=by, seq=record.seq))


def has_failures(tx: Tx, run_id: str) -> bool:
    return any(tx.rows(f"SELECT 1 FROM {{history}} WHERE {_UNMENDED % each} LIMIT 1", run=run_id) for each in _OF_RUN)


def supersede_failures(tx: Tx, run_id: str, by: str) -> None:
    """For a run that is being done anew, so that nobody retries it as well."""
    for each in _OF_RUN:
        tx.execute(f"UPDATE {{history}} SET retried_as = :by WHERE {_UNMENDED % each}", by=by, run=run_id)


def label(record: RecordRow) -> str:
    if record.join_id:
        return "join"
    if record.is_batch:
        return f"batch {record.name or record.id}"
    return f"{record.task}[{record.id}]" if record.name in (None, record.id) else str(record.key)


def why_discarded(name: str, parent: RecordRow, released_on: int) -> str:
    return f"Its parent {name} ended as {parent.outcome}, and it runs on {On(released_on)}."
