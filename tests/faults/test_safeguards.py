"""The same fault with a safeguard on and off: the audit is clean with it, and reports the damage without."""

import contextlib

import pytest

from tests.chaos.audit import ATTEMPTS_TWICE, WRONGLY, Audit
from tests.chaos.cluster import Cluster
from tests.chaos.rounds import drain
from tests.chaos.workload import job, submit
from tests.faults.points import SWITCH_OFF
from tests.support.brokers import new_broker
from tests.support.stores import new_store
from tests.support.waiting import wait_until


@contextlib.contextmanager
def cluster_without(safeguard, **nodes):
    with new_store("postgres") as store, new_broker("redis") as broker:  # noqa: SIM117
        with Cluster(store, broker, {"chains_lost_after": 4}, env={SWITCH_OFF: safeguard}) as cluster:
            yield cluster.start(**nodes)


@pytest.mark.parametrize(("off", "damage"), [("nothing", []), ("gate", [ATTEMPTS_TWICE])])
def test_a_message_that_is_delivered_twice(off, damage):
    with cluster_without(off, schedulers=1) as cluster:
        submit(cluster, [job("twice", waits=True)])
        [message] = wait_until(cluster.broker.messages)
        with cluster.broker.connect() as connection:
            for _ in range(2):
                connection.Producer().publish(
                    message.payload, routing_key=cluster.broker.default_queue, headers=message.headers
                )
        [worker] = cluster.start(workers=1).workers
        wait_until(lambda: "Dropped a message" in worker.logs() or len(cluster.journal.entries(event="start")) == 2)
        (cluster.dir / "twice.1.go").touch()
        wait_until(lambda: cluster.chains.get("twice") is None, what="the job to end")
        assert list(drain(cluster, patience=0).found) == damage


@pytest.mark.parametrize(("off", "damage"), [("nothing", []), ("fence", [WRONGLY])])
def test_a_worker_that_comes_back_from_the_dead(off, damage):
    with cluster_without(off, schedulers=1, workers=2) as cluster:
        submit(cluster, [job("parent", waits=True), job("child", "parent")])
        zombie = cluster.node_of(cluster.journal.wait_for(event="start")[0])
        zombie.freeze()
        # On Redis its last request for a message may still stand, and would take the next attempt's.
        wait_until(lambda: any(firing.attempt == 2 for firing in cluster.chains.running(include_queued=True)))
        zombie.thaw()
        cluster.journal.wait_for(event="start", attempt=2)
        (cluster.dir / "parent.1.go").touch()
        wait_until(lambda: "does not count" in zombie.logs() or cluster.journal.entries(event="start", name="child"))
        (cluster.dir / "parent.2.go").touch()
        cluster.journal.wait_for(3, event="end")
        assert list(Audit(cluster.journal.entries()).found) == damage
