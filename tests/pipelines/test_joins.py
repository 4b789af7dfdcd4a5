"""Continuations of several parents."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import group

from beatstore.engine import completions, joins
from celery_chains import InvalidTrigger, Key, On, Trigger, continues_after, current


def test_a_join_waits_for_all_and_gets_results_and_payloads_in_the_order_given(shop, tasks):
    def look(task, results):
        return results, current().payload, [(each.task, each.outcome) for each in current().parents]

    echo, look = tasks.echo, shop.task("look", look)
    _, chains = shop.start()
    early = chains.enqueue(echo.s(1), payload={"a": 1, "b": 1})
    early.wait()
    chains.schedule(Trigger("tick", shop.ok, schedule=30))
    late = chains.enqueue(echo.s(2), delay=20, payload={"b": 2, "c": 2})
    parents = [late, chains.batch([echo.s(3)]), early, "tick", chains.enqueue(group(echo.s(4))), early]
    join = chains.enqueue(look, after=parents, pass_result=True, payload={"c": 3})
    assert chains.get(join).after == [*parents[:3], Key("tick"), *parents[4:]]
    results, payload, seen = join.wait().result
    assert (results, payload) == ([[2], [[3]], [1], "ok", [[4]], [1]], {"a": 1, "b": 1, "c": 3})
    assert seen == [[task, "succeeded"] for task in ("echo", None, "echo", "ok", None, "echo")]
    assert (shop.starts("look"), join.wait().run_id) == ([30], late.id)
    assert chains.enqueue(echo, after=[early, late], pass_result=True).wait().result == [[[1], [2]]]


ORDER = ["failed", "lost", "cancelled", "vetoed", "discarded", "succeeded"]


@pytest.mark.parametrize("first", range(len(ORDER)))
def test_together_parents_have_the_first_outcome_that_applies(shop, first):
    dies = shop.task("dies")
    sim, chains = shop.start()
    chains.veto(lambda context: context.args == ("veto",))
    sim.lose_next(dies)
    make = {
        "failed": lambda: chains.enqueue(shop.bad),
        "lost": lambda: chains.enqueue(dies),
        "cancelled": lambda: [job := chains.enqueue(shop.ok), job.cancel()][0],
        "vetoed": lambda: chains.enqueue(shop.ok.s("veto")),
        "discarded": lambda: chains.enqueue(shop.ok).then(shop.ok, on=On.FAILURE),
        "succeeded": lambda: chains.enqueue(shop.ok),
    }
    parents = [make[outcome]() for outcome in reversed(ORDER[first:])]
    conditions = [On.FAILURE, On.FAILURE, On.CANCELLATION, On.VETO, On.DISCARD, On.SUCCESS]
    joined = {on: chains.enqueue(shop.ok, after=parents, on=on) for on in conditions}
    assert [on for on, join in joined.items() if join.wait().outcome == "succeeded"] == [conditions[first]]


def test_a_retry_takes_its_place_among_the_parents_of_a_join(shop, tasks):
    _, chains = shop.start()
    tasks.broken |= {"a", "b"}
    a, b, held = *(chains.enqueue(tasks.flaky.s(name)) for name in "ab"), chains.enqueue(shop.ok, hold=True)
    discarded, waiting = (chains.enqueue(tasks.echo, after=each, pass_result=True) for each in ([a, b], [a, held]))
    below = discarded.then(shop.ok)
    assert below.wait().outcome == "discarded"
    tasks.broken.clear()
    chains.retry(a).wait()
    assert below.wait().outcome == "discarded"
    chains.retry(b)
    held.start()
    assert [join.wait().result for join in (discarded, waiting)] == [[[["a"], ["b"]]], [[["a"], "ok"]]]
    assert (below.wait().outcome, chains.get_run(a).wait().outcome) == ("succeeded", "succeeded")


def test_a_join_keeps_its_run_open_and_its_parents_from_being_pruned(shop, tasks):
    sim, chains = shop.start()
    first, wide, held = chains.enqueue(shop.ok), chains.enqueue(group(shop.ok.s())), chains.enqueue(shop.ok, hold=True)
    join = chains.enqueue(tasks.echo, after=[first, wide, held], pass_result=True)
    sim.advance(100 * 86_400)
    assert (chains.get_run(join).id, chains.get_run(first).outcome) == (first.id, None)
    held.start()
    assert (join.wait().result, chains.get_run(first).outcome) == ([["ok", ["ok"], "ok"]], "succeeded")
    for _ in range(2):
        sim.advance(31 * 86_400)
    assert [
        shop.sql(f"SELECT COUNT(*) FROM {{{table}}}")[0][0] for table in ("history", "joins", "runs", "batches")
    ] == [0] * 4


def test_a_join_below_a_parked_step_of_another_run_keeps_nothing_open(shop):
    _, chains = shop.start()
    first = chains.enqueue(shop.ok)
    chains.enqueue(shop.ok, after=[first, chains.enqueue("unknown")])
    assert chains.get_run(first).wait(3600).outcome == "succeeded"


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_bad_joins_are_refused(shop):
    _, chains = shop.start()
    job = chains.enqueue(shop.ok)
    for parents in ([], [job] * (joins.MAX_PARENTS + 1)):
        with pytest.raises(InvalidTrigger, match="1 to 2,000 parents"):
            chains.enqueue(shop.ok, after=parents)
    with pytest.raises(InvalidTrigger, match="cycle"):
        chains.schedule(Trigger("a", shop.ok, after=[job, "b"]), Trigger("b", shop.ok, after=[job, "a"]))
    with pytest.raises(InvalidTrigger, match=r"group\(a.s\(\), b.s\(\)\) \| child"):
        continues_after([shop.ok, shop.bad])


def test_parents_that_end_at_the_same_instant_run_each_join_once_and_end_each_run_once(warm):
    """The two parents of each join, and then the two last steps of each run, are ended by two threads in step."""

    def end_in_pairs(pairs):
        reports = [[warm.claim(job.id) for job in pair] for pair in pairs]
        barrier = threading.Barrier(2, timeout=30)

        def end(side):
            for pair in reports:
                barrier.wait()
                events.extend(warm.database.run(lambda tx, report=pair[side]: completions.record(tx, report))[1].events)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(end, (0, 1)))

    events, count = [], int(os.environ.get("CHAINS_TEST_JOINS", 300))
    with warm.chains.transaction() as tx:
        parents = [(tx.enqueue(warm.work), tx.enqueue(warm.work)) for _ in range(count)]
        lasts = [(tx.enqueue(warm.work, after=list(pair)), pair[0].then(warm.work)) for pair in parents]
    warm.fire(*(job.id for pair in parents for job in pair))
    end_in_pairs(parents)
    assert sorted(row.id for kind, row in events if kind == "fired") == sorted(job.id for pair in lasts for job in pair)
    end_in_pairs(lasts)
    assert sorted(row.id for kind, row in events if kind == "run_finished") == sorted(
        job.id for pair in parents for job in pair
    )
