"""A whole run as a graph of its tasks, and a trigger's recent runs as a grid.

A graph is a list of boxes, each after those at the positions in its `parents`. A canvas has no box: its first
tasks follow what it follows, and its last ones lead on. What is too wide to draw is folded into one box with counts.
"""

import contextlib
import graphlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from beatstore.db.transaction import Tx
from beatstore.engine import results
from beatstore.model import Key
from beatstore.model.rows import BatchRow, FiringRow, JoinRow, RecordRow, RunRow
from beatstore.model.states import Canvas
from beatstore.queries import related, runs, shapes
from beatstore.queries.shapes import Step
from celery_chains.operations import details, graphs, serializers
from celery_chains.operations.operator import Operator
from celery_chains.operations.serializers import Json

_WIDEST, _LONGEST, _DEEPEST, _MOST_BOXES, _MOST_AT_TOP = 6, 40, 20, 150, 400
#: The status of several steps together is the first of these that any has.
_BY_URGENCY = (
    *("failed", "lost", "not_executed", "error"),
    *("running", "unfinished", "waiting", "queued", "blocked"),
    *("cancelled", "vetoed"),
)


def _status_of(counts: Counter[str]) -> str:
    return next((status for status in _BY_URGENCY if counts[status]), None) or max(counts, key=counts.__getitem__)


def of_run(tx: Tx, run: RunRow) -> tuple[list[Json], bool]:
    """The boxes of a run, and whether that is all of it."""
    graph, steps = _Graph(tx), shapes.top_steps(tx, run.id, _MOST_AT_TOP)
    if (batch := tx.get(BatchRow, run.id)) and not batch.canvas:
        graph.exits[batch.id] = graph.expand(batch, [], 0)
    graph.add_top(steps)
    return graph.boxes, len(steps) < _MOST_AT_TOP


class _Graph:
    def __init__(self, tx: Tx) -> None:
        self.tx, self.boxes = tx, list[Json]()
        #: By id, the boxes that whatever follows that step is drawn after.
        self.exits: dict[str, list[int]] = {}

    def add_top(self, steps: Sequence[Step]) -> None:
        by_id = {getattr(step, "trigger_id", None) or step.id: step for step in steps} | {
            step.id: step for step in steps
        }
        joined = {row.child_id for row in self.tx.find(JoinRow, "child_id", by_id)}
        above = {step.id: self.parents_of(step, by_id, joined) for step in steps}
        order = graphlib.TopologicalSorter({id: [way[-1] for way in ways] for id, ways in above.items()})
        with contextlib.suppress(graphlib.CycleError):  # rows that were read a moment apart
            order.prepare()
        while ready := order.get_ready():
            alike: dict[tuple[str, tuple[int, ...]], list[Step]] = defaultdict(list)
            for id in sorted(above.keys() & ready):
                parents = dict.fromkeys(box for way in above[id] for box in self.exits_of(way))
                alike[by_id[id].task, tuple(parents)].append(by_id[id])
            for (_, boxes), siblings in alike.items():
                if len(siblings) > _WIDEST:
                    self.exits |= dict.fromkeys((step.id for step in siblings), self.fold_steps(siblings, [*boxes]))
                for step in siblings if len(siblings) <= _WIDEST else ():
                    self.place(step, [*boxes], 0)
            order.done(*ready)

    def parents_of(self, step: Step, by_id: dict[str, Step], joined: set[str]) -> list[list[str]]:
        """For each parent, its id and then those of what has taken its place or is around it, up to the top."""
        if (id := getattr(step, "trigger_id", None) or step.id) in joined:
            ids = [row.record_id or row.parent_id for row in results.parents_of(self.tx, id)]
        else:
            ids = [each] if (each := getattr(step, "released_by", None) or step.parent_id) else []
        ways = [[each] for each in ids]
        for way in ways:
            while way[-1] not in by_id and len(way) < _DEEPEST and (found := details.find_step(self.tx, way[-1])):
                retry = getattr(found, "retried_as", None)
                if (outer := retry if retry not in (None, found.id) else found.batch_id) is None:
                    break
                way.append(outer)
            way[-1] = by_id[way[-1]].id if way[-1] in by_id else way[-1]
        return ways

    def exits_of(self, way: list[str]) -> list[int]:
        if self.exits.keys().isdisjoint(way):  # a parent in another run
            outside = details.find_step(self.tx, way[0]) or self.tx.get(BatchRow, way[0])
            self.exits[way[0]] = self.add(graphs.described(outside) | {"edge": "in another run"}, []) if outside else []
        return next(self.exits[id] for id in way if id in self.exits)

    def add(self, box: Json, parents: list[int]) -> list[int]:
        blank = dict.fromkeys(("counts", "scheduled_at", "started_at", "finished_at")) | {"edge": ""}
        self.boxes.append(blank | box | {"parents": parents})
        return [len(self.boxes) - 1]

    def place(self, step: Step, parents: list[int], depth: int) -> list[int]:
        batch = self.tx.get(BatchRow, step.id) if step.canvas else None
        exits, first = parents, len(self.boxes)
        if batch is None or _is_a_task(step):
            exits = self.add(graphs.described(step) | _times(step), parents)
        if batch:
            if exits is not parents:  # it was replaced, and what took the time is its steps
                self.boxes[first] |= {
                    "status": "replaced",
                    "finished_at": None,
                    "started_at": None,
                    "scheduled_at": None,
                }
            exits = self.expand(batch, exits, depth + 1)
        for box in self.boxes[first:]:
            box["edge"] = box["edge"] or (graphs.condition_of(step) if box["parents"] == parents and parents else "")
        self.exits[step.id] = exits
        return exits

    def expand(self, batch: BatchRow, parents: list[int], depth: int) -> list[int]:
        is_chain, is_full = batch.canvas == Canvas.CHAIN, depth > _DEEPEST or len(self.boxes) > _MOST_BOXES
        drawn = 0 if is_full or (not is_chain and batch.total > _WIDEST) else min(batch.total, _LONGEST)
        members = related.members(self.tx, batch.id, 0, drawn)
        if not is_chain and members:
            return [box for member in members for box in self.place(member, parents, depth)]
        for member in members:
            parents = self.place(member, parents, depth)
        return self.fold_members(batch, drawn, parents) if batch.total > drawn else parents

    def fold_members(self, batch: BatchRow, first: int, parents: list[int]) -> list[int]:
        tallies, counts = shapes.tallies(self.tx, batch.id, first), Counter[str]()
        for tally in tallies:
            counts[tally.outcome] += tally.size
        counts["unfinished"] = batch.total - first - counts.total()
        tasks = {tally.task for tally in tallies} | {
            row.task for row in related.members(self.tx, batch.id, first, first + 1)
        }
        box = graphs.described(batch) | _span(tallies, not counts["unfinished"])
        return self.add(box | _folded(tasks, +counts), parents)

    def fold_steps(self, steps: Sequence[Step], parents: list[int]) -> list[int]:
        ended = [step for step in steps if isinstance(step, RecordRow)]
        counts = Counter(str(step.outcome) if isinstance(step, RecordRow) else "unfinished" for step in steps)
        box = (
            graphs.described(steps[0].task)
            | {"edge": graphs.condition_of(steps[0])}
            | _span(ended, len(ended) == len(steps))
        )
        return self.add(box | _folded({steps[0].task}, counts), parents)


