import itertools
from collections import Counter

import pytest
import sqlalchemy as sa

from beatstore.db.channel import Channel
from beatstore.db.transaction import Tx
from beatstore.engine import completions
from celery_chains import InvalidTrigger, NotFound, On, current
from celery_chains.client.chains import MAX_BATCH
from tests.support.simulated import at


def counts(batch):
    progress = batch.progress()
    return progress.total, progress.pending, progress.succeeded, progress.failed


def test_members_have_their_own_queues_and_times_and_the_child_gets_their_results(shop):
    echo = shop.task("echo", lambda task, n: [n, task.request.delivery_info["routing_key"], task.request.eta])
    sim, chains = shop.start()
    finished = shop.listen("batch_finished")
    batch = chains.batch([echo.s(0).set(countdown=60), echo.s(1).set(queue="slow"), echo.s(2).set(eta=at(30))])
    batch.then(shop.ok, pass_result=True)
    unwanted = batch.then(shop.bad, on=On.FAILURE)
    sim.advance(45)
    assert (counts(batch), finished) == ((3, 1, 2, 0), [])
    sim.advance(15)
    assert (shop.starts("echo"), shop.starts("ok")) == ([0, 30, 60], [60])
    assert shop.of("ok")[0].args == ([[0, "celery", None], [1, "slow", None], [2, "celery", None]],)
    assert unwanted.wait(0).outcome == "discarded"
    assert [(each["id"], each["outcome"]) for each in finished] == [(batch.id, "succeeded")]
    assert chains.get_batch(batch.id).jobs == batch.jobs


@pytest.mark.parametrize("how", ["failed", "cancelled", "vetoed", "lost", "removed"])
def test_any_member_that_did_not_succeed_fails_the_batch(shop, how):
    odd = shop.task("odd", raises=OSError("no") if how == "failed" else None)
    look = shop.task("look", lambda task, results: [results, [each.outcome for each in current().parent.members()]])
    sim, chains = shop.start()
    batch = chains.batch([odd.s(), shop.ok.s()])
    on_success, on_failure = batch.then(shop.bad), batch.then(look, on=On.FAILURE, pass_result=True)
    {
        "failed": lambda job: None,
        "cancelled": chains.cancel,
        "vetoed": lambda job: chains.veto(lambda context: "no" if context.task == "odd" else None),
        "lost": lambda job: sim.lose_next(odd),
        "removed": chains.remove,
    }[how](batch.jobs[0])
    assert on_failure.wait(60).result == [[None, "ok"], ["cancelled" if how == "removed" else how, "succeeded"]]
    assert (on_success.wait(0).outcome, counts(batch)) == ("discarded", (2, 0, 1, 1))


def test_a_member_that_succeeds_on_a_retry_has_not_failed_and_its_children_are_not_members(shop):
    def flaky(task):
        if not task.request.retries:
            raise task.retry(countdown=10)

    task = shop.task("flaky", flaky)
    sim, chains = shop.start()
    batch = chains.batch([task.s()])
    batch.jobs[0].then(shop.bad, delay=100)
    batch.then(shop.ok)
    sim.advance(200)
    assert (shop.starts("ok"), shop.starts("bad"), counts(batch)) == ([10], [110], (1, 0, 1, 0))


def test_continuations_added_later_by_id(shop):
    sim, chains = shop.start()
    id = chains.batch([shop.bad.s(), shop.ok.s()]).id
    sim.advance(5)
    assert chains.get_batch(id).then(shop.ok).wait(0).outcome == "discarded"
    assert chains.get_batch(id).then(shop.ok.s(), on=On.ALWAYS, pass_result=True).wait(1).outcome == "succeeded"
    assert shop.runs[-1].args == ([None, "ok"],)
    with pytest.raises(NotFound):
        chains.get_batch("a typo")
    for empty in (chains.get_batch("a typo", missing_ok=True), chains.batch([])):
        assert empty.then(shop.ok, pass_result=True).wait(1).outcome == "succeeded"
        assert (shop.runs[-1].args, counts(empty), empty.jobs) == (([],), (0, 0, 0, 0), [])


