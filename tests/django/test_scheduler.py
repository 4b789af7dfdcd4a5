"""`celery_chains.django.Scheduler` beside the real django-celery-beat, judged by the messages in the broker."""

import itertools
import json
import time
from collections import defaultdict
from contextlib import contextmanager
from datetime import datetime

import pytest

from tests.django.support import new_site
from tests.support.stores import STORE_KINDS
from tests.support.waiting import wait_until

OURS, THEIRS = "celery_chains.django.Scheduler", "django_celery_beat.schedulers:DatabaseScheduler"
APPS = ["tests.django.site", "celery_chains.django", "django_celery_beat"]
PRELUDE = """
import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo
from django.utils import timezone
from django_celery_beat.models import *

now, rows = timezone.now(), PeriodicTask.objects
def ago(**length): return now - timedelta(**length)
def every(seconds): return {"interval": IntervalSchedule.objects.create(every=seconds, period="seconds")}
def cron(**fields): return {"crontab": CrontabSchedule.objects.create(**fields)}
def at(moment): return {"clocked": ClockedSchedule.objects.create(clocked_time=moment), "one_off": True}
def row(name, **fields): return rows.create(name=name, **{"task": "work"} | fields)
"""


class Sent:
    """What has been sent to the default queue, by the name of its row."""

    def __init__(self, site, *more_queues):
        self.site, self.queues, self.by_name = site, (None, *more_queues), defaultdict(list)

    def __getitem__(self, name):
        for message in (each for queue in self.queues for each in self.site.broker.messages(queue)):
            self.by_name[message.headers.get("periodic_task_name")].append(message)
        return self.by_name[name]

    def wait_for(self, name, count=1):
        wait_until(lambda: len(self[name]) >= count, what=f"{count} messages of {name}")

    def wait_for_more(self, name, count):
        self.wait_for(name, len(self[name]) + count)

    def times(self, name):
        return [message.headers["sent_at"] for message in self[name]]


@contextmanager
def site_with_rows(database, rows, **settings):
    with new_site(database, "redis", INSTALLED_APPS=APPS, **settings) as site:
        site.manage("migrate")
        site.orm = lambda code: site.shell(PRELUDE + code)
        site.orm(rows)
        yield site


def finished(process):
    process.wait()
    return process.logs()


def columns(site, name, *wanted):
    return site.sql(f"SELECT {', '.join(wanted)} FROM django_celery_beat_periodictask WHERE name = '{name}'")[0]


EVERY_KIND = """
from django.db import transaction
transaction.set_autocommit(False)  # django-celery-beat may send a row twice if the next one comes while it does
then = datetime.fromtimestamp({start}, UTC)
york = then.astimezone(ZoneInfo("America/New_York")) - timedelta(hours=1)
on_the_day = dict(minute=york.minute, hour=york.hour, day_of_month=york.day, timezone="America/New_York")
weekday = york.isoweekday() % 7
row("interval", **every(2), start_time=then, args='[1, "é"]', kwargs='{{"to": null}}', expire_seconds=600)
row("routed", **at(then + timedelta(seconds=1)), queue="{queue}", priority=6, headers='{{"tenant": "acme"}}')
row("by key", **at(then), exchange="", routing_key="{queue}", queue="{queue}")
row("overdue", **every(3600), last_run_at=ago(hours=5))
row("due soon", **every(3600), last_run_at=then - timedelta(seconds=3598))
row("not due", **every(3600))
row("started long ago", **cron(minute=(york.minute + 30) % 60), start_time=ago(seconds=5))
row("both days", **cron(**on_the_day, day_of_week=weekday), last_run_at=ago(hours=3))
row("one of the days", **cron(**on_the_day, day_of_week=(weekday + 1) % 7), last_run_at=ago(hours=3))
row("another zone", **cron(**on_the_day | dict(timezone="America/Los_Angeles")), last_run_at=ago(hours=3))
row("solar", solar=SolarSchedule.objects.create(event="solar_noon", latitude=51, longitude=0), last_run_at=ago(days=2))
row("once by interval", **every(1), one_off=True, start_time=then)
row("once by crontab", **cron(minute=york.minute), one_off=True, last_run_at=ago(hours=3))
row("once, and has run", **every(1), one_off=True, total_run_count=1)
row("clocked in the past", **at(ago(days=1)))
row("expires", **every(3), start_time=then, expires=then + timedelta(seconds=5.4))
row("has expired", **every(1), expires=ago(seconds=1), last_run_at=ago(hours=1))
row("disabled", **every(1), enabled=False)
transaction.commit()
"""
SETTING = {"from the setting": {"task": "work", "schedule": 3600, "args": [7], "options": {"expire_seconds": 9}}}


