"""Celery's errbacks follow a firing's outcome, and not the deaths on its way there."""

import celery
import pytest

from beatstore.engine import completions
from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.model import Outcome
from celery_chains.broker.header import RECOVERIES, SENT_AGAIN
from celery_chains.worker import deaths
from tests.support.servers import Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import MORTAL, QUICK, impatient_backend, new_shop


def start(shop, task, *acts, then="return", **kwargs):
    """Linked tasks are plain runs, and the others jobs that may be recovered."""
    call = shop.call(*acts, task=task, link_error=shop.module.errback.s(then=then)).clone(kwargs=kwargs)
    return call.delay() if task.startswith("linked") else shop.chains.enqueue(call, recover=True)


def ending(shop, run):
    [record] = wait_until(lambda: [each for each in shop.chains.history() if each.id == run.id])
    return record.outcome, len(shop.runs(run))


def errors(shop, run, times):
    """What the errback was told, once Celery has dealt with that many deaths."""
    said = f"[{run.id}] died", f"[{run.id}] had ended before its process"
    wait_until(lambda: sum(map(shop.first_worker.logs().count, said)) == times)
    assert shop.app.control.ping([shop.first_worker.name], timeout=TIMEOUT)
    return [entry["error"] for entry in shop.errbacks(run)]


@pytest.mark.parametrize("death", ["die", "exit"])
def test_only_the_death_that_ends_a_firing_is_a_failure(shop, death):
    tasks = ("act", "requeued", "linked_acked", "linked_late")
    doomed, mended = ([start(shop, task, *acts) for task in tasks] for acts in ([death], [death, "return"]))
    assert [shop.errback_jobs(run) for run in doomed] == [["succeeded"]] * 4
    assert [(ending(shop, run), len(errors(shop, run, 4))) for run in doomed] == [(("lost", 4), 1)] * 4
    assert [(ending(shop, run), errors(shop, run, 1)) for run in mended] == [(("succeeded", 2), [])] * 4
    for run in doomed + mended:
        shop.shows(run, "FAILURE" if run in doomed else "SUCCESS")
    assert [len(shop.runs(run)) for run in doomed + mended] == [4] * 4 + [2] * 4


def test_the_copy_that_a_worker_sent_in_an_outage_is_dropped_if_the_store_has_recovered_the_run(shop):
    run = start(shop, "linked_late", "die", "return")
    assert ending(shop, run) == ("succeeded", 2)
    shop.call("return", task="linked_late", task_id=run.id, headers={RECOVERIES: 1, SENT_AGAIN: True}).delay()
    shop.first_worker.wait_for_log(f"Dropped a redelivery of shop.linked_late[{run.id}]")
    assert len(shop.runs(run)) == 2


def after_celery(shop, run, events=1):
    """What the errback was told, once Flower has heard that often of a failure."""
    wait_until(lambda: sum(event == "task-failed" for event in shop.flower.types(run)) >= events)
    assert shop.app.control.ping([shop.first_worker.name], timeout=TIMEOUT)
    return [entry["error"] for entry in shop.errbacks(run)]


@pytest.mark.parametrize("task", ["act", "linked", "linked_retried"])
def test_a_death_that_is_not_recovered_has_its_errback_called_once(shop, task):
    call = shop.call("die", task=task, link_error=shop.module.errback.s())
    run = shop.chains.enqueue(call) if task == "act" else call.delay()
    assert shop.errback_jobs(run) == ["succeeded"]
    assert after_celery(shop, run, events=2) == ["WorkerLostError"]  # Celery's event, and ours


@pytest.mark.parametrize("before_celery", [False, True])
@pytest.mark.parametrize(("task", "runs"), [("linked", 1), ("linked_acked", 4), ("linked_late", 4)])
def test_a_run_with_too_many_arguments_for_the_store_is_recovered_as_any_other(shop, task, runs, before_celery):
    run = start(shop, task, "hold_and_die", extra="x" * 2**20)
    shop.journal.wait_for(event="ran", id=run.id)
    if before_celery:  # the worker's own look misses the process
        death = Report(ReportKind.DIED, run.id, shop.firing(run).token, 1, Ending(Outcome.LOST, "It is gone."))
        shop.chains._runtime.database.run(lambda tx: completions.record(tx, death))
    shop.release(run)
    assert (ending(shop, run), shop.errback_jobs(run)) == (("lost", runs), ["succeeded"])
    [record] = (each for each in shop.chains.history(task=f"shop.{task}") if each.id == run.id)
    assert (record.attempts, "recovered 3 times" in record.reason) == (runs, runs > 1)


