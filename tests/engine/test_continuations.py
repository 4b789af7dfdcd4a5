from datetime import datetime

import pytest
from celery import chain, chord, group
from celery.exceptions import Ignore, Reject

from celery_chains import (
    AlreadyExists,
    Calendar,
    Cancelled,
    Cron,
    Every,
    InvalidTrigger,
    Key,
    NotFound,
    On,
    ParentNotFound,
    Trigger,
)
from tests.support.simulated import at


def test_a_continuation_waits_without_firing_or_misfiring(shop):
    sim, chains = shop.start()
    child = chains.enqueue(shop.ok, hold=True).then(shop.ok, at=at(5))
    sim.advance(86_400)
    assert (chains.get(child).state, chains.get(child).next_fire_at) == ("awaiting", None)
    assert shop.runs == shop.misfires() == []
    assert list(shop.sql("SELECT id FROM {triggers} WHERE due_at IS NOT NULL")) == []


def test_each_outcome_releases_exactly_the_conditions_that_name_it(shop):
    endings = {
        "succeeded": shop.ok,
        "failed": shop.bad,
        "cancelled": shop.task("stops", raises=Cancelled(), autoretry_for=(Exception,)),
        "vetoed": shop.task("forbidden"),
    }
    releases = {
        On.SUCCESS: {"succeeded"},
        On.FAILURE: {"failed"},
        On.CANCELLATION: {"cancelled"},
        On.VETO: {"vetoed"},
        On.DISCARD: {"discarded"},
        On.ANY_OUTCOME: {"succeeded", "failed", "cancelled", "vetoed"},
        On.NO_SUCCESS: {"failed", "cancelled", "vetoed", "discarded"},
        On.ALWAYS: {"succeeded", "failed", "cancelled", "vetoed", "discarded"},
    }
    sim, chains = shop.start()
    chains.veto(lambda context: "closed" if context.task == "forbidden" else None)
    parents = {outcome: chains.enqueue(task) for outcome, task in endings.items()}
    parents["discarded"] = parents["failed"].then(shop.ok)
    early = {(outcome, on): parent.then(shop.ok, on=on) for outcome, parent in parents.items() for on in releases}
    sim.advance()
    late = {(outcome, on): parents[outcome].then(shop.ok, on=on) for outcome, on in early}
    assert {outcome: parent.wait(0).outcome for outcome, parent in parents.items()} == {o: o for o in parents}
    for (outcome, on), child in [*early.items(), *late.items()]:
        assert child.wait(1).outcome == ("succeeded" if outcome in releases[on] else "discarded"), (outcome, on)
    assert (shop.names.count("stops"), shop.names.count("forbidden")) == (1, 0)
    assert parents["vetoed"].wait(0).reason == "closed"
    assert list(chains.triggers()) == []


@pytest.mark.parametrize(("error", "outcome"), [(Ignore(), "cancelled"), (Reject("no"), "failed")])
def test_celerys_own_exceptions_end_the_firing(shop, error, outcome):
    task = shop.task("odd", raises=error)
    _, chains = shop.start()
    assert chains.enqueue(task).wait(1).outcome == outcome


def test_a_discard_names_the_parent_and_its_outcome(shop):
    _, chains = shop.start()
    parent = chains.enqueue(shop.bad, name="import")
    record = parent.then(shop.ok).wait(1)
    assert "import ended as failed" in record.reason
    assert (record.parent_id, record.attempts, record.started_at) == (parent.id, 0, None)
    assert parent.wait(0).reason == "OSError: disk full"


def test_only_the_first_firing_to_end_settles_a_continuation(shop):
    child = shop.task("child")
    sim, chains = shop.start()
    chains.schedule(Trigger("tick", shop.ok, schedule=Every(10)))
    sim.takes(shop.ok, 5)
    sim.advance(12)
    chains.schedule(Trigger("once", child, after="tick"))
    sim.advance(60)
    assert shop.starts("child") == [15]
    assert shop.of("child")[0].context.parent.id == shop.of("ok")[0].context.id


def test_a_chain_ten_thousand_deep_is_discarded(shop):
    last = shop.task("last")
    sim, chains = shop.start()
    steps = [Trigger(f"step {n + 1}", "ok", after=f"step {n}") for n in range(10_000)]
    chains.schedule(*steps, Trigger("step 0", shop.bad), Trigger("end", last, after="step 10000", on=On.ALWAYS))
    sim.advance()
    assert shop.names == ["bad", "last"]
    assert shop.outcomes().count("discarded") == 10_000


