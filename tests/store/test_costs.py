"""What a firing costs on PostgreSQL, in counts, and that the one-statement completion is the same as the long one."""

from collections import Counter

import pytest

from beatstore import completions, shortcut
from beatstore.pipeline import Pipeline
from celery_chains import Every, Trigger, current
from tests.store.conftest import Shop
from tests.support.stores import new_store

pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)


@pytest.fixture
def costs(monkeypatch):
    """The round trips and commits of the statements that write or lock, which leaves out the polls."""
    counts, usual = Counter(), Pipeline._round_trip

    def counting(pipeline, statements):
        texts = [sql for sql, _ in (*pipeline._held, *statements)]
        if any(word in text for text in texts for word in ("UPDATE", "INSERT", "DELETE", "COMMIT")):
            counts["round trips"] += 1
            on_its_own = pipeline._connection.info.transaction_status.name == "IDLE" and "BEGIN" not in texts[0]
            counts["commits"] += on_its_own or texts[-1] == "COMMIT"
        return usual(pipeline, statements)

    monkeypatch.setattr(Pipeline, "_round_trip", counting)
    return counts


def cost_of_one_more(shop, costs, build):
    """Whatever is paid once for a whole batch of firings cancels out."""
    spent = []
    for size in (20, 20, 40):
        build(size)
        costs.clear()
        shop.sim.advance()
        spent.append(costs.copy())
    return {name: (spent[2][name] - spent[1][name]) / 20 for name in ("commits", "round trips")}


def test_a_job_and_a_batch_member_cost_two_statements(shop, costs):
    _, chains = shop.start()
    two = {"commits": 2, "round trips": 2}
    assert cost_of_one_more(shop, costs, lambda size: [chains.enqueue(shop.ok) for _ in range(size)]) == two
    assert cost_of_one_more(shop, costs, lambda size: chains.batch([shop.ok] * size).then(shop.ok)) == two


def test_a_hop_costs_two_commits_and_three_round_trips(shop, costs, monkeypatch):
    sim, chains = shop.start()
    monkeypatch.setattr(sim._worker.dispatcher, "mark_sent", lambda: None)  # a real worker does it later, in bulk

    def chain(size):
        job = chains.enqueue(shop.ok)
        for _ in range(size):
            job = job.then(shop.ok)

    assert cost_of_one_more(shop, costs, chain) == {"commits": 2, "round trips": 3}


def _a_mixed_day(shop):
    changes = shop.task("changes", lambda task, n: current().payload.update(n=n) or {"n": n})
    heard = [shop.listen(name, lambda task, **_: task) for name in ("firing_finished", "trigger_finalized")]
    sim, chains = shop.start()
    sim.takes(changes, 5)
    chains.schedule(Trigger("again", changes.s(0), schedule=Every(10, count=3), overlap="skip"))
    chains.enqueue(changes.s(1), name="job", payload={"own": 1}, recover=True).then(shop.bad, name="child")
    late, removed = chains.enqueue(changes.s(2), name="late"), chains.enqueue(changes.s(3), name="removed")
    batch = chains.batch([changes.s(4), shop.bad, shop.task("odd", lambda task: {"__type__": 1, "__value__": 1})])
    chains.enqueue(changes.s(5), name="linked")
    sim.advance(1)
    late.then(shop.ok, name="added while it ran")
    chains.remove(removed)
    sim.advance(20)
    chains.add_link(changes, shop.ok)
    sim.advance(20)
    columns = (
        "task, outcome, reason, scheduled_at, started_at, finished_at, attempts, batch_index, message, payload, "
        "result, result_error, payload_error, LENGTH(definition), grp, name = id, parent_id IS NULL, root_id IS NULL"
    )
    left = list(chains.triggers()), list(chains.running(include_queued=True))
    return shop.sql(f"SELECT {columns} FROM {{history}} ORDER BY seq"), batch.progress(), heard, left


def test_the_one_statement_completion_does_what_the_long_way_does(shop, monkeypatch):
    served, usual = [], shortcut.complete
    monkeypatch.setattr(shortcut, "complete", lambda *args: served.append(usual(*args)) or served[-1])
    short = _a_mixed_day(shop)
    assert served.count(True) >= 5 and served.count(False) >= 3
    monkeypatch.setattr(shortcut, "may_serve", lambda *_: False)
    with new_store("postgres") as other:
        assert _a_mixed_day(Shop(other, shop._cleanup)) == short


def test_the_one_statement_completion_is_fenced(shop):
    sim, chains = shop.start()
    sim.takes(shop.ok, 10)
    batch = chains.batch([shop.ok, shop.ok])
    sim.advance(1)
    (attempt, _), database = sim._worker.running, chains._runtime.database
    stale = completions.Report(**vars(attempt.held_back[0]) | {"token": "of an earlier attempt"})
    for report, counts in [(stale, False), (attempt.held_back[0], True), (attempt.held_back[0], False)]:
        assert database.read(lambda tx, report=report: shortcut.complete(tx, attempt.firing, report)) is counts
    assert (batch.progress().succeeded, shop.outcomes()) == (1, ["succeeded"])