def comparable(message):
    headers = {name: value for name, value in message.headers.items() if name not in ("id", "root_id", "origin")}
    if expires := headers.pop("expires"):
        since = 0 if headers["periodic_task_name"] == "expires" else headers["sent_at"]
        headers["lifetime"] = round(datetime.fromisoformat(expires).timestamp() - since)
    del headers["sent_at"]
    headers.pop("chains", None)
    where = {name: value.rpartition(".")[2] for name, value in message.delivery_info.items()}
    return message.payload[:2], headers, where, message.properties["priority"]


def test_rows_of_every_kind_give_the_messages_that_django_celery_beat_sends():
    settings = {"CELERY_BEAT_SCHEDULE": SETTING, "CELERY_BEAT_MAX_LOOP_INTERVAL": 0.1}
    before = 'row("from the setting", **every(1), args="[0]", last_run_at=ago(hours=2))'
    with (
        site_with_rows("postgres", before, **settings) as theirs,
        site_with_rows("postgres", before, **settings) as ours,
    ):
        sent = {site: Sent(site, site.broker.queue("slow")) for site in (theirs, ours)}
        theirs.scheduler, ours.scheduler = theirs.beat(scheduler=THEIRS), ours.beat(scheduler=OURS)
        for site in sent:
            sent[site].wait_for("from the setting")
        # Long enough for the rows to be stored twice over, however slow the machine is just now.
        began, _ = time.time(), ours.orm("")
        start = int(time.time() + 3 + 4 * (time.time() - began))
        for site in sent:
            site.orm(EVERY_KIND.format(start=start, queue=site.broker.queue("slow")))
        for site in sent:
            sent[site].wait_for("interval", 4)
        for site in sent:
            site.scheduler.stop()
            del sent[site]["interval"][4:]
        assert sent[ours].by_name.keys() == sent[theirs].by_name.keys()
        assert len(sent[ours].by_name) == 13
        for name in list(sent[theirs].by_name):
            assert [*map(comparable, sent[ours][name])] == [*map(comparable, sent[theirs][name])], name
            their_times, our_times = ([max(at, start) for at in sent[site].times(name)] for site in (theirs, ours))
            # On a busy machine django-celery-beat falls behind, and its intervals drift.
            assert all(-1.5 < their - our < 2.8 for our, their in zip(our_times, their_times, strict=True)), name
        state = (
            "SELECT name, enabled, total_run_count, args FROM django_celery_beat_periodictask WHERE name <> 'interval'"
        )
        assert sorted(ours.sql(state)) == sorted(theirs.sql(state))


@pytest.mark.parametrize(
    "settings", [{}, {"USE_TZ": False, "DJANGO_CELERY_BEAT_TZ_AWARE": False}], ids=["aware", "naive"]
)
def test_switching_there_and_back_doubles_and_loses_no_run(settings):
    long_ago = "ago(hours=2)" if not settings else "datetime.utcnow() - timedelta(hours=2)"
    rows = f'row("often", **every(3))\nrow("hourly", **every(3600), last_run_at={long_ago})'
    with site_with_rows("sqlite", rows, CELERY_BEAT_MAX_LOOP_INTERVAL=0.1, **settings) as site:
        sent = Sent(site)
        for turn, scheduler in enumerate([OURS, THEIRS, OURS, THEIRS]):
            site.orm(f'row("once {turn}", **at(ago(days=1)))')
            beat = site.beat(scheduler=scheduler)
            sent.wait_for_more("often", 2)
            assert beat.stop() == 0
            assert columns(site, "often", "total_run_count") == (len(sent["often"]),)
        assert [len(sent[name]) for name in ("hourly", "once 0", "once 1", "once 2", "once 3")] == [1] * 5
        assert columns(site, "hourly", "total_run_count") == (1,)


