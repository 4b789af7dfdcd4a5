"""The duties that every node shares: recover, expire, resend, report late runs, notify, prune. Each step is bounded."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from beatstore.db.transaction import chunks
from beatstore.engine import polling, runs
from beatstore.maintenance import pruning, recovery, resending
from beatstore.model import micros
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.locks import Blocked
from celery_chains.node.notifier import Notifier
from celery_chains.node.resender import Resender

_STEP = 500
_PRUNE_EVERY = 60.0


class Upkeep:
    """Each duty is a generator that yields between steps, so that its caller can see to other things."""

    def __init__(self, dispatcher: Dispatcher, watches: bool = False) -> None:
        self.dispatcher, self.settings = dispatcher, dispatcher.runtime.settings
        self.resender = Resender(dispatcher, watches)
        self.notifier = Notifier(dispatcher, in_worker=dispatcher.worker is not None)
        self._sweep_from = ""
        self._next_prune = 0.0
        self._blocked = Blocked()

    @property
    def duties(self) -> list[Callable[[], Iterator[None]]]:
        resend, notify = self.resender.resend, self.notifier.notify
        return [self.recover, self.expire, resend, self.see_to_runs, notify, self.sweep, self.prune]

    def recover(self) -> Iterator[None]:
        lost_after = micros(self.settings.lost_after)
        if dead := self.dispatcher.read(lambda tx: recovery.dead_nodes(tx, lost_after)):
            self.dispatcher.run(lambda tx: resending.recheck_queues(tx, dead))
            yield  # to the resending, which should see those queues before recovered attempts refill them
        for node in dead:
            ids = [death.id for death, _ in self.dispatcher.read(partial(recovery.running_on, node_id=node, why=""))]
            # The node's own id stands for its row, which is all that there is to delete if it ran nothing.
            yield from self._in_steps(ids or [node], partial(recovery.mark_dead, node_id=node, lost_after=lost_after))

    def expire(self) -> Iterator[None]:
        return self._until_done(recovery.expired, recovery.expire)

    def see_to_runs(self) -> Iterator[None]:
        return self._until_done(runs.due, polling.see_to_runs)

    def _until_done(self, find: Callable[..., list[str]], work: Callable[..., None]) -> Iterator[None]:
        more = True
        while more:
            limit = _STEP + len(self._blocked)
            ids = self.dispatcher.read(partial(find, limit=limit))
            yield from self._in_steps(ids, work)
            more = len(ids) >= limit

    def _in_steps(self, ids: Sequence[str], work: Callable[..., None]) -> Iterator[None]:
        """Run `work(tx, ids=...)` on a few at a time, leaving out those whose rows are held."""
        for some in chunks([id for id in ids if id not in self._blocked], 50):
            self._blocked.work_around(some, lambda part, wait: self.dispatcher.run(partial(work, ids=part), wait))
            yield

    def sweep(self) -> Iterator[None]:
        vanished, self._sweep_from = self.dispatcher.read(
            lambda tx: recovery.vanished_parents(tx, self._sweep_from, _STEP)
        )
        if vanished:
            self.dispatcher.run(lambda tx: recovery.treat_as_removed(tx, vanished))
            yield

    def prune(self) -> Iterator[None]:
        keep = self.settings.keep_history
        if time.monotonic() >= self._next_prune:
            self._next_prune = time.monotonic() + min(_PRUNE_EVERY, keep.total_seconds() if keep else _PRUNE_EVERY)
            yield from self.prune_now()

    def prune_now(self) -> Iterator[None]:
        run = self.dispatcher.run
        for prune in (pruning.prune_limits, pruning.prune_uniques, pruning.prune_dead_nodes):
            while run(partial(prune, limit=_STEP)):
                yield
        if self.settings.keep_history is None:
            return
        keep = micros(self.settings.keep_history)
        while run(lambda tx: pruning.prune_runs(tx, tx.now - keep, _STEP)):
            yield
        for table in ("history", "misfires"):
            position: int | None = 0
            while position is not None:
                position = run(lambda tx: pruning.prune_log(tx, table, tx.now - keep, position or 0, _STEP))  # noqa: B023
                yield
        small = pruning.prune_events, pruning.prune_audit, pruning.prune_notices, pruning.prune_joins
        large = pruning.prune_shared, pruning.prune_missed_results
        for prune_old, limit in (dict.fromkeys(small, _STEP) | dict.fromkeys(large, 50)).items():
            while run(lambda tx: prune_old(tx, tx.now - keep, limit)):  # noqa: B023
                yield
