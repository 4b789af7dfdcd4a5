"""Step 4: one delivery of each attempt claims it, and proves that later with its token."""

from collections.abc import Collection
from typing import NamedTuple

from beatstore.db.transaction import Tx, chunks
from beatstore.model.rows import ALL_PAUSED, FiringRow
from beatstore.model.states import Cancel
from beatstore.model.transitions import Transition

MAX_RECOVERIES = 3
_COLUMNS = (
    "task, scheduled_at, trigger_id, grp, name, payload, inherited, parent_id, root_id, run_id, retry_of, batch_id, "
    "recover, keep_result, alone, state, attempt, started_at, cancel, reason, limits, holds"
)
_CLAIMED = _COLUMNS.split(", ")
_CLAIM = (
    f"UPDATE {{firings}} SET {Transition.CLAIM.sql_change}, attempt = :attempt, token = :token, node = :node, "
    "started_at = COALESCE(started_at, {now}), claimed_at = {now}, on_death = :on_death, "
    # The store may have no message to send again for a plain run, whatever the task that replaced it allows.
    "recover = (recover OR :recover AND (trigger_id IS NOT NULL OR next_message IS NOT NULL)), "
    "send_at = NULL, copy_of = NULL, overdue_at = NULL, expires_at = NULL "
    f"WHERE id = :id AND (attempt = :attempt AND "
    f"({Transition.CLAIM.sql_condition} AND NOT EXISTS ({ALL_PAUSED}) OR token = :token AND :again) "
    f"OR attempt = :follows AND {Transition.CLAIM_NEXT.sql_condition})"
)


class Claimant(NamedTuple):
    """Who claims an attempt, and whether its task asks to be run again if it dies."""

    token: str
    node: str
    recover: bool
    #: Whether a claim that has its token is its own: from a try whose connection broke, or made for it by its worker.
    #: Otherwise it may be a dead process's, whose delivery Celery's pool has given to this one.
    again: bool = False
    on_death: str | None = None


def claim(tx: Tx, id: str, attempt: int, by: Claimant, follows: bool = False) -> FiringRow | None:
    """Claim an attempt in one statement. Returns what its worker needs of the firing, or None if it is taken.

    An attempt that `follows` was sent by the one before, which may not have ended yet.
    """
    given = {"id": id, "attempt": attempt, "follows": attempt - 1 if follows else 0, **by._asdict()}
    if tx.dialect.returning:
        found = tx.rows(f"{_CLAIM} RETURNING {_COLUMNS}", **given)
    elif tx.execute(_CLAIM, **given) or by.again:  # which may have changed nothing
        found = tx.rows(f"SELECT {_COLUMNS} FROM {{firings}} WHERE id = :id AND token = :token", **given)
    else:
        return None
    return FiringRow(id, **dict(zip(_CLAIMED, found[0], strict=True))) if found else None


def undo(firing: FiringRow, expires_at: int | None) -> None:
    """For a claim that led to no start. It cleared the time at which the message expires, which the worker knows."""
    firing.started_at = None if firing.started_at == firing.claimed_at else firing.started_at
    firing.expires_at = expires_at


def is_wanted(tx: Tx, id: str, attempt: int) -> bool:
    """Whether a delivery of this attempt could still be claimed."""
    query = f"SELECT 1 FROM {{firings}} WHERE id = :id AND attempt = :attempt AND {Transition.CLAIM.sql_condition}"
    return bool(tx.rows(query, id=id, attempt=attempt))


def unclaimed(tx: Tx, ids: Collection[str]) -> dict[str, int]:
    """Of these firings, those that wait for a claim, each with the number of its attempt."""
    query = f"SELECT id, attempt FROM {{firings}} WHERE id IN :ids AND {Transition.CLAIM.sql_condition}"
    return {id: attempt for some in chunks(sorted(ids)) for id, attempt in tx.rows(query, ids=some)}


def holding(tx: Tx, tokens: Collection[str]) -> set[str]:
    """Those of the tokens that hold a claim."""
    return set(tx.column("SELECT token FROM {firings} WHERE node IS NOT NULL")) & set(tokens)


def note_progress(tx: Tx, id: str, token: str, progress: str) -> None:
    tx.execute("UPDATE {firings} SET progress = :it WHERE id = :id AND token = :token", it=progress, id=id, token=token)


def asked_to_stop(tx: Tx, id: str, token: str) -> str | None:
    """Why the holder of this token should stop, if it should."""
    found = tx.rows("SELECT cancel, reason FROM {firings} WHERE id = :id AND token = :token", id=id, token=token)
    if not found:
        return "Its worker was declared dead, and the firing is no longer its own."
    return str(found[0][1]) if found[0][0] >= Cancel.STOP else None
