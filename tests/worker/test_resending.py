"""A message that the broker has lost is sent again, and one that may have run elsewhere never is."""

import signal

import pytest

from beatstore.engine import polling
from beatstore.maintenance import nodes, resending, sightings
from beatstore.model import SECOND
from beatstore.model.cluster_rows import NodeRow
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.resender import Resender
from tests.faults import points
from tests.support.relay import Relay
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, SHOP, in_nodes, new_shop


def resends(shop):
    return sum(process.logs().count("is sent again") for process in shop.processes)


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_backlog_is_sent_again_only_on_evidence(kind):
    with new_shop("sqlite", kind) as shop:
        worker = shop.open(concurrency=1)
        unserved, _ = shop.intercepted("return")
        blocker = shop.started("hold")
        backlog = shop.chains.batch([shop.call("return")] * 12)
        shop.wait_sent(*backlog.jobs)
        wait_until(lambda: shop.broker.depth() == 12 - 4)  # the worker has prefetched the rest
        wait_until(lambda: resends(shop))  # a probe, since the queue stands still
        shop.outlast(worker, 1)
        assert (resends(shop), shop.broker.depth()) == (1, 8 + 1)

        # The queue is now empty, which is evidence against all but the prefetched.
        purged = {message.properties["correlation_id"] for message in shop.broker.messages()}
        wait_until(lambda: shop.broker.depth() == 8)
        shop.release(blocker)
        assert backlog.wait(TIMEOUT).succeeded == 12
        assert resends(shop) - 1 == len(purged) == 8
        assert "Dropped" not in worker.logs()
        assert (shop.firing(unserved).sends, shop.broker.depth(shop.broker.queue("unserved"))) == (1, 0)


def test_a_message_that_later_ones_have_overtaken_is_sent_again():
    with new_shop("sqlite", "redis") as shop:
        shop.beat()
        shop.worker("--prefetch-multiplier=1", concurrency=1).wait_ready()
        blockers = [shop.started("hold"), shop.enqueue("hold")]
        shop.wait_sent(blockers[1])
        wait_until(lambda: shop.broker.depth() == 0)
        lost = shop.enqueue("return")
        shop.wait_sent(lost)
        assert len(shop.broker.messages()) == 1
        later = shop.chains.batch([shop.call("hold")] * 4).jobs
        shop.wait_sent(*later)
        shop.release(*blockers)
        wait_until(lambda: shop.firing(lost).resends == 1)
        assert shop.broker.depth() > 1
        shop.release(*later)
        shop.ended(lost, "succeeded")


BUSY = """
@app.task(shared=False)
def keep_busy():
    keep_busy.delay()
    time.sleep(0.02)
"""


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_messages_are_sent_again_although_plain_tasks_never_let_their_queue_empty(kind):
    with new_shop("sqlite", kind, source=SHOP.read_text() + BUSY) as shop:
        shop.beat()
        lost = shop.chains.batch([shop.call("return")] * 30)
        shop.wait_sent(*lost.jobs)
        assert len(shop.broker.messages()) == 30
        for _ in range(20):
            shop.module.keep_busy.delay()
        shop.worker(concurrency=1)
        assert lost.wait(TIMEOUT).succeeded == resends(shop) == 30


def test_a_lost_probe_is_soon_repeated_however_long_its_queue_had_stood_still():
    with new_shop(source=SHOP.read_text() + BUSY) as shop:
        shop.beat()
        lost = shop.enqueue("return")
        shop.wait_sent(lost)
        assert len(shop.broker.messages()) == 1
        stood_still = "INSERT INTO {lanes} (app, queue, priority, reached_at, probed_at, probes, passed) "
        stood_still += "VALUES ('shop', :queue, 0, 0, {now}, 6, 0)"
        shop.read(lambda tx: tx.execute(stood_still, queue=shop.broker.default_queue))
        for _ in range(20):
            shop.module.keep_busy.delay()
        shop.worker(concurrency=1)
        shop.ended(lost, "succeeded")  # which does not wait as long as six doublings would


