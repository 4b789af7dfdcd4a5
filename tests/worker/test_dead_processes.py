"""Deaths of pool processes that Celery notices late, or before it has read what they had accepted."""

from contextlib import contextmanager

import celery
import psutil
import pytest

from tests.support.brokers import new_result_backend
from tests.support.relay import Relay
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, in_nodes, new_shop

DAWDLING = """
@signals.task_failure.connect
def dawdle(task_id, kwargs, **_):
    if kwargs.get("extra") == "dawdle":
        note(event="dawdling", id=task_id)
        wait_until(lambda: is_released(task_id))

if "NO_MARKERS" in os.environ:
    from celery_chains.worker import markers
    markers._MARKERS = 0

from celery_chains.worker.attempt import Attempt

def claim(attempt, usual=Attempt.claim):
    when, _, act = str(attempt.request["kwargs"].get("extra")).partition(":")
    claimed = when == "claimed" and usual(attempt)
    if when in ("claim", "claimed") and len(Journal(os.environ[JOURNAL_VARIABLE]).entries(at_claim=attempt.id)) < 2:
        note(at_claim=attempt.id)
        ACTS[act](attempt.task)
    return claimed or usual(attempt)

def until_told_to_stop(task):
    with contextlib.suppress(SystemExit):
        hold(task)

Attempt.claim, ACTS["until_told_to_stop"] = claim, until_told_to_stop

if "PUT_BACK_ONCE" in os.environ:
    from celery_chains.worker import attempts
    attempts.MOST_PUT_BACK = 1

if "CANNOT_SEND" in os.environ:
    app.send_task = lambda *args, **kwargs: throw(ConnectionError())

if "CELERY_NEVER_LOOKS" in os.environ:
    from celery.concurrency.asynpool import AsynPool
    AsynPool.timers = {}
    AsynPool._event_process_exit = lambda pool, hub, process: pool._untrack_child_process(process, hub)
"""


@pytest.fixture(scope="module")
def shop():
    with new_result_backend() as backend, new_shop(settings=QUICK | backend, source=in_nodes(DAWDLING)) as shop:
        shop.beat()
        yield shop


def wait_until_running(shop, worker, tasks):
    """As its main process counts them. A pool process logs a success before it has returned the result."""
    worker.wait_for_log("succeeded in")
    inspect = shop.app.control.inspect([worker.name], timeout=TIMEOUT)
    wait_until(lambda: len(inspect.active()[worker.name]) == tasks)


@contextmanager
def dying_unnoticed(shop, call, **env):
    """The call has run and killed its process. After the block, Celery's pool gives it to another.

    Until then the main loop is busy with an earlier death.
    """
    queue = shop.broker.queue(f"own{len(shop.processes)}")
    worker = shop.worker(concurrency=2, queues=queue, env=env)

    def run(*acts, **kwargs):
        return shop.journal.wait_for(event="ran", id=shop.module.act.apply_async(acts, kwargs, queue=queue).id)[0]

    other = run("hold", extra="dawdle")
    idle = psutil.Process(run("return")["pid"])
    wait_until_running(shop, worker, 1)
    idle.suspend()
    job = (shop.chains.enqueue if call.task == "shop.act" else celery.Signature.delay)(call.set(queue=queue))
    worker.wait_for_log(f"[{job.id}] received")
    assert shop.app.control.ping([worker.name], timeout=TIMEOUT)  # and so it has been written to the idle process
    psutil.Process(other["pid"]).kill()
    shop.journal.wait_for(event="dawdling", id=other["id"])
    idle.resume()
    wait_until(lambda: idle.status() == psutil.STATUS_ZOMBIE)
    yield job
    shop.journal.note(release=other["id"])
    run("return")  # it comes after the job
    assert worker.stop() == 0


def ending(shop, job):
    [record] = [each for each in shop.chains.history() if each.id == job.id]
    return record.outcome, len(shop.runs(job)), shop.stored_state(job)


