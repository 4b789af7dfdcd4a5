"""Real `celery beat` processes, by the real clock."""

import contextlib
import itertools
import shelve
import signal

import pytest

from celery_chains import Chains
from tests.quartz.conftest import as_json, every
from tests.support.brokers import new_broker
from tests.support.project import Project
from tests.support.stores import new_store
from tests.support.waiting import wait_until

STOCK = "celery.beat:PersistentScheduler"
PLAIN = """
import os, pathlib, time
from celery import Celery, signals
from tests.support.journal import note

app = Celery("shop")
app.conf.beat_schedule = {
    "often": {"task": "shop.work", "schedule": 0.5, "args": ["often"], "options": {"priority": 3, "expires": 900}},
    "weekly": {"task": "shop.work", "schedule": 7 * 86400, "args": ["weekly"]},
}

@app.task
def work(name="from a file"):
    note(event="ran", name=name)

@signals.after_task_publish.connect
def sent(headers, **_):
    note(event="sent", id=headers["id"])
    while pathlib.Path("hold").exists():
        note(event="holding")
        time.sleep(0.05)
"""
SENTRY = """
import sentry_sdk
from celery import Celery
from sentry_sdk.integrations.celery import CeleryIntegration
from celery_chains import Chains
from datetime import UTC, datetime, timedelta
from tests.support.journal import note

class Transport(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "check_in":
                note(event="check-in", **item.payload.json)

integration = CeleryIntegration(monitor_beat_tasks=True)
sentry_sdk.init("http://key@127.0.0.1/1", transport=Transport, integrations=[integration])
app = Celery("shop")
if {tracked}:
    Chains(app)
due = {{"task": "shop.divide", "schedule": 60, "last_run_at": datetime.now(UTC) - timedelta(seconds=60)}}
app.conf.beat_schedule = {{"fine": due | {{"args": [1]}}, "broken": due | {{"args": [0]}}}}

@app.task
def divide(n):
    return 1 / n
"""


@contextlib.contextmanager
def project_of(source, store=None, broker="redis", **settings):
    with new_broker(broker) as private, Project(source, store, private, settings) as project:
        yield project


def weekly_last_run(project):
    with shelve.open(str(project.dir / "celerybeat-schedule"), "r") as shelf:
        return shelf["entries"]["weekly"].last_run_at


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_changing_only_the_scheduler_and_changing_it_back(broker):
    with project_of(PLAIN, broker=broker) as project:
        seen, last_runs = [], []
        for scheduler in (STOCK, "chains", STOCK):
            count = len(project.journal.entries(event="sent"))
            beat = project.beat(scheduler=scheduler)
            project.journal.wait_for(count + 2, event="sent")
            assert beat.stop() == 0
            assert "ERROR" not in beat.logs()
            messages = project.broker.messages()
            assert all(message.payload[0] == ["often"] for message in messages)
            first = messages[0]
            seen.append((first.payload, sorted(first.headers), sorted(first.properties), first.properties["priority"]))
            last_runs.append(weekly_last_run(project))
        assert seen[0] == seen[1] == seen[2]
        assert last_runs[0] == last_runs[1] == last_runs[2]


def test_a_worker_with_an_embedded_beat():
    with project_of(PLAIN) as project:
        worker = project.worker("-B", "--scheduler", "chains", concurrency=1)
        project.journal.wait_for(2, event="ran", name="often")
        assert "celerybeat-schedule.chains.sqlite3" in worker.logs()
        assert worker.stop() == 0
        assert "Traceback" not in worker.logs()


def test_sigterm_in_the_middle_of_a_tick_repeats_nothing():
    with new_store("sqlite") as store, project_of(PLAIN, store) as project:
        (project.dir / "hold").touch()
        beat = project.beat()
        held = len(project.journal.wait_for(event="holding"))
        beat.signal(signal.SIGTERM)
        project.journal.wait_for(held + 5, event="holding")  # it has had the signal, and has not broken off
        (project.dir / "hold").unlink()
        assert beat.wait() == 0
        chains = Chains(project.app)
        sent = [entry["id"] for entry in project.journal.entries(event="sent")]
        assert [record.id for record in chains.history(outcome="sent")] == sent
        assert not list(chains.running(include_queued=True))
        assert chains._runtime.database.read(lambda tx: tx.rows("SELECT id FROM {nodes}")) == []


def test_a_rolling_deploy_with_a_watched_file():
    source = PLAIN + 'app.conf.beat_schedule[os.environ.get("RELEASE", "")] = {"task": "shop.work", "schedule": 999}\n'
    settings = {"chains_schedule_files": ["jobs.json"], "chains_lost_after": 6}
    with new_store("postgres") as store, project_of(source, store, **settings) as project:
        chains = Chains(project.app)

        def wait_for_names(*names):
            wait_until(
                lambda: (
                    {info.name for info in chains.triggers()} == {"often", "weekly", "celery.backend_cleanup", *names}
                )
            )

        (project.dir / "jobs.json").write_text(as_json(every(600, "first")))
        old, new = (project.beat(env={"RELEASE": release}) for release in ("old", "new"))
        for beat in (old, new):
            beat.wait_for_log("fires from")
        wait_for_names("old", "new", "first")
        (project.dir / "jobs.json").write_text(as_json(every(600, "second")))
        wait_for_names("old", "new", "second")
        project.journal.wait_for(len(project.journal.entries(event="sent")) + 3, event="sent")
        assert old.stop() == 0
        wait_for_names("new", "second")
        assert new.stop() == 0
        slots = sorted(record.scheduled_at for record in chains.history(trigger="often"))
        assert all(earlier < later for earlier, later in itertools.pairwise(slots))
        assert len(slots) == sum(message.payload[0] == ["often"] for message in project.broker.messages()) >= 2


@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
def test_sentry_gets_its_check_ins(tracked):
    with new_store("sqlite") as store, project_of(SENTRY.format(tracked=tracked), store) as project:
        project.worker(pool="solo")
        project.beat()
        project.journal.wait_for(4, event="check-in")
        for slug, ending in (("fine", "ok"), ("broken", "error")):
            both = project.journal.entries(event="check-in", monitor_slug=slug)  # from two processes, in either order
            began, ended = sorted(both, key=lambda entry: entry["status"] != "in_progress")
            assert (began["status"], ended["status"]) == ("in_progress", ending)
            assert began["check_in_id"] == ended["check_in_id"]
            assert began["monitor_config"]["schedule"] == {"type": "interval", "value": 1, "unit": "minute"}
