"""What the result backend is told, on every database."""

import math
import threading
from types import SimpleNamespace

import pytest
from celery import Celery, chain, chord, group
from celery.backends.cache import CacheBackend
from celery.exceptions import Ignore, TaskError, WorkerLostError

from beatstore.commands import stopping
from beatstore.engine import history
from beatstore.engine.notices import leave
from celery_chains import Cancelled, Trigger, continues_after
from celery_chains.broker import backend_calls
from celery_chains.core.errands import Errands
from celery_chains.node.notifier import Notifier
from celery_chains.testing import Simulation
from tests.support.waiting import TIMEOUT


def state(shop, job):
    return shop.app.AsyncResult(job.id).state


def notices(shop):
    return shop.sql("SELECT COUNT(*) FROM {notices}")[0][0]


def test_cancelled_and_discarded_jobs_are_revoked(shop):
    quiet = shop.task("quiet", ignore_result=True)
    errors_only = shop.task("errors_only", ignore_result=True, store_errors_even_if_ignored=True)
    sim, chains = shop.start()
    parent = chains.enqueue(shop.ok)
    handler, unwanted = parent.then(shop.ok, on="failure"), parent.then(quiet, on="failure")
    unasked = parent.then(shop.ok.s().set(ignore_result=True), on="failure")
    asked = parent.then(errors_only, on="failure")
    below, canvas = handler.then(shop.ok), parent.then(group(shop.ok.s(), shop.ok.s()), on="failure")
    cancelled = chains.enqueue(chain(shop.ok.s(), shop.ok.s()), delay=60)
    cancelled.cancel()
    sim.advance()
    assert [state(shop, job) for job in (handler, below, canvas, cancelled, asked)] == ["REVOKED"] * 5
    assert [state(shop, job) for job in (parent, unwanted, unasked)] == ["SUCCESS", "PENDING", "PENDING"]
    assert notices(shop) == 0


def test_a_job_that_was_put_back_before_the_backend_was_told_is_not_revoked(shop):
    sim, chains = shop.start()
    parent = chains.enqueue(shop.ok, hold=True)
    child = parent.then(shop.ok, delay=60)
    parent.cancel()
    chains.retry(parent.id)
    sim.advance()
    assert (state(shop, parent), state(shop, child), notices(shop)) == ("REVOKED", "PENDING", 0)


def test_a_result_that_was_forgotten_does_not_come_back(shop):
    sim, chains = shop.start()
    job = chains.enqueue(chain(shop.ok.si(), shop.ok.si()))
    sim._run_until(sim._now, with_scheduler=True)  # which leaves out the nodes' duty
    assert (state(shop, job), notices(shop)) == ("SUCCESS", 0)
    shop.app.AsyncResult(job.id).forget()
    sim.advance()
    assert state(shop, job) == "PENDING"


@pytest.mark.parametrize(
    ("own", "raised", "shown"),
    [
        ("ARCHIVED", Ignore, "ARCHIVED"),
        ("FAILURE", Ignore, "FAILURE"),
        ("STARTED", Ignore, "REVOKED"),
        ("PROGRESS", Cancelled, "REVOKED"),
        ("SUCCESS", Cancelled, "SUCCESS"),
    ],
)
def test_a_tasks_own_state_stays_if_it_raised_ignore(shop, own, raised, shown):
    def does(task):
        task.update_state(state=own, meta=ValueError("its own") if own == "FAILURE" else None)
        raise raised

    task = shop.task("task", does)
    sim, chains = shop.start()
    job = chains.enqueue(task)
    sim.advance()
    assert state(shop, job) == shown


def test_a_job_that_dies_while_it_shows_its_progress_has_failed(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok)
    shop.app.backend.store_result(job.id, {"done": 3}, "PROGRESS")
    sim.lose_next(shop.ok)
    sim.advance()
    assert (state(shop, job), type(shop.app.AsyncResult(job.id).result)) == ("FAILURE", WorkerLostError)


