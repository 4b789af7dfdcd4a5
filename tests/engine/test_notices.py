"""Which endings the result backend is told of, on every database."""

import threading

import pytest
from celery import chain, group

from celery_chains.node.errands import Errands
from celery_chains.node.notifier import Notifier
from tests.support.waiting import TIMEOUT


def state(shop, job):
    return shop.app.AsyncResult(job.id).state


def notices(shop):
    return shop.sql("SELECT COUNT(*) FROM {notices}")[0][0]


def test_cancelled_and_discarded_jobs_are_revoked(shop):
    quiet = shop.task("quiet", ignore_result=True)
    sim, chains = shop.start()
    parent = chains.enqueue(shop.ok)
    handler, unwanted = parent.then(shop.ok, on="failure"), parent.then(quiet, on="failure")
    below, canvas = handler.then(shop.ok), parent.then(group(shop.ok.s(), shop.ok.s()), on="failure")
    cancelled = chains.enqueue(chain(shop.ok.s(), shop.ok.s()), delay=60)
    cancelled.cancel()
    sim.advance()
    assert [state(shop, job) for job in (handler, below, canvas, cancelled)] == ["REVOKED"] * 4
    assert (state(shop, parent), state(shop, unwanted), notices(shop)) == ("SUCCESS", "PENDING", 0)


def test_a_job_that_was_put_back_before_the_backend_was_told_is_not_revoked(shop):
    sim, chains = shop.start()
    parent = chains.enqueue(shop.ok, hold=True)
    child = parent.then(shop.ok, delay=60)
    parent.cancel()
    chains.retry(parent.id)
    sim.advance()
    assert (state(shop, parent), state(shop, child), notices(shop)) == ("REVOKED", "PENDING", 0)


def test_a_canvas_that_has_succeeded_since_is_not_shown_from_history(shop):
    flaky = shop.task("flaky", lambda task: 1 / (len(shop.runs) - 1))
    sim, chains = shop.start()
    job = chains.enqueue(chain(flaky.si(), shop.ok.si()))
    sim._run_until(sim._now, with_scheduler=True)  # which leaves the notice
    chains.retry(job.id)
    sim._run_until(sim._now, with_scheduler=True)
    assert (state(shop, job), notices(shop) > 0) == ("SUCCESS", True)
    shop.app.AsyncResult(job.id).forget()
    sim.advance()
    assert (state(shop, job), notices(shop)) == ("PENDING", 0)


def test_a_state_that_the_backend_has_is_left_alone(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok, hold=True)
    shop.app.backend.store_result(job.id, None, "ARCHIVED")
    job.cancel()
    sim.advance()
    assert state(shop, job) == "ARCHIVED"


def test_an_ending_that_the_backend_never_takes_stops_no_other_and_is_pruned(shop, monkeypatch):
    shop.app.conf.chains_keep_history = 3600
    sim, chains = shop.start()
    refused, other = (chains.enqueue(shop.ok, hold=True) for _ in range(2))
    usual = shop.app.backend.store_result
    monkeypatch.setattr(
        shop.app.backend, "store_result", lambda id, *more: 1 / 0 if id == refused.id else usual(id, *more)
    )
    refused.cancel()
    sim.outage(1)
    other.cancel()
    with pytest.raises(Exception, match=f"could not be told that {refused.id} ended"):
        Notifier(sim._beat).notify_some()
    assert not Notifier(sim._beat).notify_some()
    assert state(shop, other) == "PENDING"  # it is still leased
    sim.advance(30)
    assert (state(shop, other), notices(shop)) == ("REVOKED", 1)
    monkeypatch.setattr(Notifier, "notify_some", lambda _: False)
    sim.advance(3600)
    assert notices(shop) == 0


def test_an_app_leaves_another_apps_endings_to_it(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok, hold=True)
    shop.sql("UPDATE {triggers} SET app = 'other'")
    job.cancel()
    sim.advance()
    assert (state(shop, job), notices(shop)) == ("PENDING", 1)


def test_an_errand_that_fails_leaves_the_next_a_new_thread():
    errands = Errands("errands")
    works = threading.current_thread, threading.current_thread, lambda: 1 / 0, threading.current_thread
    first, second, failed, last = (errands.submit(work) for work in works)
    assert first.result(TIMEOUT) is second.result(TIMEOUT) is not last.result(TIMEOUT)
    assert isinstance(failed.exception(), ZeroDivisionError)
