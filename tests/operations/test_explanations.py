"""What `show`, `graph` and `doctor` say about a store in each kind of trouble."""

import json

import pytest
from celery import Celery

from beatstore.maintenance import nodes
from beatstore.model import SECOND, new_id
from beatstore.model.cluster_rows import NodeRow
from celery_chains import On, Trigger
from tests.support.brokers import new_broker
from tests.support.project import Project
from tests.support.servers import free_port
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def join(shop, kind, queues=("celery",), tasks=("ok", "bad")):
    """A node's row, as its first heartbeat leaves it."""
    row = NodeRow(new_id(), kind, f"{kind}@host", "shop", 45 * SECOND)
    row.queues, row.tasks = json.dumps(queues), json.dumps(tasks)
    shop.chains._runtime.database.run(lambda tx: nodes.register(tx, row))


def why(cli, name):
    shown = cli.json("show", name)
    return " ".join([shown["why"], *shown["fixes"]])


def problems(cli, *words):
    result = cli.run("doctor", "--json", *words)
    found = {each["check"]: each["message"] for each in json.loads(result.stdout) if each["status"] == "problem"}
    assert result.exit_code == bool(found)
    return found


def test_an_awaiting_trigger_names_the_cause_above_it(shop, cli):
    _, chains = shop.start()
    chains.schedule(
        Trigger("import", shop.ok, schedule=60),
        Trigger("reconcile", shop.ok, after="import"),
        Trigger("publish", shop.ok, after="reconcile", on=On.SUCCESS | On.VETO),
    )
    chains.pause("import")
    said = why(cli, "publish")
    assert "awaiting its parent reconcile, and runs on success or veto" in said
    assert "import has been paused since 2030-01-07 12:00:00 UTC" in said
    assert said.endswith("Resume import.")


@on_sqlite
def test_paused_held_parked_and_discarded(shop, cli):
    sim, chains = shop.start()
    chains.schedule(Trigger("parent", shop.ok, schedule=60), Trigger("orphan", shop.ok, after="parent"))
    chains.remove("parent")
    assert "parked in error. Its parent parent was removed" in why(cli, "orphan")
    assert "until it is started" in why(cli, chains.enqueue(shop.ok, hold=True).id)
    assert "1 of the 1 members" in why(cli, chains.batch([shop.ok.s().set(countdown=99)]).then(shop.ok).id)
    chains.enqueue(shop.bad).then(shop.ok, name="late")
    sim.advance(1)
    assert "ended as discarded" in why(cli, "late")
    assert "Retry the step above it" in why(cli, "late")
    chains.schedule(Trigger("tick", shop.ok, schedule=60))
    chains.pause_group("default")
    assert "paused with its group" in why(cli, "tick")


def test_blocked_by_its_own_firing_or_by_an_exclusive_name(shop, cli):
    sim, chains = shop.start()
    sim.takes(shop.ok, 500)
    chains.schedule(
        Trigger("buffered", shop.ok, schedule=60, overlap="buffer_one"),
        Trigger("holder", shop.ok, exclusive="ledger"),
        Trigger("behind", shop.ok, schedule=3600, exclusive="ledger"),
    )
    sim.advance(130)
    assert "overlap policy is buffer_one" in why(cli, "buffered")
    assert "has been running" in why(cli, "buffered")
    assert "holder holds the exclusive name ledger" in why(cli, "behind")
    assert [each["name"] for each in cli.json("list", "--state", "blocked")] == ["behind", "buffered"]


@on_sqlite
def test_a_normal_trigger_says_what_is_missing_around_it(shop, cli):
    sim, chains = shop.start()
    chains.schedule(Trigger("tick", shop.bad.s().set(queue="slow"), schedule=60))
    sim.outage(200)
    assert "overdue" in why(cli, "tick")
    assert "No scheduler is running" in why(cli, "tick")
    sim.advance(0)
    join(shop, "scheduler")
    join(shop, "worker")
    said = why(cli, "tick")
    assert "No scheduler" not in said
    assert "No live worker serves the queue slow" in said
    assert "Its last firing ended as failed" in said
    assert "It missed 3 slots" in said
    join(shop, "worker", ["slow"], ["ok"])
    assert "knows the task bad" in why(cli, "tick")


