"""Places under limits: a firing takes them when it is sent, and waits in a line while it cannot.

Firings that need the same keys share a line, and a line waits for one key, the one that last refused it. So a key
that frees a place looks at the first of a few lines, however many firings wait. Whoever joins a line or frees a place
has locked that key, so no wake-up is lost. Only a node gives out places: a client leaves that to the next poll.
"""

from collections.abc import Iterable, Sequence

from beatstore.db.transaction import Tx
from beatstore.engine import outbox
from beatstore.engine.agenda import Agenda
from beatstore.model import SECOND
from beatstore.model.key_rows import LimitRow, LineRow
from beatstore.model.limits import PREFIX, Use, from_text, ids_of
from beatstore.model.rows import FiringRow
from beatstore.model.states import Holds
from beatstore.model.text import digest, to_json
from beatstore.model.transitions import Transition

Keys = dict[str, LimitRow]

#: A firing under a rate is sent up to this long before its start, so that the way to its worker costs no throughput.
_LEAD = SECOND // 20
#: When to look again at what another transaction had locked.
_SOON = SECOND // 50
_MOST_LINES = 100  # that one transaction sees to


def blank(id: str) -> LimitRow:
    return LimitRow(id, id.removeprefix(PREFIX))


def set_numbers(keys: Keys, uses: Iterable[Use], at: int) -> None:
    """Give the keys the numbers of these uses. The newest holds, and none takes away a number that it leaves out."""
    for use in uses:
        if use.key is not None:
            key = keys[use.id]
            if is_newest := at >= (key.stated_at or 0):
                key.stated_at = at
            if use.concurrent and (is_newest or not key.concurrent):
                key.concurrent = use.concurrent
            if use.spacing and (is_newest or not key.spacing):
                key.spacing, key.rate = use.spacing, to_json(use.rate)


def _lead(tx: Tx) -> int:
    return 0 if tx.config.clock else _LEAD


def _next_start(tx: Tx, key: LimitRow) -> int:
    return max(tx.now, (key.sent_at or 0) + (key.spacing or 0)) if key.sent_at else tx.now