def test_cancelling_a_batch_stops_what_has_not_finished(shop):
    slow = shop.task("slow", lambda task: current().cancelled)
    sim, chains = shop.start()
    sim.takes(slow, 100)
    batch = chains.batch([shop.ok.s(), slow.s(), shop.bad.s().set(countdown=50)])
    tidy = batch.then(shop.ok, on=On.FAILURE)
    sim.advance(1)
    assert batch.cancel()
    assert tidy.wait(5).outcome == "succeeded"
    assert [record.outcome for record in batch.members()] == ["succeeded", "cancelled", "cancelled"]
    assert not batch.cancel()


def test_a_list_of_results_has_no_limit(shop):
    big = shop.task("big", lambda task: "x" * 600_000)
    look = shop.task("look", lambda task: [len(each.result) for each in current().parent.members()])
    _, chains = shop.start()
    batch = chains.batch([big.s(), big.s()])
    asks, reads = batch.then(shop.ok, pass_result=True), batch.then(look)
    assert reads.wait(5).result == [600_000, 600_000]
    assert (asks.wait(5).outcome, shop.of("ok")[0].args == (["x" * 600_000] * 2,)) == ("succeeded", True)


def test_a_bad_member_or_too_many_store_nothing(warm):
    with pytest.raises(InvalidTrigger, match="Member 1 "):
        warm.chains.batch([warm.work.s(1), warm.work.s(object())])
    with pytest.raises(InvalidTrigger, match=f"{MAX_BATCH:,}"):
        warm.chains.batch(itertools.repeat(warm.work.s(1)))
    assert (warm.committed(), list(warm.chains.batches())) == (([], []), [])


class Counting(Channel):
    """A channel that counts its statements, and the rows that they return or change."""

    def __init__(self, channel):
        self.channel, self.paramstyle, self.cost = channel, channel.paramstyle, Counter()

    def query(self, sql, parameters):
        rows = self.channel.query(sql, parameters)
        self.cost.update(statements=1, rows=len(rows))
        return rows

    def execute(self, sql, parameters):
        changed = self.channel.execute(sql, parameters)
        self.cost.update(statements=1, rows=changed)
        return changed


def rows_examined(office, report):
    """By the database's own count, while it records the report. SQLite counts steps of its machine."""

    def work(tx):
        steps = []
        if office.kind == "sqlite":
            tx.channel.cursor.connection.set_progress_handler(lambda: steps.append(1), 10)
        query = {
            "sqlite": "SELECT 0",
            "postgres": "SELECT SUM(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables",
            "mariadb": "SELECT SUM(variable_value) FROM information_schema.session_status "
            "WHERE variable_name = 'ROWS_READ'",
        }[office.kind]
        before = tx.value(query)
        counted = Tx(Counting(tx.channel), tx.config)
        assert completions.record(counted, report)
        counted.flush()
        return counted.channel.cost, int(tx.value(query) - before) + len(steps)

    return office.run(work)


def test_a_huge_batch_is_stored_in_bulk_and_one_member_ends_as_cheaply_as_in_a_small_one(office):
    chains, member, costs = office.chains, office.work.s(), []
    chains.migrate()
    statements = []
    sa.event.listen(office.engine, "before_cursor_execute", lambda *given: statements.append(given[2][:20]))
    for size in (10, 100_000):
        statements.clear()
        with office.engine.begin() as connection:
            batch = chains.using(connection).batch([member] * size)
        assert 0 < len(statements) <= 15 + size / 500
        batch.then(office.work, pass_result=True)
        office.fire(batch.jobs[size // 2].id)
        costs.append(rows_examined(office, office.claim(batch.jobs[size // 2].id)))
        assert counts(batch) == (size, size - 1, 1, 0)
    assert (
        office.run(lambda tx: tx.value("SELECT COUNT(*) FROM {triggers} WHERE batch_id = :id", id=batch.id)) == 99_999
    )
    (small, examined_in_small), (huge, examined_in_huge) = costs
    assert huge == small
    assert 0 < examined_in_huge <= examined_in_small * 1.5 < 500