def test_a_firing_is_lost_and_celery_hears_of_the_death(shop):
    with dying_unnoticed(shop, shop.call("die", "return")) as job:
        pass
    assert ending(shop, job) == ("lost", 1, "FAILURE")
    assert "before it was known to have begun" in shop.processes[-1].logs()


def test_a_success_stands_although_its_worker_notices_the_death_before_celery(shop):
    with dying_unnoticed(shop, shop.module.act.s("return", extra="hook:die")) as job:
        job.wait(TIMEOUT)
    assert ending(shop, job) == ("succeeded", 1, "SUCCESS")


def test_a_plain_run_that_has_ended_is_not_run_again(shop):
    with dying_unnoticed(shop, shop.module.linked.s("return", extra="die last")) as run:
        pass
    assert ending(shop, run) == ("succeeded", 1, "SUCCESS")


def test_a_plain_run_that_asked_for_a_requeue_gets_it(shop):
    queue = shop.broker.queue("requeued")
    worker = shop.worker(concurrency=1, queues=queue)
    run = shop.module.linked_late.apply_async(["requeue", "hold"], {"extra": "die last"}, queue=queue)
    shop.journal.wait_for(2, event="ran", id=run.id)
    worker.kill()


def test_a_plain_run_that_neither_the_store_nor_its_worker_can_send_again_is_requeued(shop):
    queue = shop.broker.queue("unsendable")
    worker = shop.worker(concurrency=1, queues=queue, env={"CANNOT_SEND": "1"})
    run = shop.module.linked_acked.apply_async(["die", "hold"], {"extra": "x" * 2**20}, queue=queue)
    shop.journal.wait_for(2, event="ran", id=run.id)
    worker.kill()


def test_the_store_refuses_the_second_run_of_processes_that_have_no_markers(shop):
    with dying_unnoticed(shop, shop.call("die", "return"), NO_MARKERS="1") as job:
        pass
    assert ending(shop, job)[:2] == ("lost", 1)


def test_a_death_is_noticed_without_celerys_own_looks_at_its_pool_and_after_a_reconnection(shop):
    queue = shop.broker.queue("unwatched")
    with Relay(shop.broker.url) as relay:
        env = {"CELERY_BROKER_URL": relay.url, "CELERY_NEVER_LOOKS": "1"}
        worker = shop.worker(concurrency=1, queues=queue, env=env)
        assert shop.chains.enqueue(shop.call("die", queue=queue)).wait(TIMEOUT).outcome == "lost"
        relay.cut()
        wait_until(lambda: worker.logs().count("Connected to") == 2)
        assert shop.chains.enqueue(shop.call("die", queue=queue)).wait(TIMEOUT).outcome == "lost"
        worker.kill()


def test_a_firing_whose_process_is_lost_before_it_begins_is_put_back_and_has_not_failed(shop):
    queue = shop.broker.queue("unclaimed")
    worker = shop.worker(concurrency=6, queues=queue)
    options = {"queue": queue, "time_limit": 2, "link_error": shop.module.errback.s()}
    faults = [f"{when}:{act}" for when in ("claim", "claimed") for act in ("die", "exit", "hold")]
    jobs = [shop.chains.enqueue(shop.module.act.s("return", extra=fault).set(**options)) for fault in faults]
    for job in jobs:
        shop.journal.wait_for(2, at_claim=job.id)
        assert shop.stored_state(job) != "FAILURE"
    for job in jobs:
        assert job.wait(TIMEOUT).attempts == 1
        assert (ending(shop, job), shop.errbacks(job)) == (("succeeded", 1, "SUCCESS"), [])
        assert f"[{job.id}] is not over. Its process was lost before it began" in worker.logs()
    worker.kill()


