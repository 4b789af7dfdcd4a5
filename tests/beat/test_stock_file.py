"""Switching from the stock scheduler and back."""

import dbm
from pathlib import Path

import pytest
from celery.schedules import crontab

from celery_chains import Scheduler
from tests.beat.conftest import DAY, HOUR, STOCK, entry


def build(world, **settings):
    items = {
        "weekly": entry(7 * DAY, "weekly"),
        "nightly": entry(crontab(0, 2), "nightly"),
        "live": entry(2 * DAY, "live", relative=True),
    }
    return world.app(items, **{"timezone": "Europe/Paris"} | settings)


def contents(world):
    """From Python 3.13 the file is SQLite's, and a reader leaves its mark in the shared memory beside it."""
    files = (path for path in world.folder.iterdir() if "chains" not in path.name and not path.name.endswith("-shm"))
    return {path.name: path.read_bytes() for path in files}


def test_switching_to_and_fro_changes_no_time(world):
    world.filename += "-reference"
    world.beat(build(world), STOCK)
    world.run(22 * DAY)
    world.stop()
    expected = sorted(message[:2] for message in world.sent)

    world.begin(world.start)
    world.filename += "-switched"
    for kind, days in [(STOCK, 3), (Scheduler, 5), (STOCK, 7.2), (Scheduler, 0.3), (Scheduler, 4.5), (STOCK, 2)]:
        world.restart(build(world), kind=kind)
        world.run(days * DAY)
    assert world.times("weekly") == [7 * DAY, 14 * DAY, 21 * DAY]
    assert sorted(message[:2] for message in world.sent) == expected


def test_what_fell_due_during_the_switch_fires_once(world):
    world.beat(build(world), STOCK)
    world.restart(build(world), after=3 * DAY)
    assert (world.times("nightly"), world.times("weekly")) == ([3 * DAY], [])


def test_an_entry_added_meanwhile_keeps_its_place_on_the_way_back(world):
    world.beat(world.app({}), STOCK)
    world.restart(world.app({"new": entry(7 * DAY)}))
    world.run(DAY)
    world.restart(world.app({"new": entry(7 * DAY)}), kind=STOCK)
    world.run(7 * DAY)
    assert world.times() == [7 * DAY]


def test_starting_leaves_the_file_as_it_is_even_beside_a_running_stock_scheduler(world):
    stock = world.beat(build(world), STOCK)
    world.run(HOUR)
    stock.sync()
    before = contents(world)
    world.beat(build(world))
    assert contents(world) == before
    if dbm.whichdb(world.filename) != "dbm.ndbm":  # which writes nothing until it is closed
        assert (world.chains().get("weekly").next_fire_at - world.start).total_seconds() == 7 * DAY


def test_a_file_of_another_zone_is_passed_over_as_the_stock_scheduler_would(world):
    world.beat(build(world), STOCK)
    world.restart(build(world, timezone="UTC"), after=DAY)
    assert (world.chains().get("weekly").next_fire_at - world.now).days == 7


def test_only_the_first_start_takes_new_entries_from_the_file(world):
    world.beat(world.app({"a": entry(DAY, "a"), "b": entry(DAY, "b")}), STOCK)
    world.restart(world.app({"a": entry(DAY, "a")}))
    world.run(5 * DAY)
    world.restart(world.app({"a": entry(DAY, "a"), "b": entry(DAY, "b")}))
    assert world.times("b") == []


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
def test_a_damaged_file_is_reported_and_left_alone(world, caplog, content):
    Path(world.filename).write_bytes(content)
    world.beat(world.app({"a": entry(60)}))
    world.run(60)
    world.stop()
    assert world.times() == [60]
    assert "No last run times are taken from" in caplog.text
    assert contents(world) == {"celerybeat-schedule": content}


def test_no_stock_file_is_made(world):
    world.beat(build(world))
    world.stop()
    assert contents(world) == {}
    assert Path(world.filename + ".chains.sqlite3").exists()
