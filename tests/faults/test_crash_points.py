"""A process is killed at each step between a firing's commit and the publishing of its children."""

import itertools

import pytest

from tests.chaos.cluster import QUICK, Cluster
from tests.chaos.rounds import drain
from tests.chaos.workload import job, submit
from tests.faults import points
from tests.support.brokers import new_broker
from tests.support.stores import new_store
from tests.support.waiting import wait_until

numbers = itertools.count()


@pytest.fixture(scope="module", params=[("postgres", "redis"), ("mariadb", "rabbitmq")], ids="-".join)
def cluster(request):
    # Nothing is resent within a test, so each message that is counted comes from the crash.
    settings = QUICK | {"chains_resend_after": 60}
    with new_store(request.param[0]) as store, new_broker(request.param[1]) as broker:  # noqa: SIM117
        with Cluster(store, broker, settings) as running:
            yield running.start(schedulers=1, workers=1)


def crash(cluster, point, **fields):
    """Run a job with two handlers through a crash. Returns the attempts that started of each of the three."""
    name = f"{point}{next(numbers)}"
    names = [name, f"{name}.success", f"{name}.failure"]
    trap = points.arm(cluster.dir, point)
    submit(cluster, [job(name, **fields), job(names[1], name, "success"), job(names[2], name, "failure")])
    wait_until(lambda: not trap.exists(), what=f"a crash at {point}")
    if points.POINTS[point].process == "scheduler":
        assert cluster.schedulers[0].wait() == -9
        cluster.schedulers[0].restart()
    assert drain(cluster, patience=60).found == {}
    return [[run["attempt"] for run in cluster.journal.entries(event="start", name=name)] for name in names]


def test_a_slot_that_was_not_committed_fires_later(cluster):
    assert crash(cluster, "before_commit") == [[1], [1], []]


def test_a_firing_that_was_committed_and_not_published_is_sent_by_another_node(cluster):
    assert crash(cluster, "before_publish") == [[1], [1], []]


def test_a_firing_that_was_published_and_not_marked_is_sent_twice_and_runs_once(cluster):
    for n in range(2):  # a claim would mark it, so the pool is kept busy
        submit(cluster, [job(f"busy{n}", waits=True)])
        cluster.journal.wait_for(event="start", name=f"busy{n}")
    points.arm(cluster.dir, "before_mark")
    submit(cluster, [job("unmarked")])
    [id] = cluster.journal.wait_for(event="crash", point="before_mark")[0]["ids"]
    cluster.schedulers[0].restart()
    try:
        cluster.journal.wait_for(2, event="message", id=id)
    finally:
        for n in range(2):
            (cluster.dir / f"busy{n}.1.go").touch()
    cluster.workers[0].wait_for_log(f"Dropped a message of shop.step[{id}]")
    assert drain(cluster, patience=60).found == {}
    assert len(cluster.journal.entries(event="start", id=id)) == 1


def test_an_attempt_that_was_claimed_and_never_began_is_put_back_even_without_recover(cluster):
    assert crash(cluster, "after_claim", recover=False) == [[1], [1], []]


def test_a_success_that_its_process_did_not_live_to_settle_is_settled_by_its_worker(cluster):
    assert crash(cluster, "before_settlement") == [[1], [1], []]


def test_an_attempt_that_ran_and_left_no_report_is_recovered_and_settles_once(cluster):
    assert crash(cluster, "before_report") == [[1, 2], [1], []]


def test_without_recover_it_is_not_run_again_and_its_failure_handler_is(cluster):
    assert crash(cluster, "before_report", recover=False) == [[1], [], [1]]
    [parked] = cluster.chains.triggers(state="error")
    assert parked.name.endswith(".success") and "was lost" in parked.reason


def test_children_that_were_released_and_not_published_are_sent_by_another_node(cluster):
    assert crash(cluster, "before_children") == [[1], [1], []]