def test_a_retry_gives_a_run_that_is_too_large_for_the_store_no_more_recoveries(shop):
    run = start(shop, "linked_acked", "die", "die", "retry", "die", extra="x" * 2**20)
    assert (ending(shop, run), shop.runs(run)[-1]["attempt"]) == (("lost", 5), 5)


@pytest.mark.parametrize("acts", [["hold_and_die"], ["hold_and_die", "retry"]], ids=["recovery", "retry after it"])
def test_a_run_that_is_too_large_for_the_store_is_not_taken_for_a_copy_of_a_lost_one_with_its_id(shop, acts):
    queue, id = shop.broker.queue(f"reused{len(acts)}"), f"order-{celery.uuid()}"
    worker = shop.worker(concurrency=1, queues=queue)
    run = shop.call("die", task="linked", task_id=id, queue=queue).delay()
    assert ending(shop, run) == ("lost", 1)
    shop.module.linked_acked.apply_async(["-", *acts, "return"], {"extra": "x" * 2**20}, task_id=id, queue=queue)
    shop.journal.wait_for(2, event="ran", id=id)
    blocker = shop.call("hold", queue=queue).delay()
    shop.release(run)
    wait_until(lambda: shop.firing(run).state == "delegated")
    shop.release(blocker)
    shop.journal.wait_for(2 + len(acts), event="ran", id=id)
    worker.stop()


@pytest.mark.parametrize("task", ["act", "linked"])
def test_a_hard_time_limit_has_its_errback_called_once(shop, task):
    call = shop.call("hold", task=task, link_error=shop.module.errback.s(), time_limit=1)
    run = shop.chains.enqueue(call) if task == "act" else call.delay()
    shop.first_worker.wait_for_log(f"exceeded for shop.{task}[{run.id}]")
    assert after_celery(shop, run) == ["TimeLimitExceeded"]


@pytest.mark.parametrize(("task", "runs", "told"), [("linked", 2, 1), ("linked_acked", 3, 0), ("linked_late", 3, 0)])
def test_the_death_of_a_run_that_reuses_a_finished_id_is_dealt_with_as_any_other(shop, task, runs, told):
    id = f"order-{celery.uuid()}"
    call = shop.call("return", "die", "return", task=task, link_error=shop.module.errback.s(), task_id=id)
    run = call.delay()
    assert ending(shop, run) == ("succeeded", 1)
    call.delay()
    query = "SELECT outcome FROM {history} WHERE id = :id ORDER BY seq"
    outcomes = wait_until(lambda: shop.read(lambda tx: tx.column(query, id=id))[1:])
    if told:
        shop.errback_jobs(run)
    assert (outcomes, len(shop.runs(run)), len(shop.errbacks(run))) == (["lost" if told else "succeeded"], runs, told)


@pytest.mark.parametrize(("task", "runs", "told"), [("linked", 2, ["WorkerLostError"]), ("linked_late", 3, [])])
def test_the_death_of_a_run_whose_id_is_in_use_stays_celerys(shop, task, runs, told):
    id = f"order-{celery.uuid()}"
    call = shop.call("hold", "die", "return", task=task, link_error=shop.module.errback.s(), task_id=id)
    run = call.delay()
    shop.journal.wait_for(event="ran", id=id)
    call.delay()
    wait_until(lambda: shop.stored_state(run) == ("FAILURE" if told else "SUCCESS"))
    assert (after_celery(shop, run, events=len(told)), len(shop.runs(run))) == (told, runs)
    shop.release(run)


def test_no_errback_is_called_for_a_death_after_the_backend_has_the_success(shop):
    job = shop.chains.enqueue(shop.call("die_after_a_large_write", link_error=shop.module.errback.s()))
    assert (shop.errback_jobs(job), shop.errbacks(job)) == (["succeeded"], [])


