"""Step 4: one delivery of each attempt claims it, and proves that later with its token."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from beatstore.db.transaction import Tx, chunks
from beatstore.engine import history, outbox
from beatstore.engine.agenda import Agenda
from beatstore.model import Outcome
from beatstore.model.keys import is_drawn_by_a_store, is_random
from beatstore.model.rows import ALL_PAUSED, FiringRow, RecordRow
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


@dataclass
class PlainRun:
    """A run of a linked task that no trigger started."""

    task: str
    message: str | None
    next_message: str | None  # what would run it again, if its worker dies and it may be recovered
    retries: int
    redelivered: bool
    parent_id: str | None
    root_id: str | None
    age: int = 0  # how long ago it started
    app: str | None = None  # of its worker
    is_limited: bool = False
    is_over: bool = False  # the store hears of it from its report, which may come twice
    recoveries: int = 0  # that workers have given it through the broker, while the store was down

    @property
    def attempt(self) -> int:
        return self.retries + self.recoveries + 1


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


def adopt(tx: Tx, id: str, run: PlainRun, by: Claimant) -> FiringRow | bool:
    """Make a plain run a firing. Otherwise say whether the task should run all the same, with no children."""
    firing = tx.get(FiringRow, id, "lock")
    if firing is None:
        return _adopt_new(tx, id, run, by)
    if firing.token == by.token:
        return by.again and firing
    if not firing.tracked:  # beat sent it untracked, and has yet to record that
        firing.tracked = True
    elif firing.trigger_id is None and (run.retries > firing.retries or firing.queued):
        firing.attempt += not firing.queued
    elif firing.trigger_id is None and run.redelivered and not firing.sends and firing.recoveries < MAX_RECOVERIES:
        firing.attempt, firing.recoveries = firing.attempt + 1, firing.recoveries + 1
    else:
        # A redelivery of what the store has sent again is a duplicate, or one too many. Anything else reuses an id.
        return not run.redelivered
    _take(tx, firing, run, by)
    tx.save(firing)
    return firing


def _adopt_new(tx: Tx, id: str, run: PlainRun, by: Claimant) -> FiringRow | bool:
    firing = FiringRow(id, run.task, tx.now - run.age, attempt=run.attempt, recoveries=run.recoveries)
    firing.parent_id, firing.root_id, firing.sender = run.parent_id, run.root_id, run.app
    _take(tx, firing, run, by)
    # Inserted before history is read: a twin that is just finishing holds this key until its record is there.
    tx.add(firing)
    tx.flush()
    record = history.latest(tx, id)
    if record and record.outcome == Outcome.SENT:
        firing.grp, firing.name, firing.scheduled_at = record.grp, record.name, record.scheduled_at or tx.now
        tx.save(firing)
        return firing
    is_new = not (record and _is_repeat(tx, run, record, by.token))
    if not (is_new and _may_have_id(tx, id, run, record)):
        outbox.remove(Agenda(tx), firing)
        return is_new
    if record:
        firing.reuses_id = True
        tx.save(firing)
    return firing


def _may_have_id(tx: Tx, id: str, run: PlainRun, record: RecordRow | None) -> bool:
    """A job's id stays the job's. Once that has ended, a run may borrow it to ask its limits."""
    if is_drawn_by_a_store(id) and tx.rows("SELECT 1 FROM {triggers} WHERE id = :id", id=id):
        return False
    return record is None or record.trigger_id is None or run.is_limited


def _is_repeat(tx: Tx, run: PlainRun, record: RecordRow, token: str) -> bool:
    """Whether a report or a delivery is of a run that history has. A caller that chooses ids may use one again."""
    may_be_a_copy = bool(record.was_resent) or is_random(record.id)
    if run.is_over:
        own = "SELECT 1 FROM {history} WHERE id = :id AND token = :token"
        return may_be_a_copy or bool(tx.rows(own, id=record.id, token=token))
    if record.outcome in (Outcome.LOST, Outcome.CANCELLED):  # an attempt may have sent a retry before it died
        return run.redelivered and run.retries < record.attempts
    return run.redelivered and may_be_a_copy


def _take(tx: Tx, firing: FiringRow, run: PlainRun, by: Claimant) -> None:
    Transition.ADOPT.apply(firing)
    firing.token, firing.node, firing.recover, firing.on_death = by.token, by.node, by.recover, by.on_death
    firing.message, firing.next_message, firing.retries = run.message, run.next_message, run.retries
    firing.started_at, firing.claimed_at = firing.started_at or tx.now - run.age, tx.now
    firing.send_at = firing.copy_of = firing.overdue_at = firing.expires_at = firing.line = None
