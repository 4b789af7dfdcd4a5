"""A result that history cannot hold is read from the result backend, and never passes for None."""

import pytest

from celery_chains import NotFound, continues_after, current

SIZE = 2**21


@pytest.fixture
def size(shop):
    return shop.task("size", lambda task, value: len("".join(value)))


def test_every_kind_of_child_gets_it(shop, size):
    large = shop.task("large", lambda task: "x" * SIZE)
    reads = shop.task("reads", lambda task: len(current().parent.result))
    members = shop.task("members", lambda task: sum(len(each.result) for each in current().parent.members()))
    continues_after(large, pass_result=True)(linked := shop.task("linked", lambda task, value: len(value)))
    _, chains = shop.start()
    job, batch = chains.enqueue(large), chains.batch([large.s()])
    children = [job.then(size, pass_result=True), job.then(reads), batch.then(size, pass_result=True)]
    children += [batch.then(members), chains.enqueue(size, after=[job], pass_result=True)]
    assert [child.wait(5).result for child in children] == [SIZE] * 5
    assert (len(job.wait(0).result), job.then(size, pass_result=True).wait(5).result) == (SIZE, SIZE)
    assert [len(run.args[0]) for run in shop.of(linked.name)] == [SIZE] * 2


@pytest.mark.parametrize("value", ["x" * SIZE, object()], ids=["too large", "not JSON"])
def test_one_that_nobody_has_is_an_error_to_whoever_reads_it(shop, cli, value):
    task = shop.task("task", lambda task: value, ignore_result=True)
    reads = shop.task("reads", lambda task: current().parent.result)
    _, chains = shop.start()
    job = chains.enqueue(task)
    assert job.then(reads).wait(5).reason.startswith("NotFound: The result of")
    record = job.wait(0)
    assert (record == job.wait(0), "succeeded" in repr(record)) == (True, True)
    with pytest.raises(NotFound, match="larger than 1 MiB or is not JSON"):
        _ = record.result
    assert "larger than 1 MiB" in " ".join(cli("show", job.id).split())


@pytest.mark.parametrize("kind", ["job", "batch", "join"])
def test_a_reset_does_not_run_a_child_without_it(shop, size, kind):
    large = shop.task("large", lambda task: "x" * SIZE, ignore_result=True)
    sim, chains = shop.start()
    parent = chains.batch([large.s()]) if kind == "batch" else chains.enqueue(large)
    child = chains.enqueue(size, after=[parent] if kind == "join" else parent, pass_result=True)
    sim.advance()
    assert chains.reset(child)
    sim.advance()
    assert (chains.get(child).state, shop.names) == ("error", ["large"])
    shop.app.backend.store_result(shop.runs[0].context.id, "found", "SUCCESS")
    chains.reset(child)
    assert child.wait(5).result == len("found")