def _is_a_task(step: Step) -> bool:
    return step.is_task if isinstance(step, RecordRow) else isinstance(step, FiringRow) and step.attempt > 0


def _folded(tasks: set[str], counts: Counter[str]) -> Json:
    names = ", ".join(sorted(tasks)[:2]) + " and others" * (len(tasks) > 2)
    return {"label": f"{counts.total():,} of {names}", "counts": dict(counts), "status": _status_of(counts)}


def _times(step: Step) -> Json:
    names = ("scheduled_at", "started_at", "finished_at")
    times = {name: serializers.moment(getattr(step, name, None)) for name in names}
    return times if isinstance(step, FiringRow) or times["started_at"] else {}


def _span(ended: Sequence[shapes.Tally | RecordRow], is_over: bool) -> Json:
    if not (started := [each for each in ended if each.started_at]):
        return {}
    first = (
        min(int(getattr(each, name) or each.started_at or 0) for each in started)
        for name in ("scheduled_at", "started_at")
    )
    last = max(each.finished_at for each in started) if is_over else None
    return dict(
        zip(("scheduled_at", "started_at", "finished_at"), map(serializers.moment, (*first, last)), strict=True)
    )


def grid(operator: Operator, tx: Tx, key: Key, most: int) -> Json:
    """Its newest runs, oldest first, and for each task how it stands in each of them."""
    recent = runs.newest(tx, most, trigger=key)[::-1]
    columns = [shapes.by_task(tx, run.id) for run in recent]
    tasks = dict.fromkeys(task for column in sorted(columns, key=len, reverse=True) for task in column)
    cells = {
        task: [
            {"status": _status_of(column[task]), "counts": column[task]} if task in column else None
            for column in columns
        ]
        for task in list(tasks)[:40]
    }
    return {"runs": [serializers.run(operator, run) for run in recent], "tasks": cells}
