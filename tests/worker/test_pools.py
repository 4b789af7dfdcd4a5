"""Every pool, and the main job on each broker."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.waiting import wait_until
from tests.worker.support import MORTAL, new_shop


@pytest.mark.parametrize("pool", ["threads", "solo", "gevent"])
def test_firings_end_in_every_pool(shop, pool):
    here = {"queue": shop.broker.queue(pool)}
    worker = shop.worker(pool=pool, concurrency=4, queues=here["queue"]).wait_ready()
    cases = [
        (["return"], "succeeded", "SUCCESS"),
        (["raise"], "failed", "FAILURE"),
        (["retry", "return"], "succeeded", "SUCCESS"),
        (["cancel"], "cancelled", "REVOKED"),
        (["replace_by_chain"], "succeeded", "SUCCESS"),
    ]
    jobs = [shop.enqueue(*acts, options=here) for acts, _, _ in cases]
    for job, (_, outcome, state) in zip(jobs, cases, strict=True):
        shop.ended(job, outcome, state)
        assert {run["pid"] for run in shop.runs(job)} == {worker.pid}

    told = here | {"link_error": shop.module.errback.s()}
    exiting = [shop.enqueue("exit", task="late", options=told) for _ in range(5)]  # more runs than it prefetches
    assert [shop.ended(job, "lost", "FAILURE").attempts for job in exiting] == [4] * 5
    assert [(shop.errback_jobs(job), len(shop.errbacks(job))) for job in exiting] == [(["succeeded"], 1)] * 5

    listening = shop.started("listen", options=here)
    listening.cancel(terminate=True)
    shop.ended(listening, "cancelled", "REVOKED")
    if pool == "gevent":
        assert "TimeLimit" in shop.ended(shop.enqueue("hold", options=here | {"time_limit": 1}), "failed").reason
        deaf = shop.started("hold", options=here)
        deaf.cancel(terminate=True)
        shop.ended(deaf, "cancelled", "REVOKED")
    plain = shop.call("return", task="linked", **here).delay()
    shop.journal.wait_for(event="on_success", parent=plain.id)
    assert worker.stop() == 0


def test_a_long_task_is_never_declared_dead_not_even_in_a_warm_shutdown():
    with new_shop("postgres", settings=MORTAL) as shop:
        beat, acts = shop.beat(), {"solo": "spin", "gevent": "spin", "prefork": "hold"}
        workers = [shop.worker(pool=pool, concurrency=1, queues=shop.broker.queue(pool)) for pool in acts]
        jobs = [shop.started(act, options={"queue": shop.broker.queue(pool)}) for pool, act in acts.items()]
        for worker in workers:
            worker.signal(signal.SIGTERM)
        shop.outlast(beat, MORTAL["chains_lost_after"] + 2)
        shop.release(*jobs)
        assert [job.wait(60).outcome for job in jobs] == ["succeeded"] * 3
        assert [worker.wait() for worker in workers] == [0] * 3
        assert "declared dead" not in beat.logs()
        assert shop.read(lambda tx: tx.column("SELECT kind FROM {nodes}")) == ["scheduler"]


def test_a_delivery_that_waits_in_a_thread_pool_while_celery_rebuilds_its_tracers_passes_the_gate():
    with new_shop(settings={"worker_pool_restarts": True}) as shop:
        worker = shop.open(pool="threads", concurrency=1)
        running, waiting = shop.started("hold"), shop.enqueue("return")
        worker.wait_for_log(f"[{waiting.id}] received")
        assert shop.app.control.pool_restart(reply=True, limit=1, timeout=60) == [
            {worker.name: {"ok": "reload started"}}
        ]
        shop.release(running)
        assert shop.journal.wait_for(event="ran", id=waiting.id)[0]["attempt"] == 1
        shop.ended(waiting, "succeeded")


def test_short_lived_pool_processes_share_sqlite_and_free_their_markers():
    with new_shop("sqlite") as shop:
        shop.beat()
        worker = shop.worker("--max-tasks-per-child=1").wait_ready()
        jobs = [shop.enqueue("return") for _ in range(6)]
        for job in jobs:
            shop.ended(job, "succeeded")
        assert len({run["pid"] for job in jobs for run in shop.runs(job)}) == 6
        assert shop.read(lambda tx: tx.value("PRAGMA integrity_check")) == "ok"
        assert "unavailable" not in worker.logs()
        [markers] = (path for path in Path(f"/proc/{worker.pid}/fd").iterdir() if "memfd:celery" in str(path.resolve()))
        with markers.open("rb", buffering=0) as file:
            wait_until(lambda: not any(os.pread(file.fileno(), 1000, 0)))


NIGHT = """
from celery import Celery
from celery_chains import Chains, Every, On, continues_after, current, scheduled
from tests.support.journal import note

app = Celery("shop")
chains = Chains(app)

@scheduled(Every(0.5, count=1))
@app.task(autoretry_for=(OSError,), max_retries=1, default_retry_delay=0.1)
def import_orders(bad=False):
    if bad:
        raise OSError("no file")
    return 42

@continues_after(import_orders, pass_result=True)
@app.task
def reconcile(row_count):
    note(event="reconciled", rows=row_count)

@continues_after(import_orders, on=On.FAILURE | On.CANCELLATION)
@app.task
def page_ops():
    note(event="paged", error=current().parent.error)

@continues_after(reconcile, on=On.ALWAYS)
@app.task
def clean_up():
    note(event="cleaned", after=current().parent.outcome)
"""


@pytest.mark.parametrize("app_source", [NIGHT], ids=["night"])
def test_a_good_night_and_then_a_bad_one_while_beat_is_down(celery_setup, project):
    chains, beat = project.module.chains, project.beat()
    project.journal.wait_for(event="cleaned", after="succeeded")
    assert [entry["event"] for entry in project.journal.entries()] == ["reconciled", "cleaned"]
    assert project.journal.entries(rows=42)

    beat.kill()
    job = chains.enqueue(project.module.import_orders.s(bad=True), delay=3600)
    job.then(project.module.reconcile.s(7), on="failure")
    chains.fire_now(job)
    project.journal.wait_for(event="paged", error="OSError: no file")
    project.journal.wait_for(event="cleaned", after="discarded")
    project.journal.wait_for(2, event="cleaned", after="succeeded")
    assert job.wait(0).attempts == 2
    celery_setup.worker.assert_log_exists(f"Firing shop.import_orders[{job.id}] ended as failed")
    wait_until(lambda: not list(chains.running(include_queued=True)))
    assert len(project.journal.entries()) == 6
