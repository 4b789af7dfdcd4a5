"""What a firing costs on PostgreSQL, in counts."""

from collections import Counter

import pytest

from beatstore.db.pipeline import Pipeline
from celery_chains import Limit

pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)


@pytest.fixture
def costs(monkeypatch):
    """The round trips and commits of the statements that write or lock, which leaves out the polls.

    "with reads" counts every round trip.
    """
    counts, usual = Counter(), Pipeline._round_trip

    def counting(pipeline, statements):
        texts = [sql for sql, _ in (*pipeline._deferred, *statements)]
        counts["with reads"] += 1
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


def test_a_job_and_a_batch_member_cost_two_commits(shop, costs):
    _, chains = shop.start()
    two = {"commits": 2, "round trips": 2}
    assert cost_of_one_more(shop, costs, lambda size: [chains.enqueue(shop.ok) for _ in range(size)]) == two
    assert cost_of_one_more(shop, costs, lambda size: chains.batch([shop.ok] * size).then(shop.ok))["commits"] == 2


@pytest.mark.parametrize("discards", [False, True])
def test_a_hop_costs_two_commits(shop, costs, monkeypatch, discards):
    sim, chains = shop.start()
    monkeypatch.setattr(sim._worker.dispatcher, "mark_sent", lambda: None)  # a real worker does it later, in bulk

    def chain(size):
        job = chains.enqueue(shop.ok)
        for _ in range(size):
            if discards:
                job.then(shop.bad, on="failure")
            job = job.then(shop.ok)

    assert cost_of_one_more(shop, costs, chain) == {"commits": 2, "round trips": 3}


def test_a_tick_costs_the_same_round_trips_however_many_keys_it_has(shop, costs):
    sim, chains = shop.start()
    sim.advance()  # what only a first poll reads
    spent = []
    for size in (5, 500, 500):  # the last find their keys taken
        for n in range(size):
            chains.enqueue(shop.ok, limits=Limit(f"{size}:{n}", concurrent=1), exclusive=f"{len(spent)}:{n}")
        costs.clear()
        sim._poller.step()
        spent.append(costs["with reads"])
    assert len(list(chains.triggers(state="blocked"))) == 500
    assert spent[0] == spent[1] >= spent[2] - 1


def test_a_freed_place_costs_the_same_however_many_wait(shop, costs):
    sim, chains = shop.start()
    limits = [Limit("all", concurrent=1), Limit("tenant", concurrent=1)]
    cost = cost_of_one_more(shop, costs, lambda size: chains.batch([shop.ok] * size, limits=limits))
    assert cost["round trips"] <= 9 and sim.now == shop.runs[-1].at
