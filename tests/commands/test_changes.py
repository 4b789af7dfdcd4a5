"""Changing a trigger in each of its states, and what the client refuses."""

from datetime import UTC, datetime, timedelta

import pytest

from celery_chains import Calendar, Cron, Every, InvalidTrigger, Key, On, Trigger
from tests.support.simulated import T0, at

DAY = 86_400
MONDAY_OFF = Calendar(dates=[T0.date()])
NEW_YEAR_OFF = Calendar(dates=[T0.date().replace(day=1)])


def test_a_released_job_that_is_parked_names_no_parent(shop):
    sim, chains = shop.start()
    child = chains.enqueue(shop.ok).then("unknown")
    sim.advance(DAY)
    assert (chains.get(child).state, chains.get(child).after) == ("error", None)


def test_a_trigger_replaced_by_a_continuation_names_its_parent_when_parked(shop):
    _, chains = shop.start()
    chains.schedule(Trigger("parent", shop.ok, schedule=60), Trigger("t", shop.ok, schedule=60))
    chains.schedule(Trigger("t", shop.ok, after="parent"), replace=True)
    chains.remove("parent")
    assert (chains.get("t").state, chains.get("t").after) == ("error", "parent")


def test_a_parked_one_off_that_is_given_a_schedule_keeps_it_on_reset(shop):
    sim, chains = shop.start()
    chains.schedule(Trigger("t", "unknown"))
    sim.advance(DAY + 7)
    chains.update("t", task=shop.ok, schedule=Every(60, count=2))
    assert chains.reset("t")
    sim.advance(600)
    assert shop.starts() == [DAY + 67, DAY + 127]


def test_a_reset_in_a_paused_group_is_paused(shop):
    sim, chains = shop.start()
    chains.schedule(Trigger("t", "unknown", group="g"))
    sim.advance(DAY)
    chains.update(Key("t", "g"), task=shop.ok, schedule=60)
    chains.pause_group("g")
    chains.reset(Key("t", "g"))
    assert chains.get(Key("t", "g")).state == "paused"


@pytest.mark.parametrize(
    "change",
    [
        lambda chains: chains.set_calendar("days off", NEW_YEAR_OFF),
        lambda chains: chains.update("t", end_at=at(9 * DAY)),
        lambda chains: chains.update("t", schedule=Cron("0 4 * * *")),
    ],
    ids=["calendar", "end", "schedule"],
)
def test_the_firing_that_a_release_owes_survives_a_change(shop, change):
    sim, chains = shop.start()
    chains.set_calendar("days off", NEW_YEAR_OFF)
    parent = chains.enqueue("bad")
    fields = {"schedule": Cron("0 3 * * *"), "start_at": at(100), "calendar": "days off"}
    chains.schedule(Trigger("t", shop.ok, after=parent, on=On.FAILURE, **fields))
    sim.advance(10)
    change(chains)
    sim.advance(200)
    assert shop.starts() == [100]


def test_a_release_by_removal_is_not_lost_to_a_pause(shop):
    sim, chains = shop.start()
    child = Trigger("t", shop.ok, group="g", schedule=Cron("0 3 * * *"), after="parent", on=On.ALWAYS)
    chains.schedule(Trigger("parent", shop.bad, schedule=DAY), child)
    chains.pause_group("g")
    chains.remove("parent")
    sim.advance(100)
    chains.resume_group("g")
    sim.advance(100)
    assert shop.starts() == [100]


def test_a_one_off_from_the_past_obeys_its_calendar_and_its_end_now(shop):
    sim, chains = shop.start()
    with pytest.raises(InvalidTrigger, match="would never fire"):
        chains.enqueue(shop.ok, at=at(-DAY), end_at=at(-3600))
    chains.enqueue(shop.ok, at=at(-DAY), calendar=MONDAY_OFF)
    chains.enqueue(shop.ok, at=at(-DAY), calendar=NEW_YEAR_OFF)
    sim.advance(DAY)
    assert (shop.starts(), shop.slots()) == ([0, DAY / 2], [-DAY, DAY / 2])


def test_a_delayed_job_comes_back_when_its_calendar_lets_it(shop):
    _, chains = shop.start()
    chains.set_calendar("days off", MONDAY_OFF)
    job = chains.enqueue(shop.ok, delay=100, calendar="days off")
    assert chains.get(job).next_fire_at == at(DAY / 2)
    chains.set_calendar("days off", NEW_YEAR_OFF)
    assert chains.get(job).next_fire_at == at(100)


def test_a_jobs_new_time_replaces_its_old_one(shop):
    _, chains = shop.start()
    for old in ({"at": at(500)}, {"delay": 500}):
        for new in (
            {"delay": 60},
            {"start_at": at(60)},
            {"task": shop.ok.s().set(countdown=60)},
            {"task": shop.ok.s().set(eta=at(60))},
        ):
            job = chains.enqueue(shop.ok, **old)
            chains.update(job, **new)
            assert chains.get(job).next_fire_at == at(60), (old, new)


def test_exclusive_follows_a_changed_task_unless_it_is_a_shared_name(shop):
    _, chains = shop.start()
    for exclusive in (True, "ledger", False):
        job = chains.enqueue(shop.ok, exclusive=exclusive)
        chains.update(job, task=shop.bad)
        assert chains.get(job).exclusive == exclusive


