"""One outcome for a whole pipeline, and what a trigger does about it."""

import pytest
from celery import group

from celery_chains import InvalidTrigger, NotFound, On, Progress, TaskProgress, Trigger, continues_after, current
from tests.support.simulated import at

DAY = 86_400
only_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def reporter(shop, name):
    """Notes the outcome and the failures of the run that it reports."""
    return shop.task(
        name, lambda task: [current().run.id, current().run.outcome, [step.reason for step in current().run.failures()]]
    )


def test_a_run_is_all_that_descends_from_its_first_step(shop):
    enqueuer = shop.task("enqueuer", lambda task: [current().run.id, chains.enqueue(shop.task("separate")).id])
    continues_after(enqueuer, delay=10)(shop.task("linked"))
    sim, chains = shop.start()
    ended = shop.listen("run_finished", lambda id, outcome, **_: (id, outcome))
    root = chains.enqueue(shop.ok)
    child = root.then(enqueuer)
    child.then(shop.bad, on=On.FAILURE)
    recurring = child.then(shop.task("recurring"), schedule=3600)
    assert (chains.get_run(child).id, chains.get_run(root).progress()) == (root.id, Progress(3, 3, 0, 0))
    sim.advance(9)
    run, (seen, separate) = chains.get_run(root), child.wait().result
    assert (run.outcome, seen, run.progress()) == (None, root.id, Progress(3, 1, 2, 0))
    assert [(step.task, step.outcome) for step in run.steps()][2:] == [("bad", "discarded"), ("linked", None)]
    assert (run.wait().outcome, run.wait().finished_at) == ("succeeded", at(10))
    assert sorted(ended) == sorted((id, "succeeded") for id in (root.id, separate, recurring.id))
    with pytest.raises(NotFound):
        chains.get_run("a typo")


def test_a_failure_fails_the_run_although_a_handler_ran_and_the_handler_sees_the_cause(shop):
    look = shop.task(
        "look", lambda task: [current().parent.outcome, current().parent.cause.reason, current().parent.cause.traceback]
    )
    _, chains = shop.start()
    job = chains.enqueue(shop.task("leak", raises=OSError("no https://ada:hunter2@example.org/ " + "x" * 10**5)))
    outcome, reason, traceback = job.then(shop.ok).then(shop.ok).then(look, on=On.ALWAYS).wait().result
    assert (outcome, reason[:30], chains.get_run(job).wait().outcome) == (
        "discarded",
        "OSError: no https://ada:***@ex",
        "failed",
    )
    assert "raise raises" in traceback and "hunter2" not in traceback and len(traceback) < 17_000


def test_a_parked_step_ends_its_run_and_a_reset_or_a_late_continuation_opens_it_again(shop):
    sim, chains = shop.start()
    ended = shop.listen("run_finished", lambda outcome, **_: outcome)
    big = chains.enqueue(shop.task("big", lambda task: "x" * 2**20, ignore_result=True))
    parked = big.then(shop.ok, pass_result=True)
    parked.then(shop.ok)
    run = chains.get_run(big).wait()
    assert (run.outcome, [step.state for step in run.failures()], run.progress()) == (
        "failed",
        ["error"],
        Progress(3, 1, 1, 1),
    )
    sim.advance(100 * DAY)
    shop.app.backend.store_result(big.id, "found", "SUCCESS")
    chains.reset(parked)
    assert (chains.get_run(big).outcome, run.wait().outcome) == (None, "succeeded")
    big.then(shop.bad, on=On.FAILURE)
    big.then(shop.bad, delay=5)
    assert (chains.get_run(big).outcome, run.wait().outcome, ended) == (
        None,
        "failed",
        ["failed", "succeeded", "failed"],
    )


def test_a_batch_whose_last_members_are_parked_is_a_failed_run(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 1000)
    batch = chains.batch(["unknown", shop.ok])
    assert (chains.get_run(batch).wait().outcome, sim.now, batch.progress().pending) == ("failed", at(1000), 1)


def test_runs_are_listed_by_their_slots_lone_and_unfinished_ones_too(shop, monkeypatch):
    monkeypatch.setattr("celery_chains.client.listing._PAGE", 2)
    sim, chains = shop.start()
    chains.schedule(Trigger("lone", shop.bad, schedule=10), Trigger("canvas", shop.ok.s() | shop.ok.s(), schedule=15))
    later, late_child = chains.enqueue(shop.ok, delay=100), chains.enqueue(shop.ok, delay=1)
    sim.advance(25)
    late_child.then(shop.ok, delay=100)
    sim.takes(shop.bad, 5)
    sim.advance(5)

    def listed(**filters):
        return [((run.scheduled_at - at(0)).total_seconds(), run.outcome) for run in chains.runs(**filters)]

    assert sorted(listed()[1:3], key=str) == [(30, "succeeded"), (30, None)]
    assert listed()[3:] == [(20, "failed"), (15, "succeeded"), (10, "failed"), (1, None)]
    assert (listed(trigger=later), listed(trigger="canvas")) == ([(100, None)], [(30, "succeeded"), (15, "succeeded")])
    assert listed(outcome="failed", since=at(10), until=at(19)) == [(10, "failed")]


