"""Triggers as operators browse and search them, at a cost that does not grow with the store."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from beatstore.db.transaction import Tx
from beatstore.model import DEFAULT_GROUP, Key, State
from beatstore.model.rows import TriggerRow
from beatstore.queries import listings

#: No index finds text in the middle of a name, so only this many triggers are read through.
WINDOW = 5000
_MOST_GROUPS = 50
_CONTAINS = " OR ".join(
    f"LOWER(t.{column}) LIKE :lower ESCAPE '!' OR t.{column} LIKE :typed ESCAPE '!'"
    for column in ("name", "grp", "task")
)


class _Range(NamedTuple):
    """The keys above `floor`, up to and with `top`."""

    floor: Key | None
    top: Key | None

    def holds(self, key: Key) -> bool:
        above = self.floor is None or _order(key) > _order(self.floor)
        return above and (self.top is None or _order(key) <= _order(self.top))


# A job with no name goes by its id, which begins with the time. In key order these would bury every other trigger.
_IDS = _Range(Key("019"), Key("01g"))
_RANGES = (_Range(None, _IDS.floor), _Range(_IDS.top, None), _IDS)


class Found(NamedTuple):
    rows: list[TriggerRow]
    #: False if, beyond the window, only the start of a name or a whole task name or id could match.
    thorough: bool


def _order(key: Key) -> tuple[str, str]:
    return key.group, key.name


def groups(tx: Tx, limit: int = _MOST_GROUPS) -> list[str]:
    """The names of the groups. It takes one step through the index for each, however many triggers that has."""
    found = [""]
    query = "SELECT grp FROM {triggers} WHERE grp > :last ORDER BY grp LIMIT 1"
    while len(found) <= limit and (group := tx.value(query, last=found[-1])) is not None:
        found.append(group)
    return found[1:]


def browse(
    tx: Tx,
    limit: int,
    after: Key | None = None,
    state: State | None = None,
    group: str | None = None,
    task: str | None = None,
    text: str | None = None,
) -> Found:
    """Triggers in the order of their keys, but with the unnamed jobs of the default group last."""
    ranges = _RANGES if group in (None, DEFAULT_GROUP) else (_Range(None, None),)
    first = next(place for place, each in enumerate(ranges) if after is None or each.holds(after))
    rows, thorough = list[TriggerRow](), True
    for each in ranges[first:]:
        reader = _Reader(tx, limit - len(rows), after or each.floor, state, group, task)
        found = Found(reader.up_to(each.top), True) if text is None else reader.search(each, text)
        rows, thorough, after = rows + found.rows, thorough and found.thorough, None
        if len(rows) == limit:
            break
    return Found(rows, thorough)


@dataclass
class _Reader:
    tx: Tx
    limit: int
    after: Key | None
    state: State | None
    group: str | None
    task: str | None

    def up_to(
        self, top: Key | None, also: str = "1 = 1", group: str | None = None, task: str | None = None, **values: Any
    ) -> list[TriggerRow]:
        """The last group is read by itself, since a bound on whole keys does not end a scan inside a group."""
        group = group or self.group

        def read(limit: int, within: str | None, bound: str, **more: str) -> list[TriggerRow]:
            tx, condition = self.tx, f"({also}){bound}"
            return listings.triggers(
                tx, limit, self.after, self.state, within, task or self.task, condition, **values, **more
            )

        if top is None or (group is not None and group < top.group):
            return read(self.limit, group, "")
        earlier = group is None and (self.after is None or self.after.group < top.group)
        rows = read(self.limit, None, " AND t.grp < :top", top=top.group) if earlier else []
        if len(rows) < self.limit and group in (None, top.group):
            rows += read(self.limit - len(rows), top.group, " AND t.name <= :top", top=top.name)
        return rows

    def search(self, within: _Range, text: str) -> Found:
        typed = "%" + re.sub(r"([!%_])", r"!\1", text) + "%"
        edge = self._edge(within)
        rows = self.up_to(edge or within.top, _CONTAINS, typed=typed, lower=typed.lower())
        if edge is None or len(rows) == self.limit:
            return Found(rows, edge is None)
        for group in [self.group] if self.group else groups(self.tx):
            starts = "t.name >= :low AND t.name < :high"
            rows += self.up_to(within.top, starts, group, low=text, high=text + "\U0010ffff")
        rows += self.up_to(within.top, "t.id = :id", id=text)
        if self.task in (None, text):
            rows += self.up_to(within.top, task=text)
        distinct = {_order(row.key): row for row in rows}
        return Found([distinct[key] for key in sorted(distinct)[: self.limit]], False)

    def _edge(self, within: _Range) -> Key | None:
        """The last key of the window, if the range goes on beyond it."""
        state = None if self.state in (None, State.BLOCKED) else str(self.state)
        conditions, position = listings.beyond(self.tx, within.floor, self.group)
        where, given = listings.where(conditions, state=state, grp=self.group, task=self.task)
        query = f"SELECT t.name, t.grp FROM {{triggers}} t {where} ORDER BY t.grp, t.name LIMIT 2 OFFSET {WINDOW - 1}"
        keys = [Key(*row) for row in self.tx.rows(query, **given, **position)]
        return keys[0] if len(keys) == 2 and within.holds(keys[1]) else None
