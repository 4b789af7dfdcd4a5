"""A worker whose main loop hangs, while its heartbeat goes on."""

from celery import uuid

from beatstore.maintenance import nodes
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import MORTAL, QUICK, in_nodes, new_shop

HANGING = in_nodes("""
from datetime import timedelta
from celery_chains.worker import main_loop
main_loop.LEAST = timedelta(seconds=2)

@signals.task_received.connect
def hang(request, **_):
    if request.name == "shop.add":
        wait_until(lambda: is_released("loop"), timeout=170)
""")


def test_doctor_says_so_and_another_worker_takes_what_it_had_prefetched():
    with new_shop("sqlite", "redis", MORTAL, HANGING) as shop:
        first = shop.open(concurrency=1)
        running, prefetched = shop.started("hold"), shop.enqueue("return")
        first.wait_for_log(f"[{prefetched.id}] received")
        shop.module.add.delay(1, 2)
        first.wait_for_log("has stood still for 4 seconds")
        doctor = shop.celery("chains", "doctor", "--only", "queues", "--only", "nodes")
        assert (doctor.wait(), "No live worker serves the queue" in doctor.logs()) == (1, True)
        assert f"serves no queue: {first.name}." in " ".join(doctor.logs().split())
        second = shop.worker()
        assert prefetched.wait(60).outcome == "succeeded"
        shop.journal.note(release="loop")
        shop.release(running)
        shop.ended(running, "succeeded")
        first.wait_for_log(f"Dropped a message of shop.act[{prefetched.id}]")
        second.stop()
        wait_until(lambda: shop.read(nodes.served_queues))
        assert len(shop.runs(prefetched)) == 1


def test_a_solo_or_gevent_worker_is_found_too_but_not_for_a_long_task():
    with new_shop("sqlite", "redis", MORTAL, HANGING) as shop:
        beat, pools = shop.beat(), ("solo", "gevent")
        workers = [shop.worker(pool=pool, concurrency=1, queues=shop.broker.queue(pool)) for pool in pools]
        jobs = [shop.started("spin", options={"queue": shop.broker.queue(pool)}) for pool in pools]
        shop.outlast(beat, MORTAL["chains_lost_after"] + 1)
        assert ["stood still" in worker.logs() for worker in workers] == [False, False]
        shop.release(*jobs)
        for pool in pools:
            shop.module.add.apply_async((1, 2), queue=shop.broker.queue(pool))
        for worker in workers:
            worker.wait_for_log("has stood still")


def test_a_time_limit_that_a_waking_loop_finds_overdue_does_not_fail_a_task_that_ended_in_time():
    with new_shop("sqlite", "redis", QUICK, HANGING) as shop:
        worker = shop.open()
        errback = shop.call("return").set(immutable=True, task_id=uuid())
        job = shop.started("hold", options={"time_limit": 3, "link_error": errback})
        wait_until(lambda: shop.app.control.inspect(timeout=TIMEOUT, limit=1).active().popitem()[1])
        worker.wait_for_log(f"[{shop.module.add.delay(1, 2).id}] received")
        shop.release(job)
        shop.outlast(worker, 3)
        shop.journal.note(release="loop")
        shop.ended(job, "succeeded")
        assert (worker.stop(), shop.runs(errback), "TimeLimitExceeded" in worker.logs()) == (0, [], False)
