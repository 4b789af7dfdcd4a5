"""Pipelines, limits, events, repair, resending by queue, shared stores, and a fence against release 0.1.

That release accepts any newer schema, and would then ignore what it does not know. So one column is renamed in each
table that it writes to first, which makes its transactions fail, on open connections too.

MySQL and SQLite commit each step by itself, so every step can be repeated.
"""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import context, op

from beatstore.db.schema import Types, sparse
from beatstore.migrations import runs_of_0002

revision = "0002"
down_revision = "0001"

_RENAMED = [
    ("nodes", "heard_since", "unbroken_since"),
    ("meta", "content", "value"),
    ("triggers", "has_children", "is_parent"),
    ("firings", "check_at", "overdue_at"),
    ("links", "declared_at", "stored_at"),
    ("batches", "created_at", "stored_at"),
    ("paused_groups", "id", "grp"),
]


def _columns(table: str) -> set[str]:
    return {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}


def _indexes(table: str) -> set[str | None]:
    return {index["name"] for index in sa.inspect(op.get_bind()).get_indexes(table)}


def _rename_unnamed_entries(prefix: str) -> None:
    """Their names held their arguments. The declarations come last, since they tell which names are an entry's."""

    def run(sql: str, **parameters: str) -> Any:
        return op.get_bind().execute(sa.text(sql), parameters)

    def digest(*parts: str) -> str:
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    entries = set(run(f"SELECT name FROM {prefix}declarations WHERE source = 'beat_schedule'").scalars())
    others = set(run(f"SELECT name FROM {prefix}triggers WHERE name LIKE :call", call="%(%").scalars()) - entries
    tables, where = ("history", "misfires", "firings", "triggers"), "WHERE grp = 'default' AND name"
    found = list(
        run(
            " UNION ".join(f"SELECT name, task FROM {prefix}{table} {where} LIKE :call" for table in tables), call="%(%"
        )
    )
    declared = run(f"SELECT d.name, t.task FROM {prefix}declarations d JOIN {prefix}triggers t ON t.id = d.trigger_id")
    for name, task in [*found, *declared]:
        if name.startswith(f"{task}(") and name != f"{task}()" and name not in others:
            new = f"{task[:230]}~{digest(name)[:16]}"
            for table in tables:
                run(f"UPDATE {prefix}{table} SET name = :new {where} = :name", new=new, name=name)
            run(
                f"UPDATE {prefix}declarations SET name = :new, id = :id {where} = :name",
                new=new,
                id=digest("default", new),
                name=name,
            )


def _move_exclusive_names(prefix: str) -> None:
    """They become rows of `limits`."""
    bind, old = op.get_bind(), f"{prefix}exclusives"
    if not sa.inspect(bind).has_table(old):
        return
    id = "CONCAT('exclusive:', %s)" if Types(bind.dialect).mysql else "'exclusive:' || %s"
    for statement in (
        f"DELETE FROM {prefix}limits",
        f"INSERT INTO {prefix}limits (id, name, taken, has_line, concurrent, firing_id, trigger_id) "
        f"SELECT {id % 'id'}, id, 1, FALSE, 1, firing_id, trigger_id FROM {old} WHERE firing_id IS NOT NULL",
        f"UPDATE {prefix}firings SET exclusive_id = {id % 'exclusive_name'} WHERE exclusive_name IS NOT NULL",
        f"UPDATE {prefix}triggers SET turn_for = {id % 'exclusive_name'} WHERE turn_at IS NOT NULL",
        f"DROP TABLE {old}",
    ):
        op.execute(statement)