@pytest.mark.parametrize(
    ("overlap", "starts", "outcomes"),
    [
        ("skip", [10, 40], ["succeeded", None]),
        ("buffer_one", [10, 35], ["succeeded", None]),
        ("buffer_all", [10, 35], ["succeeded", None]),
        ("cancel_previous", [10, 20, 30, 40], ["cancelled"] * 3 + [None]),
    ],
)
def test_overlap_can_cover_the_whole_run(shop, overlap, starts, outcomes):
    continues_after(shop.ok, delay=25)(shop.task("below"))
    sim, chains = shop.start()
    chains.schedule(Trigger("t", shop.ok, schedule=10, overlap=overlap, overlap_scope="run"))
    sim.advance(45)
    assert (shop.starts(), [run.outcome for run in chains.runs(trigger="t")][::-1]) == (starts, outcomes)
    if overlap == "skip":
        assert {each.held_by for each in chains.misfires()} == {f"below[{shop.of('below')[0].context.id}]"}


def test_on_failure_is_a_job_of_its_own_each_time_that_the_run_fails(shop, tasks):
    page = reporter(shop, "page")
    sim, chains = shop.start()
    tasks.broken.add("a")
    job = chains.enqueue(group(tasks.flaky.s("a"), shop.ok.s()) | shop.ok.s(), on_failure=page)
    chains.enqueue(shop.ok, on_failure=page)
    sim.advance()
    run = chains.get_run(job)
    run.retry()
    sim.advance()
    job.then(shop.ok)
    tasks.broken.clear()
    pages = list(chains.history(task=page))
    assert [record.result for record in pages] == [[job.id, "failed", ["KeyError: 'a'"]]] * 2
    assert [record.run_id for record in pages] == [record.id for record in pages]
    assert shop.of("page")[0].context.parent.error == "KeyError: 'a'"


@pytest.mark.parametrize("why", ["slow", "never started", "blocked", "late by a hair", "in time"])
def test_on_late_runs_once_and_the_run_carries_on(shop, why):
    slow = shop.task("slow")
    sim, chains = shop.start()
    late = shop.listen("run_late", lambda id, **_: id)
    sim.takes(slow, {"late by a hair": 50.001, "in time": 50}.get(why, 80))
    if why == "blocked":
        chains.enqueue(slow, exclusive="name", delay=99)
    task = {"never started": "unknown", "blocked": shop.ok}.get(why, shop.ok.s() | slow.s())
    chains.schedule(
        Trigger(
            "t", task, schedule=100, end_at=at(100), exclusive="name", finish_within=50, on_late=reporter(shop, "page")
        )
    )
    sim.advance(1000)
    (run,) = chains.runs(trigger="t")
    assert (run.late, shop.starts("page"), late) == ((False, [], []) if why == "in time" else (True, [150], [run.id]))
    assert run.outcome == ("failed" if why == "never started" else "succeeded")


@only_sqlite
def test_a_backfill_is_late_from_its_firing_and_a_retry_never_is(shop, tasks):
    sim, chains = shop.start()
    tasks.broken.add("a")
    sim.takes(tasks.flaky, 5)
    chains.schedule(Trigger("t", tasks.flaky.s("a"), schedule=DAY, finish_within=10, on_late=shop.ok))
    chains.backfill("t", at(-DAY), at(-1))
    sim.advance(20)
    sim.takes(tasks.flaky, 500)
    assert next(chains.runs(trigger="t")).retry() == 1
    sim.advance(1000)
    assert (shop.names, [run.late for run in chains.runs(trigger="t")]) == (["flaky"] * 2, [False])


