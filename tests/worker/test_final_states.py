"""Whoever waits on the result backend learns of the endings that no task returned or raised."""

import pytest
from celery import chain
from celery.exceptions import TaskRevokedError

from tests.support.brokers import new_result_backend
from tests.support.relay import Relay
from tests.support.servers import Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, impatient_backend, new_shop

UNSTARTED = {
    "delayed": lambda shop: shop.chains.enqueue(shop.call("return"), delay=3600),
    "held": lambda shop: shop.chains.enqueue(shop.call("return"), hold=True),
    "expecting": lambda shop: shop.chains.enqueue(shop.call("return"), wait_for="never"),
    "queued": lambda shop: shop.intercepted("return")[0],
    "chain": lambda shop: shop.chains.enqueue(chain(shop.call("return"), shop.call("return")), delay=3600),
}


def notices(shop):
    return shop.read(lambda tx: tx.value("SELECT COUNT(*) FROM {notices}"))


@pytest.mark.parametrize("kind", UNSTARTED)
def test_get_raises_for_a_job_that_was_cancelled_before_a_worker_had_it(shop, kind):
    job = UNSTARTED[kind](shop)
    job.cancel()
    with pytest.raises(TaskRevokedError, match="An operator cancelled it"):
        shop.app.AsyncResult(job.id).get(TIMEOUT)


def test_a_discarded_job_is_revoked_and_gets_its_result_if_a_retry_brings_it_back(shop):
    parent = shop.chains.enqueue(shop.call("return"), hold=True)
    child = parent.then(shop.call("return"))
    parent.cancel()
    with pytest.raises(TaskRevokedError, match="ended as cancelled, and it runs on"):
        shop.app.AsyncResult(child.id).get(TIMEOUT)
    assert shop.flower.types(child) == []
    shop.chains.retry(parent.id)
    shop.shows(child, "SUCCESS")


def test_a_client_needs_no_backend_and_no_node_needs_to_be_up():
    with new_result_backend() as backend, new_shop("postgres", "redis", QUICK | backend) as shop:
        batch = shop.chains.batch([shop.call("return")] * 250)
        jobs = list(batch.jobs)
        cancel = shop.celery("chains", "cancel", batch.id, env={"CELERY_RESULT_BACKEND": "redis://127.0.0.1:1"})
        assert (cancel.wait(), "could not" in cancel.logs(), notices(shop)) == (0, False, 250)
        shop.beat()
        wait_until(lambda: notices(shop) == 0)
        assert {shop.stored_state(job) for job in jobs} == {"REVOKED"}


def test_a_backend_that_was_down_is_told_when_it_is_back():
    with Redis() as backend:
        settings = impatient_backend(backend)
        with new_shop("mariadb", "redis", QUICK | settings) as shop:
            backend.kill()
            scheduler, job = shop.beat(), shop.chains.enqueue(shop.call("return", expires=1))
            scheduler.wait_for_log(f"The result backend could not be told that {job.id} ended")
            backend.wipe()
            with pytest.raises(TaskRevokedError, match="expired"):
                shop.app.AsyncResult(job.id).get(TIMEOUT)


def test_a_backend_that_is_silent_holds_up_no_other_duty():
    with new_result_backend() as backend, Relay(backend["result_backend"]) as relay:
        settings = QUICK | backend | {"result_backend": relay.url}
        with new_shop("sqlite", "redis", settings) as shop:
            shop.beat()
            first, second = (shop.chains.enqueue(shop.call("return"), hold=True) for _ in range(2))
            first.cancel()
            wait_until(lambda: notices(shop) == 0)
            relay.go_silent()
            second.cancel()
            wait_until(lambda: shop.read(lambda tx: tx.rows("SELECT 1 FROM {notices} WHERE due_at > stored_at")))
            assert shop.chains.enqueue(shop.call("return", expires=1)).wait(TIMEOUT).outcome == "cancelled"
            assert notices(shop)


@pytest.mark.parametrize("backend", [{}, {"result_backend": "rpc://", "result_persistent": True}], ids=["none", "rpc"])
def test_nothing_is_kept_for_an_app_whose_backend_cannot_be_told(backend):
    with new_shop("sqlite", "redis", QUICK | backend) as shop:
        shop.chains.enqueue(shop.call("return"), hold=True).cancel()
        assert notices(shop) == 1
        shop.beat()
        wait_until(lambda: notices(shop) == 0)