def upgrade() -> None:
    prefix, types = context.config.attributes["prefix"], Types(op.get_bind().dialect)
    word, uuid, digest, name, text = *(types.string(length) for length in (16, 36, 64, 255)), types.text()
    big, number, flag = sa.BigInteger(), sa.Integer(), sa.Boolean()

    def add_columns(table: str, **columns: Any) -> None:
        for column in sorted(columns.keys() - _columns(prefix + table)):
            op.add_column(prefix + table, sa.Column(column, columns[column]))

    def add_table(table: str, key: dict[str, Any], required: dict[str, Any], optional: dict[str, Any]) -> None:
        if not sa.inspect(op.get_bind()).has_table(prefix + table):
            op.create_table(
                prefix + table,
                *(sa.Column(column, kind, primary_key=True, autoincrement=False) for column, kind in key.items()),
                *(sa.Column(column, kind, nullable=False) for column, kind in required.items()),
                *(sa.Column(column, kind) for column, kind in optional.items()),
                **types.options,
            )

    def add_index(table: str, *columns: str, where: str | None = None) -> None:
        if (index := f"{prefix}{table}_{columns[0]}") not in _indexes(prefix + table):
            op.create_index(index, prefix + table, columns, **sparse(where) if where else {})

    for table, old, new in _RENAMED:
        if old in _columns(prefix + table):
            op.execute(f"ALTER TABLE {prefix}{table} RENAME COLUMN {old} TO {new}")

    firings = f"{prefix}firings"
    if "suspect" in _columns(firings):
        op.execute(f"ALTER TABLE {firings} DROP COLUMN suspect")
    if f"{firings}_check_at" in _indexes(firings):
        op.drop_index(f"{firings}_check_at", firings)
    op.execute(f"UPDATE {firings} SET queue = '' WHERE queue IS NULL AND overdue_at IS NOT NULL")
    add_index("firings", "queue", "queue_priority", "overdue_at", where="overdue_at")
    op.execute(f"DROP TABLE IF EXISTS {prefix}queues")  # how far each queue had got, which workers soon tell again
    lane = dict(app=name, queue=name)
    add_table(
        "lanes",
        dict(lane, priority=number),
        dict(reached_at=big),
        dict(moved_at=big, probed_at=big, probes=number, passed=big),
    )
    add_table("sightings", lane, dict(worker=name), dict(gone_at=big))
    add_table(
        "notices",
        dict(id=uuid),
        dict(record_id=name, stored_at=big, due_at=big),
        dict(app=name, sender=name, own_state=flag, result=text, result_missed=flag),
    )
    add_index("notices", "due_at")
    add_table("missed_results", dict(id=name, place=number), dict(piece=text, stored_at=big), {})

    for table in ("triggers", "firings", "history"):
        add_columns(table, sender=name, run_id=name)
    add_columns("triggers", edits=text)
    add_columns("firings", leases=number, copy_of=big)
    op.execute(f"UPDATE {firings} SET leases = 1 WHERE sent_at IS NOT NULL OR started_at IS NOT NULL")
    op.execute(f"UPDATE {firings} SET sent_at = NULL WHERE state = 'pending'")
    _rename_unnamed_entries(prefix)
    add_columns("nodes", has_scheduler=flag)
    add_columns("links", broadcast=flag)
    add_index("triggers", "run_id", "stage", where="run_id")
    add_index("firings", "run_id", where="run_id")
    add_index("history", "run_id", "outcome", where="run_id")
    add_table("shared", dict(id=digest), dict(run_id=name, value=text, stored_at=big), {})
    add_index("shared", "stored_at")

    for table in ("triggers", "firings", "history"):
        add_columns(table, is_step=flag, canvas=word, retry_of=name)
    add_columns("triggers", overlap_scope=word, finish_within=big, on_late=text, on_failure=text, next_run_id=uuid)
    add_columns("triggers", pause_after_failures=number, pause_reason=text, failed_runs=number)
    add_columns("triggers", parent_list=text, is_joined=flag, unmet=number)
    add_columns("firings", next_step=number, progress=text, on_death=text, reuses_id=flag)
    add_columns("history", run_at=big, cause_id=name, failure=text, retried_as=name, was_resent=flag, token=uuid)
    add_columns("batches", run_id=name, canvas=word, depth=number, has_parked=flag)
    add_columns("misfires", held_by=text)
    add_columns("nodes", delegated=text)
    of_trigger = dict(task=name, trigger_id=uuid, grp=types.string(150), name=name, open_for=uuid)
    of_end = dict(outcome=word, finished_at=big, late_at=big, on_late=text, on_failure=text)
    add_table("runs", dict(id=name), dict(scheduled_at=big, endings=number, late=flag), of_trigger | of_end)
    add_table("reviews", dict(id=uuid), dict(run_id=name), {})
    of_parent = dict(outcome=word, record_id=name, run_id=name, about=text)
    add_table("joins", dict(id=uuid), dict(child_id=uuid, place=number, parent_id=name, stored_at=big), of_parent)
    add_index("batches", "run_id")
    add_index("history", "run_at", "id", where="run_at")
    add_index("history", "grp", "name", "run_at", where="run_at")
    add_index("runs", "scheduled_at", "id")
    add_index("runs", "name", "grp", "scheduled_at")
    for column in ("open_for", "finished_at", "late_at"):
        add_index("runs", column, where=column)
    for column in ("child_id", "parent_id", "stored_at", "record_id", "run_id"):
        add_index("joins", column)
    runs_of_0002.work_out(prefix)

    key = types.string(320)
    add_columns("triggers", limits=text, limits_at=big, turn_for=key, wait_for=name, timeout=big, heard=flag)
    add_columns("firings", exclusive_id=key, limits=text, limits_at=big, turn=big, holds=number, line=digest)
    add_columns("links", limits=text)
    numbers = dict(concurrent=number, spacing=big, rate=text, stated_at=big, sent_at=big, started_at=big, due_at=big)
    holder = dict(firing_id=name, trigger_id=uuid)
    add_table("limits", dict(id=key), dict(name=name, taken=number, has_line=flag), numbers | holder)
    first_in_line = dict(turn=big, scheduled_at=big, firing_id=name)
    add_table("waiting_lines", dict(id=digest), dict(limits=text, waits_for=key) | first_in_line, {})
    add_table("uniques", dict(id=digest), dict(until_finish=flag), dict(job_id=uuid, earlier_id=uuid))
    add_table("events", dict(id=name), dict(stored_at=big), dict(payload=text))
    add_index("triggers", "turn_for", "turn_at", "id", where="turn_for")
    add_index("triggers", "wait_for", where="wait_for")
    add_index("firings", "holds", where="holds")
    add_index("firings", "line", "turn", "scheduled_at", "id", where="line")
    add_index("limits", "due_at", where="due_at")
    add_index("waiting_lines", "waits_for", *first_in_line)
    add_index("events", "stored_at")
    _move_exclusive_names(prefix)
    op.execute(f"UPDATE {prefix}triggers SET due_at = end_at WHERE stage = 'held' AND is_job")

    add_columns("triggers", stands_for=name, stands_at=big, turn_with=uuid, has_retries=flag)
    add_columns("firings", backfill=flag)
    add_columns("runs", backfill=flag)
    add_columns("misfires", ran_late=big, backfilled=big)
    of_node = dict(died_at=big, name=name, kind=word, app=name, queues=text, took=text)
    add_table("dead_nodes", dict(id=uuid), of_node, dict(seen_at=big))
    of_change = dict(recorded_at=big, who=name, via=word, action=word, subject=text, detail=text, changes=number)
    add_table("audit", dict(id=uuid), of_change, {})
    add_index("triggers", "turn_with", where="turn_with")
    add_index("audit", "recorded_at", "id")
    missed = f"{prefix}misfires"
    op.execute(
        f"UPDATE {missed} SET ran_late = (SELECT COUNT(DISTINCT h.scheduled_at) FROM {prefix}history h "
        f"WHERE h.name = {missed}.name AND h.grp = {missed}.grp AND h.outcome <> 'cancelled' "
        f"AND h.scheduled_at BETWEEN {missed}.scheduled_at AND {missed}.last_slot_at) WHERE reason = 'missed'"
    )

    add_table("row_runs", dict(id=uuid), dict(app=name, name=name, trigger_id=uuid, ran_at=big), {})
    add_index("row_runs", "name")

    op.execute(f"DELETE FROM {prefix}meta WHERE id = 'oldest_release'")
    op.execute(f"INSERT INTO {prefix}meta (id, value) VALUES ('oldest_release', '0.2')")