@pytest.mark.parametrize("database", STORE_KINDS)
def test_two_schedulers_follow_edits_and_write_each_run_back_once(database):
    rows = """
row("clock", **every(1))
row("edited", **every(1), args="[1]")
row("deleted", **every(1))
row("switched off", **every(1))
row("slow", **every(3600))
row("once", **at(ago(seconds=1)))
row("bad arguments", **every(1), args="[1,")
row("bad fields", **every(1), headers=json.dumps({"chains": {"calendar": "unknown"}}))
row("skips", **every(1), headers=json.dumps({"chains": {"overlap": "skip"}}))
"""
    with site_with_rows(database, rows) as site:
        sent, beats = Sent(site), [site.beat(scheduler=OURS), site.beat(scheduler=OURS)]
        changed_at = columns(site, "clock", "date_changed")

        def triggers():
            return dict(site.sql("SELECT name, state FROM chains_triggers"))

        for name in ("edited", "deleted", "switched off"):
            sent.wait_for(name)
        wait_until(lambda: not columns(site, "once", "enabled")[0])
        assert [triggers()[name] for name in ("bad arguments", "bad fields")] == ["error"] * 2
        assert "Its args are not JSON" in beats[0].logs() + beats[1].logs()

        site.orm("""
edited = rows.get(name="edited"); edited.args = "[2]"; edited.save(update_fields=["args"])
rows.filter(name="deleted").delete()
interval = rows.get(name="slow").interval; interval.every = 1; interval.save()
rows.filter(name="switched off").update(enabled=False)  # as the admin's actions do
rows.filter(name="once").update(enabled=True)
rows.filter(name="bad arguments").update(args="[]")
PeriodicTasks.update_changed()
""")
        for name, count in {"slow": 1, "bad arguments": 1, "once": 2}.items():
            sent.wait_for(name, count)
        wait_until(lambda: sent["edited"][-1].payload[0] == [2] and not columns(site, "once", "enabled")[0])
        assert triggers().keys().isdisjoint(("deleted", "switched off"))
        sent.wait_for_more("clock", 2)
        assert [beat.stop() for beat in beats] == [0, 0]

        assert [len(sent[name]) for name in ("once", "skips", "bad fields")] == [2, 1, 0]
        for name in ("clock", "edited", "switched off", "slow"):
            assert columns(site, name, "total_run_count") == (len(sent[name]),), name
        slots = site.sql("SELECT scheduled_at FROM chains_firings WHERE name = 'clock' ORDER BY scheduled_at")
        assert {after[0] - before[0] for before, after in itertools.pairwise(slots)} == {1_000_000}
        assert (len(slots), columns(site, "clock", "date_changed")) == (len(sent["clock"]), changed_at)


def test_a_row_that_was_disabled_while_no_scheduler_ran_does_not_fire_and_a_kill_loses_no_count():
    with site_with_rows("postgres", 'row("clock", **every(1))\nrow("other", **every(1))') as site:
        sent, beat = Sent(site), site.beat(scheduler=OURS)
        sent.wait_for("other", 2)
        beat.kill()
        site.orm('rows.filter(name="other").update(enabled=False)')
        fired = "SELECT COUNT(*) FROM chains_firings WHERE name = '%s'"
        before, beat = site.sql(fired % "other"), site.beat(scheduler=OURS)
        sent.wait_for_more("clock", 2)
        beat.stop()
        assert site.sql(fired % "other") == before
        for name in ("clock", "other"):
            assert [columns(site, name, "total_run_count")] == site.sql(fired % name)


