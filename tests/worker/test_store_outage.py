"""A store that is down at the gate, at settlement and at start. The server is the tests' own."""

import pytest

from celery_chains import StoreUnavailable
from tests.support.servers import Postgres
from tests.worker.support import MORTAL, new_shop

PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def server():
    with Postgres() as server:
        server.url = server.url.replace("@", f":{PASSWORD}@")
        yield server


@pytest.fixture
def shop(server):
    server.start()
    with new_shop(server, settings=MORTAL) as shop:
        yield shop
        assert not [process.name for process in shop.processes if PASSWORD in process.logs()]


def test_outcomes_are_kept_and_nobody_is_declared_dead(shop, server):
    worker = shop.open(concurrency=3)
    at_the_gate, message = shop.intercepted("return")
    shop.app.control.add_consumer(shop.broker.queue("unserved"))
    throughout, good = shop.started("hold"), shop.started("hold", options={"time_limit": 60})
    bad = shop.started("hold_and_raise")

    server.stop()
    shop.release(good, bad)
    shop.send_copy(message)
    # Both slots are free again, and neither kind of plain run waits for the store.
    plain, linked = shop.call("hold").delay(), shop.call("hold", task="linked").delay()
    for run in (plain, linked):
        shop.journal.wait_for(event="ran", id=run.id)
    shop.release(plain, linked)
    long_enough = shop.call("return", countdown=MORTAL["chains_lost_after"] + 1).delay()
    shop.journal.wait_for(event="ran", id=long_enough.id)
    assert shop.runs(at_the_gate) == []
    with pytest.raises(StoreUnavailable) as refusal:
        good.wait(0)
    assert PASSWORD not in str(refusal.value)

    server.start()
    assert shop.ended(good, "succeeded").result == "released"
    assert shop.ended(bad, "failed").reason == "ValueError: out of stock"
    assert shop.ended(at_the_gate, "succeeded").attempts == len(shop.runs(at_the_gate)) == 1
    shop.journal.wait_for(event="on_success", parent=linked.id, result="released")
    shop.release(throughout)
    shop.ended(throughout, "succeeded")
    assert "The store at" in worker.logs()
    assert "declared dead" not in worker.logs() + shop.scheduler.logs()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_task_that_overruns_or_exits_in_an_outage_is_not_taken_for_one_that_never_began(shop, server, pool):
    worker = shop.open(pool=pool)
    exiting, overrunning = shop.started("hold_and_exit"), shop.started("hold", options={"time_limit": 3})
    server.stop()
    shop.release(exiting)
    worker.wait_for_log(f"exceeded for shop.act[{overrunning.id}]")
    server.start()
    shop.ended(overrunning, "failed")
    shop.ended(exiting, "lost")
    assert len(shop.runs(exiting)) == 1


def test_a_plain_run_that_dies_in_an_outage_is_lost_and_followed(shop, server):
    worker = shop.open()
    server.stop()
    run = shop.call("die", task="linked").delay()
    worker.wait_for_log("WorkerLostError")
    server.start()
    shop.journal.wait_for(event="on_trouble", parent=run.id, outcome="lost")
    assert [record.id for record in shop.chains.history(task="shop.linked")] == [run.id]


def test_a_task_that_reads_its_parents_results_in_an_outage_waits(shop, server):
    worker = shop.open()
    job = shop.started("hold_and_read", after=[shop.enqueue("return"), shop.enqueue("return")])
    server.stop()
    shop.release(job)
    worker.wait_for_log("A task waits to read the store")
    server.start()
    assert shop.ended(job, "succeeded").result == [["done", "done"], None]


def test_a_worker_starts_in_an_outage_and_records_what_the_last_one_left(shop, server):
    first = shop.open()
    job = shop.started("hold")
    server.stop()
    shop.release(job)
    first.wait_for_log(f"[{job.id}] succeeded")
    assert first.stop() == 0
    assert "wait in" in first.logs()

    shop.worker().wait_ready()
    linked = shop.call("return", task="linked").delay()
    shop.journal.wait_for(event="ran", id=linked.id)
    server.start()
    shop.ended(job, "succeeded")
    shop.journal.wait_for(event="on_success", parent=linked.id)


def test_a_password_in_a_tasks_error_is_not_stored(server):
    server.start()
    with new_shop(server) as shop:
        worker = shop.worker(pool="solo").wait_ready()
        run = shop.call("leak", task="linked").delay()
        (seen,) = shop.journal.wait_for(event="on_trouble", parent=run.id)
        assert seen["error"] == "ValueError: no answer from https://ada:***@example.org/"
        ours = [line for line in worker.logs().splitlines() if f"[{run.id}] ended as failed" in line]
        assert ours and PASSWORD not in ours[0]
