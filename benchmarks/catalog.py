"""Every row, and the suite that it belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks import bursts, capacity, flows, idling, lateness, sql_peers, store_costs, writers


@dataclass(frozen=True)
class Row:
    suite: str
    title: str
    measure: Callable
    plan: dict = field(default_factory=dict)  # fields of its Plan; `scale` multiplies the one asked for


ROWS = {
    "triggers": Row("main", "Stored triggers due at once", bursts.stored_triggers),
    "entries": Row("main", "beat_schedule entries due at once", bursts.entries),
    "hops": Row("main", "Chains", flows.hops),
    "batch": Row("main", "A batch and its continuation", flows.batch),
    "canvases": Row("main", "Stored canvases", flows.canvases),
    "tracked": Row("main", "Tracked tasks through one worker", partial(flows.tracked, least=0.4, aim=0.7)),
    "threads": Row(
        "main",
        "Tracked tasks on 16 threads",
        partial(flows.tracked, least=0.45, aim=0.8),
        {"pool": "threads", "concurrency": 16},
    ),
    "far": Row(
        "main",
        "Tasks of 50 ms, with the servers 1 ms away",
        partial(flows.tracked, least=0.88, aim=0.95, tasks=100, seconds=0.05),
        {"distance": 0.001, "most_repeats": 3},
    ),
    "limited": Row("main", "No-op tasks under a limit that is never reached", flows.limited),
    "limited-work": Row("main", "Tasks of 10 ms under such a limit", partial(flows.limited, tasks=400, seconds=0.01)),
    "untouched": Row("main", "Tasks that the store has no interest in", flows.untouched),
    "idle": Row("main", "Idle", idling.idle),
    "lateness": Row("main", "Lateness", lateness.lateness),
}
MAIN = dict(ROWS)

for part, label, plan, target in (
    ("sqlite", "SQLite", {"store": "sqlite", "only_us": True}, {}),
    ("mariadb", "MariaDB", {"store": "mariadb", "only_us": True}, {"least": 384, "aim": 700, "is_rate": True}),
    ("rabbitmq", "RabbitMQ", {"broker": "rabbitmq"}, {"least": 0.29, "aim": 0.5}),
):
    for name, measure, repeats in (
        ("triggers", partial(bursts.stored_triggers, peers=(bursts.REDBEAT, bursts.LOOP)), 3),
        ("hops", partial(flows.hops, targets=False), 3),
        ("tracked", partial(flows.tracked, **target), 3),
    ):
        title = f"{MAIN[name].title}, on {label}"
        ROWS[f"{name}-{part}"] = Row("other-parts", title, measure, plan | {"most_repeats": repeats})

ROWS |= {
    "limited-mariadb": Row(
        "other-parts", f"{MAIN['limited'].title}, on MariaDB", flows.limited, {"store": "mariadb", "scale": 0.5}
    ),
    "slow-commits": Row(
        "other-parts",
        "Tracked tasks, where a commit takes 1 ms",
        flows.tracked,
        {"commit_time": 0.001, "most_repeats": 3},
    ),
    "writers": Row("other-parts", "Many callers of enqueue", writers.writers),
    "sql-peers": Row("other-parts", "Queues that need no broker", sql_peers.sql_peers),
}

for name, row in ((name, MAIN[name]) for name in ("triggers", "entries", "hops", "batch", "tracked", "idle")):
    # Twenty million rows take too long to load, so the idle row is compared with a tenth of itself.
    suffix, scale = ("tenth", 0.1) if name == "idle" else ("tenfold", 10)
    ROWS[f"{name}-{suffix}"] = replace(row, suite="tenfold", plan={"scale": scale, "only_us": True, "most_repeats": 1})

ROWS |= {
    "round-trips": Row("churn", "Commits and round trips", flows.round_trips),
    "capacity": Row("churn", "What PostgreSQL spends", capacity.capacity),
    "outage": Row("churn", "A long outage", store_costs.outage),
    "member": Row("churn", "One member of a batch", store_costs.member),
    "churn": Row("churn", "An hour of churn", store_costs.churn),
}
SUITES = list(dict.fromkeys(row.suite for row in ROWS.values()))
