"""The code in the README and the docs runs as it is printed."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.needs import ROOT
from tests.support.processes import Process
from tests.support.servers import Redis
from tests.support.waiting import wait_until

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md"), *ROOT.glob("tests/*/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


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


def test_the_readme(reader):
    (reader.folder / "shop.py").write_text(blocks("README.md", "python")[0])
    _install, beat, worker, fire, history = blocks("README.md", "sh")[0].splitlines()
    reader.start(beat, "fires from")
    reader.start(worker, "ready.")
    reader.run(fire)
    reader.wait_for("shop", 1, "shop.reconcile", "succeeded")
    assert reader.run(history).count("shop.fetch") == 3
    assert "Reconciling 42" in (reader.folder / "worker.log").read_text()


def test_the_tutorial(reader):
    app, by_hand, test = blocks("docs/tutorial.md", "python")
    _install, nodes, first_night, look, repair, _flower, run_test = blocks("docs/tutorial.md", "sh")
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

    assert reader.run("python by_hand.py").split() == ["succeeded", "84"]
    assert "1 passed" in reader.run(run_test)


def test_the_page_on_testing(tmp_path):
    (tmp_path / "test_page.py").write_text(blocks("docs/testing.md", "python")[0])
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if path.exists() and anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                found = anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            else:
                found = path.exists()
            broken += [] if found else [f"{page.name}: {target}#{anchor}"]
    assert broken == []
