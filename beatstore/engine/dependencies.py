"""A new continuation and its parents: finding and locking them, and making the child wait for them."""

import graphlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from beatstore.db.transaction import Tx
from beatstore.engine import batches, children, history, joins, lookup, results
from beatstore.engine.agenda import Agenda, Ended
from beatstore.model import Key, Outcome
from beatstore.model.errors import InvalidTrigger, ParentNotFound
from beatstore.model.rows import BatchRow, FiringRow, JoinRow, RecordRow, TriggerRow
from beatstore.model.states import ParentKind, Stage
from beatstore.model.transitions import Transition

#: The parent name of a continuation whose batch, if unknown, counts as finished and empty.
MISSING_OK = "missing_ok"

Parent = TriggerRow | BatchRow | FiringRow | RecordRow


class ParentName(NamedTuple):
    """How a child names one parent."""

    kind: ParentKind | None
    id: str | None
    grp: str | None
    name: str | None

    @property
    def key(self) -> Key:
        return Key(str(self.name), str(self.grp))


def named_by(child: TriggerRow) -> list[ParentName]:
    if child.parent_kind == ParentKind.JOIN:
        return [ParentName(*each) for each in json.loads(str(child.parent_list))]
    return [ParentName(child.parent_kind, child.parent_id, child.parent_grp, child.parent_name)]


def check_fields(trigger: TriggerRow) -> None:
    """Refuse fields that do not go together."""
    if (
        (trigger.watches_runs or trigger.on_late)
        and (trigger.parent_kind not in (None, ParentKind.TURN) or trigger.batch_id)
        and not trigger.recurring
    ):
        raise InvalidTrigger(
            f"{trigger.key} is a step of its parent's run, so it takes none of overlap_scope, finish_within, on_late, "
            "on_failure and pause_after_failures. Give them to the first step."
        )
    if trigger.wait_for and trigger.recurring:
        raise InvalidTrigger(f"Trigger {trigger.key} recurs, and an event happens once, so it takes no wait_for.")
    if trigger.timeout and not (trigger.wait_for or trigger.stage == Stage.HELD):
        raise InvalidTrigger(f"The timeout of {trigger.key} is for wait_for or hold. For a task, set its time_limit.")
    if trigger.on_late and not trigger.finish_within:
        raise InvalidTrigger(f"Trigger {trigger.key} has on_late, but no finish_within to say when it is late.")


def resolve(tx: Tx, child: TriggerRow, same_call: Mapping[Key, TriggerRow]) -> list[Parent]:
    """Find the child's parents. An unfinished one stays locked, so it cannot end before the child is stored."""
    names = named_by(child)
    found = {name: _find(tx, child, name, same_call) for name in sorted(set(names), key=str)}  # one order for all
    return [found[name] for name in names]


def _find(tx: Tx, child: TriggerRow, name: ParentName, same_call: Mapping[Key, TriggerRow]) -> Parent:
    parent: Parent | None
    if name.kind == ParentKind.KEY:
        parent = same_call.get(name.key) or lookup.find(tx, name.key)
        if parent is None:
            raise ParentNotFound(child.key, name.key)
    elif name.kind == ParentKind.BATCH:
        parent = _batch(tx, str(name.id), name.name == MISSING_OK)
    else:
        parent = _job(tx, str(name.id))
    if isinstance(parent, BatchRow) and parent.canvas:  # it is its canvas that ends
        parent = _job(tx, parent.id)
    if parent is None:
        raise ParentNotFound(
            child.key,
            name.id,
            f"{child.key} continues after the {name.kind} {name.id}, which is not in the store: "
            "it was rolled back, was not committed when this transaction began, or has been pruned from history.",
        )
    if isinstance(parent, TriggerRow) and not parent.tracked:
        raise InvalidTrigger(
            f"{child.key} cannot continue after {parent.key}, which is untracked: no worker reports how it ends. "
            'Add Chains(app) to the app that its workers run, and give the entry "options": {"chains": {}} '
            "if beat does not import its task. A broadcast is never tracked."
        )
    if isinstance(parent, FiringRow) and parent.id != parent.trigger_id:
        what = f"a firing of the trigger {parent.key}. Name that trigger" if parent.key else "a plain run. Add a link"
        raise InvalidTrigger(f"{child.key} cannot continue after {parent.id}, which is no job but {what} instead.")
    if isinstance(parent, RecordRow) and parent.outcome == Outcome.SENT:
        raise InvalidTrigger(f"{child.key} cannot continue after {parent.id}: it is untracked, and has no outcome.")
    if isinstance(parent, RecordRow) and parent.retried_as not in (None, parent.id):
        return _find(tx, child, ParentName(ParentKind.JOB, parent.retried_as, None, None), same_call)
    _write_to(tx, parent)
    return parent


def _batch(tx: Tx, id: str, missing_ok: bool) -> BatchRow | None:
    batch = tx.get(BatchRow, id, "lock")
    if batch is None and tx.on_fresh_connection and tx.latest(lambda reader: reader.get(BatchRow, id)):
        return None  # newer than the caller's snapshot, which is not the same as missing
    if batch is None:
        return BatchRow(id, None, 0, tx.now, finished_at=tx.now) if missing_ok else None
    return batch


