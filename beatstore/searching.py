"""Finding triggers by a piece of text, at a cost that does not grow with the store."""

from __future__ import annotations

import re
from typing import NamedTuple

from beatstore import queries
from beatstore.model import Key, State
from beatstore.rows import TriggerRow
from beatstore.transaction import Tx

#: No index finds text in the middle of a name, so only this many triggers are read through.
WINDOW = 10_000
_MOST_GROUPS = 50
_CONTAINS = " OR ".join(
    f"LOWER(t.{column}) LIKE :lower ESCAPE '!' OR t.{column} LIKE :typed ESCAPE '!'"
    for column in ("name", "grp", "task")
)


class Found(NamedTuple):
    rows: list[TriggerRow]
    #: False if, beyond the window, only the start of a name or a whole task name or id could match.
    thorough: bool


def groups(tx: Tx, limit: int = _MOST_GROUPS) -> list[str]:
    """One step through the index for each group, however many triggers it has."""
    found = [""]
    query = "SELECT grp FROM {triggers} WHERE grp > :last ORDER BY grp LIMIT 1"
    while len(found) <= limit and (group := tx.value(query, last=found[-1])) is not None:
        found.append(group)
    return found[1:]


def search(
    tx: Tx, text: str, limit: int, after: Key | None, state: State | None, group: str | None, task: str | None
) -> Found:
    """In the order of their keys."""
    typed = "%" + re.sub(r"([!%_])", r"!\1", text) + "%"
    patterns = {"typed": typed, "lower": typed.lower()}
    given = {"state": state and state.value, "grp": group, "task": task}
    where = " AND ".join(["1 = 1", *(f"{column} = :{column}" for column, value in given.items() if value)])
    edge = tx.rows(
        f"SELECT grp, name FROM {{triggers}} WHERE {where} ORDER BY grp, name LIMIT 1 OFFSET {WINDOW}", **given
    )
    if not edge:
        return Found(queries.triggers(tx, limit, after, state, group, task, f"({_CONTAINS})", **patterns), True)
    inside = "t.name < :edge_name" if group else "(t.grp, t.name) < (:edge_grp, :edge_name)"
    bounds = {"edge_grp": edge[0][0], "edge_name": edge[0][1]}
    rows = queries.triggers(tx, limit, after, state, group, task, f"{inside} AND ({_CONTAINS})", **patterns, **bounds)
    for each in [group] if group else groups(tx):
        starts = "t.name >= :low AND t.name < :high"
        rows += queries.triggers(tx, limit, after, state, each, task, starts, low=text, high=text + "\U0010ffff")
    rows += queries.triggers(tx, limit, after, state, group, task, "t.id = :id", id=text)
    if task in (None, text):
        rows += queries.triggers(tx, limit, after, state, group, text)
    distinct = {(row.grp, row.name): row for row in rows}
    return Found([distinct[key] for key in sorted(distinct)[:limit]], False)
