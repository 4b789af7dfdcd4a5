"""Many firings on their way to a real broker at once."""

import math
import time
from collections import Counter
from datetime import UTC, datetime

import pytest
from celery import signals
from kombu import Producer, Queue
from kombu.exceptions import OperationalError

from beatstore.model.rows import FiringRow
from celery_chains.broker import copies
from celery_chains.broker.publisher import Publisher
from celery_chains.compat import confirms
from tests.support.servers import RabbitMQ, Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import new_shop


def delivered(shop, queue=None):
    return Counter(message.headers["id"] for message in shop.broker.messages(queue))


def publish(shop, routes, tracked=True, until=math.inf, refused=()):
    """One firing for each dict of options. Returns the places of those that got a receipt."""
    firings = [FiringRow(str(n), "shop.act", 0, tracked=tracked) for n in range(len(routes))]

    def send(firing, producer):
        shop.app.send_task(
            firing.task, task_id=firing.id, producer=producer, ignore_result=True, **routes[int(firing.id)]
        )

    publisher = Publisher(shop.chains._runtime)
    try:
        published = publisher.publish(firings, send, until)
    finally:
        publisher.close()
    assert [int(firing.id) for firing, _ in published.unsendable] == list(refused)
    return sorted(int(receipt.firing.id) for receipt in published.receipts)


@pytest.mark.parametrize("tracked", [True, False])
def test_a_full_queue_refuses_only_its_own_messages(tracked):
    with new_shop("sqlite", "rabbitmq") as shop:
        name, limit = shop.broker.queue("full"), {"x-max-length": 3, "x-overflow": "reject-publish"}
        full = {"queue": Queue(name, queue_arguments=limit)}
        taken = publish(shop, [{}, full] * 6, tracked)
        assert taken == [0, 1, 2, 3, 4, 5, 6, 8, 10]
        assert delivered(shop) + delivered(shop, name) == Counter(map(str, taken))


@pytest.mark.parametrize("tracked", [True, False])
def test_a_message_for_an_exchange_that_does_not_exist_is_refused_and_stops_no_other(tracked):
    with new_shop("sqlite", "rabbitmq") as shop:
        nowhere = {
            "exchange": shop.broker.queue("missing"),
            "routing_key": "x",
            "exchange_type": "topic",
            "declare": [],
        }
        taken = publish(shop, [{}] * 20 + [nowhere] + [{}] * 20, tracked, refused=[20])
        found = delivered(shop)
        assert taken == [n for n in range(41) if n != 20] == sorted(map(int, found))
        assert max(found.values()) <= 1 + tracked  # only the gate can drop a copy


def test_nothing_counts_as_sent_if_redis_dies_before_its_batch_is_flushed():
    with Redis() as server, new_shop("sqlite", server) as shop:
        told = []

        def kill_after_the_last(headers, **_):
            told.append(headers["id"])
            if len(told) == 3:
                server.kill()

        signals.after_task_publish.connect(kill_after_the_last)
        try:
            taken = publish(shop, [{}] * 3)
        finally:
            signals.after_task_publish.disconnect(kill_after_the_last)
        # Before kombu 5.7 there are no batches, and each message has left by the time that it is told of.
        assert (told, taken) == (["0", "1", "2"], [] if hasattr(Producer, "batch") else [0, 1, 2])


def test_an_untracked_firing_is_not_sent_once_other_nodes_may_be_sending_it():
    with new_shop("sqlite", "redis") as shop:
        assert publish(shop, [{}] * 2, tracked=False, until=time.monotonic() - 1) == []
        assert not delivered(shop)


@pytest.mark.parametrize("trouble", ["none", "late", "second try"])
def test_a_message_that_may_not_be_the_first_is_masked(trouble):
    with new_shop() as shop:
        errors = [OperationalError("The reply was lost.")] * (trouble == "second try")

        def send(firing, producer):
            shop.app.send_task(firing.task, task_id=firing.id, producer=producer, ignore_result=True, expires=3600)
            if errors:
                raise errors.pop()

        publisher, firing = Publisher(shop.chains._runtime), FiringRow("id", "shop.act", 0, sent_at=1)
        publisher.publish([firing], send, 0 if trouble == "late" else math.inf)
        publisher.close()
        headers = [message.headers for message in shop.broker.messages()]
        expected = {"none": [True], "late": [False], "second try": [True, False]}[trouble]
        assert [each["id"] == "id" for each in headers] == expected
        for each in headers:
            copies.unmask(each)
            assert each["id"] == "id" and datetime.fromisoformat(each["expires"]) > datetime.now(UTC)


def test_a_blocked_broker_is_sent_few_messages_in_vain():
    with RabbitMQ() as server, new_shop("sqlite", server) as shop:
        publisher, sent = Publisher(shop.chains._runtime), []

        def send(firing, producer):
            shop.app.send_task(firing.task, task_id=firing.id, producer=producer, ignore_result=True)
            sent.append(firing.id)

        def attempt():
            sent.clear()
            firings = [FiringRow(str(n), "shop.act", 0) for n in range(200)]
            return len(publisher.publish(firings, send).receipts), len(sent)

        assert attempt() == (200, 200)
        server.process.freeze()
        try:
            assert attempt() == (0, confirms.WINDOW)
            assert attempt() == (0, 0)
        finally:
            server.process.thaw()
        assert wait_until(lambda: attempt()[0]) == 200
        publisher.close()


def test_a_message_that_the_broker_will_never_take_ends_with_the_reason():
    with new_shop("sqlite", "rabbitmq") as shop:
        shop.beat()
        forged = shop.chains.enqueue(shop.call("return", user_id="somebody else"))
        healthy = shop.enqueue("return")
        record = forged.wait(TIMEOUT)
        assert (record.outcome, "user_id" in record.reason) == ("not_executed", True)
        shop.wait_sent(healthy)
