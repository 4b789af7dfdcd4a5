"""The pages' commands that start a scheduler or Flower, each on a broker and a port of the test's own."""

import json
import shlex
import subprocess

import pytest

from celery_chains import Every, Trigger
from tests.manual.pages import find, runs
from tests.support.brokers import new_broker
from tests.support.flower import Flower, new_project
from tests.support.needs import need
from tests.support.project import Project

STOCK_APP = """
from celery import Celery
from tests.support.journal import note

app = Celery("shop")
app.conf.beat_schedule = {"often": {"task": "shop.tick", "schedule": 0.2}}

@app.task
def tick():
    note(event="tick")
"""


@runs("docs/switching.md", "-S chains")
def test_switching_needs_only_the_flag(code):
    with (
        new_broker("filesystem") as broker,
        Project(STOCK_APP, None, broker) as alone,
        Project(STOCK_APP, None, broker) as embedded,
    ):
        beat, worker = (shlex.split(line)[3:] for line in code.splitlines())
        alone.celery(*beat, "--loglevel=INFO").wait_for_log("Sending due task often")
        embedded.celery(*worker, "--concurrency=1", "--loglevel=INFO").wait_for_log("Sending due task often")
        embedded.journal.wait_for(event="tick")
        assert all((each.dir / "celerybeat-schedule.chains.sqlite3").exists() for each in (alone, embedded))


@pytest.fixture(scope="module")
def flower():
    options = shlex.split(find("docs/flower.md", "--basic-auth").text)[4:]
    with new_project() as project:
        started = Flower(project, *options, login=("ops", "PASSWORD"))
        nightly = Trigger("nightly-import", "shop.ok", schedule=Every(3600))
        project.module.chains.schedule(nightly, Trigger("after-it", "shop.ok", after="nightly-import"))
        yield started


@runs("docs/flower.md", "--basic-auth")
def test_flower_gains_a_tab(code, flower):
    assert code.split()[3] == "flower"
    assert "nightly-import" in flower.get("/chains/triggers").text
    assert flower.get("/chains/", auth=None).status_code == 401


@runs("docs/http-api.md", "curl")
def test_the_requests(code, flower):
    need("curl")
    lines = code.replace("\\\n", "").replace("localhost:5555", flower.origin).splitlines()
    commands = [[*shlex.split(line), "--noproxy", "*", "--fail"] for line in lines]
    awaiting, paused, stored = (json.loads(subprocess.check_output(command, timeout=30)) for command in commands)
    assert [trigger["name"] for trigger in awaiting["items"]] == ["after-it"]
    assert paused["changed"] and flower.api("GET", "triggers/default/nightly-import")["state"] == "paused"
    assert (stored["group"], stored["args"], stored["overlap"]) == ("reports", ["eu"], "skip")