@pytest.mark.parametrize("refusals", [1, 2, 3, math.inf])
def test_a_result_that_the_backend_missed_comes_later_and_is_no_failure(shop, refusing, refusals):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok.s().on_error(shop.bad.si()))
    refusing.times = refusals
    sim._run_until(sim._now, with_scheduler=True)
    assert state(shop, job) == ("SUCCESS" if refusals < 3 else "PENDING")
    refusing.times = 0
    sim.advance()
    assert (shop.app.AsyncResult(job.id).result, shop.names, notices(shop)) == ("ok", ["ok"], 0)


@pytest.mark.parametrize("refusals", [1, math.inf])
def test_an_error_of_the_backend_does_not_stand_for_the_tasks_own(shop, refusing, refusals):
    heard = []
    bad = shop.task("hooked", raises=OSError("disk full"), on_failure=lambda task, error, *_: heard.append(repr(error)))

    @shop.app.task(shared=False)
    def inline(request, error, traceback):
        heard.append(repr(error))

    sim, chains = shop.start()
    job = chains.enqueue(bad.s().on_error(shop.ok.si().set(ignore_result=True)).on_error(inline.s()))
    refusing.times = refusals
    sim._run_until(sim._now, with_scheduler=True)
    refusing.times = 0
    sim.advance()
    stored = shop.app.AsyncResult(job.id)
    assert (repr(stored.result), "disk full" in stored.traceback) == ("OSError('disk full')", True)
    assert (shop.names, heard) == (["hooked", "ok"], ["OSError('disk full')"] * 2)


def test_a_result_that_the_backend_will_never_take_is_an_error_that_says_so(shop, monkeypatch):
    sim, chains = shop.start()
    job, usual = chains.enqueue(shop.task("large", lambda task: "x" * 5000)), CacheBackend.set
    monkeypatch.setattr(CacheBackend, "set", lambda *args: 1 / 0 if len(args[2]) > 5000 else usual(*args))
    sim.advance()
    with pytest.raises(TaskError, match="It ended as succeeded, and the result backend refuses the value: Zero"):
        shop.app.AsyncResult(job.id).get(0.1)
    assert notices(shop) == 0


def test_a_retry_that_the_backend_missed_is_no_failure(shop, refusing):
    flaky = shop.task("flaky", lambda task: task.request.retries or task.retry(countdown=60))
    sim, chains = shop.start()
    job = chains.enqueue(flaky.s().on_error(shop.bad.si()))
    refusing.times = 1
    sim.advance()
    assert state(shop, job) == "PENDING"
    sim.advance(60)
    assert (shop.app.AsyncResult(job.id).result, shop.names) == (1, ["flaky"] * 2)


@pytest.mark.parametrize("refusals", [1, math.inf])
def test_a_job_runs_with_its_hooks_although_the_backend_cannot_track_its_start(shop, refusing, refusals):
    heard = []
    hooks = {name: lambda *_, name=name: heard.append(name) for name in ("on_success", "after_return")}
    tracked = shop.task("tracked", track_started=True, **hooks)
    sim, chains = shop.start()
    job = chains.enqueue(tracked.s().on_error(shop.bad.si()))
    refusing.times = refusals
    sim._run_until(sim._now, with_scheduler=True)
    assert (job.wait(0).outcome, shop.names, heard) == ("succeeded", ["tracked"], list(hooks))
    assert notices(shop) == (refusals > 1)
    refusing.times = 0
    sim.advance()
    assert state(shop, job) == "SUCCESS"


def test_a_task_hears_of_its_own_write_that_the_backend_refuses(shop, refusing):
    shows = shop.task("shows", lambda task: task.update_state(state="PROGRESS"))
    sim, chains = shop.start()
    job = chains.enqueue(shows)
    refusing.times = 1
    sim.advance()
    assert job.wait(0).reason == "ConnectionError: the backend is down"


def test_a_backend_may_have_a_way_of_its_own_to_mark_a_task_as_done(shop, refusing):
    class Own(CacheBackend):
        def mark_as_done(self, *args, **options):
            super().mark_as_done(*args, **options)

    own = shop.task("own", lambda task: 7)
    own.backend = Own(shop.app, backend="memory")
    sim, chains = shop.start()
    job = chains.enqueue(own)
    refusing.times = 1
    sim.advance()
    assert own.AsyncResult(job.id).result == 7


