"""Workers that take a queue's messages and do not report. What one may have run is lost, and never sent again."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from beatstore.db.transaction import Tx
from beatstore.engine import endings, lookup
from beatstore.engine.history import Ending
from beatstore.engine.settlement import Settlement
from beatstore.model import Outcome
from beatstore.model.rows import FiringRow, TriggerRow
from beatstore.model.states import FiringState


class Sighting(NamedTuple):
    worker: str
    gone_at: int | None


def note(tx: Tx, app: str, workers: Mapping[str, str]) -> None:
    """Note for each of these queues a worker that takes its messages just now and does not report, and for no other."""
    tx.execute("UPDATE {sightings} SET gone_at = :at WHERE app = :app AND gone_at IS NULL", app=app, at=tx.now)
    add = "INSERT INTO {sightings} (app, queue, worker) VALUES (:app, :queue, :worker) "
    for queue, worker in sorted(workers.items()):
        change = tx.dialect.upsert("app, queue", "worker = :worker, gone_at = NULL")
        tx.execute(add + change, app=app, queue=queue[:255], worker=worker[:255])


def any_open(tx: Tx, app: str) -> bool:
    """Whether such a worker was there at the last look, on a queue that firings go to."""
    used = "SELECT 1 FROM {lanes} l WHERE l.app = s.app AND l.queue = s.queue"
    query = f"SELECT 1 FROM {{sightings}} s WHERE s.app = :app AND s.gone_at IS NULL AND EXISTS ({used})"
    return bool(tx.rows(query, app=app))


def on_queues(tx: Tx, app: str, queues: Sequence[str]) -> list[Sighting]:
    query = "SELECT worker, gone_at FROM {sightings} WHERE app = :app AND queue IN :queues"
    return [Sighting(*row) for row in tx.rows(query, app=app, queues=queues)]


def end_if_taken(tx: Tx, firing: FiringRow, trigger: TriggerRow | None, seen: Sequence[Sighting]) -> bool:
    """End the firing as lost if one of these workers was still there when it was sent. Returns whether it did."""
    for worker, gone_at in seen:
        if gone_at is None or gone_at >= (firing.sent_at or 0):
            why = f"The worker {worker} serves its queue and does not report, so it may have run there."
            ending = Ending(Outcome.LOST, f"{why} Give that worker this release and Chains(app).")
            with Settlement(tx) as settlement:
                endings.end_firing(settlement, firing, trigger, ending)
            return True
    return False


def unmarked(tx: Tx, ids: Sequence[str]) -> list[FiringRow]:
    """Those of these firings that a node took for sending, and has not marked as sent in time."""
    lapsed = "AND t.state = 'pending' AND t.tracked AND t.sent_at IS NOT NULL AND t.send_at <= {now}"
    return tx.find(FiringRow, "id", ids, also=lapsed)


def end_unmarked(tx: Tx, app: str, ids: Sequence[str], queues_of: Callable[[FiringRow], tuple[str, ...]]) -> None:
    """End those of the `unmarked` that such a worker may have taken. No mark names their queues, so the caller does."""
    seen_on = functools.cache(functools.partial(on_queues, tx, app))
    for found in unmarked(tx, ids):
        if seen := seen_on(queues_of(found)):
            firing, trigger = lookup.firing_and_trigger(tx, found.id)
            if firing and firing.state == FiringState.PENDING and firing.sends == found.sends:
                end_if_taken(tx, firing, trigger, seen)
