"""Run by test_tasks.py, beside a real beat and worker."""

import asyncio
import unittest
from datetime import timedelta

import django
from django.db import transaction
from django.utils import timezone

django.setup()

from celery_chains.compat import django_tasks  # noqa: E402
from tests.django.site import app, chains, jobs  # noqa: E402
from tests.support.waiting import TIMEOUT  # noqa: E402


def finished(result):
    chains.get_job(result.id).wait(TIMEOUT)
    result.refresh()
    return result


class Cases(unittest.TestCase):
    def test_a_task_runs_if_its_transaction_commits(self):
        with transaction.atomic():
            never = jobs.add.enqueue(-1)
            self.assertEqual(jobs.add.get_result(never.id).status, "READY")
            transaction.set_rollback(True)
        for unknown in (never.id, "nonsense", "\0" * 36, chains.enqueue("work").id):
            with self.assertRaises(django_tasks.TaskResultDoesNotExist):
                jobs.add.get_result(unknown)
        with transaction.atomic():
            result = jobs.add.using(priority=7).enqueue(1, b=2)
        found = jobs.add.get_result(finished(result).id)
        self.assertEqual((found.status, found.return_value, found.attempts, found.errors), ("SUCCESSFUL", 3, 1, []))
        self.assertEqual((found.args, found.kwargs, found.task.priority), ([1], {"b": 2}, 7))
        self.assertTrue(found.enqueued_at <= found.started_at <= found.finished_at)

    def test_a_coroutine_on_a_queue_of_its_own(self):
        self.assertEqual(finished(asyncio.run(jobs.nap.aenqueue())).return_value, ["rested"])

    def test_json_that_looks_like_celerys_own_tags_stays_as_it_is(self):
        value = [{"__type__": "datetime", "__value__": "x"}]
        result = finished(jobs.join.enqueue(value, second=value))
        self.assertEqual((result.args, result.return_value), ([value], value * 2))

    def test_the_context(self):
        result = finished(jobs.introspect.enqueue())
        self.assertEqual(result.return_value, [1, result.id, "RUNNING"])

    def test_run_after(self):
        later, soon = (timezone.now() + timedelta(seconds=seconds) for seconds in (3600, 1))
        waiting = jobs.add.using(run_after=later).enqueue(-2)
        self.assertGreaterEqual(finished(jobs.add.using(run_after=soon).enqueue(5)).started_at, soon)
        waiting = jobs.add.get_result(waiting.id)
        self.assertEqual((waiting.status, waiting.attempts, waiting.task.run_after), ("READY", 0, later))

    def test_a_failure_has_its_error_also_after_a_retry(self):
        result = finished(jobs.fail.enqueue())
        self.assertEqual((result.status, result.errors[0].exception_class), ("FAILED", KeyError))
        self.assertIn('raise KeyError("no such order")', result.errors[0].traceback)
        chains.retry(result.id).wait(TIMEOUT)
        self.assertEqual((len(finished(result).errors), result.attempts), (2, 2))

    def test_a_death_and_a_result_that_cannot_be_kept_are_failures(self):
        self.assertEqual(finished(jobs.die.enqueue()).errors[0].exception_class.__name__, "WorkerLostError")
        self.assertIn("1 MiB", finished(jobs.too_much.enqueue()).errors[0].traceback)

    def test_arguments_that_are_not_json_are_refused(self):
        with self.assertRaises(TypeError):
            jobs.add.enqueue(object())

    def test_only_declared_functions_are_run(self):
        about = chains.get_job(finished(jobs.add.enqueue(0)).id).wait().args[3]
        call = app.signature("celery_chains.django.run", [f"{jobs.__name__}.undeclared", [], {}, about])
        self.assertIn("is not declared with @task", chains.enqueue(call).wait(TIMEOUT).reason)


if __name__ == "__main__":
    unittest.main()
