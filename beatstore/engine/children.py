"""What a parent's ending does to each continuation: it is released, discarded or parked."""

from beatstore.engine import endings, history, inheritance, joins, results, timing, trigger_state
from beatstore.engine.agenda import Agenda, Ended
from beatstore.model import On, Outcome, releases
from beatstore.model.events import EventKind
from beatstore.model.rows import RecordRow, TriggerRow
from beatstore.model.states import ParentKind
from beatstore.model.transitions import Transition

AWAITING_ONLY = "AND t.stage = 'awaiting'"
_ANY_OUTCOME = On.ANY_OUTCOME.value


def settle_listed(work: Agenda) -> None:
    parents, linked, work.parents, work.linked = work.parents, work.linked, {}, []
    for child, parent in linked:
        release(work, child, parent)
    made = {child.id for child, _ in linked}
    others = [id for id in parents if id not in work.children]
    waiting = [child for id in parents for child in work.children.pop(id, ()) if child.id not in work.removed]
    waiting += work.tx.find(TriggerRow, "parent_id", others, "lock", AWAITING_ONLY)
    for child in sorted(waiting, key=lambda child: child.id):
        if child.id not in made:
            settle(work, child, parents[str(child.parent_id)])
    for child in joins.note_endings(work, {id: ended for id, ended in parents.items() if ended.joined}):
        settle(work, child, Ended(joins.as_parent(work.tx, child)))


def settle(work: Agenda, child: TriggerRow, ended: Ended) -> None:
    parent = ended.record
    if child.parent_kind == ParentKind.TURN:
        child.parent_kind = child.parent_id = None
        release(work, child, None)
    elif parent is None or (ended.gone and not child.is_step):
        if child.released_on & _ANY_OUTCOME == _ANY_OUTCOME:
            release(work, child, None)
        else:
            endings.park(work, child, f"Its parent {ended.gone}, with no outcome. Reset it to run it anyway.")
    elif (
        parent.outcome == Outcome.NOT_EXECUTED
        and not ended.gone
        and (not child.is_step or child.parent_kind == ParentKind.START)
    ):
        return  # the parent is parked, and may yet be reset
    elif releases(child.released_on, parent.outcome):
        release(work, child, results.of_batch(work.tx, parent) if child.pass_result else parent)
    elif parent.outcome != Outcome.LOST or child.is_step:
        _discard(work, child, parent, history.why_discarded(history.label(parent), parent, child.released_on))
    elif not ended.fires_again:
        child.released_by, child.run_id = parent.id, parent.run
        why = f"Its parent {history.label(parent)} was lost, so nobody knows whether that work was done."
        endings.park(work, child, f"{why} Retry the parent, or reset this trigger to run it anyway.")


def release(work: Agenda, child: TriggerRow, parent: RecordRow | None) -> None:
    tx, trouble = work.tx, None
    try:
        in_time = timing.set_release_slot(tx, child)
    except timing.UNUSABLE_SCHEDULE as error:
        in_time, trouble = True, trigger_state.unusable_schedule(error)
    if not in_time:
        _discard(work, child, parent, "It was released, but its end time or its calendar left no time to run.")
    elif trouble := (inheritance.inherit(tx, child, parent) if parent else None) or trouble:
        endings.park(work, child, trouble)
    else:
        Transition.RELEASE.apply(child)
        tx.emit(EventKind.RELEASED, child)
        activated(work, child)


def activated(work: Agenda, step: TriggerRow) -> None:
    """Fire a step that has just become active, when it is due. It keeps its run open."""
    work.wake(step)
    if step.run_id and not step.recurring:
        work.review(step.run_id)
        work.signs_of_life[step.run_id].append(step)


def _discard(work: Agenda, child: TriggerRow, parent: RecordRow | None, reason: str) -> None:
    record = history.of_trigger(child, Outcome.DISCARDED, reason, work.tx.now)
    if parent:
        record.parent_id, record.cause_id, record.payload_error = parent.id, parent.cause, parent.payload_error
        record.payload, record.run_at = inheritance.descend(work.tx, record, parent, child.payload), None
    endings.end_trigger(work, child, record)
