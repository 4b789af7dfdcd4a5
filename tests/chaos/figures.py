"""Measures how long recovery takes with default settings: `python -m tests.chaos.figures`.

It starts its own servers, and exits with 1 if a figure is over its limit.
"""

import argparse
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from celery_chains import Every, Trigger
from tests.chaos.cluster import Cluster
from tests.faults import points
from tests.support.brokers import new_broker
from tests.support.servers import SERVERS, Postgres
from tests.support.stores import new_store
from tests.support.waiting import wait_until


class Figure(NamedTuple):
    what: str
    value: float
    limit: float


def failover(cluster, options):
    """From slot to task start, while one of two schedulers dies holding row locks, or just after its commit."""
    cluster.start(schedulers=2, workers=1)
    first = datetime.now(UTC) + timedelta(seconds=2)
    task = cluster.task("tick", 1)
    cluster.chains.schedule(
        *(Trigger(f"t{n}", task, schedule=Every(1), start_at=first + timedelta(seconds=n / 10)) for n in range(10))
    )
    cluster.journal.wait_for(30, event="start")
    for kill in range(options.kills):
        points.arm(cluster.dir, ("before_commit", "before_publish")[kill % 2])
        victim = cluster.node_of(cluster.journal.wait_for(kill + 1, event="crash")[-1])
        time.sleep(12)  # the survivor is alone for longer than either limit
        restarted = time.time()
        victim.restart()
        wait_until(lambda: cluster.joined(restarted), what="the scheduler to be back")  # noqa: B023
    crashes = cluster.journal.entries(event="crash")
    claimed = {id for crash in crashes if crash["point"] == "before_publish" for id in crash["ids"]}
    starts = cluster.journal.entries(event="start")
    delays = {entry["id"]: entry["time"] - entry["slot"] for entry in starts}
    near = [e["id"] for e in starts if any(-1 < e["slot"] - crash["time"] < 10 for crash in crashes)]
    unclaimed = [delays[id] for id in near if id not in claimed]
    slots = Counter(entry["name"] for entry in starts if entry["slot"] < crashes[-1]["time"] + 10)
    missing = 10 * int(crashes[-1]["time"] + 10 - first.timestamp()) - slots.total()
    return [
        Figure(f"longest delay of {len(unclaimed)} unclaimed firings, s", max(unclaimed), 1),
        Figure(f"longest delay of {len(claimed)} claimed firings, s", max(delays.get(id, 1e9) for id in claimed), 10),
        Figure("slots that never ran", max(missing, 0), 0),
    ]


def dead_worker(cluster, options):
    """From the SIGKILL of a worker to the start, on another, of what it was running and what it had prefetched."""
    cluster.start(schedulers=1, workers=1)
    for n in range(2):
        cluster.chains.enqueue(cluster.task("step", f"running{n}", waits=True), recover=True)
        (cluster.dir / f"running{n}.2.go").touch()
    cluster.journal.wait_for(2, event="start")
    for n in range(4):
        cluster.chains.enqueue(cluster.task("step", f"prefetched{n}"))
    wait_until(lambda: cluster.workers[0].logs().count("] received") == 6, what="the worker to prefetch")
    cluster.start(workers=1)
    killed = time.time()
    cluster.workers[0].kill()
    later = cluster.journal.wait_for(8, event="start", timeout=300)[2:]
    return [
        Figure(f"recovery of {kind} firings, s", max(e["time"] for e in later if kind in e["name"]) - killed, 60)
        for kind in ("running", "prefetched")
    ]


def backlog(cluster, options):
    """Jobs that sleep for a second each, all due at once, for two workers with two pool processes each."""
    cluster.start(schedulers=2, workers=2)
    count, began = 4 * options.backlog_seconds, time.time()
    batch = cluster.chains.batch([cluster.task("step", f"job{n}", seconds=1) for n in range(count)])
    while (
        cluster.workers[0].alive and batch.progress().pending and time.time() - began < 2 * options.backlog_seconds + 60
    ):
        time.sleep(1)
    messages, ends = cluster.journal.entries(event="message"), cluster.journal.entries(event="end")
    return [
        Figure(f"duplicate messages of {count} jobs in {time.time() - began:.0f} s", len(messages) - count, 0),
        Figure("jobs that never ran", count - len({entry["id"] for entry in ends}), 0),
    ]


def fan_out(cluster, options):
    """One ending releases more children than one process can publish in a few seconds, to a queue with no worker."""
    cluster.start(schedulers=2, workers=1)
    queue, count = cluster.broker.queue("idle"), 6000
    parent, child = cluster.chains.enqueue(cluster.task("step", "parent"), hold=True), cluster.task("step", "child")
    cluster.chains.schedule(*(Trigger(f"c{n}", child.set(queue=queue), after=parent) for n in range(count)))
    parent.start()
    depths = [0, wait_until(lambda: cluster.broker.depth(queue), what="the first child's message")]
    while depths[-1] != depths[-2]:  # until nothing has been sent for longer than a lease
        time.sleep(10)
        depths.append(cluster.broker.depth(queue))
    return [
        Figure(f"duplicate messages of {count} children", max(depths[-1] - count, 0), 0),
        Figure("messages too few", max(count - depths[-1], 0), 0),
    ]


MEASUREMENTS = {measure.__name__: measure for measure in (failover, dead_worker, fan_out, backlog)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.figures", description=__doc__)
    parser.add_argument("--only", choices=MEASUREMENTS, action="append", help="default: all")
    parser.add_argument("--broker", choices=["redis", "rabbitmq"], action="append", help="default: both, side by side")
    parser.add_argument("--kills", type=int, default=6, help="schedulers killed (default: %(default)s)")
    parser.add_argument("--backlog-seconds", type=int, default=600, help="default: %(default)s")
    options = parser.parse_args()
    if options.kills < 2 or options.backlog_seconds < 1:
        parser.error("--kills must be at least 2, and --backlog-seconds at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    over = False
    with ExitStack() as stack:
        database = stack.enter_context(Postgres())
        servers = [stack.enter_context(SERVERS[kind]()) for kind in options.broker or ("redis", "rabbitmq")]
        for name in options.only or MEASUREMENTS:
            with ThreadPoolExecutor() as threads, ExitStack() as clusters:
                results = {}
                for server in servers:
                    store = clusters.enter_context(new_store(database.kind, database.url))
                    broker = clusters.enter_context(new_broker(server.kind, server.url))
                    cluster = clusters.enter_context(Cluster(store, broker))
                    results[server.kind] = threads.submit(MEASUREMENTS[name], cluster, options)
                for kind, result in results.items():
                    for what, value, limit in result.result():
                        over |= value > limit
                        verdict = "OVER" if value > limit else "within"
                        print(
                            f"{name:12}{kind:10}{what}: {round(value, 2)} ({verdict} the limit of {limit})", flush=True
                        )
    return int(over)


if __name__ == "__main__":
    sys.exit(main())
