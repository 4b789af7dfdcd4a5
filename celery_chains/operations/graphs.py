"""Chains and trees: what ran or waits below what. A graph is a flat list of boxes, each after its parent."""

from __future__ import annotations

import graphlib
import json
from collections import defaultdict, deque
from dataclasses import dataclass, field

from beatstore.db.transaction import Tx
from beatstore.engine import results
from beatstore.model import Key, On, State
from beatstore.model.errors import NotFound
from beatstore.model.rows import BatchRow, FiringRow, LinkRow, RecordRow, TriggerRow
from beatstore.model.text import one_line
from beatstore.queries import listings, related, stats
from celery_chains.operations import details, serializers, words
from celery_chains.operations.operator import find
from celery_chains.operations.serializers import Json

#: A task's name stands for every run of it.
Subject = TriggerRow | FiringRow | RecordRow | BatchRow | LinkRow | str
_MOST_LINKS = 500


@dataclass(eq=False)
class _Box:
    subject: Subject
    edge: str = ""
    children: list[_Box] = field(default_factory=list)
    more: bool = False


def _id(subject: Subject) -> str:
    return subject if isinstance(subject, str) else subject.id


def locate(tx: Tx, key: Key) -> Subject:
    """What an operator's word stands for: a trigger, an id, a trigger that has finished, or a linked task."""
    found: Subject | None = details.find_step(tx, key.name) or find(tx, key) or tx.get(BatchRow, key.name)
    found = found or listings.last_record(tx, key)
    if found is None and any(key.name in (link.parent, link.child) for link in stats.links(tx)):
        return key.name
    if found is None:
        raise NotFound(f"There is no trigger, job, firing, batch or linked task called {key}.")
    return found


def around(tx: Tx, subject: Subject, limit: int, members: int = 0) -> list[Json]:
    """The tree that holds the subject, from its top, with up to so many `members` of each batch."""
    return _Builder(tx, limit, members).build([subject], _id(subject))