def _job(tx: Tx, id: str) -> Parent | None:
    # Where the caller's isolation makes a lock on a missing row block inserts around it, look before locking.
    finished = tx.latest(lambda reader: _finished(reader, id)) if tx.on_fresh_connection else None
    if finished and (finished.outcome != Outcome.DISCARDED or not _revived_here(tx, id)):
        return history.latest(tx, id) if finished.outcome == Outcome.DISCARDED else finished
    if trigger := tx.get(TriggerRow, id, "lock"):
        return trigger
    if tx.on_fresh_connection and not finished and (finished := tx.latest(lambda reader: _finished(reader, id))):
        return finished
    if firing := tx.get(FiringRow, id, "lock"):  # removed, but still running
        return firing
    return _last_outcome(tx, id)


def _revived_here(tx: Tx, id: str) -> bool:
    return tx.get(TriggerRow, id) is not None and tx.get(TriggerRow, id, "lock") is not None


def _write_to(tx: Tx, parent: Parent) -> None:
    """Make a write that changes nothing, where a lock is not enough.

    A REPEATABLE READ transaction that ends the parent later cannot see the child. The write makes it fail with a
    serialization error, where it would have left the child waiting.
    """
    if not tx.dialect.locks_go_unnoticed:
        return
    if isinstance(parent, BatchRow) and parent.pending:
        tx.rows("UPDATE {batches} SET total = total WHERE id = :id RETURNING 1", id=parent.id)
    elif isinstance(parent, TriggerRow) and parent.is_parent:  # the first child's mark is a write already
        tx.rows("UPDATE {triggers} SET is_parent = TRUE WHERE id = :id RETURNING 1", id=parent.id)


def _finished(tx: Tx, id: str) -> RecordRow | None:
    if tx.rows("SELECT 1 FROM {triggers} WHERE id = :id UNION ALL SELECT 1 FROM {firings} WHERE id = :id", id=id):
        return None
    return _last_outcome(tx, id)


def _last_outcome(tx: Tx, id: str) -> RecordRow | None:
    record = history.latest(tx, id)
    return None if record is None or record.outcome == Outcome.NOT_EXECUTED else record


def refuse_cycles(tx: Tx, families: Sequence[tuple[TriggerRow, list[Parent]]], replaced: bool) -> None:
    """Raise if these children would wait for each other. Stored triggers count only if one is being `replaced`."""
    graph = {child.id: [parent.id for parent in parents] for child, parents in families}
    names = {child.id: child.key for child, _ in families}
    above = {id for ids in graph.values() for id in ids} if replaced else set()
    while above := above - graph.keys():
        waiting = tx.find(TriggerRow, "id", above, "lock", children.AWAITING_ONLY)
        for row in waiting:
            unmet = (each for each in results.parents_of(tx, row.id) if each.outcome is None) if row.unmet else None
            graph[row.id] = [each.parent_id for each in unmet] if unmet else [str(row.parent_id)]
        names |= {row.id: row.key for row in waiting}
        above = {id for row in waiting for id in graph[row.id]}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(str(names[id]) for id in error.args[1][:20])
        raise InvalidTrigger(
            f"These triggers wait for each other in a cycle, so none would ever run: {cycle}. Remove one `after`."
        ) from None


def attach(work: Agenda, child: TriggerRow, parents: list[Parent], again: bool = False) -> None:
    """Make the child wait, `again` if it has been stored before. The marks on a parent spare other endings a query."""
    tx, is_join = work.tx, child.parent_kind == ParentKind.JOIN
    Transition.WAIT.apply(child)
    for row in results.parents_of(tx, child.id, tx.past_snapshot) if again else ():
        tx.remove(row)
    child.run_id = None if child.recurring or child.parent_kind == ParentKind.TURN else parents[0].run
    child.unmet = len(parents) if is_join else None
    for place, parent in enumerate(parents):
        if isinstance(parent, TriggerRow):
            parent.is_parent, parent.is_joined = True, parent.is_joined or is_join or None
            tx.save(parent)
        if is_join:
            tx.add(JoinRow(child.id, place, parent.id, tx.now))
        else:
            child.parent_id = parent.id
        if child.parent_kind == ParentKind.JOB and not isinstance(parent, BatchRow):
            child.parent_grp, child.parent_name = parent.grp, parent.name


def settle_if_finished(work: Agenda, child: TriggerRow, parents: list[Parent]) -> None:
    tx, ended = work.tx, dict[int, RecordRow]()
    for place, parent in enumerate(parents):
        if isinstance(parent, RecordRow):
            ended[place] = parent
        elif isinstance(parent, BatchRow) and parent.finished_at is not None:
            ended[place] = batches.as_parent(tx, parent)
    if child.parent_kind != ParentKind.JOIN:
        if ended:
            children.settle(work, child, Ended(ended[0]))
    elif ended:
        for row in results.parents_of(tx, child.id, "lock"):
            if row.place in ended:
                joins.note(work, child, row, Ended(ended[row.place]))
        if not child.unmet:
            children.settle(work, child, Ended(joins.as_parent(tx, child)))