@pytest.mark.parametrize("canvas", ["chain", "chord"])
def test_a_step_of_celerys_own_canvas_writes_although_the_backend_was_silent(shop, monkeypatch, canvas):
    continues_after(shop.bad)(shop.task("linked"))
    sim, _ = shop.start()
    first = shop.bad.si()
    result = first.freeze()
    (chain(first, shop.ok.si()) if canvas == "chain" else chord([first], shop.ok.si())).delay()
    monkeypatch.setattr(backend_calls, "is_silent", lambda _: True)
    sim._run_until(sim._now, with_scheduler=True)
    assert result.state == "FAILURE"


@pytest.mark.parametrize("canvas", [False, True])
def test_a_missed_result_comes_although_history_does_not_keep_it(shop, refusing, canvas):
    sim, chains = shop.start()
    chains.schedule(Trigger("often", group(shop.ok.s(), shop.ok.s()) if canvas else shop.ok, schedule=3600))
    refusing.times = math.inf
    chains.fire_now("often")
    sim._run_until(sim._now, with_scheduler=True)
    refusing.times = 0
    sim.advance()
    record = next(iter(chains.history(trigger="often")))
    assert (record.result, shop.app.AsyncResult(record.id).result) == (None, ["ok", "ok"] if canvas else "ok")


@pytest.mark.filterwarnings("ignore:Exception raised outside body")
def test_a_chord_of_celerys_hears_of_a_member_whose_result_was_missed(shop, refusing):
    continues_after(shop.ok)(shop.task("linked"))
    sim, _ = shop.start()
    body = chord([shop.ok.s()], shop.task("body").s()).delay()
    refusing.times = 1
    sim.advance()
    assert body.ready()


def failed_pipeline(shop):
    """A canvas that has failed, and its discarded child. Its first step works when it is retried."""
    flaky = shop.task("flaky", lambda task: 1 / (len(shop.runs) - 1))
    sim, chains = shop.start()
    job = chains.enqueue(chain(flaky.si(), shop.ok.si()))
    child = job.then(shop.ok, delay=60)
    sim.advance()
    assert (state(shop, job), state(shop, child)) == ("FAILURE", "REVOKED")
    return job, child


def test_what_a_retry_puts_back_has_lost_its_old_state_when_the_call_returns(shop):
    job, child = failed_pipeline(shop)
    shop.chains.retry(job.id)
    assert (state(shop, job), state(shop, child), notices(shop)) == ("PENDING", "PENDING", 0)
    shop.sim.advance(60)
    assert (state(shop, job), state(shop, child)) == ("SUCCESS", "SUCCESS")


def test_a_retry_that_is_rolled_back_leaves_the_old_state(shop):
    job, _ = failed_pipeline(shop)
    with pytest.raises(KeyError), shop.chains.transaction() as tx:
        tx.retry(job.id)
        raise KeyError
    assert state(shop, job) == "FAILURE"


def test_a_node_takes_away_an_old_state_that_the_client_could_not(shop, refusing):
    job, child = failed_pipeline(shop)
    refusing.times = math.inf
    shop.chains.retry(job.id)
    refusing.times = 0
    assert state(shop, child) == "REVOKED"
    shop.sim.advance()
    assert (state(shop, job), state(shop, child)) == ("SUCCESS", "PENDING")


def test_a_client_does_not_wait_again_and_again_for_a_silent_backend(shop, monkeypatch):
    _, chains = shop.start()
    parents, asked = [chains.enqueue(shop.ok, hold=True) for _ in range(3)], []
    for parent in parents:
        parent.then(shop.ok)
        parent.cancel()
    monkeypatch.setattr(backend_calls, "time", SimpleNamespace(monotonic=lambda: 120 * len(asked)))
    monkeypatch.setattr(shop.app.backend, "get_task_meta", lambda id, **_: asked.append(id) or 1 / 0)
    for parent in parents:
        chains.retry(parent.id)
    assert len(asked) == 1


def test_a_job_that_is_reset_loses_its_old_state(shop):
    sim, chains = shop.start()
    job = chains.enqueue("unknown")
    sim.advance(600)
    assert state(shop, job) == "FAILURE"
    chains.reset(job)
    assert state(shop, job) == "PENDING"


