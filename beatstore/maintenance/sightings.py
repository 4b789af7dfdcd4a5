"""Workers that take a queue's messages and do not report. What one may have run is lost, and never sent again."""

from collections.abc import Mapping

from beatstore.db.transaction import Tx
from beatstore.engine import endings
from beatstore.engine.history import Ending
from beatstore.engine.settlement import Settlement
from beatstore.model import Outcome
from beatstore.model.cluster_rows import Sighting
from beatstore.model.rows import FiringRow, TriggerRow


def note(tx: Tx, app: str, workers: Mapping[str, str]) -> None:
    """Note for each of these queues a worker that takes its messages just now and does not report, and for no other."""
    tx.execute("UPDATE {sightings} SET gone_at = :at WHERE app = :app AND gone_at IS NULL", app=app, at=tx.now)
    add = "INSERT INTO {sightings} (app, queue, worker) VALUES (:app, :queue, :worker) "
    for queue, worker in sorted(workers.items()):
        change = tx.dialect.upsert("app, queue", "worker = :worker, gone_at = NULL")
        tx.execute(add + change, app=app, queue=queue[:255], worker=worker[:255])


def on_queue(tx: Tx, app: str, queue: str) -> Sighting | None:
    rows = tx.rows("SELECT worker, gone_at FROM {sightings} WHERE app = :app AND queue = :queue", app=app, queue=queue)
    return Sighting(*rows[0]) if rows else None


def any_present(tx: Tx, app: str) -> bool:
    """Whether the last look found such a worker on a queue that firings go to."""
    query = "SELECT 1 FROM {sightings} s JOIN {lanes} l ON l.app = s.app AND l.queue = s.queue "
    return bool(tx.rows(query + "WHERE s.app = :app AND s.gone_at IS NULL LIMIT 1", app=app))


def end_as_lost(tx: Tx, firing: FiringRow, trigger: TriggerRow | None, seen: Sighting) -> None:
    why = f"The worker {seen.worker} serves its queue and does not report, so it may have run there."
    ending = Ending(
        Outcome.LOST, f"{why} Check that before a retry, and give that worker this release and Chains(app)."
    )
    with Settlement(tx) as settlement:
        endings.end_firing(settlement, firing, trigger, ending)
