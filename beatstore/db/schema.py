"""The tables as they are today. An empty database is built from these; a test holds the migrations to them."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql


class Types:
    """Column types that compare text byte by byte, trailing spaces included, on every database."""

    def __init__(self, dialect: sa.Dialect) -> None:
        self.mysql = dialect.name in ("mysql", "mariadb")
        self.collation = "C" if dialect.name == "postgresql" else None
        self.options: dict[str, Any] = {}
        if self.mysql:
            collation = "utf8mb4_nopad_bin" if getattr(dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
            options = {"engine": "InnoDB", "charset": "utf8mb4", "collate": collation}
            self.options = {f"{dialect.name}_{option}": value for option, value in options.items()}

    def string(self, length: int) -> sa.String:
        return sa.String(length, collation=self.collation)

    def text(self) -> sa.Text | mysql.LONGTEXT:
        return mysql.LONGTEXT() if self.mysql else sa.Text()

    def serial(self) -> sa.BigInteger:
        return sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def sparse(column: str) -> dict[str, Any]:
    """Index options that leave out rows where the column is null, on databases that can."""
    present = sa.text(f"{column} IS NOT NULL")
    return {"postgresql_where": present, "sqlite_where": present}


def metadata(prefix: str, dialect: sa.Dialect) -> sa.MetaData:
    """An index is named after its table and first column, which is how MySQL's index hints find it."""
    meta, types = sa.MetaData(), Types(dialect)
    uuid, word, group, name = (types.string(length) for length in (36, 16, 150, 255))
    digest, key, text = types.string(64), types.string(320), types.text()
    big, number, flag = sa.BigInteger(), sa.Integer(), sa.Boolean()

    def table(title: str, key: dict[str, Any], required: dict[str, Any], optional: dict[str, Any]) -> sa.Table:
        return sa.Table(
            prefix + title,
            meta,
            *(sa.Column(column, kind, primary_key=True) for column, kind in key.items()),
            *(sa.Column(column, kind, nullable=False) for column, kind in required.items()),
            *(sa.Column(column, kind) for column, kind in optional.items()),
            **types.options,
        )

    def index(of: sa.Table, *columns: str, **options: Any) -> None:
        sa.Index(f"{of.name}_{columns[0]}", *(of.c[column] for column in columns), **options)

    # fmt: off
    triggers = table(
        "triggers",
        dict(id=uuid),
        dict(
            grp=group, name=name, task=name, message=text, description=text, delay=big, jitter=big,
            priority=number, overlap=word, misfire=word, recover=flag, payload=text, keep_payload=flag,
            pass_result=flag, released_on=number, is_job=flag, tracked=flag, entry=number, stage=word,
            paused=number, is_parent=flag, created_at=big, state=word,
        ),
        dict(
            schedule=text, live_schedule=text, start_at=big, end_at=big, calendar=name, own_calendar=text,
            deadline=big, exclusive_name=name, parent_kind=word, parent_id=name, parent_grp=group,
            parent_name=name, app=name, batch_id=uuid, batch_index=number, paused_at=big, blocked=word,
            origin=big, slot_at=big, last_slot_at=big, excused_until=big, extra_slots=text, turn_at=big,
            sender=name, released_by=name, root_id=name, inherited=text, reason=text, due_at=big,
            run_id=name, edits=text, canvas=word, overlap_scope=word, finish_within=big, on_late=text,
            on_failure=text, pause_after_failures=number, parent_list=text, is_step=flag, pause_reason=text,
            failed_runs=number, is_joined=flag, unmet=number, next_run_id=uuid, retry_of=name,
            limits=text, limits_at=big, turn_for=key, wait_for=name, timeout=big, heard=flag,
            stands_for=name, stands_at=big, turn_with=uuid, has_retries=flag,
        ),
    )
    index(triggers, "grp", "name", unique=True)
    index(triggers, "state", "grp", "name")
    index(triggers, "task", "grp", "name")
    index(triggers, "exclusive_name", "turn_at", "id", **sparse("exclusive_name"))
    index(triggers, "turn_for", "turn_at", "id", **sparse("turn_for"))
    index(triggers, "run_id", "stage", **sparse("run_id"))
    index(triggers, "batch_id", "batch_index", **sparse("batch_id"))
    for column in ("due_at", "parent_id", "calendar", "wait_for", "turn_with"):
        index(triggers, column, **sparse(column))

    firings = table(
        "firings",
        dict(id=name),
        dict(
            task=name, scheduled_at=big, payload=text, recover=flag, keep_result=flag, tracked=flag,
            alone=flag, entry=number, state=word, attempt=number, retries=number, recoveries=number, refusals=number,
            resends=number, sends=number, queue_priority=number, cancel=number,
        ),
        dict(
            trigger_id=uuid, grp=group, name=name, message=text, next_message=text, inherited=text,
            parent_id=name, root_id=name, batch_id=uuid, batch_index=number, exclusive_name=name, app=name,
            send_at=big, sent_at=big, overdue_at=big, expires_at=big, queue=name, token=uuid, node=uuid,
            started_at=big, claimed_at=big, reason=text, sender=name, run_id=name, leases=number,
            is_step=flag, canvas=word, next_step=number, progress=text, retry_of=name, copy_of=big,
            exclusive_id=key, limits=text, limits_at=big, turn=big, holds=number, line=digest, backfill=flag,
            on_death=text, reuses_id=flag,
        ),
    )
    for column in ("trigger_id", "send_at", "expires_at", "node", "run_id", "holds"):
        index(firings, column, **sparse(column))
    index(firings, "line", "turn", "scheduled_at", "id", **sparse("line"))
    index(firings, "queue", "queue_priority", "overdue_at", **sparse("overdue_at"))

    history = table(
        "history",
        dict(seq=types.serial()),
        dict(id=name, task=name, outcome=word, finished_at=big, attempts=number, payload=text),
        dict(
            trigger_id=uuid, grp=group, name=name, reason=text, scheduled_at=big, started_at=big,
            parent_id=name, root_id=name, batch_id=uuid, batch_index=number, message=text, result=text,
            payload_error=text, result_error=text, definition=text, sender=name, run_id=name,
            is_step=flag, canvas=word, run_at=big, cause_id=name, failure=text, retry_of=name, retried_as=name,
            was_resent=flag, token=uuid,
        ),
    )
    index(history, "id")
    index(history, "name", "grp", "seq")
    index(history, "task", "seq")
    index(history, "outcome", "seq")
    index(history, "batch_id", "batch_index", **sparse("batch_id"))
    index(history, "parent_id", **sparse("parent_id"))
    index(history, "run_id", "outcome", **sparse("run_id"))
    index(history, "run_at", "id", **sparse("run_at"))
    index(history, "grp", "name", "run_at", **sparse("run_at"))

    runs = table(
        "runs",
        dict(id=name),
        dict(scheduled_at=big, endings=number, late=flag),
        dict(
            task=name, trigger_id=uuid, grp=group, name=name, open_for=uuid, outcome=word, finished_at=big,
            late_at=big, on_late=text, on_failure=text, backfill=flag,
        ),
    )
    index(runs, "scheduled_at", "id")
    index(runs, "name", "grp", "scheduled_at")
    for column in ("open_for", "finished_at", "late_at"):
        index(runs, column, **sparse(column))
    table("reviews", dict(id=uuid), dict(run_id=name), {})
    notices = table(
        "notices",
        dict(id=uuid),
        dict(record_id=name, stored_at=big, due_at=big),
        dict(app=name, sender=name, own_state=flag, result=text, result_missed=flag),
    )
    index(notices, "due_at")
    table("missed_results", dict(id=name, place=number), dict(piece=text, stored_at=big), {})

    joins = table(
        "joins",
        dict(id=uuid),
        dict(child_id=uuid, place=number, parent_id=name, stored_at=big),
        dict(outcome=word, record_id=name, run_id=name, about=text),
    )
    for column in ("child_id", "parent_id", "stored_at", "record_id", "run_id"):
        index(joins, column)

    shared = table("shared", dict(id=digest), dict(run_id=name, value=text, stored_at=big), {})
    index(shared, "stored_at")

    misfires = table(
        "misfires",
        dict(seq=types.serial()),
        dict(
            id=uuid, grp=group, name=name, task=name, reason=word, scheduled_at=big, last_slot_at=big,
            slots=big, recorded_at=big,
        ),
        dict(held_by=text, ran_late=big, backfilled=big),
    )
    index(misfires, "name", "grp", "seq")

    batches = table(
        "batches",
        dict(id=uuid),
        dict(total=number, succeeded=number, failed=number, stored_at=big),
        dict(name=name, finished_at=big, run_id=name, canvas=word, depth=number, has_parked=flag),
    )
    index(batches, "run_id")
    index(batches, "finished_at", "id")

    links = table(
        "links",
        dict(id=digest),
        dict(
            parent=name, child=name, released_on=number, message=text, pass_result=flag, delay=big,
            stored_at=big,
        ),
        dict(
            trigger_grp=group, trigger_name=name, exclusive_name=name, app=name, module=text, broadcast=flag,
            limits=text,
        ),
    )
    index(links, "parent")

    declarations = table(
        "declarations", dict(id=digest), dict(grp=group, name=name, digest=digest, trigger_id=uuid, source=text),
        dict(app=name),
    )
    index(declarations, "app")
    index(table("row_runs", dict(id=uuid), dict(app=name, name=name, trigger_id=uuid, ran_at=big), {}), "name")

    table(
        "nodes",
        dict(id=uuid),
        dict(
            kind=word, name=name, app=name, lost_after=big, started_at=big, seen_at=big, unbroken_since=big,
            tasks=text, queues=text,
        ),
        dict(has_scheduler=flag, delegated=text),
    )
    table(
        "dead_nodes", dict(id=uuid), dict(died_at=big, name=name, kind=word, app=name, queues=text, took=text),
        dict(seen_at=big),
    )
    audit = table(
        "audit", dict(id=uuid),
        dict(recorded_at=big, who=name, via=word, action=word, subject=text, detail=text, changes=number), {},
    )
    index(audit, "recorded_at", "id")
    table("node_declarations", dict(id=uuid), dict(triggers=text, links=text), {})

    limits = table(
        "limits",
        dict(id=key),
        dict(name=name, taken=number, has_line=flag),
        dict(
            concurrent=number, spacing=big, rate=text, stated_at=big, sent_at=big, started_at=big, due_at=big,
            firing_id=name, trigger_id=uuid,
        ),
    )
    index(limits, "due_at", **sparse("due_at"))
    lines = table(
        "waiting_lines", dict(id=digest),
        dict(limits=text, waits_for=key, turn=big, scheduled_at=big, firing_id=name), {},
    )
    index(lines, "waits_for", "turn", "scheduled_at", "firing_id")
    table("uniques", dict(id=digest), dict(until_finish=flag), dict(job_id=uuid, earlier_id=uuid))
    index(table("events", dict(id=name), dict(stored_at=big), dict(payload=text)), "stored_at")

    table(
        "lanes", dict(app=name, queue=name, priority=number), dict(reached_at=big),
        dict(moved_at=big, probed_at=big, probes=number, passed=big),
    )
    table("sightings", dict(app=name, queue=name), dict(worker=name), dict(gone_at=big))
    table("calendars", dict(id=name), dict(definition=text), {})
    table("paused_groups", dict(grp=group), {}, {})
    table("meta", dict(id=digest), dict(value=name), {})
    # fmt: on
    return meta


def statements(prefix: str, backend: str) -> Iterator[str]:
    """What builds the tables and their indexes."""
    dialect = sa.URL.create(backend).get_dialect()()
    for table in metadata(prefix, dialect).tables.values():
        yield str(sa.schema.CreateTable(table, if_not_exists=True).compile(dialect=dialect))
        for index in table.indexes:
            yield str(sa.schema.CreateIndex(index, if_not_exists=not Types(dialect).mysql).compile(dialect=dialect))