ROUTED = """
from kombu import Exchange, Queue
from kombu.common import Broadcast

@signals.celeryd_after_setup.connect
@signals.beat_init.connect
def bind(sender, **_):
    name = app.conf.task_default_queue
    news = Exchange(f"{name}.news", "topic", auto_delete=True)
    app.amqp.queues.select_add(Queue(f"{name}.all", news, routing_key="feed.#"))
    if "worker" in sys.argv:
        app.amqp.queues.select_add(Queue(f"{name}.private", news, routing_key="private.*"))
"""


@pytest.mark.parametrize(("key", "queue"), [("feed.world.today", "default.all"), ("private.one", "default.private")])
def test_a_message_that_was_routed_by_a_topic_is_sent_again(key, queue):
    with new_shop("sqlite", "rabbitmq", source=SHOP.read_text() + ROUTED) as shop:
        queues = [shop.broker.queue(name) for name in ("default.all", "default.private")]
        worker = shop.open()
        for each in queues:
            assert shop.app.control.cancel_consumer(each, reply=True, limit=1, timeout=TIMEOUT)
        job = shop.enqueue("return", options={"exchange": f"{shop.broker.default_queue}.news", "routing_key": key})
        shop.wait_sent(job)
        assert shop.firing(job).queue == (queues[0] if key.startswith("feed") else "")
        wait_until(lambda: shop.broker.messages(shop.broker.queue(queue)))
        worker.stop()
        shop.worker()
        assert shop.ended(job, "succeeded").attempts == len(shop.runs(job)) == 1


def test_a_backlog_that_stands_still_is_not_written_to_and_gains_few_copies():
    with new_shop("postgres", "redis") as shop:
        worker = shop.open(concurrency=1)
        shop.started("hold")
        backlog = shop.chains.batch([shop.call("return")] * 300)
        shop.wait_sent(*backlog.jobs)

        def versions():
            return set(shop.read(lambda tx: tx.rows("SELECT id, CAST(xmin AS text) FROM {firings}")))

        before = versions()
        shop.outlast(worker, 4 * QUICK["chains_resend_after"])
        assert len(before - versions()) <= 4 + resends(shop)  # the worker says that it has prefetched four
        assert 1 <= resends(shop) <= 3


ROLLED_BACK = """
import threading
from celery import Celery
from tests.support.journal import note

app = Celery("shop")

@app.task(bind=True, name="shop.act")
def act(self, *_):
    note(event="ran", id=self.request.id)

@app.task(bind=True, name="shop.late", acks_late=True)
def late(self, *_):
    note(event="ran", id=self.request.id)
    threading.Event().wait()
"""


def rolled_back(shop):
    (shop.dir / "before").mkdir()
    (shop.dir / "before/shop.py").write_text(ROLLED_BACK)
    start = "import sys; sys.path.insert(0, 'before'); from configured import app; app.worker_main(sys.argv[1:])"
    old = shop.python("-c", start, "worker", "--pool=threads", "-n", "rolled@back", "-l", "INFO", ready="ready.")
    old.wait_ready()
    return old


def test_what_such_a_worker_takes_just_before_it_goes_is_not_repeated_and_resending_then_resumes():
    with new_shop() as shop:
        worker = shop.open()
        shop.ended(shop.enqueue("return"), "succeeded")
        wait_until(lambda: shop.read(lambda tx: tx.rows("SELECT 1 FROM {lanes}")))
        worker.stop()
        old = rolled_back(shop)
        wait_until(lambda: shop.read(lambda tx: tx.rows("SELECT 1 FROM {sightings}")))  # although no firing waits
        doctor = shop.celery("chains", "doctor", "--json")
        assert (doctor.wait(), "rolled@back" in doctor.logs()) == (1, True)
        last = shop.enqueue("return")
        wait_until(lambda: shop.runs(last))
        old.kill()
        worker = shop.worker()
        assert (last.wait(TIMEOUT).outcome, len(shop.runs(last))) == ("lost", 1)
        last.child.wait(TIMEOUT)  # or its message might be left in the queue

        worker.stop()
        wait_until(lambda: shop.read(lambda tx: tx.value("SELECT gone_at FROM {sightings}")))
        purged = shop.enqueue("return")
        shop.wait_sent(purged)
        assert len(shop.broker.messages()) == 1
        shop.worker()
        shop.ended(purged, "succeeded")


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_firing_that_a_worker_which_does_not_report_has_taken_is_lost_and_never_repeated(kind):
    with new_shop("sqlite", kind) as shop:
        shop.open().stop()
        rolled_back(shop)
        job = shop.enqueue("return", recover=True)
        record = job.wait(TIMEOUT)
        assert (record.outcome, "rolled@back" in record.reason, len(shop.runs(job))) == ("lost", True, 1)
        doctor = shop.celery("chains", "doctor", "--json")
        assert (doctor.wait(), "rolled@back" in doctor.logs()) == (1, True)


