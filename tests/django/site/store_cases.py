"""Run by test_store.py, under Django's own test runner."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock, skipIf

from asgiref.sync import sync_to_async
from celery import group
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connection, connections, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from beatstore.db import versions
from celery_chains import Every, InvalidSettings, Limit, NotFound, Trigger, signals
from celery_chains.testing import Simulation
from tests.django.site import app, chains
from tests.django.site.tasks import work
from tests.support.office import use_every_verb

heard = []
signals.batch_finished.connect(lambda name, **_: heard.append(name), weak=False)
with_threads = skipIf(connection.vendor == "sqlite", "A database in memory has one connection")


def stored():
    return sorted(trigger.args[0] for trigger in chains.triggers())


@contextlib.contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


class Wrapped(TestCase):
    def test_a_test_sees_its_own_jobs_and_no_others(self):
        chains.enqueue(work.s(1)).then(work.s(2))
        chains.using(connection).enqueue(work.s(3))
        self.assertEqual(stored(), [1, 2, 3])

    test_and_so_does_the_next = test_a_test_sees_its_own_jobs_and_no_others

    def test_signals_can_be_captured(self):
        heard.clear()
        with self.captureOnCommitCallbacks(execute=True):
            chains.batch([], name="empty")
            self.assertEqual(heard, [])
        self.assertEqual(heard, ["empty"])

    def test_waiting_for_an_uncommitted_job_raises(self):
        for timeout in (None, 3600):
            with self.assertRaisesRegex(NotFound, "not yet committed"):
                chains.enqueue(work.s(1)).wait(timeout)

    def test_a_simulation_runs_in_the_tests_transaction(self):
        before = chains.enqueue(work.s("before"))
        with Simulation(app, store_url="django") as sim:
            chains.schedule(Trigger("often", work.s("often"), schedule=Every(60), overlap="skip"))
            with rolled_back():
                chains.enqueue(work.s("never"))
            job = chains.enqueue(group(work.s(1), work.s(2)) | work.s(), limits=Limit("one", concurrent=1))
            self.assertEqual(job.wait(10).result, [[[1], [2]]])
            sim.advance(130)
            self.assertEqual(before.wait(0).outcome, "succeeded")
        self.assertEqual(len(list(chains.history(trigger="often", outcome="succeeded"))), 2)
        self.assertEqual(len(list(chains.history(task=work))), 6)

    def test_a_simulation_with_a_store_of_its_own_leaves_djangos_alone(self):
        with Simulation(app):
            self.assertEqual(chains.enqueue(work.s(1)).wait(10).result, [1])
        self.assertEqual(list(chains.history()), [])

    def test_an_eager_job_runs_when_the_commit_is_captured(self):
        with mock.patch.dict(app.conf.changes, task_always_eager=True), self.captureOnCommitCallbacks(execute=True):
            job = chains.enqueue(work.s(1)).then(work.s(2))
            self.assertEqual(stored(), [1, 2])
        self.assertEqual(job.wait(0).result, [2])

    async def test_async_code_goes_through_sync_to_async(self):
        with self.assertRaises(SynchronousOnlyOperation):
            chains.enqueue(work.s(1))
        await sync_to_async(chains.enqueue)(work.s(2))
        self.assertEqual(await sync_to_async(stored)(), [2])


class WithTestData(TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.job = chains.enqueue(work.s(1))

    def test_a_simulation_runs_what_was_stored_just_before_it(self):
        last = chains.enqueue(work.s(2))
        with Simulation(app, store_url="django") as sim:
            sim.advance()
            self.assertEqual(len(list(chains.history())), 2)
            self.assertEqual(self.job.then(work.s(3), delay=60).wait().result, [3])
        self.assertEqual(last.wait(0).result, [2])


class WithNoDatabase(SimpleTestCase):
    def test_djangos_guard_applies(self):
        with self.assertRaisesRegex(AssertionError, "not allowed"):
            chains.enqueue(work.s(1))


class Committing(TransactionTestCase):
    """Each begins with an empty store, since the one before was flushed."""

    databases = "__all__"
    identities = set()  # noqa: RUF012

    def setUp(self):
        heard.clear()
        self.assertEqual((stored(), list(chains.history()), chains.resume_all()), ([], [], False))
        self.identities.add(chains._scope.read(versions.identity))
        self.assertEqual(len(self.identities - {None}), 1)
        self.addCleanup(chains.pause_all)

    def test_all_verbs(self):
        with transaction.atomic():
            left = use_every_verb(chains, work)
            self.assertEqual(heard, [])
        self.assertEqual((stored(), heard), (left, ["three"]))

    def test_rollbacks_and_savepoints(self):
        with rolled_back():
            chains.batch([], name="rolled back").then(work.s(0))
        with transaction.atomic():
            job = chains.enqueue(work.s(1))
            with rolled_back():
                job.then(work.s(2))
                chains.batch([], name="taken back")
            with transaction.atomic():
                job.then(work.s(3))
                chains.batch([], name="released")
        self.assertEqual((stored(), heard), ([1, 3], ["released"]))

    def test_outside_a_block_each_call_commits_and_handles_join_later_blocks(self):
        job = chains.enqueue(work.s(1))
        chains.batch([], name="at once")
        self.assertEqual((stored(), heard), ([1], ["at once"]))
        with rolled_back():
            job.then(work.s(2))
        job.then(work.s(3))
        self.assertEqual(stored(), [1, 3])

    def test_our_block_is_an_atomic_one(self):
        with contextlib.suppress(KeyError), chains.transaction() as tx:
            tx.enqueue(work.s(1))
            raise KeyError
        self.assertEqual(stored(), [])

    def test_another_alias_is_refused_and_its_block_goes_on(self):
        with transaction.atomic("other"), connections["other"].cursor() as cursor:
            with self.assertRaisesRegex(InvalidSettings, "Django's database 'other'"):
                chains.using(connections["other"]).enqueue(work.s(1))
            cursor.execute("SELECT 1")
        self.assertEqual(stored(), [])

    @with_threads
    def test_a_committed_job_can_be_waited_for_inside_a_block(self):
        job = chains.enqueue(work.s(1))
        with transaction.atomic(), self.assertRaises(TimeoutError):
            job.wait(0.01)

    @with_threads
    def test_requests_in_many_threads(self):
        def request(number):
            with contextlib.closing(connections["default"]), transaction.atomic():
                chains.enqueue(work.s(number))
                transaction.set_rollback(number % 2 == 1)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(request, range(40)))
        self.assertEqual(stored(), list(range(0, 40, 2)))

    @with_threads
    def test_threads_that_race_to_replace_a_new_key_all_succeed(self):
        together = threading.Barrier(4, timeout=30)

        def request(_):
            with contextlib.closing(connections["default"]):
                for number in range(10):
                    together.wait()
                    with transaction.atomic():
                        chains.schedule(Trigger(f"key {number}", work.s(number), schedule=Every(60)), replace=True)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(request, range(4)))
        self.assertEqual(stored(), list(range(10)))


class WithSerializedRollback(TransactionTestCase):
    """Django sends no signal after such a test's flush."""

    serialized_rollback = True

    def test_one(self):
        chains.enqueue(work.s(1))
        self.assertEqual(stored(), [1])

    test_another = test_one