def test_a_row_that_looks_overdue_runs_once_and_one_that_is_renamed_or_clocked_loses_and_repeats_nothing():
    rows = """
row("stale", **every(10), last_run_at=ago(seconds=55))
row("becomes clocked", **every(3600), last_run_at=ago(hours=2))
row("old name", **every(3600), last_run_at=ago(hours=2), start_time=now + timedelta(seconds=5))
"""
    with site_with_rows("postgres", rows) as site:
        sent, _ = Sent(site), site.beat(scheduler=OURS)
        with site.engine.begin() as connection:  # its lock keeps the run from being written back before the renaming
            table = "django_celery_beat_periodictask"
            connection.exec_driver_sql(f"UPDATE {table} SET name = 'new name' WHERE name = 'old name'")
            sent.wait_for("old name")
            connection.exec_driver_sql(f"UPDATE {table}s SET last_update = now()")
        site.orm("""
changed = rows.get(name="becomes clocked")
changed.interval, changed.clocked, changed.one_off = None, at(timezone.now())["clocked"], True
changed.save()
""")
        sent.wait_for("becomes clocked", 2)
        wait_until(lambda: columns(site, "becomes clocked", "enabled", "total_run_count") == (False, 0))
        assert (sent["new name"], columns(site, "new name", "total_run_count")) == ([], (1,))
        slots = site.sql("SELECT scheduled_at FROM chains_firings WHERE name = 'stale' ORDER BY scheduled_at")
        assert slots[0][0] / 1e6 == pytest.approx(sent.times("stale")[0], abs=9)


def test_a_one_off_that_is_changed_as_it_fires_is_not_disabled_but_armed_again():
    with site_with_rows(
        "postgres", 'row("once", **at(ago(seconds=1)), args="[1]")', CELERY_RESULT_EXPIRES=None
    ) as site:
        sent, table = Sent(site), "django_celery_beat_periodictask"
        with site.engine.begin() as connection:  # its lock keeps the row from being disabled before the change
            connection.exec_driver_sql(f"UPDATE {table} SET args = '[2]' WHERE name = 'once'")
            site.beat(scheduler=OURS)
            sent.wait_for("once")
            connection.exec_driver_sql(f"UPDATE {table}s SET last_update = now()")
        wait_until(lambda: not columns(site, "once", "enabled")[0])
        assert [message.payload[0] for message in sent["once"]] == [[1], [2]]


def test_writing_back_is_one_statement_for_many_rows_and_can_be_repeated():
    with site_with_rows("sqlite", "") as site:
        said = site.orm("""
from django.db import connection
from django.test.utils import CaptureQueriesContext
from beatstore.model.cluster_rows import RowRunRow
from celery_chains.django.writing_back import write_runs

interval = every(60)
ids = {each.name: each.id for each in rows.bulk_create(PeriodicTask(name=n, **interval) for n in map(str, range(500)))}
runs = [RowRunRow("", "site", name, "", at + int(name) % 7) for at in (10**15, 2 * 10**15) for name in ids]
for some in (runs[:500], runs, runs):
    with CaptureQueriesContext(connection) as queries:
        write_runs(ids, lambda: some)
    updates = sum("CASE" in query["sql"] for query in queries)
    print(json.dumps([updates, *set(rows.values_list("total_run_count", flat=True))]))
""")
        assert [*map(json.loads, said.splitlines())] == [[1, 1], [1, 2], [0, 2]]


def test_the_plain_scheduler_says_how_many_rows_it_does_not_fire():
    rows = 'row("one", **every(3600))\nrow("two", **every(3600))\nrow("off", **every(1), enabled=False)'
    with site_with_rows("sqlite", rows, CELERY_CHAINS_LOST_AFTER=5) as site:

        def doctor():
            process = site.celery("chains", "doctor", "--only=schedulers", "--json")
            return process.wait(), "2 enabled rows" in process.logs() and OURS in process.logs()

        assert OURS in finished(site.celery("chains", "doctor", "--only=schedulers", "--json"))
        plain = site.beat()
        plain.wait_for_log(
            f"has 2 enabled rows that no trigger stands for, so nothing fires them. Start beat with -S {OURS}"
        )
        assert doctor() == (1, True)

        ours, stored = site.beat(scheduler=OURS), "SELECT name FROM chains_triggers WHERE name IN ('one', 'two')"
        wait_until(lambda: len(site.sql(stored)) == 2)
        assert (doctor(), len(site.sql(stored))) == ((0, False), 2)
        ours.stop()
        wait_until(lambda: not site.sql(stored))
        assert doctor() == (1, True)


def test_it_does_not_start_without_django_celery_beat():
    with new_site("sqlite") as site:
        beat = site.beat(scheduler=OURS)
        assert (beat.wait(), "not in INSTALLED_APPS" in beat.logs(), "Traceback" in beat.logs()) == (1, True, False)
