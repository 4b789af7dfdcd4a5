"""Which app's nodes deal with a trigger or firing, since apps that share a store may each have a broker of their own.

What an app declares is its own. So is what its clients store, its `sender` being their name, for as long as the app
has nodes. Otherwise any app's nodes will do: a client may go by another name than its schedulers and workers.
"""

from beatstore.db.transaction import Tx
from beatstore.model.cluster_rows import IS_LIVE, NoticeRow
from beatstore.model.rows import FiringRow, TriggerRow

_HAS_NODES = "SELECT 1 FROM {nodes} n WHERE n.app = %s AND n.has_scheduler"
#: The condition on a trigger or firing `t` that it is for the nodes of `:app`.
OURS = f"(t.app = :app OR t.app IS NULL AND NOT EXISTS ({_HAS_NODES % 't.sender'} AND n.app <> :app))"


def owner(tx: Tx, row: TriggerRow | FiringRow | NoticeRow) -> str | None:
    """None if any app will do. It asks the store once a transaction for each sender."""
    if row.app is not None or row.sender is None:
        return row.app
    if row.sender not in tx.apps_with_nodes:
        tx.apps_with_nodes[row.sender] = bool(tx.rows(_HAS_NODES % ":sender", sender=row.sender))
    return row.sender if tx.apps_with_nodes[row.sender] else None


def is_ours(tx: Tx, row: FiringRow | NoticeRow, app: str) -> bool:
    """`OURS` for a row in hand. One from the app's own clients costs no statement."""
    return (row.app or row.sender) == app or owner(tx, row) in (None, app)


def has_live_scheduler(tx: Tx, app: str) -> bool:
    query = "SELECT 1 FROM {nodes} WHERE app = :app AND kind = 'scheduler' AND " + IS_LIVE
    return bool(tx.rows(query, app=app))
