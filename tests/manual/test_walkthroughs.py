"""The README and the tutorial, followed as a reader would, with real processes."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests

from tests.manual.pages import runs
from tests.support.processes import Process
from tests.support.servers import Redis
from tests.support.waiting import wait_until


class Reader:
    """Follows a page in a folder of their own, with a Redis of their own in place of the page's."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        self.env["CELERY_BROKER_URL"] = cleanup.enter_context(Redis()).url

    def start(self, line, ready):
        log = self.folder / f"{shlex.split(line)[3]}.log"
        process = Process(line, shlex.split(line, comments=True), log, ready=ready, env=self.env, cwd=self.folder)
        self.cleanup.callback(process.close)
        return process.wait_ready()

    def run(self, line):
        result = subprocess.run(["sh", "-ec", line], env=self.env, cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
        return result.stdout

    def wait_for(self, app, count, *words):
        def found():
            lines = self.run(f"celery -A {app} chains history").splitlines()
            return sum(all(word in line for word in words) for line in lines) == count

        wait_until(found, what=f"{count} records of {words}")


@pytest.fixture
def reader(tmp_path):
    with ExitStack() as cleanup:
        yield Reader(tmp_path, cleanup)


@runs("README.md", "# shop.py", "chains fire")
def test_the_readme(reader, code):
    app, commands = code
    (reader.folder / "shop.py").write_text(app)
    _install, beat, worker, fire, history = commands.splitlines()
    reader.start(beat, "fires from")
    reader.start(worker, "ready.")
    reader.run(fire)
    reader.wait_for("shop", 1, "shop.reconcile", "succeeded")
    assert "shop.import_orders" in reader.run(history)
    assert "Reconciling 42" in (reader.folder / "worker.log").read_text()


TUTORIALS_FILES = ("def read_sales", "chains.transaction", "Simulation")
TUTORIALS_COMMANDS = ("nightly beat", "chains fire", "chains show", "chains retry", "nightly flower", "pytest test_")


@runs("docs/tutorial.md", *TUTORIALS_FILES, *TUTORIALS_COMMANDS)
def test_the_tutorial(reader, code):
    app, by_hand, test, nodes, first_night, look, repair, flower, run_test = code
    for name, text in {"nightly.py": app, "by_hand.py": by_hand, "test_nightly.py": test}.items():
        (reader.folder / name).write_text(text)
    beat, worker = nodes.splitlines()
    reader.start(beat, "fires from")
    reader.start(worker, "ready.")

    reader.run(first_night)
    reader.wait_for("nightly", 1, "nightly.total", "discarded")
    reader.wait_for("nightly", 2, "succeeded")
    assert "FileNotFoundError" in reader.run(look)

    failed = re.search(r'"id": "(.*?)"', reader.run("celery -A nightly chains history --outcome failed --json"))[1]
    reader.run(repair.replace("FIRING_ID", failed))
    reader.wait_for("nightly", 2, "nightly.clean_up", "succeeded")
    assert (reader.folder / "total.txt").read_text() == "42"

    log = reader.start(f"{flower.strip()} --port=0", "Registered tasks").logs()
    with requests.Session() as session:
        session.trust_env, session.auth = False, tuple(flower.split("--basic-auth=")[1].strip().split(":"))
        origin = re.search(r"Visit me at (http://[\d.:]+)", log)[1]
        assert "FileNotFoundError" in session.get(f"{origin}/chains/history", timeout=30).text

    assert reader.run("python by_hand.py").split() == ["succeeded", "84"]
    assert "1 passed" in reader.run(run_test)
