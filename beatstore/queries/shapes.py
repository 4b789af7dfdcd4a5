"""What pictures of runs need: the steps at the top, counts for what is too wide to draw, and outcomes by task."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from beatstore.db.transaction import Tx
from beatstore.model import Outcome
from beatstore.model.rows import FiringRow, RecordRow, TriggerRow
from beatstore.queries.listings import last_position, show_blocked
from beatstore.queries.runs import COUNTED

Step = TriggerRow | FiringRow | RecordRow

_SAMPLE = 2000  # records of one run that a grid counts


class Tally(NamedTuple):
    """Members of a batch that ended alike."""

    task: str
    outcome: str
    size: int
    scheduled_at: int | None
    started_at: int | None
    finished_at: int


def top_steps(tx: Tx, run_id: str, limit: int) -> list[Step]:
    """A run's steps that are in no batch or canvas, as they stand now. The reads go the way that a step does."""
    found: dict[str, Step] = {}
    for which in ("t.id = :run", "t.run_id = :run"):
        rest = f"WHERE {which} AND t.batch_id IS NULL AND %s LIMIT {limit}"
        unfired = "t.last_slot_at IS NULL AND t.schedule IS NULL AND t.live_schedule IS NULL"
        jobs = show_blocked(tx, tx.select(TriggerRow, rest % unfired, run=run_id))
        firings = tx.select(FiringRow, rest % "TRUE", run=run_id)
        steps: list[Step] = [*tx.select(RecordRow, rest % "t.retried_as IS NULL", run=run_id), *jobs, *firings]
        found |= {step.id: step for step in steps}
    return sorted(found.values(), key=lambda step: step.id)


def tallies(tx: Tx, batch_id: str, first: int = 0) -> list[Tally]:
    """Count, by task and outcome, the members from this position on that have ended."""
    query = (
        "SELECT task, outcome, COUNT(*), MIN(scheduled_at), MIN(started_at), MAX(finished_at) FROM {history} "
        "WHERE batch_id = :id AND batch_index >= :first AND retried_as IS NULL GROUP BY task, outcome"
    )
    return [Tally(*row) for row in tx.rows(query, id=batch_id, first=first)]


def unsuccessful(tx: Tx, batch_id: str) -> Counter[str]:
    counts = Counter[str]()
    for tally in tallies(tx, batch_id):
        counts[tally.outcome] += tally.size * (tally.outcome != Outcome.SUCCEEDED)
    return +counts


def by_task(tx: Tx, run_id: str) -> dict[str, Counter[str]]:
    """How the run's tasks stand, in the order in which they began. Of a wide run, successes are sampled."""
    counts: dict[str, Counter[str]] = {}
    others = ", ".join(f"'{each}'" for each in Outcome if each != Outcome.SUCCEEDED)
    parts = ("t.id = :run AND t.run_id IS NULL", "t.run_id = :run AND t.outcome = 'succeeded'")
    columns = "COALESCE(started_at, finished_at) AS began, seq, task, outcome, canvas"
    some = " UNION ALL ".join(
        f"SELECT * FROM (SELECT {columns} FROM {{history}} t WHERE {which} AND {COUNTED} LIMIT {_SAMPLE}) s{n}"
        for n, which in enumerate((*parts, f"t.run_id = :run AND t.outcome IN ({others})"))
    )
    own = "CASE WHEN canvas IS NULL THEN outcome ELSE 'succeeded' END"
    ended = f"SELECT task, {own}, COUNT(*) FROM ({some}) s GROUP BY 1, 2 ORDER BY MIN(began), MIN(seq)"
    state = "CASE WHEN state IN ('pending', 'sent') THEN 'queued' ELSE state END"
    going = f"SELECT task, {state}, 1 FROM {{firings}} WHERE %s = :run AND attempt > 0 LIMIT {_SAMPLE}"
    unfinished = tx.rows(going % "run_id", run=run_id) or tx.rows(going % "id", run=run_id)
    for task, status, count in (*tx.rows(ended, run=run_id), *unfinished):
        counts.setdefault(task, Counter())[status] += count
    return counts


class Hour(NamedTuple):
    start: int
    outcomes: Counter[str]
    lateness: int | None  # from a slot to its start, on average
    worst_lateness: int | None


def hours(tx: Tx, starts: Sequence[int], most: int) -> tuple[list[Hour], bool]:
    """The tasks that ended in each period, among the newest `most` records, and whether that is all of them."""
    first = last_position(tx) - most
    which = " ".join(f"WHEN finished_at >= {start} THEN {place}" for place, start in reversed([*enumerate(starts)]))
    late = "CASE WHEN retry_of IS NULL THEN started_at - scheduled_at END"
    found = tx.rows(
        f"SELECT CASE {which} END, outcome, COUNT(*) - COUNT(canvas), COUNT({late}), SUM({late}), MAX({late}) "
        f"FROM {{history}} WHERE seq > {first} AND finished_at >= {starts[0]} GROUP BY 1, 2"
    )
    periods = []
    for place, start in enumerate(starts):
        rows = [row for row in found if row[0] == place]
        timed = [row for row in rows if row[3]]
        mean = int(sum(row[4] for row in timed) // sum(row[3] for row in timed)) if timed else None
        outcomes = Counter[str]({row[1]: row[2] for row in rows if row[2]})
        periods.append(Hour(start, outcomes, mean, max((row[5] for row in timed), default=None)))
    before = tx.value(f"SELECT finished_at FROM {{history}} WHERE seq <= {first} ORDER BY seq DESC LIMIT 1")
    return periods, before is None or before < starts[0]
