"""Redis gets its copy of a firing's message late, and only if the worker still holds it."""

import signal

import pytest
import redis

from tests.support.servers import Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.workers.support import MORTAL, QUICK, SHOP, new_shop

NEVER = SHOP.read_text() + "\nfrom celery_chains.worker import unacked\nunacked.DELAY = 3600\n"
NO_RESENDS = {"chains_resend_after": 3600}


def copies(shop):
    with redis.Redis.from_url(shop.broker.url) as client:
        return client.hlen(f"{shop.broker.prefix}:unacked")


def prefetch(shop, count):
    """Jobs that the worker holds behind a task that blocks its one process."""
    blocker = shop.started("hold")
    jobs = [shop.enqueue("return") for _ in range(count)]
    shop.wait_sent(*jobs)
    wait_until(lambda: len(shop.app.control.inspect(timeout=TIMEOUT, limit=1).reserved().popitem()[1]) == count)
    return blocker, jobs


def test_a_quick_firing_is_never_copied_and_a_plain_task_always():
    with (
        Redis() as server,
        new_shop("sqlite", server, source=NEVER) as shop,
        redis.Redis.from_url(server.url) as client,
    ):
        shop.open(concurrency=1)

        def copied():
            return client.info("commandstats")["cmdstat_hset"]["calls"]

        shop.ended(shop.enqueue("return"), "succeeded")
        before = copied()
        assert shop.chains.batch([shop.call("return")] * 20).wait(TIMEOUT).succeeded == 20
        assert copied() == before
        shop.journal.wait_for(event="ran", id=shop.call("return").delay().id)
        assert copied() == before + 1
        wait_until(lambda: copies(shop) == 0)


def test_one_that_waits_is_copied_and_the_copy_goes_when_it_runs():
    with new_shop("sqlite", "redis", NO_RESENDS) as shop:
        shop.open(concurrency=1)
        blocker, jobs = prefetch(shop, 3)
        wait_until(lambda: copies(shop) == 3)
        shop.release(blocker)
        for job in jobs:
            shop.ended(job, "succeeded")
        wait_until(lambda: copies(shop) == 0)


@pytest.mark.parametrize("how", ["stopped", "killed"])
def test_those_with_no_copy_outlive_their_worker(how):
    with new_shop("sqlite", "redis", NO_RESENDS if how == "stopped" else MORTAL, NEVER) as shop:
        worker = shop.open(concurrency=1)
        blocker, jobs = prefetch(shop, 3)
        assert (copies(shop), shop.broker.depth()) == (0, 0)
        if how == "stopped":
            worker.signal(signal.SIGTERM)
            worker.wait_for_log("Warm shutdown")
            shop.release(blocker)
            worker.wait()
        else:
            worker.kill()
        shop.worker(concurrency=1)
        for job in jobs:
            assert shop.ended(job, "succeeded").attempts == len(shop.runs(job)) == 1


TOPIC = """
from kombu import Exchange, Queue
app.conf.task_queues = [Queue("feeds", Exchange("news", "topic"), routing_key="feed.#")]
"""


def test_one_that_the_store_would_not_send_again_is_copied_at_once():
    with new_shop("sqlite", "redis", NO_RESENDS, NEVER + TOPIC) as shop:
        shop.open(concurrency=1, queues=["feeds"])
        shop.started("hold", options={"queue": "feeds", "routing_key": "feed.first"})
        job = shop.enqueue("return", options={"exchange": "news", "routing_key": "feed.second"})
        wait_until(lambda: copies(shop) == 1)
        assert shop.firing(job).queue != "feeds"


@pytest.mark.parametrize("delay", [0.1, 4])
def test_a_worker_outlives_redis_dying_under_the_messages_that_it_holds(delay):
    settings = QUICK | {"task_acks_late": True, "broker_connection_max_retries": None}
    with Redis() as server, new_shop("sqlite", server, settings, NEVER.replace("3600", str(delay))) as shop:
        worker = shop.open(concurrency=1)
        shop.ended(shop.enqueue("return"), "succeeded")
        blocker, jobs = prefetch(shop, 2)
        server.kill()
        worker.wait_for_log("Connection to broker lost")
        server.wipe()
        shop.outlast(worker, delay)
        shop.release(blocker)
        for job in (blocker, *jobs):
            assert shop.ended(job, "succeeded").attempts == len(shop.runs(job)) == 1
        assert worker.alive and "Unrecoverable error" not in worker.logs()
