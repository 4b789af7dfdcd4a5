"""However Celery ends a task, its firing ends once, and the result backend and Flower show a final state."""

import pytest
from celery import chord, uuid

from tests.support.waiting import TIMEOUT, wait_until


@pytest.mark.parametrize(
    ("task", "acts", "outcome", "state", "attempts", "reason"),
    [
        ("act", ["return"], "succeeded", "SUCCESS", 1, ""),
        ("act", ["raise"], "failed", "FAILURE", 1, "ValueError: out of stock"),
        ("act", ["unserializable"], "failed", "FAILURE", 1, "not JSON serializable"),
        ("act", ["ignore"], "cancelled", "REVOKED", 1, "raised Ignore"),
        ("act", ["retry", "return"], "succeeded", "SUCCESS", 2, ""),
        ("act", ["retry"], "failed", "FAILURE", 3, "OSError: flaky"),
        ("act", ["raise_wrapper"], "failed", "FAILURE", 1, "Wrapper: out of stock"),
        ("act", ["retry_quietly", "raise"], "failed", "FAILURE", 2, "out of stock"),
        ("act", ["retry_with_headers", "return"], "succeeded", "SUCCESS", 2, ""),
        ("act", ["reject"], "failed", "FAILURE", 1, "bad order"),
        ("late", ["reject"], "failed", "FAILURE", 1, "bad order"),
        ("act", ["requeue", "return"], "succeeded", "SUCCESS", 2, ""),
        ("late", ["requeue", "return"], "succeeded", "SUCCESS", 2, ""),
        ("stubborn", ["raise", "return"], "succeeded", "SUCCESS", 2, ""),
        ("stubborn", ["raise"], "failed", "FAILURE", 3, "out of stock"),
        ("stubborn", ["cancel"], "cancelled", "REVOKED", 1, "not today"),
        ("act", ["bare_retry"], "failed", "FAILURE", 1, "sent no retry"),
        ("act", ["die"], "lost", "FAILURE", 1, "without a word"),
        ("late", ["die", "return"], "succeeded", "SUCCESS", 2, ""),
        ("requeued", ["die", "return"], "succeeded", "SUCCESS", 2, ""),
        ("requeued", ["die"], "lost", "FAILURE", 4, "recovered 3 times"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else None,
)
def test_ending(shop, task, acts, outcome, state, attempts, reason):
    job = shop.enqueue(*acts, task=task)
    record = shop.ended(job, outcome, state)
    assert reason in (record.reason or "")
    assert record.attempts == attempts
    assert [run["attempt"] for run in shop.runs(job)] == list(range(1, attempts + 1))


def test_a_retry_has_its_new_arguments_and_waits_in_the_store(shop):
    job = shop.enqueue("retry_with_arguments")
    assert shop.ended(job, "succeeded", "SUCCESS").result == "new"
    first, second = shop.runs(job)
    assert (first["retries"], second["retries"]) == (0, 1)
    assert second["time"] - first["time"] >= 0.2
    assert [event["eta"] for event in shop.flower.events if event.get("uuid") == job.id and "eta" in event] == [
        None
    ] * 2


@pytest.mark.parametrize(
    ("act", "result"),
    [
        ("replace_by_task", 3),
        ("replace_by_chain", 7),
        ("replace_by_group", [3, 7]),
        ("replace_by_chord", 10),
        ("replace_by_retrying_chain", "done"),
        ("replace_by_celerys_retrying_chain", 3),
        ("replace_twice", 17),
    ],
)
def test_a_replaced_task_succeeds_with_its_replacement(shop, act, result):
    assert shop.ended(shop.enqueue(act), "succeeded", "SUCCESS").result == result


@pytest.mark.parametrize(
    "act",
    [
        "replace_by_failing_task",
        "replace_by_failing_chain",
        "replace_by_chain_failing_last",
        "replace_by_failing_group",
        "replace_by_failing_chord",
        "replace_twice_and_fail",
    ],
)
def test_a_replaced_task_fails_with_its_replacement(shop, act):
    assert "out of stock" in shop.ended(shop.enqueue(act), "failed", "FAILURE").reason


def test_a_replaced_task_ends_with_a_step_whose_process_dies(shop):
    assert "ended as lost" in shop.ended(shop.enqueue("replace_by_dying_chain"), "failed", "FAILURE").reason
    assert "WorkerLostError" in shop.ended(shop.enqueue("replace_by_celerys_dying_chain"), "lost", "FAILURE").reason


@pytest.mark.parametrize("task", ["act", "late"])
@pytest.mark.parametrize("limit", ["time_limit", "soft_time_limit"])
def test_a_time_limit_runs_the_failure_branch_once(shop, task, limit):
    job = shop.enqueue("hold", task=task, options={limit: 1}, recover=True)
    assert "TimeLimitExceeded" in shop.ended(job, "failed", "FAILURE").reason
    assert len(shop.runs(job)) == 1


def test_a_task_that_catches_its_soft_limit_succeeds(shop):
    job = shop.enqueue("outlast_soft_limit", options={"soft_time_limit": 1})
    assert shop.ended(job, "succeeded", "SUCCESS").result == "tidied up"


@pytest.mark.parametrize(
    ("hook", "options"),
    [("die", {}), ("die", {"ignore_result": True}), ("exit", {}), ("ignore_signals", {"time_limit": 2})],
    ids=["death", "death with no result", "exit", "time limit"],
)
def test_a_task_that_has_returned_succeeds_whatever_becomes_of_its_hooks(shop, hook, options):
    errback = shop.call("return").set(immutable=True, task_id=uuid())
    call = shop.module.act.s("return", extra=f"hook:{hook}").set(link_error=errback, **options)
    with shop.chains.transaction() as tx:
        job = tx.enqueue(call, recover=True)
        job.child = job.then(shop.module.child)
    assert shop.ended(job, "succeeded").result == "done"
    shop.first_worker.wait_for_log(f"[{job.id}] had ended before its process")
    wait_until(lambda: getattr(shop.flower.state.tasks.get(job.id), "result", None) == "'done'")
    shop.ended(shop.enqueue("return"), "succeeded", "SUCCESS")
    last_events = [kind for kind in shop.flower.types(job) if kind in ("task-succeeded", "task-failed")]
    assert (len(shop.runs(job)), shop.runs(errback), last_events) == (1, [], ["task-succeeded"])


@pytest.mark.parametrize(
    ("act", "runs"), [("die_before_the_write", 1), ("die_after_the_write", 1), ("die_before_a_large_write", 2)]
)
def test_a_task_that_dies_as_its_result_is_stored_runs_again_only_if_that_result_is_gone(shop, act, runs):
    job = shop.enqueue(act, "return", recover=True)
    shop.ended(job, "succeeded", "SUCCESS")
    assert (shop.app.AsyncResult(job.id).get(TIMEOUT), len(shop.runs(job))) == ("done", runs)


def test_a_task_that_has_raised_keeps_its_error_and_calls_its_errback_once_although_it_dies_in_a_hook(shop):
    errback = shop.call("return").set(immutable=True, task_id=uuid())
    job = shop.chains.enqueue(shop.module.act.s("raise", extra="hook:die").set(link_error=errback), recover=True)
    assert 'ValueError("out of stock")' in job.wait(TIMEOUT).traceback
    shop.first_worker.wait_for_log(f"[{job.id}] had ended before its process")
    shop.shows(job, "FAILURE")
    assert (str(shop.app.AsyncResult(job.id).result), len(shop.runs(job))) == ("out of stock", 1)
    assert len(shop.journal.wait_for(event="ran", id=errback.id)) == 1


def test_a_result_that_the_backend_cannot_read_is_not_waited_for(shop):
    job = shop.chains.enqueue(shop.call("undecodable") | shop.module.total.s())
    assert (job.wait(TIMEOUT).outcome, "cannot read it" in job.wait(0).reason) == ("failed", True)


def test_a_task_that_raises_the_death_of_another_has_not_died(shop):
    job = shop.enqueue("raise_a_death", recover=True)
    shop.ended(job, "failed", "FAILURE")
    assert [line for line in shop.first_worker.logs().splitlines() if job.id in line and "died" in line] == []


def test_a_plain_run_that_has_returned_has_its_success_followed_although_its_process_dies(shop):
    run = shop.module.linked_late.delay("return", extra="hook:die")
    (child,) = shop.journal.wait_for(event="on_success", parent=run.id)
    shop.first_worker.wait_for_log(f"[{run.id}] had ended before its process")
    assert (child["result"], len(shop.runs(run))) == ("done", 1)


@pytest.mark.parametrize("task", ["linked", "linked_late"])
def test_a_plain_run_that_has_retried_is_neither_failed_nor_requeued_although_its_process_dies(shop, task):
    errback = shop.call("return").set(immutable=True, task_id=uuid())
    run = shop.call("retry_with_no_extra", "return", task=task, link_error=errback).delay(extra="hook:die")
    shop.journal.wait_for(event="on_success", parent=run.id)
    shop.first_worker.wait_for_log(f"[{run.id}] had ended before its process")
    assert ([each["retries"] for each in shop.runs(run)], shop.runs(errback)) == ([0, 1], [])


def test_a_member_of_celerys_own_chord_that_dies_before_the_chord_has_its_result_fails_that_chord(shop):
    members = [shop.call("die_before_the_write", task="linked"), shop.call("return")]
    body = chord(members, shop.module.total.s()).delay()
    wait_until(lambda: shop.stored_state(body) == "FAILURE")


def test_celery_shows_no_failure_while_a_recovered_firing_runs(shop):
    job = shop.enqueue("die", "hold", recover=True)
    shop.journal.wait_for(2, event="ran", id=job.id)
    shop.first_worker.wait_for_log(f"The process of shop.act[{job.id}] died")
    shop.shows(job, "STARTED")
    shop.release(job)
    shop.ended(job, "succeeded", "SUCCESS")
    assert "task-failed" not in shop.flower.types(job)


@pytest.mark.parametrize(("veto", "reason"), [("Closed for stocktaking", "Closed for"), ("raise", "KeyError")])
def test_a_veto(shop, veto, reason):
    job = shop.enqueue("return", payload={"veto": veto})
    assert reason in shop.ended(job, "vetoed", "REVOKED").reason
    assert shop.runs(job) == []


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda shop: shop.app.signature("shop.unheard_of"), "do not know the task shop.unheard_of"),
        (lambda shop: shop.call("return", serializer="pickle"), "cannot read its message"),
    ],
    ids=["unknown task", "refused content"],
)
def test_what_workers_cannot_run_is_parked_and_settles_nothing(shop, call, reason):
    with shop.chains.transaction() as tx:
        job = tx.enqueue(call(shop))
        child = job.then(shop.module.child, on="always")
    wait_until(lambda: shop.chains.get(job).state == "error")
    assert reason in shop.chains.get(job).reason
    assert [record.outcome for record in shop.chains.history(trigger=job)] == ["not_executed"]
    assert shop.chains.get(child).state == "awaiting"
    assert shop.first_worker.logs().count(f"[{job.id}] is not over") == 3
    shop.shows(job, "FAILURE")


