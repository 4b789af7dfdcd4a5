"""Running schedulers and workers, known by their heartbeats."""

import json
from collections.abc import Collection
from typing import NamedTuple

from beatstore.db.sql import copy_of
from beatstore.db.transaction import Tx, chunks
from beatstore.model.cluster_rows import IS_LIVE, NodeRow
from beatstore.model.states import NodeKind


class Census(NamedTuple):
    """An app's nodes, and a mark of its declarations. While it stays the same, they need no second look."""

    nodes: frozenset[str]
    mark: str | None


def register(tx: Tx, node: NodeRow) -> NodeRow:
    row = copy_of(node)
    row.started_at, row.seen_at, row.unbroken_since = node.started_at or tx.now, tx.now, tx.now
    tx.execute("DELETE FROM {nodes} WHERE id = :id", id=row.id)
    scheduled = tx.rows("SELECT 1 FROM {nodes} WHERE app = :app AND has_scheduler", app=row.app)
    row.has_scheduler = row.kind == NodeKind.SCHEDULER or bool(scheduled)
    tx.add(row)
    return row


def serve(tx: Tx, node_id: str, queues: Collection[str]) -> None:
    tx.execute("UPDATE {nodes} SET queues = :queues WHERE id = :id", id=node_id, queues=json.dumps(sorted(queues)))


def note_delegated(tx: Tx, node_id: str, held: Collection[str], running: str | None) -> None:
    """Note the delegated firings whose steps a worker holds, and as JSON those that would be lost with it."""
    tx.execute("UPDATE {nodes} SET delegated = :running WHERE id = :id", running=running, id=node_id)
    for some in chunks(sorted(held)):
        tx.execute("UPDATE {firings} {by_id} SET claimed_at = {now} WHERE id IN :ids AND state = 'delegated'", ids=some)


def heartbeat(tx: Tx, node: NodeRow, can_judge: bool = True) -> bool:
    """Note that the node is alive. Returns False if it has been declared dead.

    Unless it `can_judge`, its unbroken run of heartbeats begins anew, and the silence of others counts only from now.
    """
    return bool(
        tx.execute(
            "UPDATE {nodes} SET unbroken_since = CASE WHEN seen_at < {now} - :gap THEN {now} ELSE unbroken_since END, "
            "seen_at = {now} WHERE id = :id",
            id=node.id,
            gap=node.lost_after // 3 if can_judge else -node.lost_after,
        )
    )


def silences(tx: Tx) -> dict[str, tuple[int, bool]]:
    """By node: how long ago the last heartbeat was that the store has, and whether that is long for the node."""
    found = tx.rows("SELECT id, {now} - seen_at, lost_after FROM {nodes}")
    return {id: (int(silence), silence > limit // 3) for id, silence, limit in found}


def leave(tx: Tx, node_id: str) -> None:
    # Only now: a node that registers at the same moment as a scheduler does not see it, and is not seen by it.
    for app in tx.column("SELECT app FROM {nodes} WHERE id = :id AND has_scheduler", id=node_id):
        tx.execute("UPDATE {nodes} SET has_scheduler = TRUE WHERE app = :app AND has_scheduler IS NOT TRUE", app=app)
    tx.execute("DELETE FROM {nodes} WHERE id = :id", id=node_id)
    tx.execute("DELETE FROM {node_declarations} WHERE id = :id", id=node_id)


def served_queues(tx: Tx) -> set[str]:
    """The queues of the workers that are alive and report."""
    served = tx.column("SELECT queues FROM {nodes} WHERE " + IS_LIVE)
    return {queue for names in served for queue in json.loads(names)}


def some_worker(tx: Tx, app: str) -> str | None:
    query = "SELECT name FROM {nodes} WHERE kind = 'worker' AND app = :app ORDER BY seen_at DESC LIMIT 1"
    name: str | None = tx.value(query, app=app)
    return name


def census(tx: Tx, app: str) -> Census:
    ids = frozenset(tx.column("SELECT id FROM {nodes} WHERE app = :app", app=app))
    return Census(ids, tx.value("SELECT value FROM {meta} WHERE id = 'declarations'"))
