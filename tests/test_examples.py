"""The examples as their readers run them, with real workers. Only the broker is swapped, for a folder."""

import os
import re
import signal
import socket
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import requests

from tests.django.support import new_database
from tests.support.brokers import new_broker
from tests.support.needs import ROOT
from tests.support.processes import Process
from tests.support.project import Project
from tests.support.waiting import wait_until

EXAMPLES = ROOT / "examples"


@contextmanager
def example(source, folder=EXAMPLES, **env):
    with new_broker("filesystem") as broker:
        env |= {"CELERY_BROKER_URL": broker.url}
        with Project(source, None, broker, env=env) as project:
            project.env["PYTHONPATH"] += f"{os.pathsep}{folder}"
            yield project


def succeed(process):
    assert process.wait() == 0
    return process.logs()


def start_nodes(project):
    project.beat()
    project.worker()


def serve(project, command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    project.python(*command(port), ready=listens).wait_ready()
    client = requests.Session()
    client.trust_env = False
    return client, f"http://127.0.0.1:{port}"


def test_flask_service(tmp_path):
    with example("from flask_service import celery as app", CHAINS_STORE_URL=f"sqlite:///{tmp_path}/db") as project:
        flask = ["-m", "flask", "-A", "flask_service"]
        succeed(project.python(*flask, "create-tables"))
        client, site = serve(project, lambda port: [*flask, "run", "--port", port])
        mailing = {"subject": "Hello", "to": ["ada@example.com", "nobody", "grace@example.com"]}
        statuses = [client.post(f"{site}/mailings", json=body).status_code for body in (mailing, mailing, [])]
        assert statuses == [202, 409, 400]
        assert client.get(f"{site}/mailings/1").json()["pending"] == 3
        start_nodes(project)
        wait_until(lambda: client.get(f"{site}/mailings/1").json()["report"])
        assert client.get(f"{site}/mailings/1").json() == dict(
            report="Sent 2. 1 of 3 members failed.", total=3, pending=0, succeeded=2, failed=1
        )
        assert project.processes[-1].logs().count("Sending 'Hello' to ada@example.com") == 1


def test_django_site(tmp_path):
    folder = EXAMPLES / "django_site"
    with example("from mysite.celery import app", folder, SITE_DATABASE=str(tmp_path / "db")) as project:
        succeed(project.python(folder / "manage.py", "migrate"))
        client, site = serve(project, lambda port: [folder / "manage.py", "runserver", "--noreload", port])
        form = {"subject": "Hello", "to": "ada@example.com\r\nnobody\r\n"}
        form["csrfmiddlewaretoken"] = client.get(site).cookies["csrftoken"]
        assert "Hello: Sending." in client.post(site, data=form).text
        start_nodes(project)
        wait_until(lambda: "Hello: Sent 1. 1 of 2 members failed." in client.get(site).text)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_django_sites_own_tests(database):
    folder = EXAMPLES / "django_site"
    with new_database(database) as url, example("", folder, SITE_DATABASE=url.database) as project:
        if database == "postgres":
            parts = {"DATABASE": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host}
            project.env |= {f"PG{name}": str(value) for name, value in (parts | {"PORT": url.port}).items() if value}
        else:
            project.env.pop("PGDATABASE", None)
        assert "Ran 3 tests" in succeed(project.python(folder / "manage.py", "test", "--noinput", "newsletter"))
        assert "3 passed" in succeed(project.python("-m", "pytest", "-p", "no:cacheprovider", folder))


def test_held_tree(tmp_path):
    with example("from held_tree import app", CHAINS_STORE_URL=f"sqlite:///{tmp_path}/db") as project:
        id = succeed(project.python(EXAMPLES / "held_tree.py", "prepare", "1250")).strip()
        start_nodes(project)
        lines = succeed(project.python(EXAMPLES / "held_tree.py", "approve", id)).splitlines()
    assert sorted(line.split()[:2] for line in lines) == [
        ["held_tree.escalate", "discarded"],
        *[["held_tree.notify", "succeeded"]] * 2,
        ["held_tree.refund", "succeeded"],
    ]
    for channel in ("email", "text message"):
        assert f"held_tree.notify succeeded Sent receipt R-1250 for 1250 pence by {channel}." in lines


def test_pipeline(tmp_path):
    with example("from pipeline import app", CHAINS_STORE_URL=f"sqlite:///{tmp_path}/db") as project:
        (outage := project.dir / "outage").touch()
        succeed(project.python(EXAMPLES / "pipeline.py", "schedule"))
        start_nodes(project)
        worker = project.processes[-1]
        succeed(project.python("-m", "celery", "-A", "pipeline", "chains", "fire", "nightly", "--group", "acme"))
        wait_until(lambda: "Paged: pipeline.fetch ConnectionError: stock-2 of acme" in worker.logs())
        wait_until(lambda: "raise ConnectionError" in worker.logs().partition("Paged:")[2])
        outage.unlink()
        assert "Steps retried: 1. The run succeeded." in succeed(project.python(EXAMPLES / "pipeline.py", "repair"))
        assert [worker.logs().count(text) for text in ("Fetched", "Paged:", "Emailed a total of 50.")] == [5, 1, 1]


@pytest.fixture
def demo(tmp_path):
    """It is given settings that it must ignore, and must leave no process and no file."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    theirs = {"CHAINS_STORE_URL": f"sqlite:///{scratch}/theirs", "CELERY_BROKER_URL": "memory://"}
    env = {**os.environ, **theirs, "TMPDIR": str(scratch), "COLUMNS": "200", "PYTHONUTF8": "1", "NO_COLOR": "1"}
    process = Process("demo", [sys.executable, EXAMPLES / "demo.py"], tmp_path / "log", cwd=scratch, env=env)

    def left():
        for each in psutil.process_iter():
            with suppress(psutil.Error):
                if each.cwd().startswith(str(scratch)):
                    yield each

    try:
        yield process
        wait_until(lambda: not list(left()), 5, "the demo's processes to be gone")
        assert list(scratch.iterdir()) == []
    finally:
        process.close()


def test_the_demo_shows_a_good_night_and_a_bad_one(demo):
    good, bad = succeed(demo).split("A bad night")

    def tree(text):
        lines = re.findall(r"^(.*)── shop\.(\w+)  (\w+)", text, re.MULTILINE)
        return [(len(indent) // 4, task, outcome) for indent, task, outcome in lines]

    assert tree(good) == [
        (0, "import_orders", "succeeded"),
        *[(2, "book", "succeeded")] * 3,
        (1, "add_up", "succeeded"),
        (1, "reconcile", "succeeded"),
    ]
    assert sorted(tree(bad)) == [
        (0, "import_orders", "failed"),
        (1, "page_ops", "succeeded"),
        (1, "reconcile", "discarded"),
    ]
    assert "Reconciled 10649 pence." in good
    assert all(reason in bad for reason in ("FileNotFoundError", "after 4 attempts", "ended as failed"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "terminated"])
def test_an_interrupted_demo_cleans_up(demo, number):
    wait_until(lambda: len(demo.children()) >= (4 if number == signal.SIGINT else 1), what="the demo's nodes")
    demo.signal(number, group=True)
    assert demo.wait() == 128 + number
    assert "Traceback" not in demo.logs()
