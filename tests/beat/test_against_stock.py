"""The same `beat_schedule` under the stock scheduler and under ours gives the same messages at the same times."""

import enum
import functools
import inspect
import itertools
import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery import Task
from celery.beat import BeatLazyFunc
from celery.schedules import BaseSchedule, crontab, schedstate, schedule, solar
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_chains import Scheduler, preview
from tests.beat.conftest import DAY, HOUR, STOCK, T0, anything, clock, entry
from tests.support.needs import ROOT, shared_data

IDS = ("id", "root_id", "correlation_id", "reply_to", "chains")
PROJECTS = ROOT.parent / "shared" / "data" / "beat-schedules.json"
SOURCES = [project["source"] for project in json.loads(PROJECTS.read_text())] if PROJECTS.exists() else ["absent"]


def comparable(message):
    headers, properties = (
        {name: value for name, value in part.items() if name not in IDS}
        for part in (message.headers, message.properties)
    )
    if headers["expires"]:
        headers["expires"] = round(datetime.fromisoformat(headers["expires"]).timestamp())
    del headers["argsrepr"]  # the stock scheduler's own copy may be a tuple or a list
    return message._replace(headers=headers, properties=properties)


def compare(world, build, seconds, start=T0):
    """`build()` makes the app afresh. Returns the messages, once both schedulers are found to agree on them."""
    runs = []
    for kind in (STOCK, Scheduler):
        world.begin(start)
        world.filename = str(world.folder / kind.__name__)
        world.beat(build(), kind)
        world.run(seconds + 0.5)
        world.stop()
        runs.append(sorted(map(comparable, world.sent), key=lambda sent: repr((sent[:5], sent.properties))))
    assert runs[0]
    assert runs[1] == runs[0]
    return sorted(runs[1], key=lambda sent: sent.at)


class WhenPromotionsChange(BaseSchedule):
    """Asks something outside, and keeps state on the object."""

    def __init__(self, changes=(100, 130, 400)):
        super().__init__()
        self.changes, self.began = list(changes), None

    def is_due(self, last_run_at):
        self.began = self.began or self.now()
        moments = [self.began + timedelta(seconds=change) for change in self.changes]
        return schedstate(any(last_run_at < moment <= self.now() for moment in moments), 60)


def transcribed(given):
    kind, value = next(iter(given["schedule"].items()))
    when = {"seconds": lambda: timedelta(seconds=value), "crontab": lambda: crontab(**value)}
    lazy = BeatLazyFunc(clock, pattern="%d %H:%M")
    kwargs = {name: lazy if "__lazy__" in str(value) else value for name, value in given["kwargs"].items()}
    fields = dict(args=given["args"], kwargs=kwargs, options=dict(given["options"]), relative=given.get("relative"))
    return entry(when.get(kind, WhenPromotionsChange)(), given["task"], **fields)


