"""A node's reads of a real result backend that has frozen."""

import contextlib

import pytest
from celery import Celery

from celery_chains import StoreUnavailable
from celery_chains.node import backend_reader
from tests.support.servers import Redis
from tests.support.waiting import wait_until


@pytest.mark.parametrize(("ours", "its_own"), [(1, 120), (20, 1.5)], ids=["our deadline", "its own timeout"])
def test_a_silent_backend_is_waited_for_once_and_read_again_when_it_answers(monkeypatch, ours, its_own):
    waits, usual = [], backend_reader.wait
    monkeypatch.setattr(backend_reader, "wait", lambda reads, _: waits.append(reads) or usual(reads, ours))
    with Redis() as server:
        app = Celery("shop", backend=server.url, set_as_current=False)
        app.conf.redis_socket_timeout = its_own
        app.backend.store_result("id", "found", "SUCCESS")
        reader = backend_reader.BackendReader(app)
        server.process.freeze()
        for _ in range(3):
            with pytest.raises(StoreUnavailable, match="The result backend"):
                reader.read("id")
        assert len(waits) == 1
        server.process.thaw()

        def read():
            with contextlib.suppress(StoreUnavailable):
                return reader.read("id")

        assert wait_until(read) == '"found"'
