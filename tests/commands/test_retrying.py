import pytest

from celery_chains import InvalidTrigger, NotFound, On, Trigger, current


def failing(shop, times, name="step"):
    def step(task, *args):
        current().payload["tries"] = len(shop.of(name))
        if len(shop.of(name)) <= times:
            raise OSError("not yet")
        return "mended"

    return shop.task(name, step)


def test_a_retry_finishes_the_chain_and_changes_no_past_outcome(shop):
    step = failing(shop, 1)
    _, chains = shop.start()
    root = chains.enqueue(shop.ok, payload={"order": 7})
    job = root.then(step.s("own"), pass_result=True)
    child = job.then(shop.ok, pass_result=True, payload={"child": 1})
    leaf, tidy = child.then(shop.ok.s("leaf")), job.then(shop.ok.s("tidy"), on=On.ALWAYS)
    assert leaf.wait(5).outcome == "discarded"
    again = chains.retry(job.id)
    assert (again != job, chains.get(child).after, chains.get(leaf).after) == (True, again, child)
    assert leaf.wait(5).outcome == "succeeded"
    assert [(run.args, run.context.parent.id) for run in shop.of("step")] == [(("ok", "own"), root.id)] * 2
    assert [run.args for run in shop.of("ok")] == [(), ("tidy",), ("mended",), ("leaf",)]
    assert shop.runs[-1].context.payload == {"order": 7, "tries": 2, "child": 1}
    assert [shop.outcomes(trigger=each) for each in (job, child, tidy)] == [
        ["failed"],
        ["discarded", "succeeded"],
        ["succeeded"],
    ]


@pytest.mark.parametrize("kind", ["job", "trigger"])
def test_however_often_it_is_retried_the_chain_runs_once(shop, kind):
    step = failing(shop, 2)
    sim, chains = shop.start()
    job = chains.enqueue(step)
    job.then(shop.ok) if kind == "job" else chains.schedule(Trigger("child", shop.ok, after=job))
    sim.advance(1)
    again = chains.retry(job)
    sim.advance(1)
    assert chains.retry(job) == again
    last = chains.retry(again)
    sim.advance(1)
    assert (chains.retry(job), chains.retry(again)) == (again, last)
    sim.advance(1)
    assert shop.names == ["step", "step", "step", "ok"]
    assert [(each.retry_of, each.retried_as) for each in (job.wait(), again.wait(), last.wait())] == [
        (None, again.id),
        (job.id, last.id),
        (again.id, None),
    ]
    assert chains.get_run(chains.retry(last)) != chains.get_run(job)


def test_a_discarded_job_can_be_run_after_all(shop):
    _, chains = shop.start()
    child = chains.enqueue(shop.bad, payload={"a": 1}).then(shop.ok.s("child"), payload={"b": 2})
    leaf = child.then(shop.ok.s("leaf"))
    leaf.wait(5)
    chains.retry(child)
    assert leaf.wait(5).outcome == "succeeded"
    assert [(run.args, run.context.payload) for run in shop.of("ok")] == [
        ((name,), {"a": 1, "b": 2}) for name in ("child", "leaf")
    ]


def test_a_revived_trigger_whose_key_was_taken_goes_by_its_id(shop):
    step = failing(shop, 1)
    sim, chains = shop.start()
    job = chains.enqueue(step)
    chains.schedule(Trigger("child", shop.ok.s("old"), after=job))
    sim.advance(1)
    chains.schedule(Trigger("child", shop.ok.s("new"), delay=100))
    chains.retry(job)
    sim.advance(200)
    assert [run.args for run in shop.of("ok")] == [("old",), ("new",)]


def test_what_a_lost_parent_parked_waits_again(shop):
    sim, chains = shop.start()
    sim.lose_next(shop.ok)
    job = chains.enqueue(shop.ok)
    child = job.then(shop.ok)
    assert (job.wait(5).outcome, chains.get(child).state) == ("lost", "error")
    again = chains.retry(job)
    assert child.wait(5).parent_id == again.id


@pytest.mark.parametrize("ignored", [True, False], ids=["never in the backend", "gone from the backend"])
def test_a_child_parked_for_a_result_forgets_the_first_payload(shop, ignored):
    def step(task):
        current().payload["tries"] = tries = len(shop.of("step"))
        return "x" * 2**20 if tries == 1 else "small"

    task = shop.task("step", step, ignore_result=ignored)
    sim, chains = shop.start()
    job = chains.enqueue(task)
    child = job.then(shop.ok, pass_result=True, payload={"own": 1}, delay=10)
    job.wait(5)
    shop.app.backend.forget(job.id)
    sim.advance(10)
    assert chains.get(child).state == "error"
    chains.retry(job)
    assert shop.app.AsyncResult(child.id).state == "PENDING"
    assert (child.wait(60).outcome, chains.get_run(child).outcome) == ("succeeded", "succeeded")
    assert (shop.runs[-1].args, shop.runs[-1].context.payload) == (("small",), {"tries": 2, "own": 1})


def test_a_released_child_that_was_parked_later_does_not_wait_again(shop):
    sim, chains = shop.start()
    job = chains.enqueue(shop.ok)
    child = job.then("nobody.knows.this")
    sim.advance(3600)
    assert chains.get(child).state == "error"
    chains.retry(job)
    assert chains.get(child).state == "error"


def test_a_retried_member_takes_its_place_in_its_batch(shop):
    step = failing(shop, 1)
    _, chains = shop.start()
    batch = chains.batch([step.s()])
    child = batch.then(shop.ok)
    child.wait(5)
    record = chains.retry(batch.jobs[0]).wait(5)
    assert (record.outcome, record.batch_id) == ("succeeded", batch.id)
    assert (batch.progress().failed, child.wait(5).outcome, list(batch.members())) == (0, "succeeded", [record])
    with pytest.raises(InvalidTrigger, match="retry a member"):
        chains.retry(batch.id)


def test_only_what_has_finished_can_be_retried(shop):
    _, chains = shop.start()
    with pytest.raises(InvalidTrigger, match="has not finished"):
        chains.retry(chains.enqueue(shop.ok, hold=True))
    with pytest.raises(NotFound):
        chains.retry("a typo")


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_chain_ten_thousand_deep_is_discarded_and_revived(office):
    with office.chains.transaction() as tx:
        root = leaf = tx.enqueue(office.work)
        for _ in range(10_000):
            leaf = leaf.then(office.work)
    office.finish(root, "failed")
    assert (leaf.wait(0).outcome, list(office.chains.triggers())) == ("discarded", [])
    office.chains.retry(root)
    assert sum(1 for _ in office.chains.triggers(state="awaiting")) == 10_000
