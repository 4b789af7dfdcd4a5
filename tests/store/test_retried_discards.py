"""A discarded job that is run after all sees the parent that discarded it."""

from celery_chains import Every, On, Trigger, continues_after


def parent_seen_by_retry(shop, task="child"):
    (discard,) = shop.chains.history(task=task, outcome="discarded")
    assert shop.chains.retry(discard.id).wait(5).outcome == "succeeded"
    parent = shop.of(task)[-1].context.parent
    assert parent.id == discard.parent_id
    return parent


def test_below_a_job(shop):
    child, leaf = shop.task("child"), shop.task("leaf")
    _, chains = shop.start()
    chains.enqueue(shop.bad.s(7)).then(child).then(leaf).wait(5)
    assert parent_seen_by_retry(shop, "leaf").outcome == "discarded"
    parent = parent_seen_by_retry(shop)
    assert (parent.task, parent.args, parent.outcome, parent.error) == ("bad", [7], "failed", "OSError: disk full")


def test_below_a_batch(shop):
    child = shop.task("child")
    _, chains = shop.start()
    chains.batch([shop.ok.s(), shop.bad.s()]).then(child, pass_result=True).wait(5)
    assert [member.outcome for member in parent_seen_by_retry(shop).members()] == ["succeeded", "failed"]
    assert shop.of("child")[0].args == (["ok", None],)


def test_a_result_is_kept_only_for_a_discard_that_asked_for_it(shop):
    child, other = shop.task("child"), shop.task("other")
    sim, chains = shop.start()
    chains.schedule(
        Trigger("often", shop.ok, schedule=Every(10)),
        Trigger("child", child, after="often", on=On.FAILURE, pass_result=True),
        Trigger("other", other, after="often", on=On.FAILURE),
    )
    sim.advance(10)
    assert [parent_seen_by_retry(shop, task).result for task in ("child", "other")] == ["ok", None]
    assert shop.of("child")[0].args == ("ok",)


def test_below_a_link_whose_own_discard_left_no_record(shop):
    handler = continues_after(shop.ok, on=On.FAILURE)(shop.task("handler"))
    continues_after(handler)(shop.task("child"))
    sim, _ = shop.start()
    shop.ok.delay()
    sim.advance()
    assert shop.outcomes(task="handler") == []
    parent = parent_seen_by_retry(shop)
    assert (parent.task, parent.outcome) == ("handler", "discarded")