def test_what_such_a_worker_has_run_and_not_acknowledged_is_not_repeated_when_the_broker_delivers_it_again():
    with new_shop("sqlite", "rabbitmq") as shop:
        shop.open().stop()
        old = rolled_back(shop)
        wait_until(lambda: shop.read(lambda tx: tx.rows("SELECT 1 FROM {sightings}")))
        job = shop.started("hold", "return", task="late")
        old.kill()
        shop.worker()
        record = job.wait(TIMEOUT)
        assert (record.outcome, len(shop.runs(job))) == ("lost", 1)
        assert "rolled@back" in record.reason


def test_what_such_a_worker_took_from_a_scheduler_that_died_before_its_mark_is_not_repeated():
    with new_shop(source=SHOP.read_text() + "from tests.faults import points\npoints.install()\n") as shop:
        rolled_back(shop)
        points.arm(shop.dir, "before_mark")
        job = shop.enqueue("return")
        shop.beat().wait()
        wait_until(lambda: shop.runs(job))
        shop.beat()
        record = job.wait(TIMEOUT)
        assert (record.outcome, "rolled@back" in record.reason) == ("lost", True)
        assert len(shop.runs(job)) == 1


def backlog_with_a_probe(shop):
    """A job whose message waits in a queue with a copy of it behind, and no node left to look for workers."""
    shop.worker().wait_ready().kill()  # it still counts as serving the queue
    scheduler, job = shop.beat(), shop.enqueue("return")
    wait_until(lambda: shop.broker.depth() == 2)
    scheduler.stop()
    return job


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_such_a_worker_runs_no_copy_that_waited_in_a_backlog(kind):
    with new_shop("sqlite", kind) as shop:
        job = backlog_with_a_probe(shop)
        old = rolled_back(shop)
        old.wait_for_log("Discarding revoked task")
        old.wait_for_log(f"[{job.id}] succeeded")
        assert (len(shop.runs(job)), f"revoked task: shop.act[{job.id}]" in old.logs()) == (1, False)


def test_a_copy_does_not_run_if_such_a_worker_came_after_it_was_sent_and_took_the_first_message():
    with new_shop() as shop:
        job = backlog_with_a_probe(shop)
        first, copy, *_ = shop.broker.messages()
        shop.read(lambda tx: tx.execute("UPDATE {firings} SET overdue_at = overdue_at * 2"))  # so that no node looks
        old = rolled_back(shop)
        shop.send_copy(first)
        wait_until(lambda: shop.runs(job))
        shop.send_copy(copy, queue=(beside := shop.broker.queue("beside")))
        shop.worker(queues=[beside]).wait_for_log("Dropped a copy")
        show = shop.celery("chains", "show", job.id)
        assert (show.wait(), "rolled@back does not report" in " ".join(show.logs().split())) == (0, True)
        old.kill()
        shop.read(lambda tx: tx.execute("UPDATE {firings} SET overdue_at = 1"))
        record = job.wait(TIMEOUT)
        assert (record.outcome, "rolled@back" in record.reason, len(shop.runs(job))) == ("lost", True, 1)


SLOW_LOOK = """
from celery_chains.broker import consumers

def not_reporting(*_):
    note(event="looking")
    wait_until(lambda: is_released("look"), timeout=170)
    return {}

if "SLOW_LOOK" in os.environ:
    consumers.not_reporting = not_reporting
"""