def _room(tx: Tx, key: LimitRow) -> int:
    """How many more firings may be sent now."""
    room = outbox.MOST_TAKEN if key.concurrent is None else key.concurrent - key.taken
    if key.spacing:
        room = min(room, (tx.now + _lead(tx) - _next_start(tx, key)) // key.spacing + 1)
    return min(max(room, 0), outbox.MOST_TAKEN)


def refusing(tx: Tx, keys: Iterable[LimitRow]) -> LimitRow | None:
    """The first of the keys at which a newcomer has to wait."""
    return next((key for key in keys if key.has_line or not _room(tx, key)), None)


def take(tx: Tx, key: LimitRow) -> None:
    key.taken += 1
    if key.spacing:
        key.sent_at = _next_start(tx, key)


def kind_of_hold(keys: Iterable[LimitRow]) -> Holds:
    return Holds.PLACES_WITH_RATE if any(key.spacing for key in keys) else Holds.PLACES


def share_out(work: Agenda) -> None:
    """Take back the places on the agenda, and give out what there is."""
    tx = work.tx
    arrivals, returned, due = sorted(work.wanting.values(), key=_place), work.returned, work.limits_due
    work.wanting, work.returned, work.limits_due = {}, type(returned)(), set()
    keys = {key.id: key for key in tx.find(LimitRow, "id", returned, "lock", "ORDER BY t.id")}
    for key in keys.values():
        key.taken -= returned[key.id]
    stuck: set[str] = set()
    if outbox.may_send(tx):
        _lock_free(tx, keys, due.union(*(ids_of(firing.limits) for firing in arrivals)))
        _receive(work, keys, arrivals)
        stuck = _serve_lines(work, keys)
    for key in keys.values():
        is_full = key.concurrent is not None and key.taken >= key.concurrent
        next_look = max(_next_start(tx, key) - _lead(tx) // 2, tx.now + _SOON * (key.id in stuck))
        key.due_at = next_look if key.has_line and not is_full else None
        tx.save(key)


def _lock_free(tx: Tx, keys: Keys, ids: set[str]) -> None:
    """Add to `keys` those that no other transaction has locked."""
    keys |= {key.id: key for key in tx.find(LimitRow, "id", ids - keys.keys(), "lock_free")}
    if absent := ids - keys.keys():
        keys |= tx.lock_or_add(map(blank, absent - {key.id for key in tx.find(LimitRow, "id", absent)}))


def _place(waiting: FiringRow | LineRow) -> tuple[int, int, str]:
    return waiting.turn or 0, waiting.scheduled_at, waiting.firing_id if isinstance(waiting, LineRow) else waiting.id


def _needed(keys: Keys, limits: str | None) -> list[LimitRow] | None:
    """None if another transaction has one of them locked."""
    ids = ids_of(limits)
    return [keys[id] for id in sorted(ids)] if ids <= keys.keys() else None


def _let_go(work: Agenda, firing: FiringRow, needed: Sequence[LimitRow]) -> None:
    for key in needed:
        take(work.tx, key)
    firing.holds, firing.line = kind_of_hold(needed), None
    outbox.queue(work, firing, work.tx.now)


def _receive(work: Agenda, keys: Keys, arrivals: list[FiringRow]) -> None:
    tx, ready, refused = work.tx, dict[FiringRow, list[LimitRow]](), dict[str, LineRow]()
    for firing in sorted(arrivals, key=lambda firing: firing.id):
        if (needed := _needed(keys, firing.limits)) is None:
            firing.send_at = tx.now + _SOON
        else:
            set_numbers(keys, from_text(firing.limits), firing.limits_at or 0)
            firing.limits_at, ready[firing] = None, needed
        tx.save(firing)
    for firing in sorted(ready, key=_place):
        if key := refusing(tx, ready[firing]):
            Transition.BLOCK.apply(firing)
            firing.line, firing.send_at, firing.turn = (
                digest(*(key.id for key in ready[firing])),
                None,
                firing.turn or 0,
            )
            refused.setdefault(firing.line, LineRow(firing.line, str(firing.limits), key.id, *_place(firing)))
            key.has_line = True
        else:
            _let_go(work, firing, ready[firing])
    for line in tx.find(LineRow, "id", refused, "lock"):
        line.turn, line.scheduled_at, line.firing_id = min(_place(line), _place(refused.pop(line.id)))
        tx.save(line)
    for line in refused.values():
        tx.add(line)


def _serve_lines(work: Agenda, keys: Keys) -> set[str]:
    """Returns the keys whose first line could not be seen to, since another transaction had locked what it needs."""
    tx, stuck = work.tx, set[str]()
    first_two = "WHERE t.waits_for IN :ids ORDER BY t.turn, t.scheduled_at, t.firing_id LIMIT 2"
    for _ in range(_MOST_LINES):
        ids = [id for id, key in keys.items() if key.has_line and _room(tx, key) and id not in stuck][:_MOST_LINES]
        if not ids:
            break
        if not (lines := tx.select(LineRow, first_two, "lock", "waits_for", ids=ids)):
            for id in ids:
                keys[id].has_line = False
        elif not _serve(work, keys, *lines):
            stuck.add(lines[0].waits_for)
    return stuck


def _serve(work: Agenda, keys: Keys, line: LineRow, next_line: LineRow | None = None) -> bool:
    """Send those of a line that come before the next one, or move it to a key that has no room."""
    tx = work.tx
    _lock_free(tx, keys, ids_of(line.limits))
    if (needed := _needed(keys, line.limits)) is None:
        return False
    set_numbers(keys, from_text(line.limits), 0)  # a key that no line waited for may have been forgotten
    tx.save(line)
    tightest = min(needed, key=lambda key: _room(tx, key))
    if not (room := _room(tx, tightest)):
        line.waits_for, tightest.has_line = tightest.id, True
        return True
    in_order = f"WHERE t.line = :line ORDER BY t.turn, t.scheduled_at, t.id LIMIT {room + 1}"
    for count, firing in enumerate(tx.select(FiringRow, in_order, "lock_free", "line", line=line.id)):
        if count == room or (next_line and _place(firing) > _place(next_line)):
            line.turn, line.scheduled_at, line.firing_id = _place(firing)
            tx.save(line)
            return True
        Transition.UNBLOCK.apply(firing)
        _let_go(work, firing, needed)
    if tx.rows("SELECT 1 FROM {firings} WHERE line = :line LIMIT 1", line=line.id):
        return False
    tx.remove(line)
    return True
