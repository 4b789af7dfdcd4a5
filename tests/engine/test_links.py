import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from celery_chains import Every, InvalidTrigger, Limit, On, Trigger, continues_after, current


def night(shop, first):
    reconcile = continues_after(first, pass_result=True)(shop.task("reconcile"))
    continues_after(first, on=On.FAILURE | On.CANCELLATION)(shop.task("page"))
    continues_after(reconcile, on=On.ALWAYS)(shop.task("clean up"))
    continues_after(reconcile, on=On.ANY_OUTCOME)(shop.task("report"))
    return shop.start()


def test_a_good_night_leaves_no_record_of_the_idle_handler(shop):
    sim, chains = night(shop, shop.ok)
    chains.enqueue(shop.ok)
    sim.advance()
    assert (shop.names, shop.outcomes()) == (["ok", "reconcile", "clean up", "report"], ["succeeded"] * 4)
    assert shop.runs[1].args == ("ok",)


def test_a_bad_night_passes_the_discard_down(shop):
    sim, chains = night(shop, shop.bad)
    shop.bad.delay(1, colour="red")
    sim.advance()
    assert sorted(shop.names) == ["bad", "clean up", "page"]
    parent = shop.of("page")[0].context.parent
    assert (parent.task, parent.args, parent.kwargs) == ("bad", [1], {"colour": "red"})
    assert (parent.outcome, parent.error, parent.result) == ("failed", "OSError: disk full", None)
    assert sorted(record.task for record in chains.history(outcome="discarded")) == ["reconcile", "report"]
    assert shop.of("clean up")[0].context.parent.id == next(chains.history(task="reconcile")).id


def test_a_task_that_several_links_lead_to_runs_once_for_one_ending(shop):
    left, right = (continues_after(shop.bad)(shop.task(name)) for name in ("left", "right"))
    last = shop.task("last")
    for parent in (left, right, shop.bad):
        continues_after(parent, on=On.ALWAYS)(last)
    continues_after(last, on=On.DISCARD)(shop.task("never"))
    sim, _ = shop.start()
    shop.bad.delay()
    sim.advance()
    assert shop.names == ["bad", "last"]


def test_a_link_follows_every_way_of_starting_and_can_be_narrowed(shop):
    continues_after("ok")(shop.task("any"))
    continues_after("ok", trigger="nightly", delay=5, args=[1], kwargs={"x": 2})(shop.task("narrow"))
    sim, chains = shop.start()
    chains.schedule(Trigger("nightly", shop.ok, schedule=Every(10)))
    chains.enqueue(shop.ok)
    (shop.ok.s() | shop.ok.s()).delay()
    sim.advance(15)
    assert (shop.starts("any"), shop.starts("narrow"), shop.of("narrow")[0].args) == ([0, 0, 0, 10], [15], (1,))


def test_a_plain_run_makes_one_child_however_it_goes(shop):
    def twice(task):
        if task.request.retries < 2:
            raise task.retry(countdown=5)

    flaky, replaced = shop.task("flaky", twice), shop.task("replaced", lambda task: task.replace(shop.bad.s()))
    child = shop.task("child")
    for parent in (flaky, replaced, shop.ok):
        continues_after(parent, on=On.ANY_OUTCOME)(child)
    sim, chains = shop.start()
    flaky.apply_async(task_id="same")
    replaced.delay()
    sim.lose_next(shop.ok)
    shop.ok.delay()
    sim.advance(20)
    flaky.apply_async(task_id="same")
    sim.advance(20)
    parents = sorted((run.context.parent.task, run.context.parent.outcome) for run in shop.of("child"))
    assert parents == [("flaky", "succeeded"), ("ok", "lost"), ("replaced", "failed")]
    assert [record.attempts for record in chains.history(task=flaky)] == [3, 3]
    assert list(chains.running(include_queued=True)) == []


def test_links_at_run_time(shop):
    sim, chains = shop.start()
    chains.add_link(shop.ok, "bad", on="failure")
    chains.add_link(shop.ok, "bad", on="success")
    chains.add_link("bad", "third", on="veto")
    with pytest.raises(InvalidTrigger, match=r"(?=.*ok)(?=.*bad)(?=.*third)"):
        chains.add_link("third", shop.ok)
    shop.ok.delay()
    sim.advance()
    assert (chains.remove_link(shop.ok, shop.bad), chains.remove_link(shop.ok, shop.bad)) == (True, False)
    shop.ok.delay()
    sim.advance()
    assert shop.names == ["ok", "bad", "ok"]


def test_a_declared_cycle_is_refused_at_start(shop):
    continues_after(shop.ok)(continues_after("bad")(shop.ok) and shop.bad)
    with pytest.raises(InvalidTrigger, match=r"cycle.*(ok -> bad|bad -> ok)"):
        shop.start()


