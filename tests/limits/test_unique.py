"""Unique and debounced jobs."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import signals
from sqlalchemy.orm import Session

from beatstore.engine import claims, polling
from beatstore.model.errors import LockBusy
from celery_chains import InvalidTrigger, Limit, Trigger
from tests.engine.test_guards import racing

only_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.mark.parametrize(("until", "starts"), [("start", [5, 6]), ("finish", [5])])
def test_the_same_key_gives_the_same_job_until_it_starts_or_ends(shop, until, starts):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    first, second = (chains.enqueue(shop.ok.s(1, a=1, b=2), unique=True, unique_until=until, delay=5) for _ in "12")
    assert (first == second, first.created, second.created) == (True, True, False)
    assert chains.enqueue(shop.ok.s(1, b=2, a=1), unique=True) == first
    sim.advance(6)
    chains.enqueue(shop.ok.s(1, a=1, b=2), unique=True, unique_until=until)
    sim.advance(100)
    assert shop.starts() == starts
    assert shop.sql("SELECT COUNT(*) FROM {uniques}")[0][0] == 0


def test_one_that_waits_for_a_limit_has_not_started_also_if_a_worker_turned_it_back(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    chains.enqueue(shop.ok)
    job = chains.enqueue(shop.ok.s(1), unique="k")
    shop.ok.limits = Limit("one", concurrent=1)
    sim.advance(1)
    assert chains.enqueue(shop.ok.s(2), unique="k") == job


@pytest.mark.parametrize("how", ["fails", "cancelled", "removed", "lost", "parked", "discarded", "vetoed", "timed out"])
def test_no_ending_leaves_the_key_taken(shop, how):
    sim, chains = shop.start()
    task = {"fails": shop.bad, "parked": "unknown"}.get(how, shop.ok)
    parent = chains.enqueue(shop.bad) if how == "discarded" else None
    waits = {"wait_for": "never", "timeout": 10} if how == "timed out" else {}
    chains.veto(lambda context: how == "vetoed")
    job = chains.enqueue(task, unique="k", unique_until="finish", after=parent, **waits)
    assert not chains.enqueue(shop.ok, unique="k").created
    {"cancelled": job.cancel, "removed": lambda: chains.remove(job), "lost": lambda: sim.lose_next(task)}.get(
        how, int
    )()
    sim.outage(0), sim._run_until(sim._now + 10**9, with_scheduler=True)  # and no pruning
    assert chains.enqueue(shop.ok, unique="k").created


@only_sqlite
def test_true_tells_tenants_and_calls_apart_but_not_requests(shop):
    _, chains = shop.start()
    context = {}

    def add_context(headers, **_):
        headers.update(context)

    def created(signature, fields=None, **headers):
        context.clear(), context.update(headers)
        return chains.enqueue(signature, unique=True, **fields or {}).created

    signals.before_task_publish.connect(add_context)
    try:
        for make in (shop.ok.s, lambda *args: shop.ok.s(*args) | shop.ok.s()):
            assert created(make(1), tenant="a", traceparent="1", request_id="1")
            assert not created(make(1), tenant="a", traceparent="2", request_id="2")
            assert created(make(1), tenant="b") and created(make(2), tenant="a")
            assert created(make(1), {"payload": {"n": 1}}, tenant="a")
            assert created(make(1).set(headers={"tenant": "c"})) and created(make(1).set(queue="other"))
    finally:
        signals.before_task_publish.disconnect(add_context)


@only_sqlite
def test_keys_that_are_written_out_and_the_names_of_events_are_shared_by_all_tenants(shop):
    sim, chains = shop.start()

    @contextlib.contextmanager
    def tenant(name):
        def add_context(headers, **_):
            headers["tenant"] = name

        signals.before_task_publish.connect(add_context)
        try:
            yield
        finally:
            signals.before_task_publish.disconnect(add_context)

    whose = shop.task("whose", lambda task: task.request.tenant)
    sim.takes(whose, 10)
    unique, waiting = [], []
    for name in "ab":
        with tenant(name):
            unique.append(chains.enqueue(shop.ok.s(name), unique="k"))
            waiting.append(chains.enqueue(whose, wait_for="go", limits=Limit("one", concurrent=1)))
    sim.advance()
    for name in "cd":
        with tenant(name):
            assert chains.emit("go") == (name == "c")
    assert [job.wait().result for job in waiting] == ["a", "b"]
    assert (unique[0] == unique[1], len(shop.of("ok")), shop.starts("whose")) == (True, 1, [0, 10])


def test_a_debounced_call_that_is_rolled_back_moves_nothing(warm):
    job = warm.chains.enqueue(warm.work.s("kept"), unique="k", debounce=30)
    before = warm.chains.get(job)
    with Session(warm.engine) as session:
        tx = warm.chains.using(session)
        assert tx.enqueue(warm.work.s("undone"), unique="k", debounce=60) == job
        assert tx.get(job).args == ["undone"] and tx.get(job).next_fire_at > before.next_fire_at
        session.rollback()
    assert list(warm.chains.triggers()) == [before]


def test_debounce_runs_after_the_last_call_with_its_arguments_but_no_later_than_its_most(shop):
    sim, chains = shop.start()
    for n in range(7):
        chains.enqueue(shop.ok.s(n), unique="k", debounce=30, debounce_max=70)
        sim.advance(20)
    sim.advance(100)
    assert [(run.args[0], start) for run, start in zip(shop.runs, shop.starts(), strict=True)] == [(3, 70), (6, 150)]


@pytest.mark.parametrize("first", ["succeeds", "fails", "is parked", "is a canvas"])
def test_calls_after_it_was_sent_give_one_more_job_which_waits_for_the_first(shop, first):
    slow = shop.task("slow", lambda task: 1 / (first != "fails"))
    sim, chains = shop.start()
    sim.takes(slow, 100)
    task = {"is parked": "unknown", "is a canvas": slow.s() | shop.task("after").s()}.get(first, slow)
    earlier = chains.enqueue(task, unique="k", debounce=5, payload={"own": 1})
    sim.advance(6)
    chains.enqueue(shop.ok.s(0), unique="k", debounce=5).cancel()
    later = [chains.enqueue(shop.ok.s(n) | shop.task(f"last{n}").s(), unique="k", debounce=5) for n in (1, 2)]
    assert later[0] == later[1] != earlier and chains.get_run(later[0]).outcome is None
    record = later[0].wait()
    assert (record.run_id, record.result, shop.starts()) == (record.id, "last2", [110 if first == "is parked" else 105])
    assert (shop.of("ok")[0].context.parent, shop.of("ok")[0].context.payload) == (None, {})


@only_sqlite
def test_what_does_not_go_together_is_refused(shop):
    _, chains = shop.start()
    parent = chains.enqueue(shop.ok)
    for fields in (
        {"unique": True, "after": parent, "pass_result": True},
        {"unique": True, "schedule": 60},
        {"unique": True, "unique_until": "later"},
        {"unique": 7},
        {"unique": ""},
        {"unique_until": "finish"},
        {"debounce": 5, "unique_until": "finish"},
        {"debounce": 5, "unique": False},
        {"debounce": 5, "delay": 5},
        {"debounce": 0},
        {"debounce_max": 5},
    ):
        with pytest.raises(InvalidTrigger):
            chains.enqueue(shop.ok, **fields)
    assert len(list(chains.triggers())) == 1


def race(office, work, count=16):
    together = threading.Barrier(count)

    def one(n):
        with Session(office.engine) as session:
            together.wait()
            with session.begin():
                return work(office.chains.using(session), n)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(one, range(count)))


@pytest.mark.parametrize("debounce", [None, 60])
def test_racing_transactions_get_one_job(warm, debounce):
    for key in "abc":
        jobs = race(warm, lambda tx, n: tx.enqueue(warm.work.s(n), unique=key, debounce=debounce))  # noqa: B023
        assert (len(set(jobs)), sum(job.created for job in jobs)) == (1, 1)
    assert len(list(warm.chains.triggers())) == 3


def test_racing_transactions_replace_one_new_trigger(warm):
    for name in "abc":
        race(warm, lambda tx, n: tx.schedule(Trigger(name, warm.work.s(n), schedule=60), replace=True))  # noqa: B023
    assert [info.name for info in warm.chains.triggers()] == [*"abc"]


@pytest.mark.parametrize("_shared_office", ["postgres", "mariadb"], indirect=True)
def test_a_racing_caller_takes_over_if_the_first_rolls_back(warm):
    with racing(warm, Session(warm.engine)) as (session, rival):
        warm.chains.using(session).enqueue(warm.work.s("first"), unique="k")
        second = rival(lambda: warm.chains.enqueue(warm.work.s("second"), unique="k"))
        assert not second.done()
        session.rollback()
        assert second.result().created
    assert [info.args for info in warm.chains.triggers()] == [["second"]]


@pytest.mark.parametrize("_shared_office", ["postgres", "mariadb"], indirect=True)
def test_it_does_not_start_until_each_caller_that_was_given_it_has_committed(warm):
    job, database = warm.chains.enqueue(warm.work.s(1), unique="k"), warm.database

    def claim(tx):
        return claims.claim(tx, job.id, 1, claims.Claimant("token", "node", False))

    with Session(warm.engine) as session:
        assert warm.chains.using(session).enqueue(warm.work.s(1), unique="k") == job
        assert database.run(lambda tx: polling.fire_due(tx, [job.id], bool))[1].events == []
        session.commit()
        database.run(lambda tx: polling.fire_due(tx, [job.id], bool))
        assert warm.chains.using(session).enqueue(warm.work.s(1), unique="k") == job
        with pytest.raises(LockBusy):
            database.run(claim, lock_wait=0.01)
        session.commit()
    assert database.run(claim)[0]


def test_a_canvas_starts_with_its_first_task_and_true_tells_apart_what_jobs_wait_for(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    canvas = shop.ok.s().set(wait_for="go") | shop.ok.s()
    job = chains.enqueue(canvas, unique="k")
    sim.advance(1)
    assert chains.enqueue(canvas, unique="k") == job
    chains.emit("go"), sim.advance(1)
    assert chains.enqueue(canvas, unique="k") != job
    different = [{}, {"wait_for": "a"}, {"wait_for": "b"}, {"after": job}, {"name": "named"}]
    assert all(chains.enqueue(shop.bad, unique=True, **fields).created for fields in different)