def test_a_release_honours_start_calendar_and_end(shop):
    sim, chains = shop.start()
    chains.set_calendar("no mondays", Calendar(weekdays=["monday"]))
    parent = chains.enqueue(shop.ok, delay=100)
    early, later = parent.then(shop.ok, at=at(50)), parent.then(shop.ok, at=at(200))
    moved, delayed = parent.then(shop.ok, calendar="no mondays"), parent.then(shop.ok.s().set(countdown=30))
    too_late = parent.then(shop.ok, calendar="no mondays", end_at=at(3600))
    below = too_late.then(shop.ok, on=On.DISCARD)
    sim.advance(86_400)
    starts = [job.wait(0).started_at for job in (early, later, moved, delayed, below)]
    assert starts == [at(100), at(200), at(12 * 3600), at(130), at(100)]
    assert too_late.wait(0).outcome == "discarded"
    assert shop.misfires() == []


def test_a_release_gives_the_state_of_a_new_trigger(shop):
    holder = shop.task("holder")
    sim, chains = shop.start()
    sim.takes(holder, 500)
    chains.enqueue(holder, exclusive="db")
    parent = chains.enqueue(shop.ok, delay=1)
    paused, blocked = parent.then(shop.ok, group="night"), parent.then(shop.ok, exclusive="db")
    chains.pause_group("night")
    sim.advance(2)
    assert (chains.get(paused).state, chains.get(blocked).state) == ("paused", "blocked")
    chains.resume_group("night")
    assert (paused.wait(1).started_at, blocked.wait(600).started_at) == (at(2), at(500))


@pytest.mark.parametrize(("schedule", "slots"), [(Every(60), [25, 85, 145]), (Cron("* * * * *"), [25, 60, 120])])
def test_a_released_schedule_fires_at_once_and_carries_on(shop, schedule, slots):
    child = shop.task("child")
    sim, chains = shop.start()
    chains.schedule(Trigger("child", child, schedule=schedule, after=chains.enqueue(shop.ok, delay=25)))
    sim.advance(150)
    assert shop.slots("child") == slots


def test_a_released_continuation_never_waits_again(shop):
    sim, chains = shop.start()
    chains.schedule(Trigger("a", shop.ok), Trigger("b", shop.ok, after="a", on="always", schedule=Every(60)))
    assert (chains.get("b").after, chains.get("b").on) == (Key("a"), On.ALWAYS)
    sim.advance()
    chains.update("b", description="changed")
    chains.reset("b")
    assert (chains.get("b").state, chains.get("b").after) == ("normal", None)
    with pytest.raises(InvalidTrigger, match="awaiting"):
        chains.update("b", after="a")
    assert next(chains.history(trigger="b")).parent_id == next(chains.history(trigger="a")).id


def test_a_retry_settles_nothing(shop):
    def flaky(task, failures):
        if task.request.retries < failures:
            raise OSError

    task = shop.task("flaky", flaky, autoretry_for=(OSError,), max_retries=2, default_retry_delay=30)
    sim, chains = shop.start()
    mends, stays_broken = chains.enqueue(task.s(2)), chains.enqueue(task.s(3))
    children = [parent.then(shop.ok, on=on) for parent in (mends, stays_broken) for on in ("success", "failure")]
    sim.advance(59)
    assert {chains.get(child).state for child in children} == {"awaiting"}
    sim.advance(1)
    assert [child.wait(0).outcome for child in children] == ["succeeded", "discarded", "discarded", "succeeded"]
    assert (mends.wait(0).attempts, set(shop.slots("flaky"))) == (3, {0})
    assert [run.context.attempt for run in shop.of("flaky") if run.args == (2,)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("replacement", "outcome"),
    [
        (lambda shop: shop.ok.s(), "succeeded"),
        (lambda shop: shop.bad.s(), "failed"),
        (lambda shop: shop.ok.s() | shop.ok.s(), "succeeded"),
        (lambda shop: shop.bad.s() | shop.ok.s(), "failed"),
        (lambda shop: group(shop.ok.s(), shop.ok.s()), "succeeded"),
        (lambda shop: chord([shop.ok.s(), shop.bad.s()], shop.ok.s()), "failed"),
    ],
)
def test_a_firing_ends_as_its_replacement_does(shop, replacement, outcome):
    task = shop.task("replaces", lambda task: task.replace(replacement(shop)))
    sim, chains = shop.start()
    job = chains.enqueue(task)
    sim.advance(5)
    assert shop.outcomes(trigger=job) == [outcome]


