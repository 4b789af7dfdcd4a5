"""One page of each listing, with the cursor of the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from beatstore import queries, searching, surveys
from beatstore.errors import NotFound
from beatstore.model import Key
from beatstore.rows import BatchRow
from beatstore.transaction import Tx
from celery_chains.operating import requests, shapes
from celery_chains.operating.desk import Desk
from celery_chains.operating.shapes import Shape

R = TypeVar("R")


class Page(NamedTuple):
    items: list[Shape]
    next: str | None
    thorough: bool = True  # False if a search could not look inside every name


def _page(
    desk: Desk,
    rows: list[R],
    asked: requests.Paged,
    shape: Callable[[Desk, R], Shape],
    position: Callable[[R], tuple[Any, ...]],
) -> Page:
    """`rows` has one more than was asked for if there is a next page."""
    cursor = requests.cursor_at(*position(rows[asked.limit - 1])) if len(rows) > asked.limit else None
    return Page([shape(desk, row) for row in rows[: asked.limit]], cursor)


def triggers(desk: Desk, tx: Tx, asked: requests.TriggerFilter) -> Page:
    name, group = asked.position(str, str)
    filters = (asked.limit + 1, None if name is None else Key(name, group), asked.state, asked.group, asked.task)
    rows, thorough = searching.browse(tx, *filters, asked.search and asked.search.strip())
    return _page(desk, rows, asked, shapes.trigger, lambda row: (row.name, row.grp))._replace(thorough=thorough)


def history(desk: Desk, tx: Tx, asked: requests.HistoryFilter) -> Page:
    (before,) = asked.position(int)
    rows = queries.history(tx, asked.limit + 1, before, asked.key, asked.task, asked.outcome, asked.batch)
    return _page(desk, rows, asked, shapes.record, lambda row: (row.seq,))


def misfires(desk: Desk, tx: Tx, asked: requests.MisfireFilter) -> Page:
    (before,) = asked.position(int)
    rows = queries.misfires(tx, asked.limit + 1, before, asked.key, asked.reason)
    return _page(desk, rows, asked, shapes.misfire, lambda row: (row.seq,))


def batches(desk: Desk, tx: Tx, asked: requests.BatchFilter) -> Page:
    (before,) = asked.position(str)
    rows = queries.batches(tx, asked.limit + 1, before, asked.active)
    return _page(desk, rows, asked, shapes.batch, lambda row: (row.id,))


def running(desk: Desk, tx: Tx, asked: requests.RunningFilter) -> Page:
    (after,) = asked.position(str)
    rows = queries.firings(tx, asked.limit + 1, after or "", not asked.include_queued)
    return _page(desk, rows, asked, shapes.firing, lambda row: (row.id,))


def nodes(desk: Desk, tx: Tx, asked: requests.Paged) -> Page:
    """There are few enough for one page."""
    return Page([shapes.node(row, tx.now) for row in surveys.nodes(tx)], None)


def require_batch(tx: Tx, id: str) -> BatchRow:
    if (row := tx.get(BatchRow, id)) is None or row.pruned:
        raise NotFound(f"There is no batch with the id {id!r}. It may have been pruned from history.")
    return row


def members(desk: Desk, tx: Tx, asked: requests.Paged, id: str) -> Page:
    batch = require_batch(tx, id)
    low = min(asked.position(int)[0] or 0, batch.total)
    high = low + asked.limit
    items = [shapes.job(desk, row) for row in surveys.members(tx, id, low, high)]
    return Page(items, requests.cursor_at(high) if high < batch.total else None)


#: Each listing by its name, with the filters that it takes.
LISTINGS: dict[str, tuple[type[requests.Paged], Callable[..., Page]]] = {
    "triggers": (requests.TriggerFilter, triggers),
    "history": (requests.HistoryFilter, history),
    "misfires": (requests.MisfireFilter, misfires),
    "batches": (requests.BatchFilter, batches),
    "running": (requests.RunningFilter, running),
    "nodes": (requests.Paged, nodes),
    "members": (requests.Paged, members),
}


def fetch(desk: Desk, listing: str, filters: dict[str, Any], *of: str) -> Page:
    model, read = LISTINGS[listing]
    asked = model.of({name: value for name, value in filters.items() if value not in (None, "")})
    return desk.read(lambda tx: read(desk, tx, asked, *of))
