"""The record of who changed what."""

from dataclasses import replace

from beatstore.db.transaction import Tx
from beatstore.model.cluster_rows import AuditRow


def record(tx: Tx, change: AuditRow) -> None:
    """Add a change to the audit trail. One that takes many transactions has one row, which counts them."""
    (row,) = tx.lock_or_add([replace(change, recorded_at=tx.now)]).values()
    row.changes += 1
    tx.save(row)
