"""A worker whose temporary folder, tasks or queues change under it."""

import shutil

import pytest

from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, SHOP, new_shop


def test_attempts_outlast_an_emptied_temporary_folder():
    with new_shop() as shop:
        (temporary := shop.dir / "tmp").mkdir()

        def empty():
            for folder in temporary.iterdir():
                shutil.rmtree(folder, ignore_errors=True)

        worker = shop.open(concurrency=2, env={"TMPDIR": str(temporary)})
        shop.chains.batch([shop.call("return")] * 6).wait(TIMEOUT)
        during = shop.started("hold", recover=True)
        empty()
        after = shop.started("hold", recover=True)
        shop.outlast(worker, 3)
        shop.release(during, after)
        for job in (during, after):
            assert shop.ended(job, "succeeded").attempts == len(shop.runs(job)) == 1
        empty()
        shop.ended(shop.enqueue("die"), "lost")
        for _ in range(3):  # so one is the first task of its process
            empty()
            job = shop.chains.enqueue(shop.module.act.s("return", extra="hook:die"), recover=True)
            assert (job.wait(TIMEOUT).outcome, len(shop.runs(job))) == ("succeeded", 1)


LATE = """
@signals.celeryd_after_setup.connect
def register(**_):
    performer("after_setup")
"""


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_task_that_is_registered_after_setup_has_the_gate(pool):
    with new_shop(source=SHOP.read_text() + LATE) as shop:
        shop.open(pool=pool)
        job = shop.chains.enqueue(shop.app.signature("shop.after_setup", ["return"]))
        assert job.wait(TIMEOUT).attempts == len(shop.runs(job)) == 1


def test_a_task_that_a_pool_restart_brings_has_the_gate():
    with new_shop(settings=QUICK | {"worker_pool_restarts": True}) as shop:
        (shop.dir / "plugin.py").write_text("import shop\nshop.performer('plugged_in')\n")
        worker = shop.open(concurrency=1)
        [before] = worker.children()
        assert shop.app.control.pool_restart(modules=["plugin"], reply=True, limit=1, timeout=TIMEOUT)
        shop.ended(shop.enqueue("return"), "succeeded")
        wait_until(lambda: (now := worker.children()) and before not in now)
        job = shop.chains.enqueue(shop.app.signature("shop.plugged_in", ["return"]))
        assert job.wait(TIMEOUT).attempts == len(shop.runs(job)) == 1


STRATEGIES = """
from celery.worker.strategy import default

def by_itself(task, *_, **__):
    def handle(message, body, ack, *_):
        task.run(*message.decode()[0])
        ack(app.log.get_default_logger(), ())
    return handle

@app.task(shared=False, Strategy=staticmethod(by_itself))
def bypassing():
    note(event="bypassed")

@app.task(shared=False, Strategy=staticmethod(default))
def wrapping():
    return "done"
"""


def test_a_firing_that_a_tasks_own_strategy_runs_past_the_gate_is_lost_and_never_repeated():
    with new_shop(source=SHOP.read_text() + STRATEGIES) as shop:
        shop.open()
        bypassing, wrapping = (shop.chains.enqueue(f"shop.{name}", recover=True) for name in ("bypassing", "wrapping"))
        assert wrapping.wait(TIMEOUT).outcome == "succeeded"
        assert "Strategy" in shop.ended(bypassing, "lost").reason
        assert len(shop.journal.entries(event="bypassed")) == 1


def test_a_worker_does_not_take_up_a_queue_that_it_has_only_sent_to():
    with new_shop() as shop:
        worker, gpu = shop.open(), shop.broker.queue("gpu")
        shop.scheduler.stop()  # so that the worker's main process sends it
        job = shop.chains.enqueue(shop.call("return", queue=gpu))
        shop.chains.fire_now(job)
        shop.wait_sent(job)
        shop.outlast(worker, 2)
        assert shop.read(lambda tx: tx.column("SELECT queues FROM {nodes}")) == [f'["{shop.broker.default_queue}"]']
