"""One page of each listing, with the cursor of the next."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from beatstore.db.transaction import Tx
from beatstore.model import Key
from beatstore.model.errors import NotFound
from beatstore.model.rows import BatchRow
from beatstore.queries import limits as limit_queries
from beatstore.queries import listings, related, search, stats
from beatstore.queries import runs as run_queries
from celery_chains.core.runs import require as require_run
from celery_chains.operations import filters, requests, serializers
from celery_chains.operations.operator import Operator
from celery_chains.operations.serializers import Json

R = TypeVar("R")


class Page(NamedTuple):
    items: list[Json]
    next: str | None
    thorough: bool = True  # False if a search could not look inside every name


def _page(
    operator: Operator,
    rows: list[R],
    asked: requests.Paged,
    shape: Callable[[Operator, R], Json],
    position: Callable[[R], tuple[Any, ...]],
) -> Page:
    """A page of these rows, of which there is one more than was asked for if there is a next page."""
    cursor = requests.cursor_at(*position(rows[asked.limit - 1])) if len(rows) > asked.limit else None
    return Page([shape(operator, row) for row in rows[: asked.limit]], cursor)


def triggers(operator: Operator, tx: Tx, asked: requests.TriggerFilter) -> Page:
    name, group = asked.position(str, str)
    after, task = None if name is None else Key(name, group), filters.trimmed(asked.task)
    rows, thorough = search.browse(
        tx, asked.limit + 1, after, asked.state, asked.group, task, asked.search and asked.search.strip()
    )
    return _page(operator, rows, asked, serializers.trigger, lambda row: (row.name, row.grp))._replace(
        thorough=thorough
    )


def history(operator: Operator, tx: Tx, asked: requests.HistoryFilter) -> Page:
    (before,) = asked.position(int)
    key = filters.key_of(tx, asked.trigger, asked.group)
    task, batch = filters.trimmed(asked.task), filters.trimmed(asked.batch)
    which = key, task, asked.outcome, batch and (listings.batch_called(tx, batch) or batch), filters.trimmed(asked.run)
    group = None if key else filters.trimmed(asked.group)
    rows = listings.history(tx, asked.limit + 1, before, *which, group, *filters.period(asked))
    return _page(operator, rows, asked, serializers.record, lambda row: (row.seq,))


def runs(operator: Operator, tx: Tx, asked: requests.RunFilter) -> Page:
    slot, id = asked.position(int, str)
    key, group = filters.key_of(tx, asked.trigger, asked.group), filters.trimmed(asked.group)
    before = None if id is None else (slot, id)
    rows = run_queries.newest(tx, asked.limit + 1, before, key, asked.outcome, *filters.period(asked), group)
    return _page(operator, rows, asked, serializers.run, lambda row: (row.scheduled_at, row.id))


def steps(operator: Operator, tx: Tx, asked: requests.Paged, id: str) -> Page:
    """The tasks of a run: those that have ended in that order, and then the rest."""
    run, low = require_run(tx, id), asked.position(int)[0] or 0
    unfinished, ended = run_queries.unfinished_steps(tx, run.id), run_queries.ended_steps(tx, run.id)
    high = low + asked.limit
    rest = unfinished[max(low - len(ended), 0) : max(high - len(ended), 0)]
    rows: list[Any] = [*run_queries.records_at(tx, ended[low:high]), *run_queries.unfinished_among(tx, rest)]
    cursor = requests.cursor_at(high) if high < len(ended) + len(unfinished) else None
    return Page([serializers.job(operator, row) for row in rows], cursor)


def misfires(operator: Operator, tx: Tx, asked: requests.MisfireFilter) -> Page:
    (before,) = asked.position(int)
    key = filters.key_of(tx, asked.trigger, asked.group)
    rows = listings.misfires(tx, asked.limit + 1, before, key, asked.reason, filters.trimmed(asked.group))
    return _page(operator, rows, asked, serializers.misfire, lambda row: (row.seq,))


def batches(operator: Operator, tx: Tx, asked: requests.BatchFilter) -> Page:
    (before,) = asked.position(str)
    rows = listings.batches(tx, asked.limit + 1, before, asked.active)
    return _page(operator, rows, asked, serializers.batch, lambda row: (row.id,))


def running(operator: Operator, tx: Tx, asked: requests.RunningFilter) -> Page:
    (after,) = asked.position(str)
    rows = listings.firings(tx, asked.limit + 1, after or "", not asked.include_queued)
    return _page(operator, rows, asked, serializers.firing, lambda row: (row.id,))


def nodes(operator: Operator, tx: Tx, asked: requests.Paged) -> Page:
    """The live, silent and dead nodes, which are few enough for one page."""
    alive = [serializers.node(row, tx.now) for row in stats.nodes(tx)]
    return Page(alive + [serializers.dead_node(row) for row in stats.dead_nodes(tx)], None)


def audit(operator: Operator, tx: Tx, asked: requests.AuditFilter) -> Page:
    at, id = asked.position(int, str)
    who = filters.trimmed(asked.who) if operator.reveals else None
    rows = listings.audit(tx, asked.limit + 1, None if id is None else (at, id), who)
    return _page(operator, rows, asked, serializers.change, lambda row: (row.recorded_at, row.id))


def limits(operator: Operator, tx: Tx, asked: requests.Paged, examples: int = 0) -> Page:
    """The keys in use, each with so many `examples` of the rows that hold it, and that wait for it."""
    keys, low = limit_queries.in_use(tx), asked.position(int)[0] or 0
    high = low + asked.limit
    items = [serializers.limit(operator, *each) for each in keys[low:high]]
    for item, (key, _) in zip(items, keys[low:high], strict=True) if examples else ():
        holders, waiting = (find(tx, key, examples) for find in (limit_queries.holders, limit_queries.first_waiting))
        item["examples"] = [("Held by", holders), ("Next is", waiting)]
    return Page(items, requests.cursor_at(high) if high < len(keys) else None)


def events(operator: Operator, tx: Tx, asked: requests.Paged) -> Page:
    """The events that steps are waiting for."""
    found = limit_queries.awaited_events(tx, asked.position(str)[0] or "", asked.limit + 1)
    items = [serializers.plain({"name": name, "waiting": count}) for name, count in found[: asked.limit]]
    return Page(items, requests.cursor_at(found[asked.limit - 1][0]) if len(found) > asked.limit else None)


def require_batch(tx: Tx, id: str) -> BatchRow:
    if (row := tx.get(BatchRow, id)) is None:
        raise NotFound(f"There is no batch with the id {id!r}. It may have been pruned from history.")
    return row


def members(operator: Operator, tx: Tx, asked: requests.Paged, id: str) -> Page:
    batch = require_batch(tx, id)
    low = min(asked.position(int)[0] or 0, batch.total)
    high = low + asked.limit
    items = [serializers.job(operator, row) for row in related.members(tx, id, low, high)]
    return Page(items, requests.cursor_at(high) if high < batch.total else None)


#: Each listing by its name, with the filters that it takes.
LISTINGS: dict[str, tuple[type[requests.Paged], Callable[..., Page]]] = {
    "triggers": (requests.TriggerFilter, triggers),
    "history": (requests.HistoryFilter, history),
    "runs": (requests.RunFilter, runs),
    "steps": (requests.Paged, steps),
    "misfires": (requests.MisfireFilter, misfires),
    "batches": (requests.BatchFilter, batches),
    "running": (requests.RunningFilter, running),
    "limits": (requests.Paged, limits),
    "events": (requests.Paged, events),
    "audit": (requests.AuditFilter, audit),
    "nodes": (requests.Paged, nodes),
    "members": (requests.Paged, members),
}


def fetch(operator: Operator, listing: str, given: dict[str, Any], *of: str) -> Page:
    model, read = LISTINGS[listing]
    asked = model.of(
        operator.with_times_read({name: value for name, value in given.items() if value not in (None, "")})
    )
    return operator.read(lambda tx: read(operator, tx, asked, *of))
