"""A worker's say on limits, between its claim and the task's start.

Only the worker is sure of the task's own limits and of its arguments, and only its start can count for a rate.
"""

from collections.abc import Sequence

from beatstore.db.transaction import Tx
from beatstore.engine import claims, limits, outbox
from beatstore.engine.settlement import Settlement
from beatstore.model import SECOND
from beatstore.model.limits import Use, ids_of, to_text
from beatstore.model.rows import DEFAULT_PRIORITY, FiringRow
from beatstore.model.states import Holds

#: How long a worker waits for a start under a rate. For any longer, the firing goes back to the store.
_LONGEST_WAIT = SECOND // 4


class CannotWait(Exception):
    """The attempt may not start, and the store could not send it again."""


def is_settled(claimed: FiringRow, uses: Sequence[Use]) -> bool:
    """Whether the sender has done all that these limits ask."""
    return claimed.limits == to_text(uses) and claimed.holds == (Holds.PLACES if uses else None)


def admit(
    tx: Tx, id: str, token: str, uses: Sequence[Use], message: str | None, is_stored: bool, expires_at: int | None
) -> int | None:
    """Returns how long the claimed attempt must wait to start, or None if it is no longer this worker's.

    Unless the store sent it, and so it `is_stored`, `message` is what would send it again.
    """
    firing = tx.get(FiringRow, id, "lock")
    if firing is None or firing.token != token:
        return None
    held, wanted = ids_of(firing.limits) if firing.holds else set(), ids_of(text := to_text(uses))
    keys = tx.lock_or_add(map(limits.blank, held | wanted))
    tx.read_clock()
    limits.set_numbers(keys, uses, tx.now if text != firing.limits else firing.limits_at or 0)
    new, paced = [keys[id] for id in wanted - held], [keys[id] for id in wanted if keys[id].spacing]
    start = max([tx.now, *(key.started_at + (key.spacing or 0) for key in paced if key.started_at)])
    must_wait = limits.refusing(tx, new) or start > tx.now + (0 if tx.config.clock else _LONGEST_WAIT)
    if must_wait and not (is_stored or message):
        raise CannotWait
    with Settlement(tx) as work:
        work.returned.update(held if must_wait else held - wanted)
        work.limits_due |= wanted if text != firing.limits else set()  # they may have more room now
        firing.limits, firing.limits_at, firing.holds = text, None, None
        if must_wait:
            claims.undo(firing, expires_at)
            firing.next_message, firing.turn = (
                message or firing.next_message,
                -DEFAULT_PRIORITY if firing.turn is None else firing.turn,
            )
            outbox.queue(work, firing, tx.now)
        else:
            for key in new:
                limits.take(tx, key)
            for key in paced:
                key.started_at, key.sent_at = start, max(start, key.sent_at or 0)
            firing.holds = limits.kind_of_hold(paced) if uses else None
        for row in (firing, *keys.values()):
            tx.save(row)
    return None if must_wait else start - tx.now
