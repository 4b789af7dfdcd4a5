from datetime import UTC, datetime, timedelta

import pytest
from celery import group

from celery_chains import InvalidTrigger, Trigger


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("countdown", "x"),
        ("countdown", float("nan")),
        ("eta", 5),
        ("expires", "soon"),
        ("expires", datetime(2100, 1, 1)),
        ("expires", [1]),
        ("time_limit", "5"),
        ("soft_time_limit", {}),
        ("priority", "high"),
        ("queue", 5),
        ("headers", "tenant"),
        ("connection", "redis://"),
        ("stamped_headers", ["missing"]),
    ],
)
def test_an_option_that_celery_could_not_send_is_refused_at_the_call(shop, name, value):
    _, chains = shop.start()
    call = shop.ok.s().set(**{name: value})
    chains.schedule(Trigger("good", shop.ok, schedule=60))
    for store in (
        lambda: chains.schedule(Trigger("bad", call, schedule=60)),
        lambda: chains.update("good", task=call),
        lambda: chains.enqueue(group(call, shop.ok.s())),
        lambda: chains.add_link(shop.bad, call),
    ):
        with pytest.raises(InvalidTrigger, match=name):
            store()


@pytest.mark.parametrize(
    "options",
    [
        {"countdown": -1, "expires": timedelta(hours=1), "time_limit": 0.5, "priority": "3"},
        {"expires": datetime(2100, 1, 1, tzinfo=UTC).isoformat(), "queue": None, "MessageGroupId": 7},
    ],
)
def test_what_celery_takes_is_stored_and_runs(shop, options):
    sim, chains = shop.start()
    chains.schedule(Trigger("t", shop.ok.s().set(**options), schedule=60))
    sim.advance(61)
    assert [record.outcome for record in chains.history()] == ["succeeded"]


def test_a_replacement_with_an_option_that_only_celery_takes_is_left_to_celery(shop):
    step = shop.ok.si().set(time_limit=False)
    replaced = shop.task("replaced", lambda task: task.replace(step | shop.ok.si()))
    _, chains = shop.start()
    assert chains.enqueue(replaced).wait(10).outcome == "succeeded"