def test_a_firing_that_keeps_losing_its_process_before_it_begins_ends_with_that_reason(shop):
    queue = shop.broker.queue("deadly")
    worker = shop.worker(concurrency=2, queues=queue, env={"PUT_BACK_ONCE": "1"})
    calls = (shop.module.act.s("return", extra=f"{when}:die").set(queue=queue) for when in ("claim", "claimed"))
    for job in [shop.chains.enqueue(call) for call in calls]:
        record = job.wait(TIMEOUT)
        assert (record.outcome, record.started_at, shop.runs(job)) == ("not_executed", None, [])
        assert "Its process was lost before it began" in record.reason
    worker.kill()


def test_it_is_put_back_although_its_worker_notices_before_celery(shop):
    with dying_unnoticed(shop, shop.module.act.s("return", extra="claimed:die")) as job:
        shop.processes[-1].wait_for_log(f"[{job.id}] is not over. Its process was lost before it began")
        shop.journal.note(at_claim=job.id)  # so that it does not die again
    worker = shop.worker(queues=shop.broker.queue(f"own{len(shop.processes) - 1}"))
    assert (job.wait(TIMEOUT).outcome, len(shop.runs(job))) == ("succeeded", 1)
    worker.kill()


def test_a_task_that_begins_between_its_time_limit_and_the_end_of_its_process_is_not_put_back(shop):
    queue = shop.broker.queue("overdue")
    worker = shop.worker(concurrency=1, queues=queue)
    call = shop.module.act.s("ignore_signals", "return", extra="claimed:until_told_to_stop")
    job = shop.chains.enqueue(call.set(queue=queue, time_limit=1))
    assert job.wait(TIMEOUT).outcome in ("lost", "failed")  # the latter if it was killed too soon to begin
    assert len(shop.runs(job)) <= 1
    worker.kill()


def test_a_step_that_only_celery_could_send_again_is_lost_if_its_process_dies_before_the_claim(shop):
    queue = shop.broker.queue("carried")
    worker = shop.worker(concurrency=1, queues=queue)
    first = shop.call("return", immutable=True, task_id=celery.uuid(), queue=queue)
    last = shop.module.act.si("return", extra="claim:die").set(queue=queue)
    job = shop.chains.enqueue(shop.module.act.s("replace_by_extra", extra=first | last).set(queue=queue))
    assert job.wait(TIMEOUT).outcome == "lost"
    worker.kill()


def test_a_request_that_celery_forgets_as_it_reconnects_is_not_lost_while_it_runs_or_after(shop):
    queue = shop.broker.queue("forgotten")
    with Relay(shop.broker.url) as relay:
        worker = shop.worker(concurrency=1, queues=queue, env={"CELERY_BROKER_URL": relay.url})
        shop.chains.enqueue(shop.call("return", queue=queue)).wait(TIMEOUT)
        wait_until_running(shop, worker, 0)
        [process] = worker.children()
        process.suspend()
        job = shop.chains.enqueue(shop.module.act.s("hold", extra="hook:die").set(queue=queue))
        worker.wait_for_log(f"[{job.id}] received")
        assert shop.app.control.ping([worker.name], timeout=TIMEOUT)
        relay.cut()
        wait_until(lambda: worker.logs().count("Connected to") == 2)
        process.resume()
        shop.journal.wait_for(event="ran", id=job.id)
        shop.outlast(worker, 2)
        shop.release(job)
        job.wait(TIMEOUT)
        assert ending(shop, job) == ("succeeded", 1, "SUCCESS")
        worker.kill()


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="It always forks")
def test_spawned_processes_are_no_different():
    with new_result_backend() as backend:
        settings = QUICK | backend | {"worker_pool_start_method": "spawn"}
        with new_shop(settings=settings, source=in_nodes(DAWDLING)) as shop:
            with dying_unnoticed(shop, shop.call("die", "return", task="linked")) as run:
                pass
            assert ending(shop, run) == ("lost", 1, "FAILURE")
            shop.worker()
            run = shop.call("die", task="linked", link_error=shop.module.errback.s()).delay()
            assert (shop.errback_jobs(run), len(shop.errbacks(run))) == (["succeeded"], 1)
