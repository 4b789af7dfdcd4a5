"""Keeping the triggers of django-celery-beat's rows in step with them, and their runs until those are written back."""

import json
from collections.abc import Collection, Sequence

from beatstore.commands import declarations, deploying
from beatstore.commands.declarations import ROWS
from beatstore.db.transaction import Tx, chunks
from beatstore.model import Key
from beatstore.model.cluster_rows import IS_LIVE, DeclarationRow, RowRunRow
from beatstore.model.states import EntryKind


def digests(tx: Tx, app: str) -> dict[str, str]:
    """The digest of each row that is stored, by its name."""
    return dict(
        tx.rows("SELECT name, digest FROM {declarations} WHERE app = :app AND source = :rows", app=app, rows=ROWS)
    )


def stored(tx: Tx, app: str, names: Collection[str], lock: str = "") -> dict[str, DeclarationRow]:
    found = tx.find(DeclarationRow, "id", (declarations.id_of(Key(name)) for name in names), lock)
    return {row.name: row for row in found if (row.app, row.source) == (app, ROWS)}


def behind(tx: Tx, app: str) -> set[str]:
    """The names of the rows whose next slot has come."""
    query = "SELECT name FROM {triggers} WHERE due_at <= {now} AND app = :app AND entry = :row"
    return set(tx.column(query, app=app, row=EntryKind.ROW))


def names_that_ran(tx: Tx, app: str, limit: int) -> list[str]:
    return tx.column(f"SELECT DISTINCT name FROM {{row_runs}} WHERE app = :app ORDER BY name LIMIT {limit}", app=app)


def runs_of(tx: Tx, app: str, names: Collection[str]) -> list[RowRunRow]:
    """The runs of these rows that have yet to be written back, oldest first."""
    found = (run for run in tx.find(RowRunRow, "name", names) if run.app == app)
    return sorted(found, key=lambda run: (run.ran_at, run.id))


def forget_runs(tx: Tx, runs: Sequence[RowRunRow]) -> None:
    for some in chunks(sorted(run.id for run in runs)):
        tx.execute("DELETE FROM {row_runs} WHERE id IN :ids", ids=some)


def is_followed(tx: Tx) -> bool:
    """Whether a live scheduler follows the rows."""
    live = "SELECT d.triggers FROM {node_declarations} d JOIN {nodes} n ON n.id = d.id "
    return deploying.follows_rows(map(json.loads, tx.column(f"{live}WHERE {IS_LIVE}")))
