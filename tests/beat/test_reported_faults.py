"""Faults that people have reported against other schedulers, each with the right result."""

from datetime import UTC, datetime

import pytest
from celery.schedules import crontab

from tests.beat.conftest import DAY, HOUR, entry

MINUTE = 60


@pytest.mark.parametrize(
    ("zone", "schedule", "last_run", "hours", "expected"),
    [
        ("America/New_York", crontab(0, 17), datetime(2015, 10, 31, 21, tzinfo=UTC), 30, [25]),
        ("America/Los_Angeles", crontab(0), datetime(2026, 11, 1, 8, tzinfo=UTC), 2, [1, 2]),
    ],
)
def test_clocks_going_back_neither_double_nor_lose_a_run(world, zone, schedule, last_run, hours, expected):
    world.begin(last_run)
    world.beat(world.app({"a": entry(schedule, last_run_at=last_run)}, timezone=zone))
    world.run(hours * HOUR)
    assert world.times() == [hour * HOUR for hour in expected]


@pytest.mark.parametrize(("misfire", "sent", "slots"), [("skip", [120], [14]), ("fire_once", [115, 120], [14, 13])])
def test_a_slot_that_passes_while_beat_is_down(world, misfire, sent, slots):
    def build():
        return world.app({"a": entry(crontab(0), options={"chains": {"misfire": misfire}})})

    world.beat(build())
    world.run(55 * MINUTE)
    world.restart(build(), after=HOUR)
    world.run(10 * MINUTE)
    assert world.times() == [minute * MINUTE for minute in sent]
    assert [record.scheduled_at.hour for record in world.chains().history()] == slots
    assert [(each.reason, each.count) for each in world.chains().misfires()] == [("missed", 1)]


def test_a_slot_that_passes_while_paused_does_not_fire_on_resuming(world):
    world.beat(world.app({"a": entry(crontab(0, 17))}))
    world.run(5 * HOUR - 10 * MINUTE)
    world.chains().pause("a")
    world.run(20 * MINUTE)
    world.chains().resume("a")
    world.run(DAY)
    assert world.times() == [29 * HOUR]


def test_every_option_reaches_the_message(world):
    world.beat(world.app({"a": entry(60, options={"MessageGroupId": "g"})}, tasks=["shop.ok"], tracked=True))
    world.run(60)
    assert [message.properties["MessageGroupId"] for message in world.sent] == ["g"]


def test_the_31st_of_february_is_refused_beside_a_healthy_entry(world):
    impossible = crontab(0, 0, day_of_month=31)
    impossible.month_of_year = {2}  # some releases of Celery take this as an argument
    world.beat(world.app({"bad": entry(impossible, "bad"), "good": entry(60)}))
    world.run(60)
    info = world.chains().get("bad")
    assert (info.state, world.times()) == ("error", [60])
    assert "31" in info.reason
