"""Work and rows that must not grow with what is in the store already."""

import tracemalloc
from datetime import timedelta

import pytest

from beatstore.db.transaction import Tx
from celery_chains import InvalidTrigger, current


def test_every_free_exclusive_name_is_pruned_in_one_round(shop):
    sim, _ = shop.start()
    shop.sql(
        "INSERT INTO {limits} (id, name, taken, has_line) VALUES "
        + ", ".join(f"('{n}', '', 0, FALSE)" for n in range(1200))
    )
    sim.advance()
    assert shop.sql("SELECT COUNT(*) FROM {limits}")[0][0] == 0


def test_adding_or_removing_a_link_reads_no_unrelated_link(shop, monkeypatch):
    _, chains = shop.start()
    for n in range(50):
        chains.add_link(f"parent{n}", f"child{n}")
    read, rows = [], Tx.rows
    monkeypatch.setattr(Tx, "rows", lambda *args, **given: read.extend(found := rows(*args, **given)) or found)
    chains.add_link("top", "parent0")
    assert chains.remove_link("top", "parent0")
    assert len(read) < 10


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("huge", [lambda: ["x" * 10**6] * 300, lambda: {"a": [[0] * 10**4] * 10**4}])
def test_huge_arguments_are_refused_before_they_are_copied(shop, huge):
    (_, chains), value = shop.start(), huge()
    tracemalloc.start()
    try:
        with pytest.raises(InvalidTrigger, match="the limit is 1 MiB"):
            chains.enqueue(shop.ok.s(value))
        assert tracemalloc.get_traced_memory()[1] < 100 * 1024 * 1024
    finally:
        tracemalloc.stop()


LARGE = "x" * 300_000


def stored_characters(shop):
    tables = ("triggers", "firings", "history", "shared")
    return sum(len(str(value)) for table in tables for row in shop.sql(f"SELECT * FROM {{{table}}}") for value in row)


@pytest.mark.parametrize("large", ["result", "arguments", "payload", "batch"])
def test_a_large_value_is_stored_once_however_many_children_need_it(shop, large):
    def look(task, *args):
        parent = current().parent
        seen.append(LARGE in (parent.result, *parent.args, current().payload.get("large")) or args == ([LARGE],))
        assert list(args) == [parent.result]
        current().payload["seen"] = current().id

    seen, give, child = [], shop.task("give", lambda task, *args: None if args else LARGE), shop.task("child", look)
    sim, chains = shop.start()
    parent = {
        "result": lambda: chains.enqueue(give),
        "arguments": lambda: chains.enqueue(give.s(LARGE)),
        "payload": lambda: chains.enqueue(give.s(1), payload={"large": LARGE}),
        "batch": lambda: chains.batch([give]),
    }[large]()
    for n in range(30):
        parent.then(child, pass_result=True, payload={"n": n}, delay=10).then(shop.ok)
        parent.then(shop.bad, on="failure")
    sim.advance()
    assert stored_characters(shop) < 5 * len(LARGE)
    sim.advance(10)
    assert seen == [True] * 30
    assert stored_characters(shop) < 5 * len(LARGE)
    assert sorted(run.context.payload["n"] for run in shop.of("ok")) == list(range(30))


def test_memory_does_not_grow_with_a_large_result_times_its_children(shop, monkeypatch):
    result, sent = "x" * 900_000, []
    give = shop.task("give", lambda task: result)
    sim, chains = shop.start()
    sim.takes(give, 10)
    with chains.transaction() as tx:
        parent = tx.enqueue(give)
        for pass_result in [False, True] * 25:
            parent.then(shop.ok, pass_result=pass_result)
    sim.advance()
    # A real broker keeps the messages in another process.
    monkeypatch.setattr(sim._producer, "publish", lambda body, **_: sent.append(list(body[0]) == [result]))
    tracemalloc.start()
    try:
        sim.advance(10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(sent) == [False] * 25 + [True] * 25
    assert peak < 20 * len(result)


def test_a_shared_value_lasts_while_a_child_waits_and_then_goes(shop):
    give = shop.task("give", lambda task: current().payload.update(large=LARGE) or LARGE)
    sim, chains = shop.start()
    child = chains.enqueue(give).then(shop.ok, pass_result=True, delay=timedelta(days=100))
    for _ in range(3):
        sim.advance(timedelta(days=33))
    assert (chains.get(child).payload, shop.outcomes()) == ({"large": LARGE}, ["succeeded"])
    sim.advance(timedelta(days=1))
    again = chains.retry(child)
    assert again.wait().outcome == "succeeded"
    assert [(run.args, run.context.payload) for run in shop.of("ok")] == [((LARGE,), {"large": LARGE})] * 2
    sim.advance(timedelta(days=31))
    assert stored_characters(shop) == 0


def test_a_child_whose_shared_value_is_gone_is_parked_and_never_run_without_it(shop):
    give = shop.task("give", lambda task: current().payload.update(large=LARGE) or LARGE)
    sim, chains = shop.start()
    parent = chains.enqueue(give)
    children = [parent.then(shop.ok, pass_result=wanted, delay=10) for wanted in (True, False)]
    sim.advance()
    shop.sql("DELETE FROM {shared}")
    sim.advance(10)
    assert [child.wait().reason for child in children] == ["What its parent gave it has been pruned from history."] * 2
    assert (shop.names, len(list(chains.triggers(state="error")))) == (["give"], 2)