def test_fire_now_does_not_cost_a_job_its_turn(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 20)
    jobs = [chains.enqueue(shop.ok.s(n), delay=n, exclusive=True) for n in range(3)]
    sim.advance(10)
    assert chains.fire_now(jobs[1]) is None
    sim.advance(60)
    assert [run.args for run in shop.runs] == [(0,), (1,), (2,)]


def test_a_named_job_serves_as_the_key_of_its_misfires(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok, name="late", group="g")
    sim.outage(600)
    sim.advance()
    assert [misfire.trigger for misfire in chains.misfires(trigger=job)] == [Key("late", "g")]


def test_odd_input_is_refused_with_the_cause(shop):
    async def veto(context):
        return None

    _, chains = shop.start()
    chains.schedule(Trigger("t", shop.ok, schedule=60))
    job = chains.enqueue(shop.ok, name=None, hold=True)
    for cause, call in (
        ("An id", lambda: chains.get_batch(None, missing_ok=True)),
        ("A group", lambda: chains.triggers(group=[])),
        ("not a task", lambda: chains.triggers(task=[])),
        ("not a task", lambda: chains.history(task=[])),
        ("one start time", lambda: chains.enqueue(shop.ok, start_at=at(5), delay=timedelta(hours=1))),
        ("priority", lambda: chains.enqueue(shop.ok.s().set(priority=10**20))),
        ("timeout", lambda: job.wait("5")),
        ("timeout", lambda: job.wait(float("nan"))),
        ("before 1970", lambda: chains.backfill("t", datetime.min.replace(tzinfo=UTC), T0)),
        ("plain function", lambda: chains.veto(veto)),
        ("plain function", lambda: chains.veto("closed")),
    ):
        with pytest.raises(InvalidTrigger, match=cause):
            call()


@pytest.mark.parametrize("trigger", [None, "nightly"])
def test_a_retry_runs_the_child_of_a_link_once(shop, trigger):
    flaky = shop.task("flaky", does=lambda task: 1 / (len(shop.of("flaky")) > 2))
    sim, chains = shop.start()
    chains.add_link(flaky, shop.ok, trigger=trigger, pass_result=True)
    chains.schedule(Trigger("nightly", flaky, schedule=DAY))
    first = chains.fire_now("nightly")
    sim.advance()
    second = chains.retry(first)
    assert second.wait(10).outcome == "failed"
    chains.retry(second)
    sim.advance(10)
    assert [run.args for run in shop.of("ok")] == [(1,)]


def test_parking_sends_its_signal_with_the_reason(shop):
    errored = shop.listen("trigger_errored")
    _, chains = shop.start()
    chains.schedule(Trigger("parent", shop.ok, schedule=60), Trigger("t", shop.bad, after="parent"))
    chains.remove("parent")
    assert errored == [{"trigger": "t", "task": "bad", "reason": chains.get("t").reason}]
    assert "parent was removed" in errored[0]["reason"]


def test_an_update_with_a_bare_task_keeps_the_arguments_and_options(shop):
    _, chains = shop.start()
    chains.schedule(Trigger("sync", shop.ok.s(1, b=2).set(queue="slow"), schedule=60))
    for task, name in ((shop.bad, "bad"), ("new.name", "new.name")):
        chains.update("sync", task=task)
        info = chains.get("sync")
        assert (info.task, info.args, info.kwargs, info.options) == (name, [1], {"b": 2}, {"queue": "slow"})
    chains.update("sync", task=shop.ok.s())
    assert (chains.get("sync").args, chains.get("sync").options) == ([], {})


def test_an_edit_outlives_every_change_of_its_declaration_but_that_of_its_own_field(shop):
    def declare(args=(1,), queue="fast", **fields):
        options = {"queue": queue, "chains": fields}
        shop.app.conf.beat_schedule = {"sync": {"task": "ok", "schedule": 60, "args": args, "options": options}}

    def after_restart(**changes):
        declare(**changes)
        sim.restart()
        info = chains.get("sync")
        return info.overlap, info.recover, info.args, info.options["queue"], info.description

    declare()
    sim, chains = shop.start()
    chains.update("sync", overlap="skip", recover=True, task=shop.ok.s(2).set(queue="fast"))
    assert after_restart(description="new", queue="slow") == ("skip", True, [2], "slow", "new")
    declare(overlap="nonsense")
    sim.restart()
    assert after_restart(overlap="buffer_one") == ("buffer_one", True, [2], "fast", "")
    assert after_restart(args=[3]) == ("allow_all", True, [3], "fast", "")


@pytest.mark.parametrize("fields", [{"overlap": "skip"}, {"keep_payload": True}])
def test_an_untracked_trigger_is_given_no_field_that_needs_an_outcome(shop, fields):
    _, chains = shop.start()
    chains.schedule(Trigger("t", shop.ok, schedule=60))
    shop.sql("UPDATE {triggers} SET tracked = FALSE")
    with pytest.raises(InvalidTrigger, match="untracked"):
        chains.update("t", **fields)