def copy_that_is_being_checked(shop, pool="prefork", **env):
    job = backlog_with_a_probe(shop)
    _, copy, *_ = shop.broker.messages()
    shop.read(lambda tx: tx.execute("UPDATE {firings} SET overdue_at = overdue_at * 2"))  # so that no node looks
    shop.send_copy(copy)
    worker = shop.worker(pool=pool, env={"SLOW_LOOK": "1", **env})
    shop.journal.wait_for(event="looking")
    return job, worker


@pytest.mark.parametrize(
    ("kind", "pool"), [("redis", "prefork"), ("rabbitmq", "solo"), ("redis", "threads"), ("rabbitmq", "gevent")]
)
def test_other_messages_run_while_a_copy_is_being_checked(kind, pool):
    with new_shop("sqlite", kind, source=SHOP.read_text() + SLOW_LOOK) as shop:
        job, _ = copy_that_is_being_checked(shop, pool=pool)
        other = shop.call("return").delay()
        assert (len(wait_until(lambda: shop.runs(other))), shop.runs(job)) == (1, [])
        shop.journal.note(release="look")
        shop.ended(job, "succeeded")


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_worker_that_stops_while_it_checks_a_copy_leaves_it_with_the_broker(kind):
    with new_shop("sqlite", kind, source=SHOP.read_text() + SLOW_LOOK) as shop:
        job, worker = copy_that_is_being_checked(shop)
        worker.stop()
        assert (shop.broker.depth(), shop.runs(job)) == (1, [])
        shop.worker()
        shop.ended(job, "succeeded")


@pytest.mark.parametrize("cold", [False, True], ids=["warm", "cold"])
@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_worker_that_stops_gives_back_no_message_whose_copy_has_run(kind, cold):
    """After a rollback, a worker that does not report would run it again."""
    with new_shop("sqlite", kind, settings={}) as shop:
        worker, other = shop.open(concurrency=1), shop.broker.queue("other")
        (done, message), busy = shop.intercepted("return"), shop.started("hold")
        wanted = shop.enqueue("return")
        shop.send_copy(message)
        for job in (done, wanted):
            worker.wait_for_log(f"[{job.id}] received")
        shop.worker(queues=[other]).wait_ready()
        shop.send_copy(message, other)
        assert done.wait(TIMEOUT).outcome == "succeeded"
        worker.signal(signal.SIGQUIT if cold else signal.SIGTERM)
        worker.wait_for_log("shutdown")
        if not cold:
            worker.wait_for_log(f"Dropped a message of shop.act[{done.id}]")
            shop.release(busy)
        worker.wait()
        left = {message.headers["id"] for message in shop.broker.messages()}
        assert (done.id in left, wanted.id in left) == (False, True)


COUNTED_HOLDS = """
from celery_chains.compat import workers

def handle_anew(consumer, message, usual=workers.handle_anew):
    note(event="held")
    usual(consumer, message)

workers.handle_anew = handle_anew
"""


def test_of_many_copies_a_worker_holds_only_those_that_wait_for_a_look():
    settings = QUICK | {"worker_prefetch_multiplier": 1}
    with new_shop("sqlite", "redis", settings, in_nodes(COUNTED_HOLDS)) as shop:
        shop.beat()
        batch = shop.chains.batch([shop.call("return")] * 30)
        shop.wait_sent(*batch.jobs)
        assert len(shop.broker.messages()) == 30
        shop.worker(pool="solo")
        wait_until(lambda: batch.progress().succeeded == 30)
        assert 0 < len(shop.journal.entries(event="held")) < 10


def test_a_copy_whose_connection_breaks_while_it_is_checked_is_taken_only_from_the_next():
    with new_shop("sqlite", "rabbitmq", source=SHOP.read_text() + SLOW_LOOK) as shop, Relay(shop.broker.url) as relay:
        job, worker = copy_that_is_being_checked(shop, CELERY_BROKER_URL=relay.url)
        relay.cut()
        other = shop.call("return").delay()
        wait_until(lambda: shop.runs(other))
        shop.journal.note(release="look")
        shop.ended(job, "succeeded")
        assert (worker.logs().count(f"[{job.id}] received"), "Couldn't ack" in worker.logs()) == (1, False)


