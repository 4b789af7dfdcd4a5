"""Step 3: a firing is committed first, then published, then marked as sent."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from beatstore.db.transaction import Tx, chunks
from beatstore.engine.agenda import Agenda
from beatstore.model import SECOND, Outcome
from beatstore.model.events import EventKind
from beatstore.model.limits import ids_of
from beatstore.model.rows import ALL_PAUSED, FiringRow, RecordRow
from beatstore.model.transitions import Transition

#: How long a process has to publish a firing before any other node may.
LEASE = 5 * SECOND
#: How many firings one transaction takes for sending. The rest of a wide fan-out is for any node.
MOST_TAKEN = 500

# The count of sends keeps a late mark from passing a newer message, such as a retry's, for sent.
_MARK_SENT = (
    f"UPDATE {{firings}} {{by_id}} SET {Transition.SEND.sql_change}, send_at = NULL, sent_at = :at, "
    "overdue_at = :check, queue = :queue, queue_priority = :priority, expires_at = COALESCE(expires_at, :expires) "
    f"WHERE id IN :ids AND {Transition.SEND.sql_condition} AND sends = :sends"
)


class Receipt(NamedTuple):
    """Where the broker took a firing's message."""

    firing: FiringRow
    queue: str  # empty if its route leads to no queue that this app knows
    priority: int
    lifetime: int | None  # how long the message may wait, if it expires


def is_all_paused(tx: Tx) -> bool:
    if tx.all_paused is None:
        tx.all_paused = bool(tx.rows(ALL_PAUSED))
    return tx.all_paused


def may_send(tx: Tx) -> bool:
    return tx.can_send is not None and not is_all_paused(tx)


def queue(work: Agenda, firing: FiringRow, due: int) -> None:
    """Put a firing in the outbox, and take it at once if it is due, has its places and this process can send it."""
    tx = work.tx
    Transition.QUEUE.apply(firing)
    firing.send_at, firing.sent_at, firing.overdue_at = due, None, None
    firing.token = firing.node = firing.progress = firing.on_death = None
    firing.sends += 1
    if firing.limits and not firing.holds:
        if due <= tx.now and may_send(tx):
            work.wanting[firing.id] = firing
    elif due <= tx.now and len(tx.outgoing) < MOST_TAKEN and may_send(tx) and tx.can_send and tx.can_send(firing):
        firing.send_at, firing.sent_at, firing.leases = tx.now + LEASE, tx.now, (firing.leases or 0) + 1
        tx.outgoing.append(firing)
    tx.leave_due(firing.send_at)
    tx.save(firing)


def note_unaccounted(firing: FiringRow) -> None:
    """Note that nobody knows what became of the firing's message, if it has had one. The next is then a copy."""
    if firing.tracked:
        firing.copy_of = firing.first_sent_at


def give_back(work: Agenda, firing: FiringRow) -> None:
    """Return the places of an attempt that is over. Its own row says whether it has any, so none comes twice."""
    if firing.holds:
        work.returned.update(ids_of(firing.limits))
    firing.holds = None


def remove(work: Agenda, firing: FiringRow) -> None:
    """Delete a firing, whatever its state."""
    give_back(work, firing)
    work.wanting.pop(firing.id, None)
    Transition.END.apply(firing)
    work.tx.remove(firing)


def take(work: Agenda, ids: Sequence[str]) -> list[str]:
    """Take these firings for sending, unless another node has. Returns those that this one cannot send."""
    tx, foreign = work.tx, []
    for firing in sorted(tx.find(FiringRow, "id", ids, "lock_free"), key=lambda row: (row.send_at or 0, row.id)):
        # Another node may have taken it between our poll and our lock, and would be sending it now.
        if firing.send_at is not None and firing.send_at <= tx.now:
            if firing.canvas:
                work.canvases = work.canvases or [firing]  # a page of steps is enough for one transaction
            elif tx.can_send and tx.can_send(firing):
                note_unaccounted(firing)
                queue(work, firing, tx.now)
            else:
                foreign.append(firing.id)
    return foreign


def mark_sent(tx: Tx, receipts: Iterable[Receipt], resend_after: int) -> None:
    """Note that the broker has these messages. A firing that a worker has claimed or sent back meanwhile is left."""
    alike: dict[tuple[str, int, int | None, int], list[str]] = defaultdict(list)
    untracked = []
    for firing, queue_name, priority, lifetime in receipts:
        if firing.tracked:
            alike[queue_name, priority, lifetime, firing.sends].append(firing.id)
        else:
            untracked.append(firing.id)
    for (queue_name, priority, lifetime, sends), ids in alike.items():
        for some in chunks(ids):
            tx.execute(
                _MARK_SENT,
                ids=some,
                sends=sends,
                at=tx.now,
                check=tx.now + resend_after,
                queue=queue_name,
                priority=priority,
                expires=None if lifetime is None else tx.now + lifetime,
            )
    _record_as_sent(tx, untracked)


def _record_as_sent(tx: Tx, ids: list[str]) -> None:
    for firing in tx.find(FiringRow, "id", ids, "lock"):
        if not firing.tracked:
            record = RecordRow(firing.id, firing.task, Outcome.SENT, tx.now, firing.trigger_id)
            record.grp, record.name, record.scheduled_at = firing.grp, firing.name, firing.scheduled_at
            record.parent_id, record.root_id = firing.parent_id, firing.root_id
            record.of_a_schedule, record.run_at = firing.of_a_schedule, firing.scheduled_at
            remove(Agenda(tx), firing)  # being untracked, it has no places
            tx.add(record)
            tx.emit(EventKind.FINISHED, record)
