"""Sending a firing again when the broker has lost its message, at a cost for each lane and not for each firing.

A lane is a queue and a priority on one app's broker, so its messages reach workers in order. Those that were sent
before one which has arrived, or before the queue was seen empty, have left the broker: if no worker has them, they are
lost. Where a lane stands still, its oldest firing is sent again as a probe, whose arrival is the evidence.
"""

import json
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from beatstore.db.transaction import Tx, chunks
from beatstore.engine import lookup, outbox
from beatstore.engine.ownership import OURS
from beatstore.engine.settlement import Settlement
from beatstore.maintenance import sightings
from beatstore.model.events import EventKind
from beatstore.model.rows import FiringRow
from beatstore.model.states import FiringState

_MOST_PREFETCHED = 2000  # any beyond these wait for their usual turn
_IN_LANE = "app = :app AND queue = :queue AND priority = :priority"

#: Says whether a firing would reach a worker that reports, if it were sent now.
Served = Callable[[FiringRow], bool]


class Lane(NamedTuple):
    """A lane that has sent firings, with the first of them to be overdue."""

    queue: str
    priority: int
    app: str
    first_id: str
    sent_at: int
    overdue_at: int
    reached_at: int = 0  # when the newest message that has reached a worker left the outbox
    moved_at: int | None = None  # when it arrived
    probed_at: int | None = None
    probes: int | None = None
    passed: int | None = None  # how many tasks its queue's workers have started since the last probe

    def needs_probe(self, now: int, resend_after: int, depth: int | None) -> bool:
        """A backlog that moves needs none, and one that stands still gets ever fewer.

        The wait does not grow if more tasks have passed than the queue holds, since the last probe is then likely lost.
        """
        if self.overdue_at > now or (self.moved_at or 0) + resend_after > now:
            return False
        doublings = 0 if depth is not None and (self.passed or 0) > depth else min(self.unanswered, 6)
        return self.probed_at is None or self.probed_at + (resend_after << doublings) <= now

    @property
    def unanswered(self) -> int:
        """How many probes have been sent since the last that arrived."""
        return (self.probes or 0) if (self.probed_at or 0) > self.reached_at else 0


def lanes(tx: Tx, app: str) -> list[Lane]:
    """It takes a step or two through the index for each lane, however many firings that has."""
    first = (
        "SELECT id, sent_at, overdue_at, queue, queue_priority FROM {firings} t "
        f"WHERE overdue_at IS NOT NULL AND {OURS} AND %s ORDER BY queue, queue_priority, overdue_at LIMIT 1"
    )
    found: list[Lane] = []
    rows = tx.rows(first % "queue >= ''", app=app)
    while rows:
        *oldest, queue, priority = rows[0]
        at = {"queue": queue, "priority": priority, "app": app}
        state = tx.rows(f"SELECT reached_at, moved_at, probed_at, probes, passed FROM {{lanes}} WHERE {_IN_LANE}", **at)
        found.append(Lane(queue, priority, app, *oldest, *(state[0] if state else ())))
        rows = tx.rows(first % "queue = :queue AND queue_priority > :priority", **at)
        rows = rows or tx.rows(first % "queue > :queue", **at)
    return found


def _add_lane(tx: Tx, **lane: object) -> None:
    add = "INSERT INTO {lanes} (app, queue, priority, reached_at) VALUES (:app, :queue, :priority, 0) "
    tx.execute(add + tx.dialect.upsert("app, queue, priority", "queue = :queue"), **lane)


def note_received(tx: Tx, app: str, queue: str, priority: int, taken_at: int) -> None:
    """Note that a worker has received a message which a node of `app` took from the outbox at `taken_at`."""
    _add_lane(tx, app=app, queue=queue, priority=priority)
    tx.execute(
        "UPDATE {lanes} SET moved_at = {now}, reached_at = CASE WHEN reached_at < :at THEN :at ELSE reached_at END "
        f"WHERE {_IN_LANE}",
        app=app,
        queue=queue,
        priority=priority,
        at=taken_at,
    )


