"""A store that the released code has written, with its own processes, is migrated and run to its end."""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sa

from beatstore.db import versions
from beatstore.db.database import Database
from beatstore.engine import completions
from beatstore.engine.history import Ending
from celery_chains import InvalidTrigger, Key, SchemaMismatch
from celery_chains.testing import Simulation
from tests.db.test_schema import described
from tests.support.brokers import new_broker, new_result_backend
from tests.support.needs import ROOT
from tests.support.project import Project
from tests.support.simulated import at
from tests.support.stores import new_store
from tests.support.waiting import TIMEOUT, wait_until
from tests.upgrade import families
from tests.worker.support import MORTAL, SHOP, Shop

RELEASE = "bf82c5b"
NO_SUCH_COLUMN = r"no such column|has no column named|Unknown column|column .* does not exist"
SOURCE = """
@app.task(bind=True, shared=False)
def hand_on(self, queue):
    return self.replace(add.s(1, 2).set(queue=queue) | add.s(4))

app.conf.beat_schedule = {"daily": {"task": "shop.add", "schedule": 86_400, "args": [1, 2]}}
app.add_periodic_task(86_400, app.signature("shop.add", ["hunter", "2"]))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of the released packages."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "beatstore", "celery_chains"], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CHAINS_TEST_REQUIRE_ALL"):
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def as_released(project, released):
    return {"PYTHONPATH": os.pathsep.join([str(released), project.env["PYTHONPATH"]])}


def contents(store):
    engine = sa.create_engine(store.url, poolclass=sa.NullPool)
    with engine.connect() as connection:
        names = [name for name in sa.inspect(connection).get_table_names() if name.startswith(store.prefix)]
        return {name: sorted(map(repr, connection.exec_driver_sql(f"SELECT * FROM {name}"))) for name in names}


def migrated(shop):
    try:
        return shop.chains.migrate()
    except SchemaMismatch:
        return None


def test_work_in_every_state_is_finished_after_the_upgrade(store, released):
    with (
        new_broker("redis") as broker,
        new_result_backend() as backend,
        Shop(SHOP.read_text() + SOURCE, store, broker, MORTAL | backend) as shop,
    ):
        shop.env["TMPDIR"], later, old = str(shop.dir), broker.queue("later"), as_released(shop, released)
        beat, worker = shop.beat(env=old), shop.worker(concurrency=4, env=old)
        beat.wait_for_log("fires from")
        client = shop.python(Path(__file__).with_name("released.py"), later, env=old)
        ids = json.loads(shop.journal.wait_for(event="filled")[0]["ids"])
        with pytest.raises(SchemaMismatch, match=f"Stop these first: beat@.*, {worker.name}"):
            shop.chains.migrate()
        with pytest.raises(SchemaMismatch, match="chains migrate"):
            shop.chains.get("daily")

        beat.stop()
        worker.kill()
        shop.journal.note(event="killed")
        shop.journal.wait_for(event="spooled")
        assert wait_until(lambda: migrated(shop)) == versions.REVISION
        before = contents(store)
        shop.journal.note(event="migrated")
        assert client.wait() == 0
        refused = {entry["name"]: entry["error"] for entry in shop.journal.entries(event="refused")}
        assert (len(refused), shop.journal.entries(event="accepted")) == (15 + (store.kind == "postgres"), [])
        assert {name: error for name, error in refused.items() if not re.search(NO_SUCH_COLUMN, error)} == {}
        assert contents(store) == before
        (unnamed,) = (each for each in shop.chains.triggers() if each.args == ["hunter", "2"])
        assert unnamed.name.startswith("shop.add~") and "shop.add(" not in str(before)

        chains, jobs = shop.chains, {name: shop.chains.get_job(id) for name, id in ids.items()}
        daily = chains.get("daily")
        for folder in shop.dir.glob("celery-chains-*") if store.kind == "postgres" else ():
            folder.rename(folder.with_name(f"celery-chains-under-another-url-{folder.name[-8:]}"))
        shop.open(queues=[broker.default_queue, later])
        assert jobs["held"].start()
        assert chains.fire_now(jobs["delayed"])
        assert chains.reset(jobs["parked"])
        assert shop.firing(jobs["retrying"]).attempt == 2
        wait_until(lambda: shop.firing(jobs["in_no_queue"]).resends)
        assert jobs["retrying"].cancel() and jobs["in_no_queue"].cancel()
        records = {name: job.wait(TIMEOUT) for name, job in jobs.items()}
        outcomes = dict.fromkeys(jobs, "succeeded") | {
            "lost": "lost",
            "retrying": "cancelled",
            "in_no_queue": "cancelled",
        }
        assert {name: record.outcome for name, record in records.items()} == outcomes
        results = [records[name].result for name in ("finished", "spooled", "delegated", "after_batch")]
        assert (results, records["running"].attempts) == (["done", "kept", 7, 6], 2)
        assert records["in_line"].started_at >= records["running"].finished_at
        shop.journal.wait_for(event="on_success", parent=jobs["held"].id)
        assert (chains.get("daily"), chains.get(unnamed.key)) == (daily, unnamed)
        assert (chains.get(Key("paused", "reports")).state, chains.resume_group("reports")) == ("paused", True)


def test_beat_migrates_its_private_file_by_itself(released):
    source = 'from celery import Celery\napp = Celery("shop")\n'
    settings = {"beat_schedule": {"tick": {"task": "shop.tick", "schedule": 0.5}}, "chains_lost_after": 4}
    with new_broker("filesystem") as broker, Project(source, None, broker, settings) as project:
        old = project.beat(env=as_released(project, released))
        old.wait_for_log("Sending due task")
        (file,) = project.dir.glob("*.chains.sqlite3")

        def column(query):
            with contextlib.closing(sqlite3.connect(file)) as connection:
                return {value for (value,) in connection.execute(query)}

        history = wait_until(lambda: column("SELECT id FROM chains_history"))
        old.kill()
        triggers = column("SELECT id FROM chains_triggers")
        project.beat().wait_for_log("Sending due task")
        assert column("SELECT version_num FROM chains_version") == {versions.REVISION}
        assert column("SELECT id FROM chains_triggers") == triggers
        assert column("SELECT id FROM chains_history") >= history


@pytest.fixture(scope="module")
def released_rows(released):
    """The rows that `simulated.py` leaves, by table."""
    url = f"sqlite:///{released}/store.sqlite3"
    script = Path(__file__).with_name("simulated.py")
    subprocess.run([sys.executable, script, url], env=os.environ | {"PYTHONPATH": str(released)}, check=True)
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        (tables := sa.MetaData()).reflect(connection)
        return {
            name.removeprefix("chains_"): [dict(row) for row in connection.execute(table.select()).mappings()]
            for name, table in tables.tables.items()
            if name != "chains_version"
        }


def released_store(store, rows):
    database = Database(store.url, store.prefix)
    versions.replay_migrations(database.url, store.prefix, "0001")
    with sa.create_engine(store.url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(f"DELETE FROM {store.prefix}meta")
        for name, some in rows.items():
            if some:
                columns = [sa.column(column) for column in some[0] if column != "seq"]
                values = [{column.name: row[column.name] for column in columns} for row in some]
                connection.execute(sa.table(store.prefix + name, *columns).insert(), values)
    return database


def migrate_with_interruptions(database):
    """Interrupt ever later, at the very end, and wherever MySQL has just committed a change of rows by itself."""
    writes, stopped_at = [], set()

    def interrupt(connection, cursor, statement, *_):
        if (verb := statement.split()[0].upper()) in ("SELECT", "SHOW", "PRAGMA", "DESCRIBE"):
            return
        changed_rows = [each in ("INSERT", "UPDATE", "DELETE") for each in writes[-2:]]
        is_last = statement.startswith(f"UPDATE {database.config.prefix}version")
        has_committed_rows = connection.dialect.name in ("mysql", "mariadb") and changed_rows == [True, False]
        is_turn = len(writes) == 3 ** len(stopped_at) or has_committed_rows or is_last
        if is_turn and statement not in stopped_at:
            stopped_at.add(statement)
            raise KeyboardInterrupt
        writes.append(verb)

    sa.event.listen(sa.Engine, "before_cursor_execute", interrupt)
    try:
        while True:
            writes.clear()
            try:
                database.migrate()
                return len(stopped_at)
            except KeyboardInterrupt:
                assert database.found_version() == "0001"
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", interrupt)


def test_an_interrupted_migration_can_be_run_again_and_its_schedules_carry_on(shop, store, released_rows):
    database = released_store(store, released_rows)
    assert migrate_with_interruptions(database) > 3
    with new_store(store.kind) as other:
        straight = released_store(other, released_rows)
        straight.migrate()
        assert described(database) == described(straight)
        ours, theirs = (
            {name.removeprefix(each.prefix): rows for name, rows in contents(each).items()} for each in (store, other)
        )
        assert ours == theirs

    shop.task("slow")
    sim, chains = shop.start(at(400))
    missed = [(each.scheduled_at, each.count, each.ran_late) for each in chains.misfires(trigger="tick")]
    skipped = [each.reason for each in chains.misfires(trigger="busy")]
    assert (missed, skipped) == ([(at(60), 5, 1)], ["overlap"])
    sim.advance(30)  # past the next slot of each, while the firings of the release before still run
    assert (shop.names, len(list(chains.running()))) == (["ok"], 2)
    for row in released_rows["firings"]:
        report = completions.Report("ended", row["id"], row["token"], 1, Ending("succeeded"), row["trigger_id"])
        assert sim._beat.run(partial(completions.record, report=report))
    sim.advance(60)
    assert [run.context.scheduled_at for run in shop.of("slow")] == [at(480)]
    assert [run.args for run in shop.of("ok") if run.args] == [("in line",)]
    assert shop.outcomes(trigger="busy") == ["succeeded"] * 2


def runs_now_and_in_the_end(sim):
    def runs():
        found = sim.chains.runs()
        return [(run.scheduled_at, run.outcome, run.finished_at, run.progress(), len([*run.steps()])) for run in found]

    now = runs()
    for parked in list(sim.chains.triggers(state="error")):
        sim.chains.reset(parked.key)
    for run in list(sim.chains.runs()):
        run.retry()
    sim.advance(7200)
    return now, runs()


def fill_and_migrate(store, released, fill):
    script = [sys.executable, families.__file__, store.url, store.prefix, fill.__name__]
    subprocess.run(script, env=os.environ | {"PYTHONPATH": str(released)}, check=True)
    Database(store.url, store.prefix).migrate()


def test_work_is_in_the_runs_that_this_release_would_have_put_it_in(store, released):
    fill_and_migrate(store, released, families.fill)
    with Simulation(app := families.new_app(), families.START) as sim:
        families.fill(sim, app)
        since, expected = sim.now, runs_now_and_in_the_end(sim)
    with Simulation(families.new_app(), since, store_url=store.url, table_prefix=store.prefix) as sim:
        now, in_the_end = runs_now_and_in_the_end(sim)
    assert now == expected[0]
    assert in_the_end == expected[1]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_no_step_counts_as_retried_by_a_guess_and_a_discarded_one_names_the_step_to_retry(store, released):
    fill_and_migrate(store, released, families.fill_with_lookalikes)
    with Simulation(families.new_app(), families.START, store_url=store.url, table_prefix=store.prefix) as sim:
        assert [record.retried_as for record in sim.chains.history()] == [None] * 10
        [step] = sim.chains.history(trigger="takes a result")
        with pytest.raises(InvalidTrigger, match=f"Retry {step.parent_id} first"):
            sim.chains.retry(step.id)


def test_a_store_names_the_oldest_release_that_may_use_it(shop, store):
    shop.start()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert version.startswith(f"{versions.RELEASE}.")
    shop.sql("UPDATE {meta} SET value = '0.10' WHERE id = 'oldest_release'")
    with pytest.raises(SchemaMismatch, match=r"needs celery-chains 0\.10 or later"):
        Database(store.url, store.prefix).open()
