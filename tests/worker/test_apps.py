"""Apps that share a store, and queues that every worker gets."""

import pytest

from celery_chains import Every, InvalidTrigger, Trigger
from tests.support.brokers import new_broker
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, SHOP, Shop, new_shop


def named(name):
    return SHOP.read_text().replace('Celery("shop")', f'Celery("{name}")')


def test_two_apps_with_brokers_of_their_own_do_not_send_each_others_jobs():
    with (
        new_shop("postgres") as shop,
        new_broker("redis") as broker,
        Shop(named("office"), shop.store, broker, QUICK) as office,
    ):
        for app in (shop, office):
            app.open()
            app.scheduler.wait_for_log("fires from")
        assert shop.chains.batch([shop.call("return")] * 5).wait(TIMEOUT).succeeded == 5
        parent = shop.started("hold")
        child = office.chains.enqueue(office.module.add.s(1, 2), after=parent.id)
        shop.release(parent)
        assert child.wait(TIMEOUT).result == 3
        assert f"Task shop.add[{child.id}] received" in office.first_worker.logs()

        shop.scheduler.stop()  # as in a deploy
        jobs = [shop.enqueue("return") for _ in range(10)]
        shop.outlast(office.scheduler, 1)
        doctor = shop.celery("chains", "doctor", "--only=schedulers", "--json")
        assert (doctor.wait(), "for the app shop" in doctor.logs()) == (1, True)
        shop.beat()
        for job in jobs:
            shop.ended(job, "succeeded")
        assert office.journal.entries() == []


def test_what_arrives_through_another_apps_broker_says_nothing_of_a_backlog_in_a_queue_of_the_same_name():
    with (
        new_shop("sqlite", "redis") as shop,
        new_broker("redis") as broker,
        Shop(named("office"), shop.store, broker, QUICK) as office,
    ):
        queue = shop.broker.default_queue
        worker = shop.open(concurrency=1)
        office.open(queues=[queue])
        office.scheduler.wait_for_log("fires from")
        shop.started("hold")
        backlog = shop.chains.batch([shop.call("return")] * 12).jobs
        shop.wait_sent(*backlog)
        office.chains.schedule(Trigger("often", office.call("return", queue=queue), schedule=Every(0.2)))
        office.journal.wait_for(1, event="ran")
        wait_until(lambda: any(shop.firing(job).resends for job in backlog))
        shop.outlast(worker, 1)
        assert sum(shop.firing(job).resends for job in backlog) <= 2  # probes


@pytest.mark.parametrize("worker_too", [False, True])
def test_the_job_of_an_app_that_has_no_scheduler_is_sent_by_another(worker_too):
    with new_shop() as shop, Shop(named("web"), shop.store, shop.broker, QUICK) as web:
        shop.beat()
        (web if worker_too else shop).worker().wait_ready()
        assert web.enqueue("return").child.wait(TIMEOUT).outcome == "succeeded"


def test_a_stopped_apps_job_that_another_has_sent_to_its_own_broker_runs_once_the_app_is_back():
    with new_shop() as shop, new_broker("redis") as broker, Shop(named("office"), shop.store, broker, QUICK) as office:
        office.beat()
        job = shop.enqueue("return")
        shop.wait_sent(job)
        assert (office.broker.depth(), shop.broker.depth()) == (1, 0)
        shop.open()
        shop.ended(job, "succeeded")


def test_a_job_or_a_links_child_for_a_broadcast_queue_runs_on_every_worker():
    with new_shop("sqlite", "rabbitmq") as probe:
        name, default = probe.broker.queue("everyone"), probe.broker.default_queue
        source = f"""{SHOP.read_text()}
from kombu import Exchange, Queue
from kombu.common import Broadcast
everyone = Broadcast("{name}", exchange=Exchange("{name}", "fanout", auto_delete=True))
app.conf.task_queues = [Queue("{default}"), everyone]
"""
        with Shop(source, probe.store, probe.broker, QUICK) as shop:
            shop.beat()
            unheard = shop.chains.enqueue(shop.call("return", queue=name)).wait(TIMEOUT)  # no worker has made it yet
            assert (unheard.outcome, f"no exchange '{name}'" in unheard.reason) == ("not_executed", True)
            for worker in (shop.worker(), shop.worker()):
                worker.wait_ready()
            job = shop.chains.enqueue(shop.call("return", queue=name))
            assert job.wait(TIMEOUT).outcome == "sent"
            shop.journal.wait_for(2, event="ran", id=job.id)

            shop.chains.add_link("shop.add", shop.call("return"), queue=name)
            shop.chains.enqueue(shop.app.signature("shop.add", [1, 2]))
            [child] = wait_until(lambda: [each for each in shop.chains.history() if each.parent_id])
            assert child.outcome == "sent", child.reason
            shop.journal.wait_for(2, event="ran", id=child.id)

            with pytest.raises(InvalidTrigger, match="broadcast"):
                shop.chains.batch([shop.call("return", queue=name)])
            with pytest.raises(InvalidTrigger, match="broadcast"):
                shop.chains.enqueue(shop.call("return", queue=name), recover=True)