@pytest.mark.parametrize("takes", [0, 600], ids=["ended", "running"])
def test_a_new_result_that_is_erased_with_the_old_state_comes_back(shop, monkeypatch, takes):
    sim, chains = shop.start()
    parent = chains.enqueue(shop.bad, hold=True)
    child = parent.then(shop.ok, on="failure")
    parent.cancel()
    sim.advance()
    sim.takes(shop.ok, takes)
    usual = shop.app.backend.forget

    def forget_late(id):
        sim._run_until(sim._now, with_scheduler=True)
        assert state(shop, child) == "SUCCESS"
        usual(id)

    monkeypatch.setattr(shop.app.backend, "forget", forget_late)
    chains.retry(parent.id)
    sim.advance(takes)
    assert (shop.app.AsyncResult(child.id).result, shop.names) == ("ok", ["bad", "ok"])


def test_an_ending_that_is_told_after_its_step_was_put_back_is_taken_away_again(shop, monkeypatch):
    sim, chains = shop.start()
    parent = chains.enqueue(shop.ok, hold=True)
    child = parent.then(shop.ok, delay=60)
    parent.cancel()
    usual = shop.app.backend.store_result

    def store_late(id, *args, **options):
        if id == child.id:
            chains.retry(parent.id)
        usual(id, *args, **options)

    monkeypatch.setattr(shop.app.backend, "store_result", store_late)
    sim.advance()
    assert state(shop, child) == "PENDING"


def test_a_second_ending_goes_over_the_first_in_the_same_state(shop, refusing):
    sim, chains = shop.start()
    parent = chains.enqueue(shop.ok, hold=True)
    child = parent.then(shop.ok)
    parent.cancel()
    sim.advance()
    refusing.times = math.inf
    chains.retry(parent.id)
    child.cancel()
    refusing.times = 0
    sim.advance()
    assert "An operator cancelled it" in str(shop.app.AsyncResult(child.id).result)


def test_an_ending_that_the_backend_never_takes_stops_no_other_and_is_pruned(shop, monkeypatch):
    shop.app.conf.chains_keep_history = 3600
    sim, chains = shop.start()
    refused, other = (chains.enqueue(shop.ok, hold=True) for _ in range(2))
    usual = shop.app.backend.store_result
    monkeypatch.setattr(
        shop.app.backend, "store_result", lambda id, *more, **kw: 1 / 0 if id == refused.id else usual(id, *more, **kw)
    )
    refused.cancel()
    sim.outage(1)
    other.cancel()
    with pytest.raises(Exception, match=f"could not be told what became of {refused.id}: Zero"):
        Notifier(sim._beat, in_worker=False).notify_some()
    sim.advance()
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


def test_an_app_does_not_tell_its_own_backend_of_an_ending_that_it_made_for_another(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok, hold=True)
    shop.sql("UPDATE {triggers} SET app = 'other'")
    sim._beat.run(lambda tx: stopping.cancel(tx, job.id, False))
    assert (state(shop, job), notices(shop)) == ("PENDING", 1)


def test_a_result_that_nobody_has_kept_is_not_stored_as_none(shop):
    sim, chains = shop.start()
    chains.schedule(Trigger("often", shop.ok, schedule=3600))
    chains.fire_now("often")
    sim.advance()
    record = next(iter(chains.history(trigger="often")))
    shop.app.AsyncResult(record.id).forget()
    sim._beat.run(lambda tx: leave(tx, history.latest(tx, record.id)))  # as an attempt does that came too late
    assert (state(shop, record), notices(shop)) == ("PENDING", 0)


def test_an_errand_that_fails_leaves_the_next_a_new_thread():
    errands = Errands("errands")
    works = threading.current_thread, threading.current_thread, lambda: 1 / 0, threading.current_thread
    first, second, failed, last = (errands.submit(work) for work in works)
    assert first.result(TIMEOUT) is second.result(TIMEOUT) is not last.result(TIMEOUT)
    assert isinstance(failed.exception(), ZeroDivisionError)


def test_a_simulation_has_no_result_of_an_earlier_one():
    app = Celery("shop", set_as_current=False)

    @app.task(shared=False)
    def echo(value):
        return value

    for value in ("first", "second"):
        with Simulation(app) as sim:
            echo.apply_async([value], task_id="same")
            sim.advance()
            assert app.AsyncResult("same").result == value