def overview(tx: Tx, limit: int) -> list[Json]:
    """Every link, and the trees in which continuations are waiting."""
    builder = _Builder(tx, limit, 0)
    children = {link.child for links in builder.links.values() for link in links}
    tasks = [task for task in builder.links if task not in children]
    return builder.build([*tasks, *listings.triggers(tx, limit // 4 + 1, state=State.AWAITING)], None)


def of_links(tx: Tx) -> list[Json]:
    """Each linked task once, after the tasks that its `parents` give the positions of."""
    above: dict[str, list[LinkRow]] = defaultdict(list)
    for link in stats.links(tx)[:_MOST_LINKS]:
        above[link.child].append(link)
    tasks = graphlib.TopologicalSorter({task: [link.parent for link in links] for task, links in above.items()})
    places = {task: place for place, task in enumerate(tasks.static_order())}
    return [
        described(task)
        | {"parents": sorted({places[link.parent] for link in above[task]})}
        | {
            "edge": ", ".join(dict.fromkeys(map(_link_edge, above[task]))),
            "status": "linked" if above[task] else "any run",
        }
        for task in places
    ]


def awaiting(tx: Tx, limit: int) -> list[Json]:
    """The trees in which continuations are waiting."""
    builder = _Builder(tx, limit, 0)
    builder.links.clear()
    return builder.build([*stats.awaiting_continuations(tx, limit // 4 + 1)], None)


class _Builder:
    def __init__(self, tx: Tx, limit: int, members: int) -> None:
        self.tx, self.limit, self.members = tx, limit, members
        self.links: dict[str, list[LinkRow]] = defaultdict(list)
        for link in stats.links(tx):
            self.links[link.parent].append(link)

    def build(self, subjects: list[Subject], focus: str | None) -> list[Json]:
        """The way down to each subject is drawn first, so that the limit cuts only what is around it."""
        boxes: dict[str, _Box] = {}
        roots = [root for subject in subjects if len(boxes) < self.limit and (root := self.climb(subject, boxes))]
        waiting, size = deque(boxes.values()), len(boxes)
        while waiting:
            box = waiting.popleft()
            # One parent with a great many children must leave room for the rest of the tree.
            room = max(0, min(self.limit - size, max(self.limit // 4, 10)))
            below = self.below(box, room + len(box.children) + 1)
            new = [child for child in below if isinstance(child.subject, LinkRow) or _id(child.subject) not in boxes]
            box.more |= len(new) > room
            for child in new[:room]:
                boxes[_id(child.subject)] = child
                box.children.append(child)
                waiting.append(child)
                size += 1
            box.children.sort(key=lambda child: (child.edge == "member", _id(child.subject)))
        return _flattened(roots, focus)

    def climb(self, subject: Subject, boxes: dict[str, _Box]) -> _Box | None:
        """Returns the top of the subject's tree, unless that is drawn already."""
        if _id(subject) in boxes:
            return None
        box = boxes[_id(subject)] = _Box(subject)
        for _ in range(self.limit // 2):
            if (parent := self.above(box.subject)) is None:
                break
            box.edge = _edge(box.subject, parent)
            if _id(parent) in boxes:
                boxes[_id(parent)].children.append(box)
                return None
            box = boxes[_id(parent)] = _Box(parent, children=[box])
        return box

    def above(self, subject: Subject) -> Subject | None:
        if isinstance(subject, str):
            return next((task for task, links in self.links.items() if subject in {k.child for k in links}), None)
        if isinstance(subject, BatchRow | LinkRow):
            return None
        id = subject.parent_id
        if isinstance(subject, TriggerRow):
            id = None if subject.recurring and subject.last_slot_at else subject.released_by or id
            id = id or next((each.parent_id for each in results.parents_of(self.tx, subject.id)), None)
        if (id := id or subject.batch_id) is None:
            return None
        found = details.find_step(self.tx, id) or self.tx.get(BatchRow, id)
        return found or next(iter(related.unfinished(self.tx, id, 1)), None)

    def below(self, box: _Box, most: int) -> list[_Box]:
        subject, tx = box.subject, self.tx
        if isinstance(subject, str | LinkRow):
            drawn = {child.subject for child in box.children if isinstance(child.subject, str)}
            links = self.links.get(subject if isinstance(subject, str) else subject.child, [])
            for child in box.children:
                child.edge = next((_link_edge(link) for link in links if link.child == child.subject), child.edge)
            return [_Box(link, _link_edge(link)) for link in links if link.child not in drawn]
        found = [
            _Box(row, _edge(row, subject))
            for row in (*self.continuations(subject, most), *related.joins_below(tx, subject.id, most))
        ]
        if isinstance(subject, BatchRow):
            box.more = subject.total > self.members > 0
            found += [_Box(row, "member") for row in related.members(tx, subject.id, 0, self.members)]
        elif not isinstance(subject, RecordRow):
            links = self.links.get(subject.task, [])
            found += [_Box(link, _link_edge(link)) for link in links if link.only_after in (None, subject.key)]
        return found

    def continuations(self, parent: TriggerRow | FiringRow | RecordRow | BatchRow, most: int) -> list[Subject]:
        tx = self.tx
        if isinstance(parent, TriggerRow):
            below = related.triggers_below(tx, parent.id, most) if parent.is_parent else []
            return [row for row in below if row.released_by is None]
        ended = [] if isinstance(parent, FiringRow) else related.records_below(tx, parent.id, most)
        owner = getattr(parent, "trigger_id", None) or parent.id
        waits_here = owner == parent.id or isinstance(parent, FiringRow)
        recorded = {record.trigger_id for record in ended}
        live = [
            row
            for id in {owner, parent.id}
            for row in related.triggers_below(tx, id, most)
            if row.id not in recorded and (row.released_by == parent.id or (row.released_by is None and waits_here))
        ]
        fired = tx.find(FiringRow, "trigger_id", (row.id for row in live if row.last_slot_at is not None))
        firings = {firing.trigger_id: firing for firing in fired if firing.parent_id == parent.id}
        return [*(firings.get(row.id, row) for row in live), *ended]


def _edge(child: Subject, parent: Subject) -> str:
    if isinstance(parent, BatchRow) and getattr(child, "batch_id", None) == parent.id:
        return "member"
    if getattr(child, "is_step", False) and getattr(child, "batch_id", None) == _id(parent):
        return "step"
    return condition_of(child)


def condition_of(child: Subject) -> str:
    """On which outcomes of its parent it runs, or ran. In a canvas, success goes without saying."""
    if isinstance(child, RecordRow):
        on = json.loads(child.definition or "{}").get("released_on", On.SUCCESS.value) if child.parent_id else None
    else:
        on = child.released_on if isinstance(child, TriggerRow) and child.parent_kind else None
    return "" if on is None or (getattr(child, "is_step", None) and on == On.SUCCESS.value) else words.condition(on)


def _link_edge(link: LinkRow) -> str:
    key = link.only_after
    return words.condition(link.released_on) + (f" of {key}" if key else "")


def described(subject: Subject) -> Json:
    blank = dict.fromkeys(("id", "trigger", "group", "task"))
    if isinstance(subject, str | LinkRow):
        task = subject if isinstance(subject, str) else subject.child
        status = "any run" if isinstance(subject, str) else "linked"
        return blank | {"kind": "task", "label": task, "task": task, "status": status}
    shape = blank | {"id": subject.id, "label": words.label(subject), "status": serializers.status(subject)}
    if isinstance(subject, BatchRow):
        return shape | {"kind": "batch"}
    kind = "trigger" if isinstance(subject, TriggerRow) else "firing"
    return shape | {"kind": kind, "trigger": subject.name, "group": subject.grp, "task": subject.task}


def _flattened(roots: list[_Box], focus: str | None) -> list[Json]:
    flat: list[Json] = []
    stack: list[tuple[_Box, int | None, int]] = [(root, None, 0) for root in reversed(roots)]
    while stack:
        box, parent, depth = stack.pop()
        stack += [(child, len(flat), depth + 1) for child in reversed(box.children)]
        place = {
            "parent": parent,
            "parents": [] if parent is None else [parent],
            "depth": depth,
            "edge": box.edge,
            "more": box.more,
        }
        flat.append(described(box.subject) | place | {"focus": _id(box.subject) == focus})
    return flat


def as_tree(graph: list[Json]) -> list[str]:
    """Lines for a terminal."""
    last_child = {box["parent"]: place for place, box in enumerate(graph)}
    lines, indents = [], dict[int | None, str]()
    for place, box in enumerate(graph):
        top, last = box["parent"] is None, last_child[box["parent"]] == place
        branch, stem = ("", "") if top else ("└── ", "    ") if last else ("├── ", "│   ")
        indent = indents.get(box["parent"], "")
        indents[place] = indent + stem
        edge = f"{box['edge']}: " if box["edge"] else ""
        id = f"  {box['id']}" if box["kind"] != "task" else ""
        more = "  (more below it are not shown)" if box["more"] else ""
        lines.append(indent + branch + one_line(f"{edge}{box['label']} [{box['status']}]{id}{more}"))
    return lines


def as_mermaid(graph: list[Json]) -> list[str]:
    def text(words: str) -> str:
        return "".join(c if c.isalnum() or c in " ._-/" else f"#{ord(c)};" for c in one_line(words))

    lines = ["flowchart LR"]
    for place, box in enumerate(graph):
        more = "<br>more not shown" if box["more"] else ""
        lines.append(f'    n{place}["{text(box["label"])}<br>{text(box["status"])}{more}"]')
        if box["parent"] is not None:
            edge = f'|"{text(box["edge"])}"|' if box["edge"] else ""
            lines.append(f"    n{box['parent']} -->{edge} n{place}")
    return lines