def shortest_gap(item):
    if isinstance(item["schedule"], WhenPromotionsChange):
        return 0
    return min((b - a).total_seconds() for a, b in itertools.pairwise(preview(item["schedule"], T0, 4)))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("tracked", "gaps", "seconds"),
    [(False, (0, 1e9), 420), (True, (0, 1e9), 420), (False, (61, HOUR), 2 * HOUR), (False, (HOUR + 1, 1e9), 8 * DAY)],
    ids=["all", "all-tracked", "frequent", "rare"],
)
def test_real_projects(world, source, tracked, gaps, seconds):
    """Minutes of all the entries, then longer with the rarer ones, so that each of them has fired."""
    project = next(p for p in json.loads(shared_data("beat-schedules.json").read_text()) if p["source"] == source)

    def build():
        items = {given["name"]: transcribed(given) for given in project["entries"]}
        items = {name: item for name, item in items.items() if gaps[0] <= shortest_gap(item) <= gaps[1]}
        items["in case none is left"] = entry(seconds // 2)
        tasks = {item["task"] for item in items.values()} if tracked else ()
        return world.app(items, tasks=tasks, tracked=tracked, timezone=project["timezone"])

    sent = compare(world, build, seconds, datetime(2030, 1, 31, 23, 57, 21, tzinfo=UTC))
    assert {"chains" in message.headers for message in world.sent} == {tracked}
    if seconds > 420:
        assert {message.task for message in sent} == {item["task"] for item in build().conf.beat_schedule.values()}


class Priority(int, enum.Enum):
    HIGH = 1


class Queues(enum.StrEnum):
    SLOW = "slow"


ODDITIES = {
    "expires": lambda: entry(60, options={"expires": 55}),
    "expires at a time": lambda: entry(60, options={"expires": T0 + timedelta(days=1)}),
    "countdown": lambda: entry(crontab(), options={"countdown": 5}),
    "enum members": lambda: entry(60, options={"priority": Priority.HIGH, "queue": Queues.SLOW}),
    "own headers": lambda: entry(60, options={"headers": {"tenant": "a"}}),
    "unknown options": lambda: entry(60, options={"MessageGroupId": "g", "time_limit": 9, "shadow": "s"}),
    "kombu objects": lambda: entry(60, options={"queue": Queue("q", Exchange("x", "topic"), "a.b")}),
    "lazy arguments": lambda: entry(60, args=[BeatLazyFunc(clock, pattern="%M")]),
    "arguments that only pickle takes": lambda: entry(60, args=({1, 2},), options={"serializer": "pickle"}),
    "tuples and number keys": lambda: entry(60, args=((1, 2), {3: 4}), kwargs={"at": T0}),
    "no arguments": lambda: entry(60, args=None, kwargs=None, options=None),
    "fractional seconds": lambda: entry(45.5),
    "relative": lambda: entry(timedelta(minutes=1), relative=True),
    "nowfun": lambda: entry(crontab(minute="*/2", nowfun=functools.partial(clock, "Asia/Kathmandu"))),
    "own is_due": lambda: entry(WhenPromotionsChange()),
    "schedule object": lambda: entry(schedule(timedelta(seconds=70))),
    "last_run_at": lambda: entry(200, last_run_at=T0 - timedelta(seconds=150)),
}


@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
@pytest.mark.parametrize("oddity", ODDITIES)
def test_odd_entries(world, oddity, tracked):
    def build():
        return world.app({"odd": ODDITIES[oddity]()}, tasks=["shop.ok"], tracked=tracked)

    sent = compare(world, build, 300, T0 + timedelta(seconds=7))
    marks_them = "celery_beat_task" in inspect.getsource(STOCK.apply_async)  # which Celery 5.5 does not
    assert all(message.headers.get("celery_beat_task", False) is marks_them for message in sent)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", ZoneInfo("America/Sao_Paulo")])
def test_crontabs_are_read_in_the_apps_zone(world, zone):
    nine = {"a": entry(crontab(0, 9, "mon-wed", "1-8"))}
    assert compare(world, lambda: world.app(dict(nine), timezone=zone), 3 * DAY, T0 - timedelta(minutes=1))


def test_solar(world):
    times = []
    for kind in (STOCK, Scheduler):
        world.begin(T0)
        world.filename = str(world.folder / kind.__name__)
        world.beat(world.app({"dawn": entry(solar("sunrise", 48.85, 2.35))}), kind)
        world.run(2 * DAY)
        world.stop()
        times.append(world.times())
    assert len(times[0]) == 2
    assert times[1] == pytest.approx(times[0], abs=1.1)


def test_the_result_backend_is_cleaned_up(world):
    def build():
        return world.app({}, result_backend=f"file://{world.folder}", result_expires=60)

    assert [(sent.at, sent.task) for sent in compare(world, build, DAY)] == [(16 * HOUR, "celery.backend_cleanup")]


@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
def test_unnamed_entries_own_apply_async_routers_and_no_autofinalize(world, tracked):
    class Stamping(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(args, {**kwargs, "stamp": 1}, **options)

    def build():
        routes = [lambda name, args, *_, **__: {"queue": f"for-{len(args[0])}"}]
        settings = dict(task_routes=routes, task_ignore_result=True, task_acks_late=True)
        app = world.app({}, tracked=tracked, options={"autofinalize": False}, **settings)
        task = app.task(name="shop.ok", base=Stamping, shared=False, priority=4)(anything)
        app.finalize()
        for text in ("a", "b" * 400, "b" * 400 + "c"):
            app.add_periodic_task(60, task.s(text), expires=10)
        return app

    sent = compare(world, build, 120)
    assert len(sent) == 6
    assert {(m.queue, m.kwargs["stamp"]) for m in sent} == {("for-1", 1), ("for-400", 1), ("for-401", 1)}


def test_a_broadcast_stays_untracked_so_that_every_worker_runs_it(world):
    def build():
        items = {"all": entry(60, options={"queue": "everyone"})}
        queues = [Queue("celery"), Broadcast("everyone", "everyone")]
        return world.app(items, tasks=["shop.ok"], tracked=True, task_queues=queues)

    compare(world, build, 60)
    assert "chains" not in world.sent[0].headers


def test_old_style_setting_names(world):
    def build():
        return world.app(CELERYBEAT_SCHEDULE={"a": entry(crontab(0, 22))}, CELERY_TIMEZONE="Asia/Tokyo")

    assert [sent.at for sent in compare(world, build, DAY) if sent.task == "shop.ok"] == [HOUR]


@pytest.mark.parametrize(
    ("deadline", "expected"), [(None, [4.5, 5]), (HOUR, [4.5, 5]), (600, [5])], ids=["none", "met", "missed"]
)
@pytest.mark.parametrize("kind", [STOCK, Scheduler])
def test_one_run_after_an_outage_unless_the_starting_deadline_has_passed(world, kind, deadline, expected):
    def build():
        return world.app({"a": entry(crontab(minute=0))}, beat_cron_starting_deadline=deadline)

    world.beat(build(), kind)
    world.restart(build(), after=4.5 * HOUR, kind=kind)
    world.run(HOUR)
    assert world.times() == [hours * HOUR for hours in expected]
