"""A result backend that keeps its connections open and never answers. Its own timeouts are longer than any test."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest
import redis
from celery import chain, group

from celery_chains.broker import backend_calls
from celery_chains.worker.backend_writes import AttemptWrites, Write
from tests.support.relay import Relay
from tests.support.servers import Postgres, Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, Flower, in_nodes, new_shop, notices

HASTY = """
from celery_chains.broker import backend_calls
backend_calls.TIMEOUT, backend_calls.ASK_EVERY = float(os.environ.get("PATIENCE", 2)), 1

@signals.task_postrun.connect
def linger(task, kwargs, **_):
    if kwargs.get("extra") == "linger":
        hold(task)
"""
SILENT = "The result backend does not answer."


@pytest.fixture(scope="module")
def server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def running(server):
    celery = {"result_backend": server.url, "worker_send_task_events": True, "worker_lost_wait": 0.5}
    with new_shop("postgres", "redis", QUICK | celery, in_nodes(HASTY)) as shop, Flower(shop.app) as shop.flower:
        shop.beat()
        yield shop


@pytest.fixture
def frozen(running, server):
    """A shop with no worker, whose backend is frozen."""
    server.process.freeze()
    yield running
    server.process.thaw()
    for worker in running.processes[1:]:
        worker.kill()


def results(shop, *jobs):
    return [repr(shop.app.AsyncResult(job.id).get(TIMEOUT, propagate=False)) for job in jobs]


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_jobs_go_on_and_the_backend_gets_what_it_missed(frozen, server, pool):
    shop, enqueue, call = frozen, frozen.chains.enqueue, frozen.call
    worker = shop.worker(pool=pool, concurrency=1)
    callbacks = [call("return", ignore_result=True).set(immutable=True)] * 2
    jobs = [enqueue(call("return", link=callbacks)), enqueue(call("raise", link_error=callbacks))]
    jobs += [enqueue(call(act, "return")) for act in ("retry", "retry_quietly")]
    jobs += [enqueue(chain(call("return"), shop.module.add.si(1, 2)))]
    assert [job.wait(TIMEOUT).outcome for job in jobs] == ["succeeded", "failed"] + ["succeeded"] * 3
    wait_until(lambda: len(shop.journal.entries(event="ran")) >= 11 and worker.logs().count("succeeded in") >= 10)
    wait_until(lambda: [shop.flower.state_of(job) for job in jobs[:3]] == ["SUCCESS", "FAILURE", "SUCCESS"])
    assert worker.logs().count(SILENT) == 1
    server.process.thaw()
    assert results(shop, *jobs) == ["'done'", "ValueError('out of stock')", "'done'", "'done'", "3"]
    worker.wait_for_log("The result backend answers again.")
    wait_until(lambda: notices(shop) == 0)
    shop.ended(shop.enqueue("return"), "succeeded", "SUCCESS")


@pytest.mark.parametrize("ending", ["time limit", "death", "termination"])
def test_what_the_main_process_writes_does_not_stop_the_worker(frozen, server, ending):
    shop = frozen
    worker = shop.worker(concurrency=1)
    job = shop.started(
        "die" if ending == "death" else "hold", options={"time_limit": 1} if ending == "time limit" else {}
    )
    if ending == "termination":
        job.cancel(terminate=True)
    wait_until(lambda: shop.flower.state_of(job) in ("FAILURE", "REVOKED"))
    worker.wait_for_log(SILENT)
    assert shop.chains.enqueue(shop.call("return")).wait(TIMEOUT).outcome == "succeeded"
    assert worker.stop() == 0
    server.process.thaw()
    wait_until(lambda: shop.stored_state(job) == ("REVOKED" if ending == "termination" else "FAILURE"))


@pytest.mark.parametrize("canvas", [False, True], ids=["its own state", "that of its canvas"])
def test_the_wait_does_not_take_a_task_that_has_returned_past_its_time_limit(frozen, server, canvas):
    shop, queue = frozen, frozen.broker.queue(f"limited{canvas}")
    worker = shop.worker(concurrency=1, queues=queue, env={"PATIENCE": "100"})
    last = shop.call("return", time_limit=8, queue=queue, ignore_result=canvas)
    job = shop.chains.enqueue(group(last) if canvas else last)
    worker.wait_for_log(SILENT)
    assert (job.wait(TIMEOUT).outcome, worker.stop(), "Hard time limit" in worker.logs()) == ("succeeded", 0, False)


def test_a_time_limit_that_strikes_after_the_outcome_does_not_go_over_the_result(frozen, server):
    shop, queue = frozen, frozen.broker.queue("late")
    server.process.thaw()
    worker = shop.worker(concurrency=1, queues=queue)
    job = shop.chains.enqueue(shop.call("return", time_limit=3, queue=queue).clone(kwargs={"extra": "linger"}))
    assert job.wait(TIMEOUT).outcome == "succeeded"
    shop.app.backend.forget(job.id)  # as if it had missed that, since Redis itself would keep a success
    worker.wait_for_log("Hard time limit")
    assert (worker.stop(), shop.stored_state(job)) == (0, "PENDING")


def test_a_thread_that_cannot_be_broken_off_has_its_outcome_recorded_and_the_others_go_on(frozen, server):
    shop, queue = frozen, frozen.broker.queue("threads")
    worker = shop.worker(pool="threads", concurrency=2, queues=queue)
    with shop.chains.transaction() as tx:
        first = tx.enqueue(shop.call("raise", queue=queue))
        children = [first.then(shop.call("return", queue=queue), on="failure") for _ in range(3)]
    assert "out of stock" in first.wait(TIMEOUT).traceback
    assert [child.wait(TIMEOUT).outcome for child in children] == ["succeeded"] * 3
    server.process.thaw()
    assert results(shop, first, *children) == ["ValueError('out of stock')"] + ["'done'"] * 3
    assert (worker.stop(), worker.logs().count("received"), worker.logs().count("] ended as failed")) == (0, 4, 1)


def test_a_write_that_returns_while_another_thread_ends_its_attempt_waits_for_that(monkeypatch):
    monkeypatch.setattr(backend_calls, "TIMEOUT", 0)
    monkeypatch.setattr(backend_calls, "note_silence", lambda _: None)
    ending, returned, overtaken = threading.Event(), threading.Event(), []

    def end(write):
        ending.set()
        overtaken.append(returned.wait(0.5))

    writes = AttemptWrites(SimpleNamespace(name="task"), "id", lambda _: False, end)
    writes.write(Write(partial(ending.wait, TIMEOUT), "SUCCESS", None, None, is_needed=True))
    returned.set()
    assert wait_until(lambda: overtaken) == [False]


def test_doctor_says_so_at_once(frozen):
    doctor = frozen.celery("chains", "doctor", "--only", "results")
    assert (doctor.wait(), "may fill the workers" in doctor.logs()) == (1, True)


def test_nodes_start_without_a_sql_backend_and_record_outcomes_while_its_driver_waits_in_c():
    with (
        Postgres() as server,
        Relay(server.url.replace("psycopg", "psycopg2")) as relay,
        new_shop("sqlite", "redis", QUICK | {"result_backend": f"db+{relay.url}"}, in_nodes(HASTY)) as shop,
    ):
        server.stop()
        worker = shop.open(concurrency=1)
        first = shop.chains.enqueue(shop.call("return"))
        assert first.wait(TIMEOUT).outcome == "succeeded"
        server.start()
        wait_until(lambda: notices(shop) == 0 and worker.logs().count(SILENT) == worker.logs().count("answers again"))
        shop.chains.enqueue(shop.call("return")).wait(TIMEOUT)
        relay.go_silent()
        second = shop.chains.enqueue(shop.call("return"))
        assert second.wait(TIMEOUT).outcome == "succeeded"
        worker.kill()
        assert results(shop, first, second) == ["'done'"] * 2


def test_a_backend_that_is_silent_holds_up_no_other_duty():
    with Redis() as backend, new_shop("sqlite", "redis", QUICK | {"result_backend": backend.url}) as shop:
        with redis.Redis.from_url(backend.url) as client:
            client.client_pause(2000 * TIMEOUT)
        shop.beat()
        for _ in range(2):
            assert shop.chains.enqueue(shop.call("return", expires=1)).wait(TIMEOUT).outcome == "cancelled"
        assert notices(shop) == 2
        backend.kill()


def test_a_step_that_needs_a_result_from_a_silent_backend_holds_up_no_other_job():
    source = in_nodes(f"{HASTY}\nfrom beatstore.db import deadlines\ndeadlines.REPLY_TIMEOUT = 2")
    with Redis() as backend, new_shop("sqlite", "redis", QUICK | {"result_backend": backend.url}, source) as shop:
        worker = shop.open()
        job = shop.chains.enqueue(chain(shop.call("large"), shop.module.add.s("!").set(wait_for="go")))
        wait_until(lambda: list(shop.chains.history(task="shop.act")))
        worker.stop()
        backend.process.freeze()
        shop.chains.emit("go")
        shop.scheduler.wait_for_log("waits for its parent's result. The result backend does not answer.")
        shop.wait_sent(shop.chains.enqueue(shop.call("return"), delay=1))
        backend.process.thaw()
        shop.worker()
        assert shop.app.AsyncResult(job.id).get(TIMEOUT).endswith("é!")
