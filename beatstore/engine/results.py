"""Results that are put together only when somebody needs them: a group's list, a join's, and one too large to keep.

Each is held as a reference, which is a sign and an id.
"""

import contextlib
import json
from collections.abc import Callable, Iterator

from beatstore.db.transaction import Tx
from beatstore.engine import missed_results, values
from beatstore.model import Outcome
from beatstore.model.errors import NotFound
from beatstore.model.rows import BatchRow, JoinRow, RecordRow
from beatstore.model.text import MAX_VALUE_BYTES, too_large

OF_MEMBERS, OF_JOIN, IN_BACKEND = "*", "&", "!"
_PAGE = 200
#: Gives a task's result from Celery's result backend, as JSON. Raises NotFound.
Backend = Callable[[str], str]


def is_reference(stored: str | None) -> bool:
    return stored is not None and (stored.startswith((OF_MEMBERS, OF_JOIN, IN_BACKEND)) or values.is_reference(stored))


def held_for(record: RecordRow) -> str | None:
    """The record's result or a reference to it. One that could not be kept must never pass for None."""
    return record.result or (IN_BACKEND + record.id if record.result_error else None)


def read(tx: Tx, stored: str, backend: Backend | None = None) -> str:
    """The result as JSON. Raises NotFound."""
    return "".join(_pieces(tx, stored, backend))


def _pieces(tx: Tx, stored: str, backend: Backend | None) -> Iterator[str]:
    lists = [enumerate([stored])]
    while lists:
        place, item = next(lists[-1], (0, ""))
        if not item:
            lists.pop()
            yield "]" if lists else ""
            continue
        yield "," if place else ""
        if item[0] in (OF_MEMBERS, OF_JOIN):
            lists.append(enumerate((_of_members if item[0] == OF_MEMBERS else _of_join)(tx, item[1:])))
            yield "["
        elif item[0] != IN_BACKEND:
            yield values.read(tx, item)
        elif backend is None:
            raise NotFound(f"The result of {item[1:]} is not in the store: it is larger than 1 MiB, or is not JSON.")
        elif missed_results.has(tx, item[1:]):  # asked first, since it is dropped only once the backend has it
            raise missed_results.NotYetGiven(item[1:])
        else:
            yield backend(item[1:])


def _of_members(tx: Tx, batch_id: str) -> Iterator[str]:
    """In order. A member that did not succeed gives null."""
    batch = next(iter(tx.own_and_latest(lambda reader: reader.find(BatchRow, "id", [batch_id]))), None)
    if batch is None:
        raise NotFound(f"The results of {batch_id} have been pruned from history.")
    query = (
        "SELECT batch_index, id, result, result_error FROM {history} "
        "WHERE batch_id = :batch AND batch_index >= :low AND batch_index < :high AND COALESCE(outcome, '') = :outcome"
    )
    for low in range(0, batch.total, _PAGE):
        given = {"batch": batch_id, "low": low, "high": low + _PAGE, "outcome": Outcome.SUCCEEDED}
        rows = tx.own_and_latest(lambda reader: list(reader.rows(query, **given)))  # noqa: B023
        found = {index: IN_BACKEND + id if error else result for index, id, result, error in rows}
        yield from (found.get(index) or "null" for index in range(low, min(low + _PAGE, batch.total)))


def _of_join(tx: Tx, child_id: str) -> Iterator[str]:
    if not (rows := parents_of(tx, child_id)):
        raise NotFound("The results of its parents have been pruned from history.")
    return (json.loads(row.about or "{}").get("result") or "null" for row in rows)


def parents_of(tx: Tx, child_id: str, lock: str = "") -> list[JoinRow]:
    return sorted(tx.find(JoinRow, "child_id", [child_id], lock), key=lambda row: row.place)


def read_small(tx: Tx, stored: str) -> str | None:
    """Like `read`, but None as soon as it is past the limit on results."""
    pieces, size = [], 0
    for piece in _pieces(tx, stored, None):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_VALUE_BYTES:
            return None
    return None if too_large(text := "".join(pieces)) else text


def of_batch(tx: Tx, parent: RecordRow) -> RecordRow:
    """Give a batch's record the list of its members' results, or a reference to a large one. Others have theirs."""
    if parent.is_batch and parent.result is None:
        parent.result = OF_MEMBERS + parent.id
        with contextlib.suppress(NotFound):
            parent.result = read_small(tx, parent.result) or parent.result
    return parent
