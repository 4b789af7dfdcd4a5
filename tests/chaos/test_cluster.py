"""Three schedulers compete for the same triggers, and two workers run them, with no faults."""

import pytest

from tests.chaos.cluster import Cluster
from tests.chaos.rounds import drain
from tests.chaos.workload import RECURRING, schedule_recurring
from tests.support.brokers import new_broker
from tests.support.stores import new_store


@pytest.mark.parametrize("database", ["postgres", "mariadb"])
def test_no_slot_fires_twice_and_serial_firings_never_overlap(database):
    # Turns at an exclusive name go by slot, so a trigger that falls behind keeps it until its slots misfire.
    settings = {"chains_misfire_threshold": 1}
    with new_store(database) as store, new_broker("redis") as broker, Cluster(store, broker, settings) as cluster:
        cluster.start(schedulers=3, workers=2, concurrency=4)
        schedule_recurring(cluster, interval=0.125)
        for name in RECURRING:
            cluster.journal.wait_for(5 if "exclusive" in name else 20, event="start", name=name)
        assert drain(cluster, patience=60).found == {}

        starts = cluster.journal.entries(event="start")
        ends = {end["id"]: end["time"] for end in cluster.journal.entries(event="end")}
        assert len(ends) == len(starts)
        # The check had something to find: slots fell due during runs, and the pool had room for them.
        free = cluster.journal.entries(event="start", name="every_slot")
        assert any(one["time"] < other["time"] < ends[one["id"]] for one in free for other in free)
        assert "overlap" in {misfire.reason for misfire in cluster.chains.misfires(trigger="skip")}
        in_order = [start["slot"] for start in starts if start["name"] == "buffer_all"]
        assert in_order == sorted(in_order)
        assert len({message["pid"] for message in cluster.journal.entries(event="message")}) > 3
