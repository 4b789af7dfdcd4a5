"""Links follow every run of their parent, however it was started."""

import pytest
from celery import Task, chain

from tests.support.waiting import TIMEOUT, wait_until


def followers(shop, run):
    """What the links ran after this run, once all of it has ended."""
    wait_until(lambda: any(record.id == run.id for record in shop.chains.history()), what="its record")
    wait_until(lambda: not any(firing.task.startswith("shop.on_") for firing in shop.chains.running(True)))
    return [(entry["event"], entry["outcome"], entry["result"]) for entry in shop.journal.entries(parent=run.id)]


SUCCESS = [("on_success", "succeeded", "done")]


@pytest.mark.parametrize(
    ("task", "acts", "expected"),
    [
        ("linked", ["return"], SUCCESS),
        ("linked", ["raise"], [("on_trouble", "failed", None)]),
        ("linked", ["cancel"], [("on_trouble", "cancelled", None)]),
        ("linked", ["retry", "return"], SUCCESS),
        ("linked", ["retry_for_no_error", "return"], SUCCESS),
        ("linked", ["retry_for_a_death", "return"], SUCCESS),
        ("linked", ["retry_quietly", "return"], SUCCESS),
        ("linked", ["retry"], [("on_trouble", "failed", None)]),
        ("linked", ["apply_under_own_id"], SUCCESS),
        ("linked", ["replace_by_groups"], [("on_success", "succeeded", [10, 10])]),
        ("linked", ["requeue"], [("on_trouble", "failed", None)]),
        ("linked", ["die"], [("on_trouble", "lost", None)]),
        ("linked", ["replace_by_task"], [("on_success", "succeeded", 3)]),
        ("linked", ["replace_by_chord"], [("on_success", "succeeded", 10)]),
        ("linked", ["replace_by_failing_chain"], [("on_trouble", "failed", None)]),
        ("linked_late", ["requeue", "return"], SUCCESS),
    ],
    ids=lambda value: "-".join(value) if isinstance(value[0], str) and isinstance(value, list) else None,
)
def test_a_plain_run_has_one_child(shop, task, acts, expected):
    run = shop.call(*acts, task=task).delay()
    assert followers(shop, run) == expected
    assert len(shop.runs(run)) == (3 if acts == ["retry"] else len(acts))
    assert [record.parent_id for record in shop.chains.history() if record.id == run.id] == [None]


@pytest.mark.parametrize(("hook", "options"), [("die", {}), ("ignore_signals", {"time_limit": 2})])
def test_a_retry_stands_whatever_becomes_of_its_hooks(shop, hook, options):
    call = shop.module.linked.s("retry_with_no_extra", "return", extra=f"hook:{hook}").set(**options)
    for run in (call.delay(), shop.chains.enqueue(call)):
        assert (followers(shop, run), len(shop.runs(run))) == (SUCCESS, 2)


@pytest.mark.parametrize(
    ("task", "last_act", "expected"),
    [
        ("linked_retried", "return", SUCCESS),
        ("linked_retried", "die", [("on_trouble", "lost", None)]),
        ("linked_late_retried", "return", SUCCESS),
    ],
)
def test_a_plain_run_that_celery_retries_after_a_death_is_followed_when_it_ends(shop, task, last_act, expected):
    if not hasattr(Task, "retry_on_worker_lost"):
        pytest.skip("this Celery has no retry_on_worker_lost")
    run = shop.call("die", last_act, task=task).delay()
    assert followers(shop, run) == expected
    assert [entry["retries"] for entry in shop.runs(run)] == [0, 1]


def test_a_plain_run_whose_replacement_dies_and_cannot_be_sent_again_is_lost(shop):
    run = shop.call("replace_by_dying_task", task="linked").delay()
    assert followers(shop, run) == [("on_trouble", "lost", None)]


@pytest.mark.parametrize(("options", "outcome"), [({"time_limit": 1}, "failed"), ({"expires": 0.001}, "cancelled")])
def test_a_plain_run_that_the_main_process_ends(shop, options, outcome):
    run = shop.call("hold", task="linked", countdown=0.1, **options).delay()
    assert followers(shop, run) == [("on_trouble", outcome, None)]


def test_each_step_of_a_celery_chain_is_followed(shop):
    step = shop.module.linked
    last = chain(step.si("return"), step.si("retry", "return"), shop.module.add.si(1, 2)).delay()
    wait_until(lambda: shop.stored_state(last) == "SUCCESS")
    assert followers(shop, last.parent) == followers(shop, last.parent.parent) == SUCCESS


def test_a_job_is_followed_by_links_and_continuations_alike(shop):
    job = shop.enqueue("return", task="linked")
    job.child.wait(TIMEOUT)
    assert sorted(followers(shop, job)) == [("child", "succeeded", None), *SUCCESS]


def test_a_link_added_elsewhere_applies_until_it_is_removed(shop):
    def is_followed():
        run = shop.call("return", task="custom").delay()
        shop.shows(run, "SUCCESS")
        return shop.runs(run)[0]["attempt"] and run

    shop.chains.add_link("shop.custom", shop.module.child)
    try:
        shop.journal.wait_for(event="child", parent=wait_until(is_followed).id)
    finally:
        shop.chains.remove_link("shop.custom", shop.module.child)
    wait_until(lambda: not is_followed())
