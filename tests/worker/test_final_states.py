"""Whoever waits on the result backend learns of every ending."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chain
from celery.exceptions import TaskRevokedError

from tests.support.brokers import new_result_backend
from tests.support.servers import Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, Flower, impatient_backend, new_shop, notices

UNSTARTED = {
    "delayed": lambda shop: shop.chains.enqueue(shop.call("return"), delay=3600),
    "held": lambda shop: shop.chains.enqueue(shop.call("return"), hold=True),
    "expecting": lambda shop: shop.chains.enqueue(shop.call("return"), wait_for="never"),
    "queued": lambda shop: shop.intercepted("return")[0],
    "chain": lambda shop: shop.chains.enqueue(chain(shop.call("return"), shop.call("return")), delay=3600),
}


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
    with pytest.raises(TaskRevokedError):  # Celery keeps a copy of a state that was there before the call
        shop.app.AsyncResult(child.id).get(TIMEOUT)
    shop.chains.retry(parent.id)
    assert shop.app.AsyncResult(child.id).get(TIMEOUT) == "done"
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
            scheduler.wait_for_log(f"The result backend could not be told what became of {job.id}")
            backend.wipe()
            with pytest.raises(TaskRevokedError, match="expired"):
                shop.app.AsyncResult(job.id).get(TIMEOUT)


def test_a_backend_that_was_down_gets_the_results_and_errors_that_it_missed():
    with Redis() as backend:
        settings = QUICK | impatient_backend(backend) | {"worker_send_task_events": True}
        with new_shop("postgres", "redis", settings) as shop, Flower(shop.app) as shop.flower:
            shop.open()
            backend.kill()
            call, enqueue = shop.call, shop.chains.enqueue
            good = [enqueue(call("return")), enqueue(call("retry", "return")), enqueue(call("return", task="late"))]
            canvas = enqueue(chain(call("return"), shop.module.add.si(1, 2)))
            errbacks = [call("return", "first").set(immutable=True), call("return", "second").set(immutable=True)]
            bad, slow = enqueue(call("raise", link_error=errbacks)), enqueue(call("hold", time_limit=1))
            rejected, large = enqueue(call("reject")), enqueue(call("large"))
            outcomes = [job.wait(TIMEOUT).outcome for job in (*good, canvas, large, bad, slow, rejected)]
            assert outcomes == ["succeeded"] * 5 + ["failed"] * 3
            wait_until(lambda: shop.flower.state_of(slow) == shop.flower.state_of(rejected) == "FAILURE")
            wait_until(lambda: len({run["id"] for run in shop.journal.entries(event="ran")}) == 10)  # the errbacks too
            backend.start()
            wait_until(lambda: notices(shop) == 0)
            results = [repr(shop.app.AsyncResult(job.id).result) for job in (*good, canvas, bad, slow)]
            assert results == ["'done'"] * 3 + ["3", "ValueError('out of stock')", "TimeLimitExceeded(1)"]
            assert shop.app.AsyncResult(large.id).result.count("é") == 2**21
            assert type(shop.app.AsyncResult(rejected.id).result).__name__ == "Reject"
            for job in (*good, large):
                shop.shows(job, "SUCCESS")
            shop.shows(bad, "FAILURE")
            assert shop.flower.state.tasks[bad.id].exception == "ValueError('out of stock')"
            shop.shows(rejected, "FAILURE")


def test_a_job_that_one_worker_does_not_know_has_not_failed():
    with new_result_backend() as backend, new_shop("sqlite", "redis", backend) as shop:
        shop.open()
        job = shop.chains.enqueue("shop.of_the_next_release")
        wait_until(lambda: (row := shop.firing(job)) and row.refusals)
        assert shop.stored_state(job) == "PENDING"
        assert f"shop.of_the_next_release[{job.id}], an unregistered task" in shop.first_worker.logs()


def test_nothing_is_kept_for_an_app_that_has_no_backend():
    with new_shop("sqlite", "redis") as shop:
        shop.chains.enqueue(shop.call("return"), hold=True).cancel()
        assert notices(shop) == 1
        shop.beat()
        wait_until(lambda: notices(shop) == 0)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_by_rpc_every_ending_comes_to_the_thread_that_enqueued_although_it_was_not_yet_listening(broker):
    with new_shop("sqlite", broker, QUICK | {"result_backend": "rpc://", "result_expires": 120}) as shop:
        shop.open()
        call, enqueue, add = shop.call, shop.chains.enqueue, shop.module.add
        first = enqueue(call("return"))
        first.wait(TIMEOUT)
        assert shop.app.AsyncResult(first.id).get(TIMEOUT) == "done"
        ignored, held = enqueue(call("ignore")), enqueue(add.s(1, 2) | add.s(3), hold=True)
        child = held.then(call("return"))
        held.cancel()
        for job in (ignored, child):
            with pytest.raises(TaskRevokedError):
                shop.app.AsyncResult(job.id).get(TIMEOUT)
        shop.chains.retry(held.id)
        assert shop.app.AsyncResult(child.id).state != "REVOKED"
        assert shop.app.AsyncResult(child.id).get(TIMEOUT) == "done"

        def from_another_thread():
            cancelled = enqueue(call("return"), hold=True)
            cancelled.cancel()
            wait_until(lambda: notices(shop) == 0)
            with pytest.raises(TaskRevokedError):
                shop.app.AsyncResult(cancelled.id).get(TIMEOUT)
            jobs = [enqueue(call(*acts)) for acts in (["retry", "return"], ["replace_by_task"], ["replace_by_chord"])]
            jobs += [enqueue(add.s(1, 2) | add.s(3)), *shop.chains.batch([add.s(2, 2)]).jobs, first.then(add.s(4, 4))]
            return [shop.app.AsyncResult(job.id).get(TIMEOUT) for job in jobs]

        with ThreadPoolExecutor() as threads:
            assert threads.submit(from_another_thread).result() == ["done", 3, 10, 6, 4, 8]


def test_by_rpc_a_reply_queue_that_the_broker_refuses_stops_no_job():
    with new_shop("sqlite", "rabbitmq", QUICK | {"result_backend": "rpc://", "result_expires": 120}) as shop:
        with shop.broker.connect() as connection:
            own = shop.app.backend.binding(connection.default_channel)
            own.expires = 60
            own.declare()
        batch = shop.chains.batch([shop.call("return")] * 40)
        shop.open()
        assert batch.wait(TIMEOUT).succeeded == 40