def test_a_garbled_message_is_sent_again(shop):
    job, message = shop.intercepted("return")
    message.body = b"{not json"
    shop.send_copy(message)
    (message,) = wait_until(lambda: shop.broker.messages(shop.broker.queue("unserved")))
    shop.send_copy(message)
    assert shop.ended(job, "succeeded", "SUCCESS").attempts == 1


def test_a_task_keeps_its_own_base_hooks_and_request(shop):
    job = shop.enqueue("retry", "return", task="custom")
    shop.ended(job, "succeeded", "SUCCESS")
    for event in ("own_request", "own_before_start", "own_call"):
        assert len(shop.journal.entries(event=event, id=job.id)) == 2
    assert [run["headers"] for run in shop.runs(job)] == [{"tenant": "eu"}] * 2


def test_a_shared_task_is_tracked(shop):
    job = shop.enqueue(task="shared")
    assert shop.ended(job, "succeeded", "SUCCESS").result == job.id


def test_flower_links_a_child_to_its_parent(shop):
    job = shop.enqueue("return")
    shop.ended(job, "succeeded")
    shop.shows(job.child, "SUCCESS")
    seen = shop.flower.state.tasks[job.child.id]
    assert (seen.parent_id, seen.root_id) == (job.id, job.id)


@pytest.mark.parametrize("act", ["exit", "cancel_coroutine", "replace_by_exiting_chain", "replace_by_cancelled_chain"])
def test_a_task_or_step_that_is_torn_down_ends_its_firing(shop, act):
    shop.ended(shop.enqueue(act), "lost")
