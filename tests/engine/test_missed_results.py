"""A result that the backend missed and that history cannot hold, on every database."""

import math
from fractions import Fraction

import pytest
from celery import chain, group
from celery.exceptions import TaskError

from beatstore.engine import missed_results
from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from celery_chains import Limit, Outcome, Trigger, continues_after
from celery_chains.broker import result_backend
from celery_chains.node.notifier import Notifier
from celery_chains.operations import doctor
from celery_chains.operations.operator import Operator
from celery_chains.worker.spool import MainSpool
from tests.operations.test_explanations import problems, why

LARGE = "é\0" * 2**19 + "end"


def kept(shop):
    return shop.sql("SELECT (SELECT COUNT(*) FROM {missed_results}) + (SELECT COUNT(*) FROM {notices})")[0][0]


def run_unheard(shop, refusing):
    """Run what is due while the backend is down. No node tells it afterwards."""
    refusing.times = math.inf
    shop.sim._run_until(shop.sim._now, with_scheduler=True)
    refusing.times = 0


def result(shop, job):
    return shop.app.AsyncResult(job.id).get(0.1)


@pytest.mark.parametrize("kind", ["job", "firing", "plain run"])
def test_a_large_result_comes_later(shop, refusing, kind):
    large = shop.task("large", lambda task: LARGE)
    continues_after(large)(shop.task("linked"))
    sim, chains = shop.start()
    chains.schedule(Trigger("often", large, schedule=3600))
    {"job": lambda: chains.enqueue(large), "firing": lambda: chains.fire_now("often"), "plain run": large.delay}[kind]()
    run_unheard(shop, refusing)
    sim.advance()
    assert (result(shop, shop.runs[0].context) == LARGE, kept(shop)) == (True, 0)


def test_a_result_may_be_larger_than_one_statement(shop, refusing):
    huge = shop.task("huge", lambda task: "x" * 2**24)  # which is MariaDB's limit
    sim, chains = shop.start()
    job = chains.enqueue(huge)
    run_unheard(shop, refusing)
    sim.advance()
    assert len(result(shop, job)) == 2**24


def test_the_steps_that_need_it_wait_and_those_that_do_not_go_on(shop, cli, refusing):
    large, shared = shop.task("large", lambda task: LARGE), shop.task("shared", lambda task: "x" * 5000)
    size = shop.task("size", lambda task, value: len(value))
    sim, chains = shop.start()
    waits, last = chains.enqueue(chain(large.si(), size.s().set(countdown=1))), chains.enqueue(group(large.si()))
    goes_on = chains.enqueue(chain(shared.si(), size.s().set(countdown=1)))
    run_unheard(shop, refusing)
    sim._run_until(sim._now + 1_000_000, with_scheduler=True)
    assert (goes_on.wait(0).result, shop.names.count("size")) == (5000, 1)
    assert "It waits for its parent's result. The result backend missed" in why(cli, waits.id)
    sim.advance()
    assert (result(shop, last) == [LARGE], kept(shop)) == (True, 0)
    sim.advance(60)
    assert result(shop, waits) == len(LARGE)


def use_pickle(shop, accept):
    backend = shop.app.backend
    vars(backend).update(vars(type(backend)(shop.app, backend="memory", serializer="pickle", accept=accept)))


@pytest.mark.parametrize("value", [Fraction(1, 3), {7: (1, 2)}], ids=["refused", "changed"])
def test_what_json_cannot_hold_comes_as_it_was_and_only_through_a_worker(shop, refusing, value):
    odd = shop.task("odd", lambda task: value)
    sim, chains = shop.start()
    use_pickle(shop, ["pickle"])
    job, usual = chains.enqueue(odd), chains.enqueue(shop.ok)
    run_unheard(shop, refusing)
    Notifier(sim._beat, in_worker=False).notify_some()
    assert (shop.app.AsyncResult(job.id).state, result(shop, usual)) == ("PENDING", "ok")
    sim.advance()
    assert result(shop, job) == value


def test_nothing_is_unpickled_unless_the_app_accepts_it(shop, refusing):
    odd = shop.task("odd", lambda task: Fraction(1, 3))
    sim, chains = shop.start()
    use_pickle(shop, ["json"])
    job = chains.enqueue(odd)
    run_unheard(shop, refusing)
    sim.advance()
    use_pickle(shop, ["pickle"])
    with pytest.raises(TaskError, match=r"It succeeded\. .* workers cannot read: ContentDisallowed"):
        result(shop, job)


def test_two_processes_may_tell_it_at_once(shop, refusing, monkeypatch):
    large = shop.task("large", lambda task: LARGE)
    sim, chains = shop.start()
    job = chains.enqueue(large)
    run_unheard(shop, refusing)
    stored = []

    def look_while_another_tells(*_):
        sim._beat.run(lambda tx: missed_results.drop(tx, [job.id]))
        return "PENDING"

    monkeypatch.setattr(result_backend, "state_in", look_while_another_tells)
    monkeypatch.setattr(shop.app.backend, "store_result", lambda *args, **_: stored.append(args))
    sim.advance()
    assert (stored, kept(shop)) == ([], 0)


def test_of_two_plain_runs_with_one_id_the_last_result_comes(shop, refusing):
    large = shop.task("large", lambda task, end: LARGE + end, limits=Limit("large", concurrent=1))
    sim, _ = shop.start()
    for end in ("first", "last"):
        run = large.apply_async([end], task_id="same")
        run_unheard(shop, refusing)
    sim.advance()
    assert (result(shop, run)[-4:], kept(shop)) == ("last", 0)


def test_one_that_is_never_told_is_pruned(shop, refusing, monkeypatch):
    shop.app.conf.chains_keep_history = 3600
    large = shop.task("large", lambda task: LARGE)
    sim, chains = shop.start()
    chains.enqueue(large)
    run_unheard(shop, refusing)
    monkeypatch.setattr(Notifier, "notify_some", lambda _: False)
    sim.advance(3000)
    assert kept(shop) > 1
    sim.advance(1000)
    assert kept(shop) == 0


def test_doctor_names_a_backend_that_has_lacked_a_result_for_long(shop, cli, refusing):
    sim, chains = shop.start()
    shop.app.conf.result_backend = "cache+memory://"
    chains.enqueue(shop.ok)
    run_unheard(shop, refusing)
    assert problems(cli, "--only", "results") == {}
    sim.outage(120)
    assert "1 state is waiting for the result backend" in problems(cli, "--only", "results")["results"]
    sim.advance()
    assert problems(cli, "--only", "results") == {}


def test_doctor_names_a_backend_that_cannot_be_reached(shop, cli, monkeypatch):
    shop.start()
    shop.app.conf.result_backend = "cache+memory://"
    monkeypatch.setattr(shop.app.backend, "get", lambda _: 1 / 0)
    assert "cannot be reached: ZeroDivisionError" in problems(cli, "--only", "results")["results"]
    (hidden,) = doctor.examine(Operator(shop.app, reveals=False), ["results"])
    assert hidden.message == "The result backend cannot be reached."


def test_a_worker_holds_one_in_memory_only_until_it_is_recorded(tmp_path):
    spool, report = MainSpool(tmp_path), Report(ReportKind.ENDED, "id", "token", 1, Ending(Outcome.SUCCEEDED))
    report.ending.missed_result = "large"
    spool.put(report)
    assert [each.ending.missed_result for each in spool.waiting()] == ["large"]
    spool.keep(report, recorded=True)
    assert spool.recorded("token").ending.missed_result is None