def test_graph_of_a_tree_before_and_after_it_ran_and_after_a_retry(shop, cli):
    sim, chains = shop.start()
    top = chains.enqueue(shop.bad, hold=True, name="import")
    middle = top.then(shop.ok, name="reconcile")
    last = middle.then(shop.ok, name="clean", on=On.ALWAYS)
    top.then(shop.ok, name="page", on=On.FAILURE)

    def tree(name):
        return [line.rsplit("  ", 1)[0] for line in cli("graph", name).splitlines()]

    assert tree("clean") == [
        "import [held]",
        "├── on success: reconcile [awaiting]",
        "│   └── always: clean [awaiting]",
        "└── on failure: page [awaiting]",
    ]
    assert cli("graph") == cli("graph", "import")
    assert '    n0 -->|"on failure"| n3' in cli("graph", "import", "--mermaid").splitlines()
    top.start()
    sim.advance(1)
    assert tree(last.id) == [
        "import [failed]",
        "├── on success: reconcile [discarded]",
        "│   └── always: clean [succeeded]",
        "└── on failure: page [succeeded]",
    ]
    again = chains.retry(top.id)
    assert tree(again.id)[:2] == ["bad [normal]", "└── on success: reconcile [awaiting]"]
    assert not any("reconcile" in line for line in tree(top.id))


@on_sqlite
def test_graph_of_links_batches_and_a_tree_past_the_limit(shop, cli):
    _, chains = shop.start()
    chains.add_link(shop.bad, shop.ok, on=On.FAILURE)
    assert cli("graph").splitlines() == ["bad [any run]", "└── on failure: ok [linked]"]
    assert [(box["edge"], box["focus"]) for box in cli.json("graph", "ok")] == [("", False), ("on failure", True)]
    batch = chains.batch([shop.ok.s()], name="one")
    batch.then(shop.ok)
    assert [box["edge"] for box in cli.json("graph", batch.id)] == ["", "on success", "member"]
    top = chains.enqueue(shop.ok, hold=True)
    children = [top.then(shop.ok) for _ in range(30)]
    boxes = cli.json("graph", children[-1].id, "--limit", "8")
    assert (len(boxes), boxes[0]["more"]) == (8, True)
    assert [box["id"] for box in boxes if box["focus"]] == [children[-1].id]


def test_doctor_names_each_problem_and_passes_once_they_are_mended(shop, cli, store):
    sim, chains = shop.start()
    chains.schedule(
        Trigger("tick", shop.ok.s().set(queue="slow"), schedule=60),
        Trigger("typo", "no.such.task", schedule=9999),
        Trigger("parent", shop.ok, schedule=9999),
        Trigger("orphan", shop.ok, after="parent"),
    )
    chains.remove("parent")
    chains.add_link("no.such.parent", shop.ok)
    join(shop, "scheduler")
    sim.outage(200)
    join(shop, "worker")
    found = problems(cli)
    assert list(found) == ["schedulers", "overdue", "queues", "tasks", "links", "parked"]
    named = {
        "overdue": "tick",
        "queues": "slow",
        "tasks": "no.such.task",
        "links": "no.such.parent",
        "parked": "orphan",
    }
    assert {check: name for check, name in named.items() if name in found[check]} == named
    assert list(problems(cli, "--only", "parked")) == ["parked"]
    assert [node["live"] for node in cli.json("nodes")] == [False, True]
    assert "silent" in cli("nodes")

    chains.remove("typo"), chains.reset("orphan"), chains.remove_link("no.such.parent", shop.ok)
    sim.advance(0)
    join(shop, "scheduler")
    join(shop, "worker", ["slow"])
    assert problems(cli) == {}
    shop.sql("UPDATE {version} SET version_num = '0000'")
    assert "chains migrate" in problems(cli)["schema"]