@pytest.mark.parametrize("task", ["act", "linked_late"])
def test_a_failure_stands_if_its_process_dies_in_an_errback_and_they_are_called_anew(shop, task):
    run = start(shop, task, "raise", then="die")
    assert (ending(shop, run), errors(shop, run, 1)) == (("failed", 1), ["ValueError", "ValueError"])
    assert isinstance(shop.app.AsyncResult(run.id).get(TIMEOUT, propagate=False), ValueError)


def test_a_rejection_has_its_errback_called_although_its_process_dies(shop):
    run = start(shop, "act", "reject", extra="die last")
    assert (ending(shop, run), len(errors(shop, run, 1))) == (("failed", 1), 1)


def test_a_plain_run_that_is_too_large_for_the_store_comes_back_whole(shop):
    callback, large = shop.call("return", immutable=True, task_id=celery.uuid()), "x" * 2**20
    call = shop.module.linked_acked.s("die", "echo", extra=large)
    run = call.apply_async(link=callback, link_error=shop.module.errback.s(), headers={"tenant": "eu"})
    assert (ending(shop, run), errors(shop, run, 1), run.get(TIMEOUT) == large) == (("succeeded", 2), [], True)
    assert [(each["attempt"], each["headers"]) for each in shop.runs(run)] == [(n, {"tenant": "eu"}) for n in (1, 2)]
    shop.journal.wait_for(event="ran", id=callback.id)


def test_a_step_of_celerys_own_canvas_ends_its_firing_only_with_its_last_death(shop):
    def replaced(*acts):
        step = shop.call(*acts, task="linked_acked", task_id=celery.uuid(), immutable=True)
        return shop.chains.enqueue(shop.module.act.s("replace_by_extra", extra=step | shop.module.add.si(1, 2)))

    jobs = replaced("die", "return"), replaced("die")
    assert [job.wait(TIMEOUT).outcome for job in jobs] == ["succeeded", "lost"]


def test_the_job_for_the_errbacks_shows_none_of_the_arguments(shop):
    job = shop.chains.enqueue(shop.call("die", "hunter2", link_error=shop.module.errback.s(), argsrepr="(...)"))
    shop.errback_jobs(job)
    [record] = (each for each in shop.chains.history(task=deaths.TASK) if each.args[0]["id"] == job.id)
    seen = wait_until(lambda: (task := shop.flower.state.tasks.get(record.id)) and task.args and task)
    assert (seen.args, seen.parent_id) == (repr((job.id,)), job.id)


def test_celery_alone_calls_the_errback_of_a_run_that_gained_its_link_while_it_waited():
    with new_shop(settings=QUICK | {"worker_lost_wait": 0.5, "chains_lost_after": 6}) as shop:
        worker, blocker = shop.open(concurrency=1), shop.started("hold", task="late")
        run = shop.call("die", link_error=shop.module.errback.s()).delay()
        worker.wait_for_log(f"[{run.id}] received")
        shop.chains.add_link(shop.module.act, shop.module.child, on="failure")
        shop.outlast(worker, 2)
        shop.release(blocker)
        shop.journal.wait_for(event="child", parent=run.id, outcome="lost")
        wait_until(lambda: shop.errbacks(run) and not list(shop.chains.running(include_queued=True)))
        assert (len(shop.errbacks(run)), list(shop.chains.history(task=deaths.TASK))) == (1, [])


def test_celerys_own_canvases_hear_of_a_dead_worker_once_the_result_backend_is_back():
    with Redis() as backend, new_shop(settings=MORTAL | impatient_backend(backend)) as shop:
        victim, errback = shop.open(concurrency=3), shop.module.errback.s()
        member, step = (shop.call("hold", task="linked", task_id=celery.uuid()) for _ in range(2))
        ends = [celery.chord([member], shop.module.total.s()).delay(), (step | shop.module.add.si(1, 2)).delay()]
        job = shop.started("hold", options={"link_error": errback})
        for run in (member, step):
            shop.journal.wait_for(event="ran", id=run.id)
        victim.kill()
        backend.stop()
        worker = shop.worker()
        wait_until(lambda: shop.errbacks(job) and worker.logs().count("Retry in 5s") >= 2)
        backend.start()
        wait_until(lambda: [shop.stored_state(each) for each in ends] == ["FAILURE"] * 2)