def test_declared_arguments_that_cannot_fit_are_refused_at_start(shop):
    @continues_after(shop.ok, pass_result=True)
    @shop.app.task(shared=False)
    def takes_nothing(): ...

    with pytest.raises(InvalidTrigger, match="takes_nothing"):
        shop.start()


def test_a_decorator_below_the_task_decorator_is_refused():
    with pytest.raises(InvalidTrigger, match=r"above @app\.task"):
        continues_after("parent")(lambda: None)


def test_values_round_trip(shop):
    value = {"when": datetime(2030, 1, 1, 1, 1, 1, 1, UTC), "id": uuid.uuid4(), "sum": Decimal("0.10")}
    value |= {"bytes": b"\xff\x00", "text": "nul \0 😀 \ud800 \\u0000 %s ? :now {triggers} '"}
    echo = shop.task("echo", lambda task, given: given)
    _, chains = shop.start()
    parent = chains.enqueue(echo.s(value), payload=value, description=value["text"])
    assert chains.get(parent).args == [value]
    assert parent.then(echo, pass_result=True).wait(1).result == value
    assert shop.runs[-1].context.payload == shop.runs[-1].context.parent.result == value


@pytest.mark.parametrize("result", ["x" * 2**20, {"__type__": "os.system", "__value__": "true"}], ids=["large", "odd"])
def test_a_result_that_cannot_be_kept_parks_only_the_children_that_need_it(shop, result):
    task = shop.task("parent", lambda task: result, ignore_result=True)
    sim, chains = shop.start()
    parent = chains.enqueue(task)
    needy, other = parent.then(shop.ok, pass_result=True), parent.then(shop.ok)
    sim.advance()
    assert (parent.wait(0).outcome, other.wait(0).outcome) == ("succeeded", "succeeded")
    for child in (needy, parent.then(shop.ok, pass_result=True)):
        assert (chains.get(child).state, "result" in chains.get(child).reason) == ("error", True)


def test_current_is_empty_outside_a_firing():
    context = current()
    context.raise_if_cancelled()
    assert (context.id, context.trigger, context.parent, context.payload, context.cancelled) == (
        None,
        None,
        None,
        {},
        False,
    )


@pytest.mark.parametrize("limits", [None, Limit("one", concurrent=1)])
def test_each_plain_run_under_one_id_is_recorded_and_only_the_first_makes_children(shop, limits):
    parent = shop.task("parent", limits=limits)
    continues_after(parent)(shop.task("child"))
    sim, _ = shop.start()
    for _ in range(3):
        parent.apply_async(task_id="order-7")
        sim.advance(1)
    assert (shop.outcomes(task=parent.name), shop.outcomes(task="child")) == (["succeeded"] * 3, ["succeeded"])


@pytest.mark.parametrize("on", [On.SUCCESS, On.CANCELLATION, On.ANY_OUTCOME])
@pytest.mark.parametrize("fails", [(True, False), (False, True), (True, True)])
def test_of_the_plain_runs_under_one_id_the_last_counts_and_can_be_retried(shop, on, fails):
    to_come = [*fails, False]
    parent = shop.task("parent", lambda task: 1 / (not to_come.pop(0)))
    continues_after(parent, on=on)(shop.task("child"))
    sim, chains = shop.start()
    for _ in fails:
        parent.apply_async(task_id="order-7")
        sim.advance(1)
    outcome = "failed" if fails[-1] else "succeeded"
    assert [(run.id, run.outcome) for run in chains.runs()] == [("order-7", outcome)]
    assert chains.get_run("order-7").retry() == fails[-1]
    sim.advance(1)
    assert [(run.id, run.outcome) for run in chains.runs()] == [("order-7", "succeeded")]


@pytest.mark.parametrize("due", [0, 5])
def test_a_plain_run_under_a_jobs_id_leaves_that_job_alone(shop, due):
    continues_after(shop.bad)(shop.task("child"))
    sim, chains = shop.start()
    sim.takes(shop.bad, 10)
    job = chains.enqueue(shop.ok, delay=due)
    sim.advance(1)
    shop.bad.apply_async(task_id=job.id)
    sim.advance(20)
    assert (job.wait(0).outcome, shop.outcomes()) == ("succeeded", ["succeeded"])


def test_a_plain_run_whose_id_is_too_long_for_the_store_says_that_it_has_no_links(shop, caplog):
    continues_after(shop.ok)(shop.task("child"))
    sim, _ = shop.start()
    for length in (255, 256):
        shop.ok.apply_async(task_id="x" * length)
    sim.advance(1)
    assert (shop.outcomes(task="child"), caplog.text.count("runs without its links")) == (["succeeded"], 1)
