"""The backend for `django.tasks`, with real workers: on this Django, and on Django 6 in CHAINS_TEST_DJANGO6."""

import sys
from collections import defaultdict
from contextlib import contextmanager

import pytest

from tests.django.support import new_site
from tests.support.needs import need
from tests.support.waiting import wait_until


@contextmanager
def site_with_tasks(database, broker, python, **settings):
    tasks = {"default": {"BACKEND": "celery_chains.django.TasksBackend", "QUEUES": []}}
    with new_site(database, broker, TASKS=tasks, **settings) as site:
        site.executable = python
        site.manage("migrate")
        yield site


@pytest.mark.parametrize(("database", "django"), [("sqlite", None), ("postgres", "django6")])
def test_tasks_are_jobs(database, django):
    with site_with_tasks(database, "filesystem", need(django) if django else sys.executable) as site:
        site.beat(), site.worker(queues=[site.broker.default_queue, "slow"])
        cases = site.python("-m", "tests.django.site.task_cases")
        assert (cases.wait(150), "Ran 9 tests" in cases.logs()) == (0, True)
        assert sorted(entry["a"] for entry in site.journal.entries(event="add")) == [0, 1, 5]
        assert site.journal.entries(event="undeclared") == []
        statuses = defaultdict(list)
        for entry in site.journal.entries(event="signal", sender="TasksBackend"):
            statuses[entry["id"]].append(entry["status"])
        told = [sorted(each) for each in statuses.values()]
        assert (told.count(["READY", "RUNNING", "SUCCESSFUL"]), told.count(["FAILED", "READY", "RUNNING"])) == (6, 2)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_backlog_runs_by_priority(broker):
    with site_with_tasks("sqlite", broker, sys.executable, CELERY_TASK_QUEUE_MAX_PRIORITY=10) as site:
        site.beat().wait_for_log("fires from")
        site.shell("""
            from tests.django.site import chains, jobs
            from tests.support.waiting import wait_until
            for count, priority in enumerate((-100, -1, 0, 1), 1):
                jobs.add.using(priority=priority).enqueue(priority)
                wait_until(lambda: [each.state for each in chains.running(include_queued=True)] == ["sent"] * count)
        """)
        site.worker("--prefetch-multiplier=1", pool="solo")
        wait_until(lambda: len(site.journal.entries(event="add")) == 4)
        assert [entry["a"] for entry in site.journal.entries(event="add")] == [1, 0, -1, -100]
