"""Standing rules of the form "after every run of task A, run B"."""

import graphlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from beatstore.db.transaction import Tx
from beatstore.engine import history
from beatstore.model import On, Outcome, new_id, releases
from beatstore.model.errors import InvalidTrigger
from beatstore.model.rows import LinkRow, RecordRow, TriggerRow
from beatstore.model.text import to_json


def refuse_cycles(edges: Iterable[tuple[str, str]]) -> None:
    graph: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for parent, child in edges:
        graph.add(child, parent)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        raise InvalidTrigger(
            f"These links form a cycle, which would never end: {' -> '.join(error.args[1])}. Remove one of them."
        ) from None


def lock_writers(tx: Tx) -> None:
    """Wait for every other transaction that is changing links or declarations."""
    tx.rows("SELECT 1 FROM {meta} WHERE id = 'identity' {lock}")


def lock_all(tx: Tx) -> dict[str, LinkRow]:
    lock_writers(tx)  # two writers could each add half of a cycle
    return {link.id: link for link in tx.select(LinkRow, "", "lock")}


def put(tx: Tx, stored: dict[str, LinkRow], link: LinkRow) -> None:
    if link.id in stored:
        tx.remove(stored[link.id])
    stored[link.id] = replace(link, stored_at=tx.now)
    tx.add(stored[link.id])


def add(tx: Tx, link: LinkRow) -> None:
    """Only the links below the new one's child can close a cycle, so only they are read."""
    lock_writers(tx)  # two writers could each add half of a cycle
    edges, seen, tasks = [(link.parent, link.child)], {link.child}, {link.child}
    while tasks:
        below = tx.find(LinkRow, "parent", tasks, "lock")
        edges += [(each.parent, each.child) for each in below]
        tasks = {each.child for each in below} - seen
        seen |= tasks
    refuse_cycles(edges)
    put(tx, {old.id: old for old in tx.find(LinkRow, "id", [link.id], "lock")}, link)


def remove(tx: Tx, parent: str, child: str) -> bool:
    lock_writers(tx)
    found = [link for link in tx.find(LinkRow, "parent", [parent], "lock") if link.child == child]
    live = {id for text in tx.column("SELECT links FROM {node_declarations}") for id in json.loads(text)}
    if declared := [link.app for link in found if link.id in live]:
        raise InvalidTrigger(
            f"The link from {parent} to {child} is declared by running nodes of the app {declared[0]!r}, which "
            "would store it again. Remove its @continues_after and deploy."
        )
    for link in found:
        tx.remove(link)
    return bool(found)


def _message_below(link: LinkRow, parent: RecordRow) -> str:
    """The link's message, in the context of its parent."""
    context = json.loads(parent.context) if parent.context else json.loads(parent.message or "{}").get("context", {})
    return to_json({**json.loads(link.message), "context": context})


def new_child(link: LinkRow, after: RecordRow, now: int) -> TriggerRow:
    """A job for one run of the link's child, which has no parent yet."""
    id = new_id()
    child = TriggerRow(
        id, id, link.child, message=_message_below(link, after), is_job=True, sender=after.sender, created_at=now
    )
    child.released_on, child.pass_result = link.released_on, bool(link.pass_result)
    child.tracked, child.limits = not link.broadcast, link.limits
    child.delay, child.exclusive_name, child.group_paused = link.delay, link.exclusive_name, link.group_paused
    return child


def linked_tasks(tx: Tx) -> frozenset[str]:
    return frozenset(tx.column("SELECT DISTINCT parent FROM {links}"))


class Followed(NamedTuple):
    """The links that one ending runs, each with the parent that its child sees, and the discards to record."""

    runs: list[tuple[LinkRow, RecordRow]]
    discards: list[RecordRow]


NOTHING = Followed([], [])


def follow(ended: RecordRow, links_below: Callable[[Collection[str]], list[LinkRow]]) -> Followed:
    if ended.outcome == Outcome.NOT_EXECUTED:
        return NOTHING
    incoming = _reachable(ended, links_below)
    endings = {ended.task: ended}
    runs: list[tuple[LinkRow, RecordRow]] = []
    worth_recording: set[str] = set()
    graph = {child: {link.parent for link in links} for child, links in incoming.items()}
    for task in graphlib.TopologicalSorter(graph).static_order():
        reached = [(link, endings[link.parent]) for link in incoming.get(task, ()) if link.parent in endings]
        matched = [(link, parent) for link, parent in reached if releases(link.released_on, parent.outcome)]
        if matched:
            runs.append(matched[0])
            worth_recording.add(matched[0][1].id)
        elif reached:
            link, parent = reached[0]
            endings[task] = _discard(link, parent)
            if any(link.released_on & On.SUCCESS.value for link, _ in reached):
                worth_recording.add(endings[task].id)
    return Followed(
        runs, [record for record in endings.values() if record is not ended and record.id in worth_recording]
    )


def _reachable(ended: RecordRow, links_below: Callable[[Collection[str]], list[LinkRow]]) -> dict[str, list[LinkRow]]:
    incoming: dict[str, list[LinkRow]] = defaultdict(list)
    seen, tasks, outcome, key = {ended.task}, {ended.task}, ended.outcome, ended.key
    while tasks:
        links = [
            link
            for link in sorted(links_below(tasks), key=lambda link: (link.child, link.id))
            if link.only_after in (None, key)
        ]
        for link in links:
            incoming[link.child].append(link)
        tasks = {link.child for link in links if not releases(link.released_on, outcome)} - seen
        seen |= tasks
        outcome, key = Outcome.DISCARDED, None
    return incoming


def _discard(link: LinkRow, parent: RecordRow) -> RecordRow:
    return RecordRow(
        id=new_id(),
        task=link.child,
        outcome=Outcome.DISCARDED,
        finished_at=parent.finished_at,
        reason=history.why_discarded(parent.task, parent, link.released_on),
        parent_id=parent.id,
        root_id=parent.root_of_children,
        run_id=parent.run,
        cause_id=parent.cause,
        message=_message_below(link, parent),
        sender=parent.sender,
        payload=parent.payload,
        payload_error=parent.payload_error,
        definition=json.dumps(
            {
                "released_on": link.released_on,
                "pass_result": bool(link.pass_result),
                "exclusive_name": link.exclusive_name,
                "limits": link.limits,
            }
        ),
    )
