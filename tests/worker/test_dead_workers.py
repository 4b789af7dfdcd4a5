"""Workers that are killed, frozen or shut down cold."""

import signal

import pytest
from celery import uuid

from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import MORTAL, new_shop


@pytest.fixture(scope="module")
def shop():
    """Its first worker runs the children and the recoveries. Only a death makes it look for lost messages."""
    with new_shop("postgres", settings=MORTAL | {"chains_resend_after": 3600}) as shop:
        shop.open()
        yield shop


@pytest.fixture
def victim(shop, request):
    queue = shop.broker.queue(request.node.name[-40:])
    worker = shop.worker(concurrency=6, queues=queue).wait_ready()
    worker.here = {"queue": queue}
    worker.hand_over = lambda: shop.app.control.add_consumer(queue, destination=[shop.first_worker.name])
    yield worker
    worker.kill()


def test_a_killed_worker(shop, victim):
    lost = shop.started("hold", options=victim.here)
    on_failure, on_success = (lost.then(shop.module.child, on=on) for on in ("failure", "success"))
    recovered = shop.started("hold", "return", options=victim.here, recover=True)
    late = shop.started("hold", "return", task="late", options=victim.here)
    plain = shop.call("hold", task="linked", **victim.here).delay()
    shop.journal.wait_for(event="ran", id=plain.id)
    unretried = shop.call("hold", task="linked_retried", **victim.here).delay()  # no process is left to retry it
    shop.journal.wait_for(event="ran", id=unretried.id)
    delegated = shop.started("replace_by_celerys_holding_chain", options=victim.here)
    wait_until(lambda: shop.read(lambda tx: tx.value("SELECT COUNT(delegated) FROM {nodes}")))
    prefetched = shop.enqueue("return", options=victim.here)
    victim.wait_for_log(f"[{prefetched.id}] received")
    victim.kill()
    victim.hand_over()

    assert f"{victim.name} fell silent" in shop.ended(lost, "lost").reason
    assert f"A step of its replacement was on the worker {victim.name}" in shop.ended(delegated, "lost").reason
    assert on_failure.wait(TIMEOUT).outcome == "succeeded"
    assert shop.chains.get(on_success).state == "error"
    assert [shop.ended(job, "succeeded").attempts for job in (recovered, late, prefetched)] == [2, 2, 1]
    for run in (plain, unretried):
        shop.journal.wait_for(event="on_trouble", parent=run.id, outcome="lost")


def test_the_errbacks_of_a_killed_workers_tasks_are_called(shop, victim):
    options = victim.here | {"link_error": shop.module.errback.s(), "headers": {"tenant": "eu"}}
    job, cancelled = (shop.started("hold", options=options) for _ in range(2))
    recovered = shop.started("hold", "return", options=options, recover=True)
    plain = shop.call("hold", task="linked", **options).delay()
    sent_on = shop.call("return", immutable=True, task_id=uuid())
    other = shop.started("hold", options=victim.here | {"link_error": sent_on})
    shop.journal.wait_for(event="ran", id=plain.id)
    cancelled.cancel()
    victim.kill()
    shop.ended(job, "lost")
    assert shop.errbacks(job) == []  # they wait for a worker of its queue
    victim.hand_over()

    for run in (job, cancelled, plain):
        assert shop.errback_jobs(run) == ["succeeded"]
        told = [(each["error"], each["args"], each["tenant"]) for each in shop.errbacks(run)]
        assert told == [("WorkerLostError", ["hold"], "eu")]
    shop.ended(other, "lost")
    shop.journal.wait_for(event="ran", id=sent_on.id)
    shop.ended(recovered, "succeeded")
    assert shop.errbacks(recovered) == []


def test_a_frozen_worker_that_returns_settles_nothing(shop, victim):
    finishing = shop.started("hold", "raise", options=victim.here, recover=True)
    listening = shop.started("listen", options=victim.here)
    victim.freeze()
    victim.hand_over()
    shop.ended(finishing, "failed")
    shop.ended(listening, "lost")

    shop.release(finishing)
    victim.thaw()
    for job in (finishing, listening):
        victim.wait_for_log(f"The outcome of shop.act[{job.id}] does not count")
    shop.ended(finishing, "failed")
    shop.ended(listening, "lost")

    victim.wait_for_log("joins again")
    shop.app.control.cancel_consumer(victim.here["queue"], destination=[shop.first_worker.name], reply=True)
    shop.ended(shop.enqueue("return", options=victim.here), "succeeded")


def test_a_cold_shutdown_accounts_for_its_attempts_before_it_exits(shop, victim):
    lost = shop.started("hold", options=victim.here)
    late = shop.started("hold", "return", task="late", options=victim.here)
    victim.stop(signal.SIGQUIT)
    assert lost.wait(0).outcome == "lost"
    assert shop.firing(late).attempt == 2
    victim.hand_over()
    assert shop.ended(late, "succeeded").attempts == len(shop.runs(late)) == 2