def test_an_unknown_task_parks_a_job_and_settles_nothing(shop):
    sim, chains = shop.start()
    batch = chains.batch(["not.deployed"])
    job, child = batch.jobs[0], batch.jobs[0].then(shop.ok, on=On.ALWAYS)
    chains.schedule(Trigger("recurring", "not.deployed", schedule=Every(1000)))
    sim.advance(30)
    assert shop.outcomes() == []
    sim.advance(1200)
    assert shop.outcomes() == ["not_executed"] * 2
    assert job.wait(0).outcome == "not_executed"
    assert (chains.get(job).state, chains.get(child).state, batch.progress().pending) == ("error", "awaiting", 1)
    assert chains.get("recurring").state == "normal"
    assert "not.deployed" in chains.get(job).reason
    assert "not.deployed" in chains.get("recurring").reason
    shop.task("not.deployed")
    assert chains.reset(job)
    assert (job.wait(1).outcome, child.wait(1).outcome, batch.progress().succeeded) == ("succeeded", "succeeded", 1)
    sim.advance(1000)
    assert chains.get("recurring").reason is None


def test_a_missing_parent_is_refused_and_nothing_is_stored(shop):
    _, chains = shop.start()
    with pytest.raises(ParentNotFound, match=r"child.*night/ghost") as caught:
        chains.schedule(Trigger("fine", shop.ok), Trigger("child", shop.ok, after=Key("ghost", "night")))
    assert (caught.value.key, caught.value.parent) == (Key("child"), Key("ghost", "night"))
    assert list(chains.triggers()) == []


def test_bad_triggers_are_refused_with_the_cause(shop):
    @shop.app.task(shared=False)
    def one(argument): ...

    _, chains = shop.start()
    chains.schedule(Trigger("top", shop.ok, start_at=at(9)), Trigger("below", shop.ok, after="top"))
    cases = {
        "cycle.*a": lambda: [Trigger("a", shop.ok, after="b"), Trigger("b", shop.ok, after="a")],
        "cycle.*me": lambda: [Trigger("me", shop.ok, after="me")],
        "cycle.*top": lambda: [Trigger("top", shop.ok, after="below")],
        "no outcome": lambda: [Trigger("a", shop.ok, after="top", on=On(0))],
        "Unknown condition": lambda: [Trigger("a", shop.ok, after="top", on="sucess")],
        "no parent": lambda: [Trigger("a", shop.ok, on=On.FAILURE)],
        "no body": lambda: [Trigger("a", chord([shop.ok.s()]))],
        "not a signature": lambda: [Trigger("a", chain([shop.ok.s(), 7], app=shop.app))],
        "step .*one of the canvas.*do not fit": lambda: [Trigger("a", group(shop.ok.s(), shop.ok.s() | one.s(1)))],
        "A task cannot stand": lambda: [Trigger("a", shop.ok, after=shop.ok)],
        "start_at.*tzinfo": lambda: [Trigger("a", shop.ok, start_at=datetime(2031, 1, 1))],
        "do not fit": lambda: [Trigger("a", one.s(1, 2))],
        "result comes first": lambda: [Trigger("a", one.s(1), after="top", pass_result=True)],
        "JSON": lambda: [Trigger("a", one.s(object()))],
        "1 MiB": lambda: [Trigger("a", one.s("é" * 600_000))],
        "payload.*JSON": lambda: [Trigger("a", shop.ok, payload={"x": {1}})],
        "twice": lambda: [Trigger("a", shop.ok), Trigger("a", shop.ok)],
        "never fire": lambda: [Trigger("a", shop.ok, schedule=Every(60), end_at=at(30))],
        "calendar 'none'": lambda: [Trigger("a", shop.ok, calendar="none")],
        "no field 'overlaps'": lambda: [Trigger("a", shop.ok, overlaps="skip")],
        "limit is 255": lambda: [Trigger("a" * 256, shop.ok)],
        "no database can store": lambda: [Trigger("a\0", shop.ok)],
        "not a task": lambda: [Trigger("a", print)],
    }
    for cause, triggers in cases.items():
        with pytest.raises(InvalidTrigger, match=cause):
            chains.schedule(Trigger("innocent", shop.ok), *triggers(), replace=True)
    with pytest.raises(AlreadyExists, match="top"):
        chains.schedule(Trigger("innocent", shop.ok), Trigger("top", shop.ok))
    assert [(each.name, each.state) for each in chains.triggers()] == [("below", "awaiting"), ("top", "normal")]


