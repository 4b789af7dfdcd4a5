"""Step 4 for a plain run, which the store never sent: it becomes a firing as it begins, or from its report."""

from dataclasses import dataclass

from beatstore.db.transaction import Tx
from beatstore.engine import history, outbox
from beatstore.engine.agenda import Agenda
from beatstore.engine.claims import MAX_RECOVERIES, Claimant
from beatstore.model import Outcome
from beatstore.model.keys import is_drawn_by_a_store, is_random
from beatstore.model.rows import FiringRow, RecordRow
from beatstore.model.transitions import Transition


@dataclass
class PlainRun:
    """A run of a linked task that no trigger started."""

    task: str
    message: str | None
    next_message: str | None  # what would run it again, if its worker dies and it may be recovered
    retries: int
    redelivered: bool
    parent_id: str | None
    root_id: str | None
    age: int = 0  # how long ago it started
    app: str | None = None  # of its worker
    is_limited: bool = False
    is_over: bool = False  # the store hears of it from its report, which may come twice
    recoveries: int = 0  # that workers have given it through the broker, where the store could not
    is_sent_again: bool = False  # it is the last of those, and not a retry that followed

    @property
    def attempt(self) -> int:
        return self.retries + self.recoveries + 1

    def follows(self, firing: FiringRow) -> bool:
        """Whether it is a later run than the store has: a retry, or a recovery that only a worker could send."""
        is_later = self.retries > firing.retries or (self.is_sent_again and firing.next_message is None)
        return firing.trigger_id is None and is_later


def adopt(tx: Tx, id: str, run: PlainRun, by: Claimant) -> FiringRow | bool:
    """Make a plain run a firing. Otherwise say whether the task should run all the same, with no children."""
    firing = tx.get(FiringRow, id, "lock")
    if firing is None:
        return _adopt_new(tx, id, run, by)
    if firing.token == by.token:
        return by.again and firing
    if not firing.tracked:  # beat sent it untracked, and has yet to record that
        firing.tracked = True
    elif run.follows(firing) or (firing.trigger_id is None and firing.queued):
        firing.attempt = max(firing.attempt + (not firing.queued), run.attempt)
        firing.recoveries = max(firing.recoveries, run.recoveries)
    elif firing.trigger_id is None and run.redelivered and not firing.sends and firing.recoveries < MAX_RECOVERIES:
        firing.attempt, firing.recoveries = firing.attempt + 1, firing.recoveries + 1
    else:
        # A redelivery of what the store has sent again is a duplicate, or one too many. Anything else reuses an id.
        return not run.redelivered
    _take(tx, firing, run, by)
    tx.save(firing)
    return firing


def _adopt_new(tx: Tx, id: str, run: PlainRun, by: Claimant) -> FiringRow | bool:
    firing = FiringRow(id, run.task, tx.now - run.age, attempt=run.attempt, recoveries=run.recoveries)
    firing.parent_id, firing.root_id, firing.sender = run.parent_id, run.root_id, run.app
    _take(tx, firing, run, by)
    # Inserted before history is read: a twin that is just finishing holds this key until its record is there.
    tx.add(firing)
    tx.flush()
    record = history.latest(tx, id)
    if record and record.outcome == Outcome.SENT:
        firing.grp, firing.name, firing.scheduled_at = record.grp, record.name, record.scheduled_at or tx.now
        tx.save(firing)
        return firing
    is_new = not (record and _is_repeat(tx, run, record, by.token))
    if not (is_new and _may_have_id(tx, id, run, record)):
        outbox.remove(Agenda(tx), firing)
        return is_new
    if record:
        firing.reuses_id = True
        tx.save(firing)
    return firing


def _may_have_id(tx: Tx, id: str, run: PlainRun, record: RecordRow | None) -> bool:
    """A job's id stays the job's. Once that has ended, a run may borrow it to ask its limits."""
    if is_drawn_by_a_store(id) and tx.rows("SELECT 1 FROM {triggers} WHERE id = :id", id=id):
        return False
    return record is None or record.trigger_id is None or run.is_limited


def _is_repeat(tx: Tx, run: PlainRun, record: RecordRow, token: str) -> bool:
    """Whether a report or a delivery is of a run that history has. A caller that chooses ids may use one again."""
    may_be_a_copy = bool(record.was_resent) or is_random(record.id)
    if run.is_over:
        own = "SELECT 1 FROM {history} WHERE id = :id AND token = :token"
        return may_be_a_copy or bool(tx.rows(own, id=record.id, token=token))
    if record.outcome in (Outcome.LOST, Outcome.CANCELLED):  # an attempt may have sent a retry before it died
        return run.redelivered and run.retries < record.attempts
    return run.redelivered and may_be_a_copy


def _take(tx: Tx, firing: FiringRow, run: PlainRun, by: Claimant) -> None:
    Transition.ADOPT.apply(firing)
    firing.token, firing.node, firing.recover, firing.on_death = by.token, by.node, by.recover, by.on_death
    firing.message, firing.next_message, firing.retries = run.message, run.next_message, run.retries
    firing.started_at, firing.claimed_at = firing.started_at or tx.now - run.age, tx.now
    firing.send_at = firing.copy_of = firing.overdue_at = firing.expires_at = firing.line = None
