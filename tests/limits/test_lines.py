"""The line at a key: joining it as a place is freed, and what its length costs."""

import pytest

from beatstore.engine import completions, polling
from beatstore.model import SECOND
from celery_chains import Limit
from tests.engine.test_guards import racing
from tests.support.waiting import wait_until

ONE = Limit("one", concurrent=1)


def as_node(tx, work):
    """The ids of the firings that a node would publish after doing this work."""
    tx.can_send = bool
    work(tx)
    tx.flush()
    return [firing.id for firing in tx.outgoing]


def commit(office, work):
    return office.run(lambda tx: as_node(tx, work))


def poll(tx):
    due = polling.due(tx, "office", SECOND, 500)
    polling.fire_due(tx, due.triggers, bool)
    polling.send_due(tx, due.firings)


@pytest.mark.parametrize("first", ["newcomer", "release"])
def test_a_job_that_arrives_while_the_only_place_is_being_freed_gets_it(warm, monkeypatch, first):
    now = warm.run(lambda tx: tx.now)
    monkeypatch.setattr(warm.database.config, "clock", lambda: now)
    holder = warm.chains.enqueue(warm.work.s(1), limits=ONE)
    assert commit(warm, poll) == [holder.id]
    report = warm.claim(holder.id)
    newcomer = warm.chains.enqueue(warm.work.s(2), limits=ONE)

    def release(tx):
        assert completions.record(tx, report)

    one, other = (poll, release) if first == "newcomer" else (release, poll)
    with racing(warm, warm.database.connect(may_idle=True)) as (tx, rival):
        assert as_node(tx, one) == []
        second = rival(lambda: commit(warm, other))
    sent = second.result()
    if first == "release":  # a poll waits for no key, and looks again soon
        now += SECOND
        sent += commit(warm, poll)
    assert sent == [newcomer.id]


def rows_examined(office, work):
    """What `work` sends, and the database's own count of the rows that it looked at. SQLite counts only steps."""
    steps = []

    def so_far(tx):
        if office.kind == "postgres":
            read = "SUM(pg_stat_get_xact_tuples_returned(oid))"
            return tx.value(f"SELECT {read} FROM pg_class WHERE relname LIKE :ours", ours=f"{office.store.prefix}%")
        if office.kind == "mariadb":
            return sum(int(count) for _, count in tx.rows("SHOW SESSION STATUS LIKE :reads", reads="Handler_read%"))
        return len(steps)

    if office.kind == "sqlite":
        connection = office.database.pool.take()  # the one that the pool gives out next
        connection.pooled.dbapi_connection.set_progress_handler(lambda: steps.append(1), 3)  # fewer than a row takes
        connection.give_back(reusable=True)
    with office.database.connect() as tx:
        before = so_far(tx)
        return as_node(tx, work), so_far(tx) - before


def test_a_long_line_delays_no_other_key_and_costs_neither_a_poll_nor_a_release(office):
    length, spent = 500, []
    holder, *waiting = office.chains.batch([office.work.s()] * 5, limits=ONE).jobs
    assert commit(office, poll) == [holder.id]
    for more in (0, length):
        report = office.claim(holder.id)
        office.chains.batch([office.work.s()] * more, limits=ONE)
        assert commit(office, poll) == []
        # A server clears away the index entries that said "due" a little later.
        wait_until(lambda: rows_examined(office, poll)[1] < length / 5, what="an idle poll to read few rows")
        other = office.chains.enqueue(office.work.s(), limits=Limit(f"other:{more}", concurrent=1))
        holder = waiting.pop(0)
        (polled, by_poll), (released, by_release) = (
            rows_examined(office, work)
            for work in (poll, lambda tx: completions.record(tx, report))  # noqa: B023
        )
        assert (polled, released) == ([other.id], [holder.id])
        spent.append((by_poll, by_release))
        office.end(office.claim(other.id))
    assert office.chains.limits()[0].waiting == length + 2
    assert all(short > 0 and long - short < length / 5 for short, long in zip(*spent, strict=True)), spent
