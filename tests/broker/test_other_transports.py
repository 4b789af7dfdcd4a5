"""What Kafka, SQS and Windows need, as far as it can be shown without them."""

import ast
import contextlib
import os
import sys
from pathlib import Path

import pytest

from celery_chains.broker.publisher import Publisher
from celery_chains.worker import markers
from tests.support.sources import sources
from tests.worker.support import new_shop


def test_a_queues_depth_is_unknown_on_a_transport_that_cannot_count(monkeypatch):
    with new_shop("sqlite", "filesystem") as shop, contextlib.closing(Publisher(shop.chains._runtime)) as publisher:
        shop.app.send_task("shop.act", ignore_result=True)
        assert publisher.depth(shop.broker.default_queue) == 1
        with publisher.producer() as producer:
            for driver_type in ("kafka", "sqs", "one of a third party"):
                monkeypatch.setattr(producer.connection.transport, "driver_type", driver_type)
                assert publisher.depth(shop.broker.default_queue) is None


class ClientError(Exception):
    """As botocore raises it."""

    def __init__(self, code, message):
        super().__init__(message)
        self.response = {"Error": {"Code": code, "Message": message}}


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_message_that_is_too_large_for_sqs_ends_its_firing_and_one_that_is_throttled_waits(shop, monkeypatch):
    sim, chains = shop.start()
    large, throttled, healthy = (chains.enqueue(shop.ok.s(n)) for n in range(3))
    errors = {
        large.id: ClientError("InvalidParameterValue", "Message must be shorter than 262144 bytes."),
        throttled.id: ClientError("RequestThrottled", "Rate exceeded."),
    }
    usual = sim._producer.publish

    def publish(body, **properties):
        if error := errors.get(properties.get("correlation_id")):
            raise error
        usual(body, **properties)

    monkeypatch.setattr(sim._producer, "publish", publish)
    sim.advance(12)
    assert {each.id: each.outcome for each in chains.history()} == {large.id: "not_executed", healthy.id: "succeeded"}
    assert "shorter than 262144 bytes" in large.wait().reason
    del errors[throttled.id]
    assert throttled.wait(60).outcome == "succeeded"


def test_no_module_needs_what_windows_lacks_to_be_imported():
    def imported(node):
        if isinstance(node, ast.Import):
            return {alias.name for alias in node.names}
        return {node.module} if isinstance(node, ast.ImportFrom) else set()

    lacking = {"fcntl", "grp", "pwd", "resource", "termios"}
    assert [path for path, tree in sources() for node in tree.body if imported(node) & lacking] == []


def test_a_worker_marks_its_attempts_without_fcntl(tmp_path, monkeypatch):
    source, module = Path(markers.__file__).read_text(), {}
    with monkeypatch.context() as windows:
        windows.setitem(sys.modules, "fcntl", None)
        windows.setattr(os, "name", "nt")
        exec(source, module)
        main, child = module["Markers"](tmp_path), module["Marker"](tmp_path, None)
        main.hold("in a thread"), child.hold("in a process")
        held = main.held()
        main.let_go("in a thread"), child.let_go("in a process")
    assert (held, main.held()) == ({"in a thread"}, set())
