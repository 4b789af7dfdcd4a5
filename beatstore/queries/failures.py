"""Tasks that did not succeed, and that nobody has retried."""

from typing import Any, NamedTuple

from beatstore.db.transaction import Tx
from beatstore.model import Key, Outcome
from beatstore.model.errors import InvalidTrigger
from beatstore.queries.listings import where

_UNMENDED = "t.retried_as IS NULL AND t.canvas IS NULL"


class Match(NamedTuple):
    """A trigger's steps are those of its runs."""

    outcome: Outcome
    task: str | None
    trigger: Key | str | None
    group: str | None
    since: int | None
    until: int | None


def outcomes_of(asked: Outcome) -> tuple[Outcome, ...]:
    if asked not in (Outcome.FAILED, Outcome.LOST, Outcome.CANCELLED, Outcome.VETOED):
        raise InvalidTrigger(f"What failed, was lost, cancelled or vetoed can all be retried, and not what is {asked}.")
    return (Outcome.FAILED, Outcome.LOST) if asked == Outcome.FAILED else (asked,)


def matching(tx: Tx, match: Match, outcome: Outcome, after: int, last: int, limit: int) -> list[tuple[int, str]]:
    """The positions in history and the ids of those that can be retried, oldest first."""
    conditions = ["t.seq > :after AND t.seq <= :last", _UNMENDED, "t.message IS NOT NULL"]
    conditions += ["t.finished_at >= :since"] * (match.since is not None)
    conditions += ["t.finished_at <= :until"] * (match.until is not None)
    given: dict[str, Any] = {"after": after, "last": last, "since": match.since, "until": match.until}
    if isinstance(key := match.trigger, Key):
        of_its_runs = "EXISTS (SELECT 1 FROM {runs} r WHERE r.id = t.run_id AND r.name = :name AND r.grp = :grp)"
        conditions.append(f"(t.name = :name AND t.grp = :grp OR {of_its_runs})")
        given |= {"name": key.name, "grp": key.group}
    elif key is not None:
        conditions.append(":id IN (t.id, t.run_id)")
        given["id"] = key
    clause, equal = where(conditions, outcome=outcome, task=match.task, grp=match.group)
    query = f"SELECT t.seq, t.id FROM {{history}} t {clause} ORDER BY t.seq LIMIT {limit}"
    return list(map(tuple, tx.rows(query, **given, **equal)))


def newest(tx: Tx, most: int) -> list[tuple[str, str, str | None, int]]:
    """The id, task, reason and end of those among the last `most` failures, and losses, that are not retried."""
    condition, order = tx.dialect.newest_with("outcome", "outcome")
    columns = "id, task, reason, finished_at, retried_as, canvas"
    last = f"SELECT {columns} FROM {{history}} t WHERE {condition} ORDER BY {order}"
    query = f"SELECT id, task, SUBSTR(reason, 1, 200), finished_at FROM ({last} LIMIT {most}) t WHERE {_UNMENDED}"
    found = [tuple(row) for outcome in (Outcome.FAILED, Outcome.LOST) for row in tx.rows(query, outcome=outcome)]
    return sorted(found, key=lambda row: -row[3])
