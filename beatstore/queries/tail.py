"""Following `history` or `misfires` as they grow, seeing each new row once and no old one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from beatstore.db.transaction import Tx
from beatstore.model import SECOND

_END = 2**63 - 1
_PAGE = 5000
# A position is drawn before its transaction commits, so a gap may yet be filled. A rollback leaves one for good.
_GAP_LIFE = 600 * SECOND
_MOST_GAPS = 200


class _Span(NamedTuple):
    """Positions strictly between `low` and `high`, at which no row has been seen."""

    low: int
    high: int
    since: int


class Tail:
    """A position in a table that only grows at its end. The first `read` starts there, and returns nothing."""

    def __init__(self, table: str, time: str, *columns: str) -> None:
        self._table, self._time, self._columns = f"{{{table}}}", time, ", ".join(columns)
        self._gaps: list[_Span] = []
        self._last: tuple[int, str, int] | None = None  # the position, id and time of the newest row seen
        self.behind = False

    def read(self, tx: Tx) -> list[Sequence[Any]]:
        """The columns of rows that are new. If it raises, the next call sees the same rows."""
        if self._last is None:
            self._last = self._newest(tx, _END)
            return []
        last, found, gaps = self._checked(tx, self._last), [], []
        for low, high, since in (*self._gaps, _Span(last[0], _END, tx.now)):
            rows = tx.rows(
                f"SELECT seq, id, {self._time}, {self._columns} FROM {self._table} "
                f"WHERE seq > :low AND seq < :high ORDER BY seq LIMIT {_PAGE}",
                low=low,
                high=high,
            )
            found += [row[3:] for row in rows]
            edges = [low, *(row[0] for row in rows), high]
            gaps += [_Span(a, b, since) for a, b in zip(edges, edges[1:], strict=False) if a + 1 < b < _END]  # noqa: RUF007
            if rows and high == _END:
                last = tuple(rows[-1][:3])
        self._gaps = [gap for gap in gaps if gap.since + _GAP_LIFE > tx.now][-_MOST_GAPS:]
        self._last, self.behind = last, len(found) >= _PAGE
        return found

    def _newest(self, tx: Tx, until: int) -> tuple[int, str, int]:
        query = (
            f"SELECT seq, id, {self._time} FROM {self._table} WHERE {self._time} <= :until ORDER BY seq DESC LIMIT 1"
        )
        rows = tx.rows(query, until=until)
        return tuple(rows[0]) if rows else (0, "", 0)

    def _checked(self, tx: Tx, last: tuple[int, str, int]) -> tuple[int, str, int]:
        """The position to go on from. SQLite hands one out again once the newest rows have been pruned."""
        if not tx.dialect.reuses_serials or not last[0]:
            return last
        id = tx.value(f"SELECT id FROM {self._table} WHERE seq = :seq", seq=last[0])
        return last if id == last[1] else self._newest(tx, last[2])


def of_history() -> Tail:
    """Follows each new record's outcome, and how long after its slot it started."""
    return Tail("history", "finished_at", "outcome", "started_at - scheduled_at")


def of_misfires() -> Tail:
    """Follows each new misfire's reason and number of slots."""
    return Tail("misfires", "recorded_at", "reason", "slots")
