"""A broker that is down, wiped or behind. Each test kills only a server of its own."""

import pytest
from kombu import Queue

from beatstore.engine import polling
from beatstore.engine.outbox import MOST_TAKEN
from celery_chains.node.dispatcher import Dispatcher
from tests.support.relay import Relay
from tests.support.servers import SERVERS, Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, SHOP, impatient_backend, new_shop

RECONNECT = {"broker_connection_max_retries": None, "broker_channel_error_retry": True}


@pytest.mark.timeout(360)  # RabbitMQ boots twice
@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_firings_outlast_a_broker_that_is_down_and_comes_back_empty(kind):
    with SERVERS[kind]() as server, new_shop("sqlite", server, QUICK | RECONNECT) as shop:
        worker = shop.open(concurrency=2)
        idle = shop.broker.queue("idle")
        for command in (shop.app.control.add_consumer, shop.app.control.cancel_consumer):
            assert command(idle, reply=True, limit=1, timeout=TIMEOUT)
            shop.outlast(worker, 1)
        wiped = shop.enqueue("retry_with_arguments", options={"queue": idle})
        shop.wait_sent(wiped)
        parent, retrying = shop.started("hold"), shop.started("hold_and_retry")

        server.kill()
        shop.release(parent, retrying)
        meanwhile = shop.enqueue("return")
        assert parent.wait(TIMEOUT).outcome == "succeeded"
        wait_until(lambda: shop.firing(retrying).attempt == 2 and shop.firing(meanwhile))
        shop.scheduler.wait_for_log("The broker is unavailable")
        assert [shop.firing(job).state for job in (retrying, meanwhile, parent.child)] == ["pending"] * 3

        server.wipe()
        shop.worker(pool="solo", queues=idle)
        for job in (parent, meanwhile):
            assert shop.ended(job, "succeeded").attempts == len(shop.runs(job)) == 1
        for job in (retrying, wiped):
            assert shop.ended(job, "succeeded").result == "new"
            assert len(shop.runs(job)) == 2
        assert not [process.name for process in shop.processes if ":guest@" in process.logs()]


SLOW_CONFIRMS = """
@signals.after_task_publish.connect
def linger(sender, **_):
    if sender == "shop.add" and JOURNAL_VARIABLE in os.environ:
        time.sleep(0.2)
"""


def test_a_fan_out_that_takes_longer_to_send_than_its_lease_gains_no_copies():
    with new_shop("postgres", "rabbitmq", {}, SHOP.read_text() + SLOW_CONFIRMS) as shop:
        shop.open()
        queue, width = shop.broker.queue("unserved"), 35
        with shop.chains.transaction() as tx:
            parent = tx.enqueue(shop.call("return"))
            for number in range(width):
                parent.then(shop.module.add.s(number, 1).set(queue=queue))
        wait_until(lambda: [firing.state for firing in shop.chains.running(include_queued=True)] == ["sent"] * width)
        assert shop.broker.depth(queue) == width


def test_one_transaction_leaves_the_rest_of_a_wide_fan_out_to_any_node():
    with new_shop("sqlite", "filesystem") as shop:
        ids = [job.id for job in shop.chains.batch([shop.call("return")] * (MOST_TAKEN + 3)).jobs]
        _, tx = Dispatcher(shop.chains._runtime).commit(lambda tx: polling.fire_due(tx, ids, bool))
        assert len(tx.outgoing) == MOST_TAKEN
        left = set(ids) - {firing.id for firing in tx.outgoing}
        assert len(left) == 3
        assert left <= set(shop.read(lambda tx: polling.due(tx, "shop", 0, 1000)).firings)


def test_rabbitmq_drops_an_expired_message_unseen():
    with new_shop("sqlite", "rabbitmq") as shop:
        shop.beat()
        job = shop.chains.enqueue(shop.call("return", expires=1))
        record = job.wait(TIMEOUT)
        assert (record.outcome, record.reason) == ("cancelled", "It expired before it started.")
        assert shop.broker.messages() == []


def test_a_result_backend_that_is_down_changes_no_outcome():
    with Redis() as backend:
        settings = impatient_backend(backend)
        with new_shop("sqlite", "redis", QUICK | settings) as shop:
            shop.open()
            backend.kill()
            good, bad, flaky = shop.enqueue("return"), shop.enqueue("raise"), shop.enqueue("retry", "return")
            assert shop.ended(good, "succeeded").result == "done"
            assert shop.ended(bad, "failed").reason == "ValueError: out of stock"
            assert shop.ended(flaky, "succeeded").attempts == 2


def test_a_queue_that_the_broker_refuses_ends_its_jobs_and_stops_no_other():
    with new_shop("sqlite", "rabbitmq") as shop, Relay(shop.broker.url) as relay:
        refused = shop.broker.queue("refused")
        with shop.broker.connect() as connection:
            Queue(refused, max_priority=9)(connection.default_channel).declare()
        doomed = shop.chains.batch([shop.call("return", queue=refused)] * 150).jobs
        healthy = shop.enqueue("return")
        shop.beat(env={"CELERY_BROKER_URL": relay.url})
        shop.worker()
        shop.ended(healthy, "succeeded")
        for job in doomed:
            record = job.wait(TIMEOUT)
            assert (record.outcome, "x-max-priority" in record.reason) == ("not_executed", True)
        assert relay.accepted < 10


def test_a_gevent_worker_gives_up_on_a_confirm_that_never_comes():
    with new_shop("sqlite", "rabbitmq") as shop, Relay(shop.broker.url) as relay:
        beat = shop.beat()
        shop.worker(pool="gevent", env={"CELERY_BROKER_WRITE_URL": relay.url})
        shop.ended(shop.enqueue("return"), "succeeded")
        parent = shop.started("hold")
        beat.stop()  # so that only the worker can send the child
        relay.go_silent()
        shop.release(parent)
        shop.ended(parent, "succeeded")


def test_a_broker_that_is_a_database_gets_the_firings(tmp_path):
    settings = {"broker_url": f"sqla+sqlite:///{tmp_path}/broker.sqlite3", "broker_transport_options": {}}
    with new_shop("sqlite", "filesystem", settings) as shop:
        shop.open(pool="solo")
        shop.ended(shop.enqueue("return"), "succeeded")
