"""The keys in use, who holds them, and the events that steps wait for."""

from collections import Counter
from collections.abc import Sequence

from beatstore.db.transaction import Tx
from beatstore.engine import limits
from beatstore.model.key_rows import LimitRow, LineRow
from beatstore.model.limits import PREFIX, from_text, ids_of
from beatstore.model.rows import FiringRow, TriggerRow
from beatstore.model.text import to_json


def in_use(tx: Tx) -> list[tuple[LimitRow, int]]:
    """The keys and exclusive names that something holds or waits for, by name, each with how many wait."""
    in_line = "SELECT turn_for, COUNT(*) FROM {triggers} WHERE turn_for IS NOT NULL GROUP BY turn_for"
    waiting = Counter[str](dict(map(tuple, tx.rows(in_line))))
    lengths = dict(map(tuple, tx.rows("SELECT line, COUNT(*) FROM {firings} WHERE line IS NOT NULL GROUP BY line")))
    lines = tx.find(LineRow, "id", lengths)
    for line in lines:
        waiting.update(dict.fromkeys(ids_of(line.limits), lengths[line.id]))
    rows = tx.select(LimitRow, "WHERE t.taken > 0")
    keys = {id: limits.blank(id) for id in waiting} | {row.id: row for row in rows}
    keys |= {row.id: row for row in tx.find(LimitRow, "id", waiting.keys() - {row.id for row in rows})}
    for line in lines:
        limits.set_numbers(keys, from_text(line.limits), 0)
    return sorted(((key, waiting[id]) for id, key in keys.items()), key=lambda each: (each[0].name, each[0].id))


def waited_for(tx: Tx, blocked: FiringRow) -> LimitRow | None:
    line = tx.get(LineRow, blocked.line or "")
    return tx.get(LimitRow, line.waits_for) if line else None


def holders(tx: Tx, key: LimitRow, most: int) -> list[FiringRow]:
    if key.firing_id:
        return tx.find(FiringRow, "id", [key.firing_id])
    mention = to_json(key.name)
    placed = [row for row in tx.rows("SELECT id, limits FROM {firings} WHERE holds IS NOT NULL") if mention in row[1]]
    return tx.find(FiringRow, "id", sorted(id for id, text in placed if key.id in ids_of(text))[:most])


def awaited_events(tx: Tx, after: str, limit: int) -> list[tuple[str, int]]:
    """The events that are awaited, by name, each with how many steps have yet to hear it."""
    query = "SELECT wait_for, COUNT(*) FROM {triggers} WHERE wait_for > :after AND heard IS NULL GROUP BY wait_for"
    return list(map(tuple, tx.rows(f"{query} ORDER BY wait_for LIMIT {limit}", after=after)))


def first_waiting(tx: Tx, key: LimitRow, most: int) -> Sequence[TriggerRow | FiringRow]:
    """The first of those that this key keeps waiting."""
    if not key.id.startswith(PREFIX):
        return tx.select(TriggerRow, f"WHERE t.turn_for = :id ORDER BY t.turn_at, t.id LIMIT {most}", id=key.id)
    first = "SELECT id FROM {waiting_lines} WHERE waits_for = :id ORDER BY turn, scheduled_at, firing_id LIMIT 1"
    in_order = f"WHERE t.line = :line ORDER BY t.turn, t.scheduled_at, t.id LIMIT {most}"
    return tx.select(FiringRow, in_order, line=tx.value(first, id=key.id) or "")


def first_expecting(tx: Tx, event: str, most: int) -> list[TriggerRow]:
    return tx.select(TriggerRow, f"WHERE t.wait_for = :name AND t.heard IS NULL LIMIT {most}", name=event)
