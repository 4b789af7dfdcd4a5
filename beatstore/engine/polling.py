"""Step 1: a scheduler asks what is due, and locks it to fire it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from beatstore.db.transaction import Tx
from beatstore.engine import outbox, runs
from beatstore.engine.ownership import OURS
from beatstore.engine.settlement import Settlement
from beatstore.model import limits
from beatstore.model.rows import ALL_PAUSED, TriggerRow
from beatstore.model.states import Stage


class Due(NamedTuple):
    triggers: list[str]
    firings: list[str]  # and the keys of limits that may let firings go
    wait: int  # until the next of either falls due, or the end of the look-ahead


def due(tx: Tx, app: str, ahead: int, limit: int, triggers: bool = True, also: str = "") -> Due:
    """The ids of the app's due triggers and unsent firings, most urgent first. It takes no locks.

    `also` is a further condition on the triggers.
    """
    horizon = tx.dialect.once("{now} + :ahead")
    # Just after a burst, MariaDB would rather read a whole table than its index.
    by_send_at, by_due_at = tx.dialect.using("{firings}_send_at"), tx.dialect.using("{triggers}_due_at")
    query = (
        f"SELECT * FROM (SELECT 1 AS kind, id, send_at - {{now}} AS wait FROM {{firings}} t {by_send_at} "
        f"WHERE send_at <= {horizon} AND {OURS} ORDER BY send_at LIMIT {limit}) f "
        f"UNION ALL SELECT * FROM (SELECT 1 AS kind, id, due_at - {{now}} AS wait FROM {{limits}} "
        f"WHERE due_at <= {horizon} ORDER BY due_at LIMIT {limit}) l"
    )
    if triggers:
        query += (
            f" UNION ALL SELECT * FROM (SELECT 0 AS kind, id, due_at - {{now}} AS wait FROM {{triggers}} t {by_due_at} "
            f"WHERE due_at <= {horizon} AND {OURS} {also} ORDER BY priority DESC, due_at, id LIMIT {limit}) t"
        )
    found: tuple[list[str], list[str]] = ([], [])
    soonest = ahead
    for kind, id, wait in tx.rows(f"SELECT * FROM ({query}) d WHERE NOT EXISTS ({ALL_PAUSED})", app=app, ahead=ahead):
        if wait <= 0:
            found[kind].append(id)
        else:
            soonest = min(soonest, wait)
    return Due(*found, soonest)


def next_due(tx: Tx, triggers: bool) -> int | None:
    """The first instant after now at which there is something to fire, to send or to call late."""
    times = [tx.value("SELECT MIN(send_at) FROM {firings} WHERE send_at > :moment", moment=tx.now)]
    times.append(tx.value("SELECT MIN(late_at) FROM {runs} WHERE late_at > :moment", moment=tx.now))
    times.append(tx.value("SELECT MIN(due_at) FROM {limits} WHERE due_at > :moment", moment=tx.now))
    if triggers:
        times.append(tx.value("SELECT MIN(due_at) FROM {triggers} WHERE due_at > :moment", moment=tx.now))
    return min((time for time in times if time is not None), default=None)


def fire_due(tx: Tx, ids: Sequence[str], accepts: Callable[[TriggerRow], bool]) -> list[str]:
    """Fire these triggers, unless another scheduler has them locked. Returns the ids that `accepts` refused."""
    foreign = []
    with Settlement(tx) as settlement:
        for trigger in tx.find(TriggerRow, "id", ids, "lock_free"):
            if not accepts(trigger):
                foreign.append(trigger.id)
            elif trigger.due_at is not None and trigger.due_at <= tx.now:
                settlement.wake(trigger)
    return foreign


def send_due(tx: Tx, ids: Sequence[str]) -> list[str]:
    """Take firings from the outbox. Returns those that this process cannot send."""
    with Settlement(tx) as settlement:
        settlement.limits_due = {id for id in ids if id.startswith(limits.PREFIX)}
        return outbox.take(settlement, ids)


def see_to_runs(tx: Tx, ids: Sequence[str]) -> None:
    with Settlement(tx) as settlement:
        runs.see_to(settlement, ids)


def last_live_slot(trigger: TriggerRow) -> int:
    """The last run to tell a live schedule of."""
    return trigger.origin or trigger.created_at


def fire_live(tx: Tx, seen: TriggerRow, asked_at: int) -> None:
    """Fire a trigger whose live schedule says that it is due, unless it has moved since it was `seen`.

    Such a schedule goes by its host's clock, and would be due again if told of a last run before `asked_at`.
    """
    trigger = tx.get(TriggerRow, seen.id, "lock")
    if trigger is None or trigger.stage != Stage.ACTIVE or trigger.is_paused or trigger.slot_at is not None:
        return
    if trigger.live_schedule is not None and last_live_slot(trigger) == last_live_slot(seen):
        trigger.slot_at, trigger.origin = tx.now, max(tx.now, asked_at)
        with Settlement(tx) as settlement:
            settlement.wake(trigger)