def test_a_finished_job_is_a_parent_by_handle_but_not_by_key(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok, name="once")
    sim.advance()
    assert chains.get_job(job.id).then(shop.ok, pass_result=True).wait(1).outcome == "succeeded"
    assert shop.runs[-1].args == ("ok",)
    with pytest.raises(ParentNotFound):
        chains.enqueue(shop.ok, after="once")
    with pytest.raises(NotFound, match="may have been pruned"):
        chains.get_job("no such job")


def test_get_job_says_so_if_the_id_is_that_of_a_triggers_firing(shop):
    sim, chains = shop.start()
    chains.schedule(Trigger("tick", shop.ok, schedule=Every(10)))
    sim.advance(10)
    record = next(iter(chains.history()))
    with pytest.raises(NotFound, match=f"a trigger's firing or a plain run of {record.task}"):
        chains.get_job(record.id)


def test_get_job_says_so_if_the_id_is_a_batchs(shop):
    _, chains = shop.start()
    with pytest.raises(NotFound, match="get_batch"):
        chains.get_job(chains.batch([shop.ok]).id)


def _ends_without_outcome(shop, how):
    sim, chains = shop.sim, shop.chains
    if how == "removed":
        chains.remove("parent")
    elif how == "deleted by hand":
        shop.sql("DELETE FROM {triggers} WHERE name = 'parent'")
    elif how == "ended early":
        chains.update("parent", end_at=at(5))
    else:
        sim.outage(1000)
    sim.advance()


@pytest.mark.parametrize("how", ["removed", "deleted by hand", "ended early", "missed its last slot"])
def test_a_parent_with_no_outcome_releases_or_parks(shop, how):
    _, chains = shop.start()
    chains.schedule(Trigger("parent", shop.bad, schedule=Every(60, count=1), misfire="skip"))
    for on in ("success", "no_success", "any_outcome", "always"):
        chains.schedule(Trigger(on, shop.ok.s(on), after="parent", on=on))
    _ends_without_outcome(shop, how)
    assert sorted(run.args[0] for run in shop.runs) == ["always", "any_outcome"]
    assert [(each.name, each.state) for each in chains.triggers()] == [("no_success", "error"), ("success", "error")]
    assert "parent" in chains.get("success").reason
    assert chains.get("success").after == "parent"
    assert chains.reset("success")
    info = chains.get("success")
    assert (info.state, info.after, info.next_fire_at, info.reason) == ("normal", None, shop.sim.now, None)


def test_a_removed_parents_unfinished_firing_still_settles(shop):
    sim, chains = shop.start()
    sim.takes(shop.bad, 10)
    parent = chains.enqueue(shop.bad)
    before = parent.then(shop.ok, on="failure")
    sim.advance(1)
    chains.remove(parent)
    after = parent.then(shop.ok)
    sim.advance(5)
    assert chains.get(before).state == "awaiting"
    assert (before.wait(10).outcome, after.wait(0).outcome) == ("succeeded", "discarded")


def test_replacing_or_updating_a_parent_is_not_removal(shop):
    sim, chains = shop.start()
    chains.schedule(Trigger("child", shop.ok, after="parent"), Trigger("parent", shop.bad, schedule=Every(60)))
    chains.schedule(Trigger("parent", shop.ok, schedule=Every(30)), replace=True)
    chains.update("parent", schedule=Every(20))
    assert chains.get("child").state == "awaiting"
    sim.advance(20)
    assert shop.outcomes(trigger="child") == ["succeeded"]


def test_nothing_but_its_parent_moves_an_awaiting_trigger(shop):
    sim, chains = shop.start()
    child = chains.enqueue(shop.bad, hold=True).then(shop.ok, exclusive=True)
    assert chains.pause(child) is False
    assert chains.resume(child) is False
    assert chains.reset(child) is False
    chains.enqueue(shop.ok, exclusive=True)
    chains.pause_group("default")
    chains.resume_group("default")
    sim.advance(10)
    assert (chains.get(child).state, shop.names) == ("awaiting", ["ok"])


