"""Stand-ins for the broker and the workers' buffers, and the product's resender wired to them."""

from collections import defaultdict
from datetime import timedelta
from types import SimpleNamespace
from typing import NamedTuple

from beatstore.engine.outbox import Receipt
from celery_chains.node.resender import Resender
from tests.faults.resend_model import GRACE, RESEND_AFTER


class Message(NamedTuple):
    key: tuple
    attempt: int
    copy: int  # counted over all the attempts of its firing
    sent: int
    receipt: Receipt

    @property
    def lane(self):
        return self.receipt.queue, self.receipt.priority


class Broker:
    """Unless it `counts`, it cannot tell that a queue is empty."""

    backing_off = False

    def __init__(self, on_sighting):
        self.counts, self.on_sighting = True, on_sighting
        self.queued = []
        self.held = defaultdict(list)  # by worker: prefetched, and not started
        self.received = defaultdict(list)  # by worker: since its last heartbeat
        self.strangers = set()  # the queues that a worker serves which does not report

    def all_held(self):
        return [message for messages in self.held.values() for message in messages]

    def hand_to(self, worker, message):
        """Take the message from wherever it is. One that is nowhere is delivered a second time."""
        for place in (self.queued, *self.held.values()):
            if message in place:
                place.remove(message)
        self.received[worker].append(message)

    def forget(self, worker):
        self.held[worker], self.received[worker] = [], []

    def is_empty(self, queue):
        return self.depth(queue) == 0

    def depth(self, queue):
        return sum(message.lane[0] == queue for message in self.queued) if self.counts else None

    def workers_not_reporting(self):
        """Each stays just until it has been seen: nothing can know of one that comes and goes between two looks."""
        seen, self.strangers = self.strangers, set()
        self.on_sighting(seen)
        return dict.fromkeys(seen, "stranger")


def resender(broker, run):
    """`run(work)` commits a transaction, and publishes what it sends."""
    settings = SimpleNamespace(resend_after=timedelta(seconds=RESEND_AFTER), heartbeat=timedelta(seconds=GRACE / 2.5))
    runtime = SimpleNamespace(name="app", app=None, settings=settings)
    dispatcher = SimpleNamespace(runtime=runtime, publisher=broker, read=run, run=lambda work, wait=None: run(work))
    return Resender(dispatcher, watches=True)
