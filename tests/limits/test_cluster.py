"""Limits on real schedulers and workers, judged by the tasks' own notes."""

from contextlib import contextmanager

import psutil
import pytest
from celery import chord

from tests.support.brokers import new_broker, new_result_backend
from tests.support.project import Project
from tests.support.relay import Relay
from tests.support.stores import new_store
from tests.support.waiting import TIMEOUT, wait_until

SOURCE = """
import os, time
from celery import Celery
from celery_chains import Chains, Limit, current
from tests.support.journal import note

app = Celery("shop")
chains = Chains(app)

@app.task(limits=Limit("api:{tenant}", concurrent=2))
def call(tenant, name, seconds=0.03):
    note(event="start", tenant=tenant, name=name, node=os.getpgrp())
    end = time.monotonic() + seconds
    while time.monotonic() < end and not current().cancelled:
        time.sleep(0.01)
    note(event="end", tenant=tenant, name=name)
    return name

@app.task(limits=Limit("paced", rate="5/s"))
def paced():
    note(event="paced")

@app.task
def gather(names):
    note(event="gathered", names=names)
"""


def most_at_once(journal, tenant):
    running, most = set(), 0
    for entry in journal.entries(tenant=tenant):
        (running.add if entry["event"] == "start" else running.discard)(entry["name"])
        most = max(most, len(running))
    return most


@pytest.mark.parametrize("store", ["postgres", "mariadb"], indirect=True)
def test_no_key_has_more_than_its_limit_and_no_period_more_than_its_rate(store):
    with new_broker("redis") as broker, Project(SOURCE, store, broker, {"chains_lost_after": 4}) as project:
        chains, call, journal = project.module.chains, project.module.call, project.journal
        backlog = chains.batch([project.module.paced.s()] * 16)
        for beat in [project.beat(), project.beat()]:
            beat.wait_ready()
        wait_until(lambda: {firing.state for firing in chains.running(include_queued=True)} == {"sent"})
        workers = {worker.pid: worker for worker in [project.worker(concurrency=3) for _ in range(3)]}
        assert backlog.wait(TIMEOUT).succeeded == 16
        starts = sorted(entry["time"] for entry in journal.entries(event="paced"))
        assert min(later - start for start, later in zip(starts, starts[6:], strict=False)) > 1

        for worker in workers.values():
            worker.wait_ready()
        holders = [chains.enqueue(call.s(tenant, "holder", TIMEOUT)) for tenant in ("killed", "frozen")]
        killed, frozen = (journal.wait_for(tenant=tenant, name="holder")[0] for tenant in ("killed", "frozen"))
        tenants = ["killed", "frozen", "third"]
        batch = chains.batch(call.s(tenant, n) for n in range(40) for tenant in tenants)
        for n in range(40, 60):
            call.delay("third", n)
        psutil.Process(killed["pid"]).kill()
        journal.note(event="end", tenant="killed", name="holder")
        wait_until(lambda: batch.progress().pending == 0 and len(journal.entries(event="end", tenant="third")) == 60)
        assert max(most_at_once(journal, tenant) for tenant in tenants) == 2

        wait_until(lambda: [(each.key, each.running) for each in chains.limits()] == [("api:frozen", 1)])
        workers[frozen["node"]].freeze()
        assert [holder.wait(TIMEOUT).outcome for holder in holders] == ["lost", "lost"]
        journal.note(event="end", tenant="frozen", name="holder")
        after = chains.batch(call.s("frozen", n, 0.1) for n in range(100, 130))
        journal.wait_for(event="start", tenant="frozen", name=103)
        workers[frozen["node"]].thaw()
        workers[frozen["node"]].wait_for_log("does not count")  # and so it gave nothing back
        assert (after.wait(TIMEOUT).succeeded, most_at_once(journal, "frozen"), chains.limits()) == (30, 2, [])


@contextmanager
def behind_a_relay(source):
    with (
        new_store("postgres") as store,
        new_broker("redis") as broker,
        new_result_backend() as backend,
        Relay(store.url) as relay,
        Project(source, store, broker, backend) as project,
    ):
        project.worker(concurrency=4, env={"CHAINS_STORE_URL": relay.url}).wait_ready()
        yield project, relay


def test_plain_calls_keep_to_a_limit_with_no_scheduler_no_chains_and_through_an_outage():
    with behind_a_relay(SOURCE.replace("chains = Chains(app)", "")) as (project, relay):
        call, journal = project.module.call, project.journal
        chord([call.s("a", n) for n in range(8)])(project.module.gather.s())
        assert journal.wait_for(event="gathered")[0]["names"] == [*range(8)]
        relay.verify_request = lambda *_: False
        relay.cut()
        for n in range(8, 16):
            call.delay("a", n)
        wait_until(lambda: project.processes[0].logs().count("received") >= 9 + 8 + 6 + 8)  # each has come round again
        assert len(journal.entries(event="start")) == 8
        del relay.verify_request
        journal.wait_for(16, event="end")
        assert (most_at_once(journal, "a"), len(journal.entries(event="start"))) == (2, 16)


def test_a_worker_refuses_to_start_with_a_key_that_names_no_argument():
    source = SOURCE.replace("{tenant}", "{tennant}")
    with new_store("sqlite") as store, new_broker("filesystem") as broker, Project(source, store, broker) as project:
        worker = project.worker()
        assert worker.wait() == 1 and "`tennant`, which is no argument" in worker.logs()


@pytest.mark.parametrize("has_backend", [False, True])
def test_chunks_and_starmap_keep_to_the_tasks_limit(has_backend):
    with (
        new_store("postgres") as store,
        new_broker("redis") as broker,
        new_result_backend() as backend,
        Project(SOURCE, store, broker, backend if has_backend else {}) as project,
    ):
        call, names = project.module.call, [str(n) for n in range(12)]
        project.beat()
        project.worker(concurrency=4).wait_ready()
        plain = call.chunks([("plain", name, 0.1) for name in names], 3).delay()
        stored = project.module.chains.enqueue(call.starmap([("stored", name) for name in names]))
        assert stored.wait(TIMEOUT).result == names
        project.journal.wait_for(12, event="end", tenant="plain")
        assert most_at_once(project.journal, "plain") <= 2
        assert len(list(project.module.chains.history(task=call))) >= 12
        if has_backend:
            assert plain.get(TIMEOUT) == [names[n : n + 3] for n in range(0, 12, 3)]
