"""Celery's errbacks follow a firing's outcome, and not the deaths on its way there."""

import celery
import pytest

from tests.support.waiting import TIMEOUT, wait_until


def start(shop, task, *acts, then="return", **kwargs):
    """Linked tasks are plain runs, and the others jobs that may be recovered."""
    call = shop.call(*acts, task=task, link_error=shop.module.errback.s(then=then)).clone(kwargs=kwargs)
    return call.delay() if task.startswith("linked") else shop.chains.enqueue(call, recover=True)


def ending(shop, run):
    [record] = wait_until(lambda: [each for each in shop.chains.history() if each.id == run.id])
    return record.outcome, len(shop.runs(run))


def errors(shop, run, deaths):
    """What the errback was told, once Celery has dealt with that many deaths."""
    said = f"[{run.id}] died", f"[{run.id}] had ended before its process"
    wait_until(lambda: sum(map(shop.first_worker.logs().count, said)) == deaths)
    assert shop.app.control.ping([shop.first_worker.name], timeout=TIMEOUT)
    return [entry["error"] for entry in shop.journal.entries(event="errback", id=run.id)]


@pytest.mark.parametrize("death", ["die", "exit"])
def test_only_the_death_that_ends_a_firing_is_a_failure(shop, death):
    tasks = ("act", "requeued", "linked_acked", "linked_late")
    doomed, mended = ([start(shop, task, *acts) for task in tasks] for acts in ([death], [death, "return"]))
    assert [(ending(shop, run), len(errors(shop, run, 4))) for run in doomed] == [(("lost", 4), 1)] * 4
    assert [(ending(shop, run), errors(shop, run, 1)) for run in mended] == [(("succeeded", 2), [])] * 4
    for run in doomed + mended:
        shop.shows(run, "FAILURE" if run in doomed else "SUCCESS")
    assert [len(shop.runs(run)) for run in doomed + mended] == [4] * 4 + [2] * 4


@pytest.mark.parametrize("task", ["act", "linked_late"])
def test_a_failure_stands_if_its_process_dies_in_an_errback_and_they_are_called_anew(shop, task):
    run = start(shop, task, "raise", then="die")
    assert (ending(shop, run), errors(shop, run, 1)) == (("failed", 1), ["ValueError", "WorkerLostError"])
    assert isinstance(shop.app.AsyncResult(run.id).get(TIMEOUT, propagate=False), ValueError)


def test_a_rejection_has_its_errback_called_although_its_process_dies(shop):
    run = start(shop, "act", "reject", extra="die last")
    assert (ending(shop, run), len(errors(shop, run, 1))) == (("failed", 1), 1)


def test_a_plain_run_that_is_too_large_for_the_store_gets_its_requeue_from_celery(shop):
    run = start(shop, "linked_late", "die", "return", extra="x" * 2**20)
    assert (ending(shop, run), errors(shop, run, 0)) == (("succeeded", 2), [])


def test_a_step_of_celerys_own_canvas_ends_its_firing_only_with_its_last_death(shop):
    def replaced(*acts):
        step = shop.call(*acts, task="linked_acked", task_id=celery.uuid(), immutable=True)
        return shop.chains.enqueue(shop.module.act.s("replace_by_extra", extra=step | shop.module.add.si(1, 2)))

    jobs = replaced("die", "return"), replaced("die")
    assert [job.wait(TIMEOUT).outcome for job in jobs] == ["succeeded", "lost"]