def test_a_copy_that_cannot_be_checked_is_put_back_and_is_still_a_copy():
    with new_shop() as shop:
        job = backlog_with_a_probe(shop)
        _, copy, *_ = shop.broker.messages()
        shop.read(lambda tx: tx.execute("ALTER TABLE {sightings} RENAME TO hidden"))
        shop.send_copy(copy)
        shop.worker()
        wait_until(lambda: "could not check a copy" in (shop.firing(job).reason or ""))
        assert (shop.runs(job), shop.firing(job).copy_of is None) == ([], False)
        shop.read(lambda tx: tx.execute("ALTER TABLE hidden RENAME TO {sightings}"))
        shop.ended(job, "succeeded")


def test_nothing_is_sent_again_to_a_queue_whose_reporting_worker_has_gone():
    with new_shop() as shop:
        shop.open().stop()
        job = shop.enqueue("return")
        shop.wait_sent(job)
        assert len(shop.broker.messages()) == 1
        shop.outlast(shop.scheduler, 3 * QUICK["chains_resend_after"])
        assert shop.broker.depth() == 0
        shop.worker()
        shop.ended(job, "succeeded")


def test_a_look_for_such_workers_counts_only_if_it_began_after_the_message_was_missed():
    with new_shop() as shop:
        queue, only_it = shop.broker.default_queue, {"destination": ["rolled@back"], "reply": True, "timeout": TIMEOUT}
        rolled_back(shop)
        shop.app.control.cancel_consumer(queue, **only_it)
        shop.worker().wait_ready().kill()  # it still counts as serving the queue
        dispatcher, job = Dispatcher(shop.chains._runtime), shop.enqueue("return")
        resender = Resender(dispatcher, watches=False)
        resender.grace = 0

        def miss_it():
            shop.read(lambda tx: tx.execute("UPDATE {firings} SET overdue_at = 1"))
            list(resender.resend()), list(resender.resend())

        dispatcher.run(lambda tx: polling.fire_due(tx, [job.id], bool))
        (first,) = shop.broker.messages()
        miss_it()
        shop.send_copy(first)
        shop.app.control.add_consumer(queue, **only_it)
        wait_until(lambda: shop.runs(job))
        miss_it()
        assert (job.wait(0).outcome, len(shop.runs(job))) == ("lost", 1)


@pytest.mark.parametrize(
    ("store", "ours"), [("sqlite", False), ("sqlite", True), ("postgres", True), ("mariadb", True)]
)
def test_the_next_round_notices_that_such_a_worker_has_left_a_queue_that_firings_go_to(store, ours):
    with new_shop(store, settings={"chains_resend_after": 3600}) as shop:
        queue, dispatcher = shop.broker.default_queue, Dispatcher(shop.chains._runtime)
        resender = Resender(dispatcher, watches=True)
        list(resender.resend())
        dispatcher.run(lambda tx: resending.note_received(tx, "shop", queue if ours else "another", 0, 1))
        dispatcher.run(lambda tx: sightings.note(tx, "shop", {queue: "rolled@back"}))
        list(resender.resend())
        sighting = dispatcher.read(lambda tx: sightings.on_queue(tx, "shop", queue))
        assert sighting.may_have_taken(dispatcher.read(lambda tx: tx.now) + 1) != ours


def test_a_look_that_no_live_worker_answers_does_not_show_at_once_that_such_a_worker_has_left():
    """As after a restart of the broker. It may come back, run firings and leave before the next look."""
    with new_shop(settings={"chains_lost_after": 2}) as shop:
        queue, dispatcher = shop.broker.default_queue, Dispatcher(shop.chains._runtime)
        resender, reconnecting = Resender(dispatcher, watches=True), NodeRow("id", "worker", "w", "shop", 600 * SECOND)
        reconnecting.queues = f'["{queue}"]'
        dispatcher.run(lambda tx: nodes.register(tx, reconnecting))
        dispatcher.run(lambda tx: resending.note_received(tx, "shop", queue, 0, 1))
        dispatcher.run(lambda tx: sightings.note(tx, "shop", {queue: "rolled@back"}))

        def has_left():
            list(resender.resend())
            return dispatcher.read(lambda tx: sightings.on_queue(tx, "shop", queue)).gone_at

        assert not has_left()
        wait_until(has_left)  # since workers may have no remote control