def note_passed(tx: Tx, queues: Collection[str], count: int) -> None:
    """Note that a worker of these queues has started so many more tasks, plain ones included."""
    waiting = "WHERE queue IN :queues AND probed_at > reached_at"
    tx.execute(f"UPDATE {{lanes}} SET passed = passed + :count {waiting}", count=count, queues=sorted(queues))


def confirm_held(tx: Tx, ids: Sequence[str], resend_after: int, grace: int) -> None:
    """Note that a worker holds these firings' messages, prefetched or waiting for their ETA."""
    for some in chunks(sorted(ids)):
        tx.execute(
            "UPDATE {firings} {by_id} SET overdue_at = :later WHERE id IN :ids AND overdue_at + 0 <= :soon",
            ids=some,
            later=tx.now + max(resend_after, grace),
            soon=tx.now + grace,
        )


def left_the_broker(tx: Tx, lane: Lane, before: int, limit: int) -> list[str]:
    """Of the lane's first `limit` overdue firings, those that were sent before that instant."""
    found = tx.rows(
        "SELECT id, sent_at FROM {firings} t WHERE queue = :queue AND queue_priority = :priority "
        f"AND overdue_at <= :moment AND {OURS} ORDER BY overdue_at LIMIT {limit}",
        queue=lane.queue,
        priority=lane.priority,
        moment=tx.now,
        app=lane.app,
    )
    return [id for id, sent_at in found if sent_at < before]


def probe(tx: Tx, lane: Lane, served: Served | None) -> None:
    """Resend the lane's first firing, unless another node has probed since the lane was read."""
    at = {"app": lane.app, "queue": lane.queue, "priority": lane.priority}
    _add_lane(tx, **at)
    unchanged = tx.value(f"SELECT probed_at FROM {{lanes}} WHERE {_IN_LANE} {{lock}}", **at) == lane.probed_at
    if unchanged and resend(tx, [lane.first_id], lane, served):
        change = f"UPDATE {{lanes}} SET probed_at = :at, probes = :probes, passed = 0 WHERE {_IN_LANE}"
        tx.execute(change, at=tx.now, probes=lane.unanswered + 1, **at)


def resend(tx: Tx, ids: Collection[str], lane: Lane, served: Served | None) -> int:
    """Send again those of a lane's firings that are still overdue, and are `served`.

    One that a worker which does not report may have run is lost instead. Returns how many were resent or lost.
    """
    seen, done = sightings.on_queue(tx, lane.app, lane.queue), 0
    if not (seen or served) or outbox.is_all_paused(tx):
        return 0
    for id in sorted(ids):
        firing, trigger = lookup.firing_and_trigger(tx, id)
        if firing is None or firing.overdue_at is None or firing.overdue_at > tx.now:
            continue
        if seen and seen.may_have_taken(firing.first_sent_at or 0):
            sightings.end_as_lost(tx, firing, trigger, seen)
            done += 1
        elif served and served(firing):
            firing.resends += 1
            outbox.note_unaccounted(firing)
            with Settlement(tx) as settlement:
                outbox.queue(settlement, firing, tx.now)
            tx.emit(EventKind.RESENT, firing)
            done += 1
    return done


def recheck_queues(tx: Tx, dead: Sequence[str]) -> None:
    """Look for lost messages at once in the queues of dead nodes, which may have prefetched the oldest ones."""
    served = tx.column("SELECT queues FROM {nodes} WHERE id IN :ids", ids=dead)
    queues = sorted({queue for names in served for queue in json.loads(names)})
    oldest = tx.column(
        "SELECT id FROM {firings} WHERE overdue_at > :moment AND queue IN :queues "
        f"ORDER BY overdue_at LIMIT {_MOST_PREFETCHED}",
        moment=tx.now,
        queues=queues,
    )
    for firing in tx.find(FiringRow, "id", oldest, "lock_free"):
        if firing.state == FiringState.SENT:
            firing.overdue_at = tx.now
            tx.save(firing)