def test_signals_follow_the_commit_and_a_raising_receiver_changes_nothing(shop):
    sim, chains = shop.start()
    # A write from the receiver would wait for ever on a lock that was still held.
    released = shop.listen("continuation_released", lambda trigger, **_: chains.pause(trigger))
    shop.listen("firing_finished", lambda **_: 1 / 0)
    finished, gone = (
        shop.listen("firing_finished"),
        shop.listen("trigger_finalized", lambda trigger, **_: chains.get(trigger)),
    )
    fired = shop.listen("trigger_fired")
    parent = chains.enqueue(shop.ok, name="parent")
    child = parent.then(shop.ok, delay=5)
    sim.advance(10)
    assert (released, gone, chains.get(child).state) == ([True], [None], "paused")
    assert [(each["id"], each["outcome"]) for each in finished] == [(parent.id, "succeeded")]
    assert fired == [{"trigger": "parent", "task": "ok", "id": parent.id, "scheduled_at": at(0)}]


def test_cancelling_ends_a_job_in_any_state(shop):
    heeds = shop.task("heeds", lambda task: shop.runs[-1].context.raise_if_cancelled())
    retries = shop.task("retries", lambda task: task.retry(countdown=100))
    sim, chains = shop.start()
    sim.takes(heeds, 50)
    sim.takes(shop.ok, 50)
    held = chains.enqueue(shop.bad, hold=True)
    jobs = [
        held.then(shop.bad),
        held,
        chains.enqueue(shop.bad, delay=9),
        chains.enqueue(heeds),
        chains.enqueue(retries),
    ]
    deaf, killed = chains.enqueue(shop.ok), chains.enqueue(shop.ok)
    handlers = [job.then(heeds, on=On.CANCELLATION) for job in jobs]
    sim.advance(1)
    assert all([*map(chains.cancel, [*jobs, deaf]), chains.cancel(killed.id, terminate=True)])
    sim.advance(200)
    assert {job.wait(0).outcome for job in [*jobs, killed]} == {"cancelled"}
    assert {job.wait(0).outcome for job in [*handlers, deaf]} == {"succeeded"}
    assert (chains.cancel(deaf), shop.names.count("retries"), shop.names.count("bad")) == (False, 1, 0)
    with pytest.raises(NotFound):
        chains.cancel("no such id")


def test_a_lost_parent_releases_failure_handlers_and_parks_the_rest(shop):
    sim, chains = shop.start()
    chains.schedule(Trigger("recurring", shop.bad, schedule=Every(60)), Trigger("patient", shop.ok, after="recurring"))
    job = chains.enqueue(shop.bad)
    handler, rest = job.then(shop.ok, on=On.FAILURE), job.then(shop.ok)
    sim.lose_next(shop.bad)
    sim.lose_next(shop.bad)
    sim.advance(60)
    assert (job.wait(0).outcome, handler.wait(0).outcome) == ("lost", "succeeded")
    assert [chains.get(key).state for key in (rest, "patient", job.then(shop.ok))] == ["error", "awaiting", "error"]


@pytest.mark.parametrize(("deaths", "outcome"), [(3, "succeeded"), (4, "lost")])
@pytest.mark.parametrize("how", ["recover", "acks_late"])
def test_a_dead_attempt_is_recovered_three_times(shop, how, deaths, outcome):
    task = shop.task("work", acks_late=how == "acks_late")
    sim, chains = shop.start()
    for _ in range(deaths):
        sim.lose_next(task)
    job = chains.enqueue(task, recover=how == "recover")
    job.then(shop.ok)
    sim.advance(1)
    assert (job.wait(0).outcome, job.wait(0).attempts) == (outcome, 4)
    assert shop.names == (["work", "ok"] if outcome == "succeeded" else [])


def test_a_removed_parents_other_firing_settles_what_a_lost_one_could_not(shop):
    def retries_once(task):
        if len(shop.runs) == 1:
            raise task.retry(countdown=20)

    task = shop.task("parent", retries_once)
    sim, chains = shop.start()
    chains.schedule(Trigger("parent", task, schedule=Every(10, count=2)), Trigger("child", shop.ok, after="parent"))
    sim.advance(15)
    sim.takes(task, 30)
    sim.advance(10)
    chains.remove("parent")
    sim.lose_next(task)
    sim.advance(30)
    assert (shop.outcomes(task=task), shop.starts()) == (["lost", "succeeded"], [50])
