"""Steps that wait for an event, and timeouts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.orm import Session

from beatstore.engine import polling
from beatstore.model import SECOND
from celery_chains import InvalidTrigger, Key, Limit, NotFound, On, Trigger, current
from tests.engine.test_guards import racing
from tests.support.simulated import at


@pytest.mark.parametrize("emitted_at", [None, 5, 50])
def test_a_step_runs_once_it_has_its_parent_and_its_event_in_either_order(shop, emitted_at):
    first = shop.task("first", lambda task: current().payload.update(parent=1, own=0, event=0))
    sim, chains = shop.start()
    sim.takes(first, 10)
    if emitted_at is None:
        assert chains.emit("paid:7", {"event": 1})
    job = chains.enqueue(first).then(shop.ok, wait_for="paid:7", payload={"own": 1}, limits=Limit("k", concurrent=1))
    if emitted_at:
        sim.advance(emitted_at)
        assert (chains.get(job).state, chains.limits(), chains.get_run(job).outcome) == ("awaiting", [], None)
        assert chains.emit("paid:7", {"event": 1})
    assert (chains.emit("paid:7", {"event": 2}), chains.forget("paid:7"), chains.forget("paid:7")) == (
        False,
        True,
        False,
    )
    sim.advance(100)
    assert (shop.starts(), shop.misfires()) == ([max(emitted_at or 0, 10)], [])
    assert shop.of("ok")[0].context.payload == {"parent": 1, "own": 1, "event": 1}


def test_one_emit_releases_every_step_also_inside_a_canvas_and_a_rollback_none(shop, cli):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok, wait_for="go")
    canvas = chains.enqueue(shop.task("ask").s() | shop.ok.s().set(wait_for="go", timeout=1000))
    with pytest.raises(KeyError), chains.transaction() as tx:
        tx.emit("go")
        raise KeyError
    sim.advance(500)
    assert "awaiting the event go" in cli("show", job.id) and "awaiting the event go" in cli("show", canvas.id)
    assert cli("events").split()[-2:] == ["go", "2"]
    assert "Emitted go" in cli("emit", "go", "--payload", '{"by": "ops"}')
    assert (canvas.wait().outcome, shop.starts()) == ("succeeded", [500, 500])
    assert [run.context.payload for run in shop.of("ok")] == [{"by": "ops"}] * 2


def test_a_timeout_counts_from_when_nothing_else_is_awaited_and_a_retry_waits_again(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.task("first"), delay=20).then(shop.ok, delay=5, wait_for="approved", timeout=60)
    job.then(shop.task("escalate"), on=On.CANCELLATION)
    record = job.wait()
    assert (record.outcome, record.finished_at, shop.starts("escalate")) == ("cancelled", at(85), [85])
    assert record.reason == "It waited for the event approved until its timeout."
    again = chains.retry(job)
    sim.advance(30)
    chains.emit("approved")
    assert (again.wait().outcome, shop.starts()) == ("succeeded", [115])


def test_a_held_job_takes_a_payload_at_its_start_and_ends_at_its_timeout_or_end(shop):
    sim, chains = shop.start()
    started = chains.enqueue(shop.ok, hold=True, timeout=60, payload={"a": 1, "b": 1}, name="started")
    others = [{"hold": True, "timeout": 60}, {"hold": True, "end_at": at(70)}, {"wait_for": "never", "end_at": at(80)}]
    jobs = [chains.enqueue(shop.bad, **fields) for fields in others]
    sim.advance(59)
    assert chains.get_job(Key("started")).start({"b": 2})
    assert [(job.wait().outcome, job.wait().finished_at) for job in jobs] == [
        ("cancelled", at(n)) for n in (60, 70, 80)
    ]
    assert "to be started until its end time" in jobs[1].wait().reason
    assert (started.wait().outcome, shop.names, shop.runs[0].context.payload) == ("succeeded", ["ok"], {"a": 1, "b": 2})


def test_an_unfinished_job_is_found_and_cancelled_by_its_name(shop):
    _, chains = shop.start()
    job = chains.enqueue(shop.ok, name="remind:7", group="mail", delay=60)
    chains.schedule(Trigger("tick", shop.ok, schedule=60))
    key = Key("remind:7", "mail")
    assert (chains.get_job(key), chains.cancel(key), chains.cancel(key)) == (job, True, False)
    for refused in (
        lambda: chains.get_job(key),
        lambda: chains.cancel(Key("typo")),
        lambda: chains.get_job(Key("tick")),
    ):
        with pytest.raises(NotFound):
            refused()


def test_an_event_is_kept_as_long_as_history(shop):
    sim, chains = shop.start()
    chains.emit("once")
    sim.advance(29 * 86_400)
    assert not chains.emit("once")
    sim.advance(2 * 86_400)
    assert chains.emit("once")


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_bad_waits_are_refused(shop):
    _, chains = shop.start()
    job = chains.enqueue(shop.ok, wait_for="go")
    for refused in (
        lambda: chains.schedule(Trigger("t", shop.ok, schedule=60, wait_for="go")),
        lambda: chains.enqueue(shop.ok, timeout=5),
        lambda: chains.enqueue(shop.ok, wait_for=7),
        lambda: chains.enqueue(shop.ok, wait_for="go", timeout=0),
        lambda: chains.add_link(shop.ok, shop.bad.s().set(wait_for="go")),
        lambda: chains.update(job, wait_for="other"),
        lambda: chains.fire_now(job),
        lambda: chains.emit(""),
        lambda: chains.emit("go", [1]),
        lambda: chains.emit("go", {"n": object()}),
    ):
        with pytest.raises(InvalidTrigger):
            refused()
    assert [info.wait_for for info in chains.triggers()] == ["go"]


@pytest.mark.parametrize("_shared_office", ["postgres", "mariadb"], indirect=True)
def test_a_step_that_is_stored_while_its_event_is_being_emitted_does_not_miss_it(warm):
    with Session(warm.engine) as session, ThreadPoolExecutor(1) as pool:
        warm.chains.using(session).emit("go")
        job = warm.chains.enqueue(warm.work.s(1), wait_for="go")
        fired = pool.submit(warm.database.run, lambda tx: polling.fire_due(tx, [job.id], bool))
        with pytest.raises(TimeoutError):
            fired.result(0.3)
        session.commit()
    assert [firing.id for firing in warm.chains.running(include_queued=True)] == [job.id]


@pytest.mark.parametrize("first", ["emit", "timeout"])
def test_an_emit_that_races_a_timeout_gives_one_of_the_two(warm, monkeypatch, first):
    """The emit reads the clock just before the timeout, and the scheduler just after it."""
    start = warm.run(lambda tx: tx.now)

    def set_clock(seconds):
        monkeypatch.setattr(warm.database.config, "clock", lambda: start + seconds * SECOND)

    set_clock(0)
    job = warm.chains.enqueue(warm.work.s(1), wait_for="go", timeout=10)
    warm.fire(job.id)
    if first == "emit":
        with racing(warm, warm.chains.transaction()) as (tx, rival):
            set_clock(9), tx.emit("go"), set_clock(11)
            second = rival(lambda: warm.fire(job.id))
    else:
        set_clock(11)
        with racing(warm, warm.database.connect(may_idle=True)) as (tx, rival):
            polling.fire_due(tx, [job.id], bool), set_clock(9)
            second = rival(lambda: warm.chains.emit("go"))
    second.result(), set_clock(12), warm.fire(job.id)
    outcomes = [record.outcome for record in warm.chains.history()]
    assert (warm.fired(), outcomes) == (({job.id}, []) if first == "emit" else (set(), ["cancelled"]))


def test_an_emit_after_the_timeout_is_too_late_although_no_scheduler_was_running(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok, wait_for="go", timeout=10)
    sim.advance(1), sim.outage(100), chains.emit("go")
    assert job.wait().outcome == "cancelled"
