"""Races that a lock, a fence or a second look prevents. Each test forces the one order that would do damage."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from beatstore.engine import adoption, claims, completions, notices, outbox, ownership, polling
from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.maintenance import nodes, recovery
from beatstore.model import SECOND, Outcome, new_id
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.rows import FiringRow
from celery_chains import InvalidTrigger, Trigger
from tests.support.waiting import wait_until

MINUTE = 60 * SECOND
_WAITS_FOR_A_LOCK = {
    "postgres": "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE :tables",
    "mariadb": "SELECT 1 FROM information_schema.processlist "
    "WHERE id <> CONNECTION_ID() AND time_ms > 200 AND info LIKE :tables",
}


@contextlib.contextmanager
def racing(office, first):
    """Yields what `first` opens, and a function that starts a rival and returns once it waits for a lock or is done."""

    def is_waiting():
        query = _WAITS_FOR_A_LOCK.get(office.kind)  # on SQLite it can only wait for the whole database
        return not query or office.database.read(lambda tx: tx.rows(query, tables=f"%{office.store.prefix}%"))

    def rival(work):
        future = threads.submit(work)
        wait_until(lambda: future.done() or is_waiting())
        return future

    with ThreadPoolExecutor(1) as threads, first as opened:
        yield opened, rival


@pytest.fixture
def job(office):
    """A job that has fired, and waits in the outbox."""
    job = office.chains.enqueue(office.work)
    office.fire(job.id)
    return job


def firing_of(office, job):
    return office.run(lambda tx: tx.get(FiringRow, job.id))


def take(office, job):
    """What a node that has seen the firing due would go on to publish."""

    def work(tx):
        tx.can_send = bool
        polling.send_due(tx, [job.id])

    return office.database.run(work)[1].outgoing


def mark_sent(office, firing):
    office.run(lambda tx: outbox.mark_sent(tx, [outbox.Receipt(firing, "celery", 0, None)], MINUTE))


def test_a_claim_that_is_repeated_after_its_connection_broke_still_holds(office, job):
    by, tries = claims.Claimant(new_id(), "worker", False), []
    cut = {"postgres": "SELECT pg_terminate_backend(pg_backend_pid())", "mariadb": "KILL CONNECTION_ID()"}

    def claim(tx):
        tries.append(claims.claim(tx, job.id, 1, by._replace(again=bool(tries))))
        if len(tries) == 1 and office.kind in cut:  # the claim is committed, and its worker never learns of it
            tx.rows(cut[office.kind])
        return tries[-1]

    if office.kind == "sqlite":
        office.database.read(claim)
    assert office.database.read(claim).id == job.id
    assert len(tries) == 2
    for other in (by, by._replace(token=new_id(), again=True)):
        assert office.run(lambda tx, other=other: claims.claim(tx, job.id, 1, other)) is None


def test_a_plain_run_is_adopted_again_only_by_the_process_that_has_tried_before(office):
    by = claims.Claimant(new_id(), "worker", False)
    run = adoption.PlainRun("task", None, None, 0, False, None, None)
    tries = (by, by._replace(again=True), by)
    adopted = [office.run(lambda tx, by=by: adoption.adopt(tx, "id", run, by)) for by in tries]
    assert [each and each.id for each in adopted] == ["id", "id", False]


@pytest.fixture
def deliver(office):
    """Has a worker adopt a plain run with `acks_late`."""

    def deliver(retries=0, redelivered=True, id="id", **more):
        run = adoption.PlainRun("task", None, "{}", retries, redelivered, None, None, **more)
        return office.run(lambda tx: adoption.adopt(tx, id, run, claims.Claimant(new_id(), "worker", True)))

    return deliver


def test_a_plain_run_that_both_the_store_and_the_broker_bring_back_runs_again_once(office, deliver):
    first = deliver(redelivered=False)
    office.end(Report(ReportKind.DIED, "id", first.token, 1, Ending(Outcome.LOST, "It died.")), "lost")
    assert office.run(lambda tx: claims.claim(tx, "id", 2, claims.Claimant(new_id(), "worker", True)))
    assert deliver() is deliver(recoveries=1, is_sent_again=True) is False
    token = office.run(lambda tx: tx.value("SELECT token FROM {firings}"))
    office.end(Report(ReportKind.ENDED, "id", token, 2, Ending(Outcome.SUCCEEDED)))
    assert deliver() is False


@pytest.mark.parametrize(("id", "runs"), [("order-7", True), (str(uuid.UUID(int=7, version=4)), False)])
def test_a_redelivery_under_a_finished_id_runs_only_if_a_second_call_may_have_that_id(office, deliver, id, runs):
    first = deliver(retries=1, redelivered=False, id=id)
    office.end(Report(ReportKind.ENDED, id, first.token, 2, Ending(Outcome.SUCCEEDED)))
    assert bool(deliver(id=id)) is runs


@pytest.mark.parametrize("before", ["succeeded", "lost", "cancelled"])
def test_a_death_under_a_finished_id_counts_only_if_it_is_another_runs(office, deliver, before):
    first = deliver(redelivered=False)
    office.end(Report(ReportKind.ENDED, "id", first.token, 1, Ending(Outcome(before))), before)
    run = adoption.PlainRun("task", None, "{}", 0, False, None, None)
    for token, queued in ((first.token, []), (new_id(), [2])):
        death = Report(ReportKind.DIED, "id", token, 0, Ending(Outcome.LOST, "It died."), plain=run)
        office.run(lambda tx, death=death: completions.record(tx, death))
        assert [firing.attempt for firing in office.chains.running(include_queued=True)] == queued


def test_a_late_report_of_an_attempt_that_the_broker_has_delivered_again_does_not_count(office, deliver):
    first, second = deliver(redelivered=False), deliver()
    office.end(Report(ReportKind.ENDED, "id", second.token, 2, Ending(Outcome.SUCCEEDED)))
    run = adoption.PlainRun("task", None, "{}", 0, False, None, None)
    death = Report(ReportKind.DIED, "id", first.token, 1, Ending(Outcome.LOST, "It died."), plain=run)
    assert not office.run(lambda tx: completions.record(tx, death))


def test_the_brokers_copy_of_a_plain_run_that_was_cancelled_does_not_run(office, deliver):
    first = deliver(redelivered=False)
    office.end(Report(ReportKind.ENDED, "id", first.token, 1, Ending(Outcome.CANCELLED)), "cancelled")
    assert deliver() is False


def test_a_late_report_of_an_attempt_that_the_store_has_recovered_does_not_count(office, deliver):
    first, run = deliver(redelivered=False), adoption.PlainRun("task", None, "{}", 0, False, None, None)
    death = Report(ReportKind.DIED, "id", first.token, 1, Ending(Outcome.LOST, "It died."), plain=run)
    office.end(death, "lost")
    by = claims.Claimant(new_id(), "worker", True)
    office.run(lambda tx: claims.claim(tx, "id", 2, by))
    office.end(Report(ReportKind.ENDED, "id", by.token, 2, Ending(Outcome.SUCCEEDED)))
    assert not office.run(lambda tx: completions.record(tx, death))


@pytest.mark.parametrize(("id", "runs"), [("order-7", 2), (str(uuid.UUID(int=7, version=4)), 1)])
def test_the_ending_of_a_run_that_began_in_an_outage_counts_once_however_often_it_is_reported(office, id, runs):
    run = adoption.PlainRun("task", None, None, 0, False, None, None)
    for token in [new_id(), new_id()] * 2:
        ended = Report(ReportKind.ENDED, id, token, 0, Ending(Outcome.SUCCEEDED), plain=run)
        office.run(lambda tx, ended=ended: completions.record(tx, ended))
    assert len(list(office.chains.history())) == runs


def test_the_death_of_a_retry_counts_although_the_store_has_yet_to_hear_of_that_retry(office, deliver):
    deliver(redelivered=False)
    retry = adoption.PlainRun("task", None, None, 1, False, None, None)
    office.end(Report(ReportKind.DIED, "id", new_id(), 0, Ending(Outcome.LOST, "It died."), plain=retry), "lost")
    assert [(record.outcome, record.attempts) for record in office.chains.history()] == [("lost", 2)]


def test_the_death_of_a_run_counts_although_beat_has_yet_to_record_that_it_sent_it_untracked(office):
    office.run(lambda tx: tx.add(FiringRow("id", "task", tx.now, tracked=False)))
    run = adoption.PlainRun("task", None, None, 0, False, None, None)
    office.end(Report(ReportKind.DIED, "id", new_id(), 0, Ending(Outcome.LOST, "It died."), plain=run), "lost")
    assert [record.outcome for record in office.chains.history()] == ["lost"]


def test_a_plain_run_that_only_the_broker_could_bring_back_is_lost_once_its_worker_has_acknowledged_it(office):
    run, by = adoption.PlainRun("task", None, None, 0, False, None, None), claims.Claimant(new_id(), "worker", True)
    office.run(lambda tx: adoption.adopt(tx, "id", run, by))
    office.end(Report(ReportKind.DIED, "id", by.token, 0, Ending(Outcome.LOST, "It died."), plain=run), "lost")
    assert [record.outcome for record in office.chains.history()] == ["lost"]


def test_a_redelivery_that_ran_in_an_outage_ends_the_run_that_the_store_still_has(office, deliver):
    deliver(redelivered=False)
    again = adoption.PlainRun("task", None, "{}", 0, True, None, None)
    office.end(Report(ReportKind.ENDED, "id", new_id(), 0, Ending(Outcome.SUCCEEDED), plain=again))
    assert [(record.outcome, record.attempts) for record in office.chains.history()] == [("succeeded", 2)]


def test_a_plain_run_that_the_broker_keeps_delivering_is_recovered_as_often_as_any_other(office, deliver):
    *_, last = runs = [deliver(redelivered=False), deliver(), deliver(), deliver()]
    assert ([each.attempt for each in runs], deliver()) == ([1, 2, 3, 4], False)
    office.end(Report(ReportKind.DIED, "id", last.token, 4, Ending(Outcome.LOST, "It died.")), "lost")
    assert [record.outcome for record in office.chains.history()] == ["lost"]
    assert (deliver(), deliver(retries=4).attempt) == (False, 5)  # a retry that the last one had sent is still owed


@pytest.mark.parametrize("kind", [ReportKind.REFUSED, ReportKind.NOT_STARTED])
def test_a_message_that_two_workers_turn_away_is_sent_again_once(office, job, kind):
    [sent] = take(office, job)
    mark_sent(office, sent)

    def turn_away():
        report = Report(kind, job.id, new_id(), 1, Ending(Outcome.NOT_EXECUTED, "unknown"), sends=sent.sends)
        return office.run(lambda tx: completions.record(tx, report))

    assert [turn_away() for _ in range(completions.MAX_REFUSALS + 1)] == [True, False, False, False]
    assert (firing_of(office, job).sends, list(office.chains.history())) == (sent.sends + 1, [])


def test_a_refusal_of_an_earlier_attempt_counts_for_nothing(office, job):
    report = office.claim(job.id)
    report.kind, report.delay = ReportKind.RETRY, MINUTE
    office.end(report, "cancelled")
    waiting = firing_of(office, job)
    stale = Report(ReportKind.REFUSED, job.id, new_id(), 1, Ending(Outcome.NOT_EXECUTED), sends=waiting.sends)
    assert not office.run(lambda tx: completions.record(tx, stale))
    assert firing_of(office, job).send_at == waiting.send_at


def test_a_late_mark_leaves_a_running_firing_and_its_retry_alone(office, job):
    [sent] = take(office, job)
    report = office.claim(job.id)
    mark_sent(office, sent)
    assert firing_of(office, job).state == "running"

    report.kind, report.delay = ReportKind.RETRY, MINUTE
    office.end(report, "cancelled")
    mark_sent(office, sent)
    retry = firing_of(office, job)
    assert (retry.state, retry.attempt, retry.send_at is not None) == ("pending", 2, True)


def test_of_two_nodes_that_saw_a_firing_due_only_the_first_sends_it(office, job):
    assert [len(take(office, job)) for _node in range(2)] == [1, 0]


def test_a_heartbeat_that_lands_while_its_node_is_being_declared_dead_saves_it(office, job):
    slow, witness = (NodeRow(id, "worker", id, "office", MINUTE) for id in ("worker", "witness"))
    office.run(lambda tx: [nodes.register(tx, node) for node in (slow, witness)])
    office.claim(job.id)
    office.run(lambda tx: tx.execute("UPDATE {nodes} SET unbroken_since = 0"))
    office.run(lambda tx: tx.execute("UPDATE {nodes} SET seen_at = 0 WHERE id = 'worker'"))
    assert office.run(lambda tx: recovery.dead_nodes(tx, MINUTE)) == ["worker"]

    with racing(office, office.database.connect(may_idle=True)) as (tx, rival):
        assert nodes.heartbeat(tx, slow)
        marked = rival(lambda: office.run(lambda own: recovery.mark_dead(own, "worker", MINUTE, [job.id])))
    marked.result()
    assert [firing.id for firing in office.chains.running()] == [job.id]
    assert office.run(lambda tx: nodes.heartbeat(tx, slow))


def test_a_witness_that_overlooks_longer_outages_declares_nobody_dead_before_its_own_limit(office):
    quick, patient = (
        NodeRow("quick", "worker", "q", "office", MINUTE),
        NodeRow("patient", "worker", "p", "office", 9 * MINUTE),
    )
    office.run(lambda tx: [nodes.register(tx, node) for node in (quick, patient)])
    office.run(lambda tx: tx.execute("UPDATE {nodes} SET unbroken_since = 0, seen_at = :at", at=tx.now - 2 * MINUTE))
    assert office.run(lambda tx: recovery.dead_nodes(tx, MINUTE)) == []
    office.run(lambda tx: tx.execute("UPDATE {nodes} SET seen_at = :at WHERE id = 'quick'", at=tx.now - 10 * MINUTE))
    assert office.run(lambda tx: recovery.dead_nodes(tx, MINUTE)) == ["quick"]


def test_an_app_keeps_its_jobs_without_a_scheduler_that_started_at_the_same_moment_as_its_worker(office, job):
    beat, worker = (NodeRow(kind, kind, kind, "shop", MINUTE) for kind in ("scheduler", "worker"))
    with racing(office, office.database.connect(may_idle=True)) as (tx, rival):
        nodes.register(tx, worker)
        registered = rival(lambda: office.run(lambda own: nodes.register(own, beat)))
    registered.result()
    office.run(lambda tx: nodes.leave(tx, beat.id))
    assert not office.run(lambda tx: ownership.is_ours(tx, FiringRow("id", "task", 0, sender="shop"), "office"))


def test_two_writers_cannot_each_add_half_of_a_cycle_of_links(office):
    with racing(office, office.chains.transaction()) as (tx, rival):
        tx.add_link("first", "second")
        other_half = rival(lambda: office.chains.add_link("second", "first"))
    with pytest.raises(InvalidTrigger, match="cycle"):
        other_half.result()


def test_a_trigger_that_is_stored_while_its_group_is_being_resumed_is_not_left_paused(office):
    office.chains.pause_group("reports")
    with racing(office, office.chains.transaction()) as (tx, rival):
        tx.schedule(Trigger("daily", office.work, group="reports", schedule=86_400))
        resumed = rival(lambda: office.chains.resume_group("reports"))
    assert resumed.result()
    assert [trigger.state for trigger in office.chains.triggers()] == ["normal"]


def test_two_nodes_do_not_take_one_notice(office):
    office.chains.enqueue(office.work, hold=True).cancel()

    def take_notices(tx):
        return notices.take(tx, office.chains._runtime.name, False, 10, MINUTE)

    with racing(office, office.database.connect()) as (tx, rival):
        first = take_notices(tx)
        second = rival(lambda: office.run(take_notices))
    assert (len(first), second.result()) == (1, [])
