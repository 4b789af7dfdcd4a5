"""A node's transactions, and what must follow each commit: publish, mark as sent, announce."""

import functools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from beatstore.db.transaction import Tx
from beatstore.engine import childless, completions, outbox, ownership, polling, results, trigger_state
from beatstore.engine.completions import Report
from beatstore.engine.outbox import Receipt
from beatstore.model import SECOND, micros
from beatstore.model.errors import LockBusy, StoreUnavailable
from beatstore.model.events import EventKind
from beatstore.model.rows import FiringRow
from celery_chains.broker import backend_calls, final_states
from celery_chains.broker.publisher import Publisher
from celery_chains.broker.sending import send_stored
from celery_chains.client.scopes import Scope
from celery_chains.core import stored
from celery_chains.core.events import announce, log
from celery_chains.core.runtime import Runtime
from celery_chains.node import large_results
from celery_chains.node.locks import BRIEF_WAIT, USUAL_WAIT, Blocked

T = TypeVar("T")

_BACK_OFF = 1.0  # seconds without a try, after the store was found to be down
_MARK_DELAY = 0.5
_BRIEF_WAITS_FOR = 30.0  # seconds
_TIME_TO_SEND = outbox.LEASE / SECOND - 2  # the rest of the lease is for marking


class Dispatcher:
    """Commits for one process. A worker's has its `worker` name, and marks what it sent a little later, in bulk."""

    def __init__(self, runtime: Runtime, worker: str | None = None, publisher: Publisher | None = None) -> None:
        self.runtime, self.worker = runtime, worker
        self.publisher = publisher or Publisher(runtime)
        #: Beat replaces these two, since it alone can send `beat_schedule` entries.
        self.can_send: Callable[[FiringRow], bool] = lambda firing: not firing.entry or bool(firing.next_message)
        self.send: Callable[[FiringRow, Any], None] = functools.partial(send_stored, runtime)
        app, call = runtime.app, backend_calls.call_for_task if worker else backend_calls.call
        #: A node replaces these two, since it must not wait for the result backend.
        self.read_backend: results.Backend = lambda id: call(app, functools.partial(stored.from_backend, app, id))
        self.tell_backend: Callable[..., None] = functools.partial(final_states.tell_backend, runtime, call=call)
        self.marks_later = worker is not None
        self._unmarked: list[Receipt] = []
        self._marking = False
        self._send_until: weakref.WeakKeyDictionary[Tx, float] = weakref.WeakKeyDictionary()
        self._outage: StoreUnavailable | None = None
        self._down_until = self._brief_waits_until = 0.0
        #: Set when another connection has failed. Ours may still answer, from a server that is no longer the store.
        self.store_in_doubt = False
        self._unmarkable = Blocked()

    @property
    def in_outage(self) -> bool:
        return self._outage is not None

    def commit(self, work: Callable[[Tx], T], *, atomic: bool = True, lock_wait: float | None = None) -> tuple[T, Tx]:
        """Do `work` and commit. Pass the transaction to `follow_up` afterwards.

        While the store is down this fails at once, so that no task waits for one timeout after another.
        """
        if self._outage is not None and time.monotonic() < self._down_until:
            raise StoreUnavailable(*self._outage.args)

        def with_outbox(tx: Tx) -> T:
            tx.can_send = None if self.publisher.backing_off else functools.partial(self._is_ours, tx)
            began, result = time.monotonic(), work(tx)
            tx.can_send = None  # it refers to the transaction, whose rows should go now, not at a collection
            if tx.outgoing and tx.config.clock is None:  # a hand-moved clock spends no lease
                self._send_until[tx] = began + _TIME_TO_SEND
            return result

        try:
            if self._outage is not None or self.store_in_doubt:  # a read would work on a standby too
                self.store_in_doubt = False
                self.runtime.database.check_writable()
                self._end_outage()
            return self.runtime.database.run(with_outbox, atomic=atomic, lock_wait=lock_wait)
        except LockBusy:
            raise
        except StoreUnavailable as error:
            if self._outage is None:
                log(logging.WARNING, f"{error} Waiting for it.")
            self._outage, self._down_until = StoreUnavailable(*error.args), time.monotonic() + _BACK_OFF
            raise

    def _end_outage(self) -> None:
        if self._outage is not None:
            self._outage = None
            log(logging.INFO, "The store is back.")

    def record(self, report: Report, claimed: FiringRow | None = None) -> tuple[bool, Tx]:
        """Commit a report, and say whether it counted. With the firing as it was claimed, one statement may do.

        Once a held row has kept it waiting, it hardly waits for a while: a batch's members all need the same row.
        """
        lock_wait = BRIEF_WAIT if time.monotonic() < self._brief_waits_until else None
        try:
            if claimed and not lock_wait and childless.may_serve(self.runtime.database.config.dialect, claimed, report):
                counted, tx = self.commit(lambda tx: childless.complete(tx, claimed, report), atomic=False)
                if counted:
                    return counted, tx
            return self.commit(lambda tx: completions.record(tx, report), lock_wait=lock_wait)
        except LockBusy:
            self._brief_waits_until = time.monotonic() + _BRIEF_WAITS_FOR
            raise

    def _is_ours(self, tx: Tx, firing: FiringRow) -> bool:
        return ownership.is_ours(tx, firing, self.runtime.name) and self.can_send(firing)

    def read(self, work: Callable[[Tx], T]) -> T:
        return self.commit(work, atomic=False)[0]

    def run(self, work: Callable[[Tx], T], lock_wait: float | None = USUAL_WAIT) -> T:
        """`commit`, then `follow_up`, for background work that is tried again if it raises LockBusy."""
        result, tx = self.commit(work, lock_wait=lock_wait)
        self.follow_up(tx)
        return result

    def follow_up(self, tx: Tx) -> None:
        """Publish the firings of a committed transaction, and announce its events."""
        try:
            if tx.outgoing:
                self._publish(tx.outgoing, self._send_until.pop(tx, math.inf))
        finally:
            announce(self.runtime, Scope(self.runtime), tx.events)
        worker = self.worker
        for event in tx.events:
            if event.kind == EventKind.NODE_DIED:
                worker = event.row
            elif final_states.is_missed_by_celery(event):
                worker = worker or final_states.some_worker(self.runtime)
                final_states.show(self.publisher, event.row, worker)
        if left := [row for kind, row in tx.events if kind == EventKind.NOTICE]:
            self.tell_backend(left)

    def send_due(self, ids: Sequence[str]) -> list[str]:
        """Send firings from the outbox. Returns those that this process cannot send."""
        self.mark_sent()  # or it would send again what it has sent already
        return [] if self.publisher.backing_off else self.run(lambda tx: polling.send_due(tx, ids))

    def _publish(self, firings: list[FiringRow], until: float) -> None:
        published, put_off = large_results.publish(self.publisher, firings, self.send, until, self.read_backend)
        self._unmarked += published.receipts
        if not self.marks_later or time.monotonic() > until - _MARK_DELAY:
            self.mark_sent()
        elif not self._marking:
            # A claim marks a firing too, so most are never marked here and a task costs two commits.
            self._marking = True
            threading.Thread(target=self._mark_later, name="chains-marks", daemon=True).start()
        for firing, ending in published.unsendable:
            self.run(functools.partial(completions.unsendable, id=firing.id, sends=firing.sends, ending=ending))
        for report in put_off:
            self.run(functools.partial(completions.record, report=report))

    def _mark_later(self) -> None:
        while self._marking:
            time.sleep(_MARK_DELAY)
            self._marking = False  # from here on, a new receipt starts a thread of its own
            try:
                self.mark_sent()
                if not self._unmarked or self._marking:
                    return
            except StoreUnavailable:
                pass
            self._marking = True

    def mark_sent(self) -> None:
        """Note in the store what the broker has taken. What cannot be noted now is kept for the next call."""
        receipts, self._unmarked = self._unmarked, []
        left = {receipt.firing.id: receipt for receipt in receipts}

        def mark(ids: Sequence[str], lock_wait: float) -> None:
            _, tx = self.commit(functools.partial(self._mark, [left[id] for id in ids]), lock_wait=lock_wait)
            for id in ids:
                del left[id]
            announce(self.runtime, Scope(self.runtime), tx.events)

        try:
            if ids := [id for id in left if id not in self._unmarkable]:
                self._unmarkable.work_around(ids, mark)
        finally:
            self._unmarked[:0] = left.values()

    def _mark(self, receipts: list[Receipt], tx: Tx) -> None:
        outbox.mark_sent(tx, receipts, micros(self.runtime.settings.resend_after))
        for firing, *_ in receipts:
            if firing.reason and firing.trigger_id and not firing.tracked:
                trigger_state.set_reason(tx, firing.trigger_id, None)
