"""Emptying a store, as Django's `flush` does to its models' tables."""

from beatstore.db.sql import TABLES
from beatstore.db.transaction import Tx


def empty(tx: Tx) -> None:
    """Delete everything but the store's version and identity."""
    for table in TABLES:
        if table not in ("meta", "version"):
            tx.execute(f"DELETE FROM {{{table}}}")
    tx.execute("DELETE FROM {meta} WHERE id NOT IN ('identity', 'oldest_release')")