def test_doctor_builds_no_tables(store):
    app = Celery("shop", set_as_current=False, broker="memory://")
    app.conf.update(store.settings)
    for _ in range(2):
        assert list(problems(Terminal(app))) == ["store" if store.kind == "sqlite" else "schema"]


def test_doctor_with_the_store_and_the_broker_down():
    app = Celery("shop", set_as_current=False, broker=f"redis://:hunter2@127.0.0.1:{free_port()}")
    app.conf.chains_store_url = f"postgresql+psycopg://me:hunter2@127.0.0.1:{free_port()}/shop"
    cli = Terminal(app)
    assert list(problems(cli)) == ["store", "broker"]
    assert list(problems(cli, "--only", "parked")) == ["store"]
    assert "hunter2" not in cli("doctor", code=1) + cli("list", code=3)


def test_doctor_of_an_app_that_has_only_changed_its_scheduler():
    source = """
    from celery import Celery
    app = Celery("shop")
    @app.task(name="hello")
    def hello(): pass
    app.conf.beat_schedule = {
        "fine": {"task": "hello", "schedule": 3600},
        "typo": {"task": "helo", "schedule": 3600},
        "astray": {"task": "hello", "schedule": 3600, "options": {"queue": "unserved"}},
    }
    """
    with new_broker("redis") as broker, Project(source, None, broker) as project:
        worker, beat = project.worker(pool="solo"), project.beat()
        worker.wait_ready()
        beat.wait_for_log("fires from")

        def findings():
            doctor = project.celery("chains", "doctor", "--json")
            code, found = doctor.wait(), json.loads(doctor.logs())
            return code and {each["check"]: each["message"] for each in found if each["status"] == "problem"}

        assert wait_until(findings) == {
            "queues": "No live worker serves the queue unserved.",
            "tasks": "No live worker knows the task helo.",
        }


def test_a_trigger_names_the_step_that_broke_its_last_chain_until_that_is_mended(shop, cli):
    disk = []

    @shop.app.task(name="compress", shared=False)
    def compress():
        return disk[0]

    sim, chains = shop.start()
    chains.add_link(shop.ok, compress)
    chains.schedule(Trigger("nightly", shop.ok, schedule=60))
    sim.advance(61)
    failed = next(chains.history(outcome="failed"))
    said = why(cli, "nightly")
    assert "the step compress ended as failed. IndexError" in said
    assert failed.id in said
    assert f"last run, {failed.id}, ended as failed" in cli("show", "compress", code=1)
    assert f"Its last firing, {failed.id}, ended as failed" in cli("retry", "compress", code=1)
    assert "retry takes the id" in cli("retry", "nightly", code=1)

    disk.append("space")
    cli("retry", failed.id)
    sim.advance(1)
    assert "compress" not in why(cli, "nightly")


@on_sqlite
def test_a_firing_that_a_worker_turned_away_does_not_blame_the_broker(shop, cli):
    sim, chains = shop.start()
    join(shop, "scheduler")
    job = chains.enqueue("unknown")
    sim.advance(10)
    said = why(cli, job.id)
    assert "turned away by a worker" in said
    assert "do not know the task unknown" in said
    assert "broker" not in said
    assert cli.json("show", job.id)["status"] == "queued"


@on_sqlite
def test_a_silent_worker_needs_a_live_node_to_be_noticed(shop, cli):
    sim, chains = shop.start()
    sim.takes(shop.ok, 600)
    job = chains.enqueue(shop.ok)
    sim.advance(1)
    chains._runtime.database.run(lambda tx: tx.execute("DELETE FROM {nodes}"))
    assert "No node is alive" in why(cli, job.id)
    join(shop, "scheduler")
    assert why(cli, job.id).endswith("end it as lost.")