def test_a_trigger_pauses_after_failed_runs_in_a_row(shop, tasks, cli):
    def night(outcome):
        tasks.broken.add("a") if outcome == "failed" else tasks.broken.clear()
        sim.advance(10)
        return chains.get("t").state

    sim, chains = shop.start()
    paused = shop.listen("trigger_paused", lambda reason, **_: reason)
    chains.schedule(Trigger("t", shop.ok.s() | tasks.flaky.si("a"), schedule=10, pause_after_failures=2))
    assert [night(outcome) for outcome in ("failed", "succeeded", "failed")] == ["normal"] * 3
    next(chains.runs(trigger="t")).retry()  # which fails again, and is not a second run
    sim.advance()
    tasks.broken.clear()
    next(chains.runs(trigger="t")).retry()
    sim.advance()
    assert night("failed") == "normal"
    cancelled = chains.fire_now("t")
    chains.get_run(cancelled).cancel()
    sim.advance()
    assert (chains.get_run(cancelled).outcome, chains.get("t").state, paused) == ("cancelled", "normal", [])
    assert (night("failed"), paused) == ("paused", [chains.get("t").reason])
    assert "2 runs in a row failed" in cli("show", "t")
    assert "paused after failed runs: t" in cli("doctor", "--only", "runs", code=1)
    chains.resume("t")
    assert (night("failed"), chains.get("t").reason) == ("normal", None)


def test_cancelling_a_run_cancels_its_handlers_too(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok)
    waiting = job.then(shop.ok.s() | shop.ok.s(), delay=10)
    waiting.then(shop.bad, on=On.ALWAYS)
    sim.advance()
    run = chains.get_run(job)
    assert (run.cancel(), run.cancel(), run.wait().outcome, shop.names) == (True, False, "cancelled", ["ok"])
    assert [step.outcome for step in run.steps()] == ["succeeded"] + ["cancelled"] * 3


def test_progress_is_shown_on_the_firing_and_never_fails_the_task(shop):
    def count(task):
        current().progress(object(), "many", None)
        for n in range(10_000):
            current().progress(n + 1, 20_000, note="half\0")

    sim, chains = shop.start()
    sim.takes(task := shop.task("count", count), 10)
    job = chains.enqueue(task)
    sim.advance(1)
    assert [firing.progress for firing in chains.running()] == [TaskProgress(10_000, 20_000, "half\\u0000")]
    assert job.wait().outcome == "succeeded"


def test_a_run_is_pruned_as_a_whole_from_its_last_ending(shop):
    sim, chains = shop.start()
    job = chains.enqueue(group(shop.ok.s(), shop.ok.s()))
    job.then(shop.ok, delay=50 * DAY)
    for _ in range(3):
        sim.advance(26 * DAY)
        assert job.wait(0).result == ["ok", "ok"]
    sim.advance(3 * DAY)
    assert (shop.outcomes(), list(chains.runs()), list(chains.batches())) == ([], [], [])


@only_sqlite
def test_only_a_first_step_watches_its_run(shop):
    _, chains = shop.start()
    job = chains.enqueue(shop.ok)
    with pytest.raises(InvalidTrigger, match="Give them to the first step"):
        job.then(shop.ok, on_failure=shop.ok)
    with pytest.raises(InvalidTrigger, match="no finish_within"):
        chains.enqueue(shop.ok, on_late=shop.ok)
    with pytest.raises(InvalidTrigger, match="Unknown overlap scope"):
        chains.enqueue(shop.ok, overlap_scope="all")


@only_sqlite
def test_the_command_line_shows_cancels_and_retries_runs(shop, tasks, cli):
    sim, chains = shop.start()
    tasks.broken.add("a")
    job = chains.enqueue(group(tasks.flaky.s("a"), shop.ok.s().set(countdown=5)) | shop.ok.s())
    sim.advance()
    assert "Its step ok[" in cli("show", job.id)
    sim.advance(5)
    assert [(each["id"], each["status"]) for each in cli.json("runs", "--outcome", "failed")] == [(job.id, "failed")]
    assert "KeyError: 'a'" in (shown := cli("run", job.id)) and "Traceback" in shown
    assert [each["status"] for each in cli.json("run", job.id, "--steps")] == ["failed", "succeeded", "discarded"]
    assert cli.json("retry", "--run", job.id)["count"] == 1
    assert cli.json("cancel", "--run", job.id)["changed"]
    assert cli.json("run", job.id)["outcome"] == "cancelled"


def test_history_by_run_group_and_period(shop, tasks):
    sim, chains = shop.start()
    lone = chains.enqueue(tasks.echo.s("lone"), group="acme")
    sim.advance(60)
    middle = sim.now
    sim.advance(60)
    first = chains.enqueue(tasks.echo.s("first"))
    first.then(tasks.echo.s("second"))
    sim.advance(60)

    def found(**filters):
        return [record.args[-1] for record in chains.history(**filters)]

    assert found(run=lone.id) == found(group="acme") == found(until=middle) == ["lone"]
    assert found(run=chains.get_run(first)) == found(since=middle) == ["second", "first"]
    assert found(run=first.id, group="acme") == found(run="no-such-run") == []
