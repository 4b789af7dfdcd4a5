"""What a task's `link_error` is told of a death."""

import pytest
from celery.exceptions import WorkerLostError

from celery_chains import Trigger
from celery_chains.worker import deaths


@pytest.fixture
def told(shop):
    """`shop.errback` notes its arguments in this list."""
    heard = []

    @shop.app.task(name="errback", shared=False, lazy=False)
    def errback(request, error, traceback):
        heard.append((request, error))

    shop.errback = errback
    return heard


def test_it_gets_the_request_of_the_attempt_that_died(shop, told):
    shop.app.conf.accept_content = ["json", "pickle"]
    flaky = shop.task("flaky", lambda task, *_: task.retry([{1: (2, 3)}], countdown=10), serializer="pickle")
    sim, chains = shop.start()
    job = chains.enqueue(flaky.s("first").set(link_error=shop.errback.s()))
    sim.advance(5)
    sim.lose_next(flaky)
    sim.advance(10)
    [(request, error)] = told
    assert (request.id, request.task, list(request.args), request.retries) == (job.id, "flaky", [{1: (2, 3)}], 1)
    assert (type(error), str(error)) == (WorkerLostError, job.wait(0).reason)


def test_it_hears_of_each_firing_that_is_lost_and_of_no_other(shop, told):
    sim, chains = shop.start()
    chains.schedule(Trigger("often", shop.ok.s().set(link_error=shop.errback.s()), schedule=60))
    for lost in (True, False, True):
        if lost:
            sim.lose_next(shop.ok)
        sim.advance(60)
    assert [request.id for request, _ in told] == [each.id for each in chains.history(outcome="lost")][::-1]
    assert len(told) == 2


def test_no_veto_keeps_it_from_being_called(shop, told):
    sim, chains = shop.start()
    chains.veto(lambda context: context.task != "ok")
    sim.lose_next(shop.ok)
    chains.enqueue(shop.ok.s().set(link_error=shop.errback.s()))
    sim.advance(1)
    assert (len(told), shop.outcomes(task=deaths.TASK)) == (1, ["succeeded"])


def test_a_task_that_ends_by_itself_leaves_no_job(shop, told):
    sim, chains = shop.start()
    for task in (shop.ok, shop.bad):
        chains.enqueue(task.s().set(link_error=shop.errback.s()))
    sim.advance(1)
    assert (len(told), sorted(shop.outcomes())) == (1, ["failed", "succeeded"])


def test_a_task_with_no_errback_leaves_no_job(shop):
    sim, chains = shop.start()
    sim.lose_next(shop.ok)
    chains.enqueue(shop.ok.s().set(link=shop.bad.s()))
    sim.advance(1)
    assert shop.outcomes() == ["lost"]
