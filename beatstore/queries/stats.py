"""Read-only questions about the store as a whole: its nodes, its counts and what is overdue."""

from typing import Any, NamedTuple

from beatstore.db.transaction import Tx
from beatstore.engine import ownership, polling
from beatstore.model import State
from beatstore.model.cluster_rows import IS_LIVE, DeadNodeRow, NodeRow, Sighting
from beatstore.model.rows import FiringRow, LinkRow, RunRow, TriggerRow
from beatstore.model.states import NodeKind, Paused
from beatstore.queries import listings


class Backlog(NamedTuple):
    """What should have left the store by now."""

    size: int
    age: int  # of the oldest


def nodes(tx: Tx) -> list[NodeRow]:
    return tx.select(NodeRow, "ORDER BY t.kind, t.name")


def dead_nodes(tx: Tx) -> list[DeadNodeRow]:
    """The nodes that have been declared dead, newest first."""
    return tx.select(DeadNodeRow, "ORDER BY t.died_at DESC LIMIT 100")


def pause_of_all(tx: Tx) -> tuple[int, str] | None:
    """Since when everything has been paused, and why."""
    found = dict(map(tuple, tx.rows("SELECT id, value FROM {meta} WHERE id IN ('paused_at', 'pause_reason')")))
    return (int(found["paused_at"]), found.get("pause_reason", "")) if "paused_at" in found else None


def late_runs(tx: Tx, since: int, limit: int) -> list[RunRow]:
    """The late runs that are still open, or that ended since then and have not been retried."""
    rest = "WHERE t.late AND %s ORDER BY t.scheduled_at DESC LIMIT " + str(limit)
    ended = tx.select(RunRow, rest % "t.finished_at >= :since AND t.endings = 1", since=since)
    return (tx.select(RunRow, rest % "t.open_for IS NOT NULL AND t.endings = 0") + ended)[:limit]


def is_live(node: NodeRow, now: int) -> bool:
    return node.seen_at + node.lost_after >= now


def live_nodes(tx: Tx, kind: NodeKind) -> list[NodeRow]:
    return [node for node in tx.select(NodeRow, "WHERE t.kind = :kind", kind=kind) if is_live(node, tx.now)]


def live_counts(tx: Tx) -> dict[str, int]:
    """How many nodes of each kind are alive."""
    return dict(map(tuple, tx.rows(f"SELECT kind, COUNT(*) FROM {{nodes}} WHERE {IS_LIVE} GROUP BY kind")))


def links(tx: Tx) -> list[LinkRow]:
    return tx.select(LinkRow, "ORDER BY t.parent, t.child, t.id")


def paused_groups(tx: Tx) -> list[str]:
    return tx.column("SELECT grp FROM {paused_groups} ORDER BY grp")


def state_counts(tx: Tx, most: int | None = None, group: str | None = None) -> dict[State, int]:
    """Triggers by the state that listings show. With `most`, counting stops there."""
    which = "t.state = :state" + " AND t.grp = :grp" * (group is not None)
    limit = "" if most is None else f"ORDER BY t.grp, t.name LIMIT {most}"
    query = f"SELECT COUNT(*) FROM (SELECT 1 AS one FROM {{triggers}} t WHERE {which} {limit}) s"
    counts = {state: int(tx.value(query, state=state, grp=group)) for state in State}
    values: dict[str, Any] = {"grp": group}
    for state, condition in listings.shown_as_blocked(tx, values):
        some = f"SELECT 1 AS one FROM {{triggers}} t WHERE {which} AND {condition}"
        in_line = tx.value(f"SELECT COUNT(*) FROM ({some} {f'LIMIT {most}' * bool(most)}) s", state=state, **values)
        counts[State.BLOCKED] += in_line
        if counts[state] != most:
            counts[state] = max(0, counts[state] - in_line)
    return counts


def _backlog(tx: Tx, table: str, column: str, most: int) -> Backlog:
    query = f"SELECT {column} FROM {{{table}}} WHERE {column} <= :moment ORDER BY {column} LIMIT {most}"
    times = tx.column(query, moment=tx.now)
    return Backlog(len(times), tx.now - times[0] if times else 0)


def overdue(tx: Tx, most: int = 1) -> Backlog:
    """Triggers that are due and have not been fired."""
    return _backlog(tx, "triggers", "due_at", most)


def unsent(tx: Tx, most: int = 1) -> Backlog:
    """Firings that are due and that no node is sending."""
    return _backlog(tx, "firings", "send_at", most)


def untold(tx: Tx, app: str, most: int = 1) -> Backlog:
    """What the app's result backend has yet to be told."""
    query = f"SELECT t.stored_at FROM {{notices}} t WHERE {ownership.OURS} ORDER BY t.id LIMIT {most}"
    times = tx.column(query, app=app)
    return Backlog(len(times), tx.now - min(times, default=tx.now))


def soonest(tx: Tx, limit: int) -> list[TriggerRow]:
    return tx.select(TriggerRow, f"WHERE t.due_at IS NOT NULL ORDER BY t.due_at LIMIT {limit}")


def one_per_task(tx: Tx, limit: int) -> list[TriggerRow]:
    """One trigger of each task. It takes one step through the index for each, however many triggers that has."""
    found: list[TriggerRow] = []
    rest = "WHERE t.task > :last ORDER BY t.task LIMIT 1"
    while len(found) < limit and (rows := tx.select(TriggerRow, rest, last=found[-1].task if found else "")):
        found += rows
    return found


def waiting_messages(tx: Tx, most: int) -> list[tuple[str | None, str]]:
    """The queues and tasks of firings that are with the broker."""
    return [
        (queue, task)
        for queue, task in tx.rows(
            "SELECT DISTINCT queue, task FROM (SELECT queue, task FROM {firings} "
            f"WHERE overdue_at IS NOT NULL ORDER BY queue, queue_priority, overdue_at LIMIT {most}) s"
        )
    ]


def paused_by_failures(tx: Tx, limit: int) -> list[TriggerRow]:
    return listings.triggers(tx, limit, state=State.PAUSED, also=f"t.paused = {Paused.BY_FAILURES}")


def awaiting_continuations(tx: Tx, limit: int) -> list[TriggerRow]:
    """The triggers that await a parent or an event, other than the steps of canvases."""
    return listings.triggers(tx, limit, state=State.AWAITING, also="t.is_step IS NULL")


def due_one_offs(tx: Tx, app: str, limit: int) -> polling.Due:
    """What a poll would find, without the triggers that have a schedule."""
    return polling.due(tx, app, 0, limit, also="AND schedule IS NULL AND live_schedule IS NULL")


def silent_delegations(tx: Tx, resend_after: int, limit: int) -> list[str]:
    """The ids of delegated firings of whose steps no worker has held one for a long while."""
    query = "SELECT id FROM {firings} WHERE state = 'delegated' AND claimed_at < :since ORDER BY claimed_at"
    return tx.column(f"{query} LIMIT {limit}", since=tx.now - 2 * resend_after)


def queues_used(tx: Tx) -> set[str]:
    """The queues on which a worker that reports has had a firing."""
    return set(tx.column("SELECT queue FROM {lanes}"))


def may_have_taken(tx: Tx, sent: FiringRow) -> str | None:
    """The name of a worker that does not report, if one was on the firing's queue since its first message was sent."""
    found = tx.rows("SELECT worker, gone_at FROM {sightings} WHERE queue = :queue", queue=sent.queue or "")
    seen = (Sighting(*row) for row in found)
    return next((each.worker for each in seen if each.may_have_taken(sent.first_sent_at or 0)), None)
