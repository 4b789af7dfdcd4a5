"""The duty of resending: gathering evidence from the store and the broker, and acting on it."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial

from beatstore.db.transaction import Tx
from beatstore.maintenance import nodes, resending, sightings
from beatstore.maintenance.resending import Lane
from beatstore.model import micros
from beatstore.model.rows import NO_ARGUMENTS, FiringRow
from celery_chains.broker import routing
from celery_chains.broker.header import FiringHeader
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.locks import Blocked

_STEP = 200
_SHORTEST_WATCH = 4.0  # seconds between looks that nothing waits for, each of which takes one


class Resender:
    """With `watches`, it looks for workers that do not report even while no firing waits.

    Once such a worker has taken a message, it may be too busy to answer, or shutting down.
    """

    def __init__(self, dispatcher: Dispatcher, watches: bool) -> None:
        self.dispatcher, self.watches, self.app = dispatcher, watches, dispatcher.runtime.name
        settings = dispatcher.runtime.settings
        self.resend_after = micros(settings.resend_after)
        #: Long enough for any live worker to say which messages it holds.
        self.grace = micros(settings.heartbeat * 2.5)
        self._watch_every = max(settings.resend_after.total_seconds() / 4, _SHORTEST_WATCH)
        #: By lane: what was sent before the first instant had left the broker at the second.
        self._evidence: dict[tuple[str, int], tuple[int, int]] = {}
        #: When the last look for workers began, and when the present round did.
        self._asked_at = self._round_began = -math.inf
        self._unanswered_since = math.inf
        #: By lane: when the last copy was sent whose arrival was followed by a look.
        self._looked_past: dict[tuple[str, str, int], int] = {}
        self._blocked = Blocked()

    def resend(self) -> Iterator[None]:
        if self.dispatcher.publisher.backing_off:
            return
        self._round_began = time.monotonic()
        now, lanes = self.dispatcher.read(lambda tx: (tx.now, resending.lanes(tx, self.app)))
        self._evidence = {lane[:2]: self._evidence[lane[:2]] for lane in lanes if lane[:2] in self._evidence}
        if self.watches:
            # All that is sent until a look misses such a worker may be called lost, so its leaving is watched closely.
            present = self.dispatcher.read(partial(sightings.any_present, app=self.app))
            self._look_for_workers(self._round_began - (0 if present else self._watch_every))
        for lane in lanes:
            if lane.overdue_at <= now:
                yield from self._review(lane, now)
                yield

    def _review(self, lane: Lane, now: int) -> Iterator[None]:
        if lane[:2] not in self._evidence:
            depth = self.dispatcher.publisher.depth(lane.queue)
            before = now if depth == 0 else lane.reached_at
            if before > lane.sent_at:
                self._evidence[lane[:2]] = before, now
            elif lane.needs_probe(now, self.resend_after, depth):
                served = self._served(lane)
                self.dispatcher.run(lambda tx: resending.probe(tx, lane, served))
        elif now >= self._evidence[lane[:2]][1] + self.grace:
            before, done = self._evidence.pop(lane[:2])[0], [1]

            def resend(ids: Sequence[str], lock_wait: float) -> None:
                work = partial(resending.resend, ids=ids, lane=lane, served=self._served(lane))
                done.append(self.dispatcher.run(work, lock_wait))

            while any(done):
                find = partial(resending.left_the_broker, lane=lane, before=before)
                found = self.dispatcher.read(partial(find, limit=_STEP + len(self._blocked)))
                done.clear()
                if ids := [id for id in found if id not in self._blocked]:
                    self._blocked.work_around(ids, resend)
                    yield

    def may_have_run(self, header: FiringHeader) -> bool:
        """For a copy that has just arrived: whether a worker that does not report may have had the first message.

        Such a worker may have come after the sender's look, and taken it from a backlog. All that was sent before the
        copy has left the broker by now, so one more look serves for all of their copies. A redelivery needs none:
        a worker that gives a message back is on its way out.
        """
        app, sent_at = header.app or self.app, header.copy_of or header.taken_at

        def was_seen(tx: Tx) -> bool:
            seen = sightings.on_queue(tx, app, header.queue or "")
            return seen is not None and seen.may_have_taken(sent_at)

        if (known := self.dispatcher.read(was_seen)) or not self.needs_look(header):
            return known
        self._note_workers(app)
        self._looked_past[header.lane] = header.taken_at
        return self.dispatcher.read(was_seen)

    def needs_look(self, header: FiringHeader) -> bool:
        """Whether `may_have_run` may take a second."""
        return (header.copy_of or 0) > self._looked_past.get(header.lane, 0)

    def _queue_now(self, firing: FiringRow) -> str | None:
        message = firing.next_message or firing.message or NO_ARGUMENTS
        return routing.queue_of(self.dispatcher.runtime.app, firing.task, message)

    def _served(self, lane: Lane) -> resending.Served | None:
        """Which of the lane's firings would reach a worker that reports. First it notes those that do not report.

        Another app or an earlier release may have sent them to a queue that they would no longer go to.
        """
        queues = self.dispatcher.read(nodes.served_queues)
        whole_lane = lane.queue in queues if lane.queue else bool(queues)

        def served(firing: FiringRow | None) -> bool:
            return whole_lane or (firing is not None and self._queue_now(firing) in queues)

        if not served(None if whole_lane else self.dispatcher.read(lambda tx: tx.get(FiringRow, lane.first_id))):
            return None
        # An earlier look proves nothing: such a worker may have come since, and taken the message.
        self._look_for_workers(self._round_began)
        return served

    def _look_for_workers(self, unless_since: float) -> None:
        if self._asked_at < unless_since:
            began = time.monotonic()
            self._note_workers(self.app)
            self._asked_at = began

    def _note_workers(self, app: str) -> None:
        found = self.dispatcher.publisher.workers_not_reporting()
        if found is not None:
            self._unanswered_since = math.inf
        elif self._may_be_reconnecting():
            return
        self.dispatcher.run(lambda tx: sightings.note(tx, app, found or {}))

    def _may_be_reconnecting(self) -> bool:
        """After a look that not even the live workers answered. The broker may have restarted, so nobody has left."""
        self._unanswered_since = min(self._unanswered_since, now := time.monotonic())
        longest = self.dispatcher.runtime.settings.lost_after.total_seconds()  # they may have no remote control
        return now - self._unanswered_since < longest and bool(self.dispatcher.read(nodes.served_queues))
