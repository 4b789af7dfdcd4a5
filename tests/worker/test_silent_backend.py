"""A result backend that keeps its connections open and never answers. Its own timeouts are longer than any test."""

import textwrap
from contextlib import contextmanager

import pytest
import redis
import sqlalchemy
from celery import VERSION, chain, group, uuid

from tests.support.relay import Relay
from tests.support.servers import Postgres, Redis
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import QUICK, Flower, in_nodes, new_shop, notices

HASTY = """
from celery_chains.broker import backend_calls
backend_calls.TIMEOUT, backend_calls.ASK_EVERY = float(os.environ.get("PATIENCE", 2)), 1

@signals.task_postrun.connect
def linger(task, kwargs, **_):
    if kwargs.get("extra") == "linger":
        hold(task)

from celery.backends.redis import RedisBackend

def store_late(backend, id, value, state, *args, store=RedisBackend._store_result, **options):
    wait_until(lambda: state != os.environ.get("SLOW_STATE") or is_released(state))
    return store(backend, id, value, state, *args, **options)

RedisBackend._store_result = store_late
ACTS["linger"] = lambda task: task.request.retries and wait_until(lambda: is_released("hook"))
"""
SILENT = "The result backend does not answer."


@pytest.fixture(scope="module")
def server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def running(server):
    celery = {"result_backend": server.url, "worker_send_task_events": True, "worker_lost_wait": 0.5}
    with new_shop("postgres", "redis", QUICK | celery, in_nodes(HASTY)) as shop, Flower(shop.app) as shop.flower:
        shop.beat()
        yield shop


@pytest.fixture
def frozen(running, server):
    """A shop with no worker, whose backend is frozen."""
    server.process.freeze()
    yield running
    server.process.thaw()
    for worker in running.processes[1:]:
        worker.kill()


@contextmanager
def frozen_for_now(server):
    server.process.freeze()
    try:
        yield
    finally:
        server.process.thaw()


def results(shop, *jobs):
    return [repr(shop.app.AsyncResult(job.id).get(TIMEOUT, propagate=False)) for job in jobs]


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_jobs_go_on_and_the_backend_gets_what_it_missed(frozen, server, pool):
    shop, enqueue, call = frozen, frozen.chains.enqueue, frozen.call
    worker = shop.worker(pool=pool, concurrency=1)
    callbacks = [call("return", ignore_result=True).set(immutable=True)] * 2
    jobs = [enqueue(call("return", link=callbacks)), enqueue(call("raise", link_error=callbacks))]
    jobs += [enqueue(call(act, "return")) for act in ("retry", "retry_quietly")]
    jobs += [enqueue(chain(call("return"), shop.module.add.si(1, 2)))]
    assert [job.wait(TIMEOUT).outcome for job in jobs] == ["succeeded", "failed"] + ["succeeded"] * 3
    wait_until(lambda: len(shop.journal.entries(event="ran")) >= 11 and worker.logs().count("succeeded in") >= 10)
    has_events = pool != "threads" or VERSION >= (5, 7)  # an older one drops what a thread adds while they are sent
    if has_events:
        wait_until(lambda: [shop.flower.state_of(job) for job in jobs[:3]] == ["SUCCESS", "FAILURE", "SUCCESS"])
    assert worker.logs().count(SILENT) == 1
    server.process.thaw()
    assert results(shop, *jobs) == ["'done'", "ValueError('out of stock')", "'done'", "'done'", "3"]
    worker.wait_for_log("The result backend answers again.")
    wait_until(lambda: notices(shop) == 0)
    shop.ended(last := shop.enqueue("return"), "succeeded", "SUCCESS" if has_events else None)
    assert shop.stored_state(last) == "SUCCESS"


@pytest.mark.parametrize("ending", ["time limit", "death", "termination"])
def test_what_the_main_process_writes_does_not_stop_the_worker(frozen, server, ending):
    shop = frozen
    worker = shop.worker(concurrency=1)
    job = shop.started(
        "die" if ending == "death" else "hold", options={"time_limit": 1} if ending == "time limit" else {}
    )
    if ending == "termination":
        job.cancel(terminate=True)
    wait_until(lambda: shop.flower.state_of(job) in ("FAILURE", "REVOKED"))
    worker.wait_for_log(SILENT)
    assert shop.chains.enqueue(shop.call("return")).wait(TIMEOUT).outcome == "succeeded"
    assert worker.stop() == 0
    server.process.thaw()
    wait_until(lambda: shop.stored_state(job) == ("REVOKED" if ending == "termination" else "FAILURE"))


@pytest.mark.parametrize("canvas", [False, True], ids=["its own state", "that of its canvas"])
def test_the_wait_does_not_take_a_task_that_has_returned_past_its_time_limit(frozen, server, canvas):
    shop, queue = frozen, frozen.broker.queue(f"limited{canvas}")
    worker = shop.worker(concurrency=1, queues=queue, env={"PATIENCE": "100"})
    last = shop.call("return", time_limit=8, queue=queue, ignore_result=canvas)
    job = shop.chains.enqueue(group(last) if canvas else last)
    worker.wait_for_log(SILENT)
    assert (job.wait(TIMEOUT).outcome, worker.stop(), "out of time" in worker.logs()) == ("succeeded", 0, False)


def test_a_time_limit_that_strikes_after_the_outcome_does_not_go_over_the_result(frozen, server):
    shop, queue = frozen, frozen.broker.queue("late")
    server.process.thaw()
    worker = shop.worker(concurrency=1, queues=queue)
    job = shop.chains.enqueue(shop.call("return", time_limit=3, queue=queue).clone(kwargs={"extra": "linger"}))
    assert job.wait(TIMEOUT).outcome == "succeeded"
    shop.app.backend.forget(job.id)  # as if it had missed that, since Redis itself would keep a success
    worker.wait_for_log("had ended before its process")
    wait_until(lambda: shop.flower.state_of(job) == "SUCCESS")
    assert (worker.stop(), shop.stored_state(job)) == (0, "PENDING")


def test_a_thread_that_cannot_be_broken_off_has_its_outcome_recorded_and_the_others_go_on(frozen, server):
    shop, queue = frozen, frozen.broker.queue("threads")
    worker = shop.worker(pool="threads", concurrency=2, queues=queue)
    with shop.chains.transaction() as tx:
        first = tx.enqueue(shop.call("raise_with_object", queue=queue))
        children = [first.then(shop.call("return", queue=queue), on="failure") for _ in range(3)]
    assert "out of stock" in first.wait(TIMEOUT).traceback
    assert [child.wait(TIMEOUT).outcome for child in children] == ["succeeded"] * 3
    server.process.thaw()
    assert ("out of stock" in results(shop, first)[0], results(shop, *children)) == (True, ["'done'"] * 3)
    assert (worker.stop(), worker.logs().count("received"), worker.logs().count("] ended as failed")) == (0, 4, 1)


def test_a_write_that_was_left_to_itself_does_not_stay_over_the_last_state(frozen, server):
    shop, queue = frozen, frozen.broker.queue("overtaken")
    server.process.thaw()
    worker = shop.worker(pool="threads", concurrency=1, queues=queue, env={"SLOW_STATE": "RETRY"})
    job = shop.chains.enqueue(shop.module.act.s("retry", "hold_and_raise", extra="hook:linger").set(queue=queue))
    worker.wait_for_log("The result backend answers again.")
    shop.release(job)
    shop.journal.wait_for(2, event="hook", id=job.id)
    assert shop.stored_state(job) == "FAILURE"
    shop.journal.note(release="RETRY")
    wait_until(lambda: shop.stored_state(job) == "RETRY")
    shop.outlast(worker, 1)
    shop.journal.note(release="hook")
    wait_until(lambda: shop.stored_state(job) == "FAILURE")


def test_doctor_says_so_at_once(frozen):
    doctor = frozen.celery("chains", "doctor", "--only", "results")
    assert (doctor.wait(), "may fill the workers" in doctor.logs()) == (1, True)


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


def test_nodes_start_without_a_sql_backend_and_go_on_while_its_driver_waits_in_c(postgres):
    with (
        Relay(postgres.url.replace("psycopg", "psycopg2")) as relay,
        new_shop("sqlite", "redis", QUICK | {"result_backend": f"db+{relay.url}"}, in_nodes(HASTY)) as shop,
    ):
        postgres.stop()
        worker = shop.open(concurrency=1)
        first = shop.chains.enqueue(shop.call("return"))
        assert first.wait(TIMEOUT).outcome == "succeeded"
        postgres.start()
        wait_until(lambda: notices(shop) == 0 and worker.logs().count(SILENT) == worker.logs().count("answers again"))
        shop.chains.enqueue(shop.call("return")).wait(TIMEOUT)
        relay.go_silent()
        others = [shop.chains.enqueue(shop.call("return")) for _ in range(2)]
        assert [job.wait(TIMEOUT).outcome for job in others] == ["succeeded"] * 2
        worker.kill()
        assert results(shop, first, *others) == ["'done'"] * 3


def test_a_driver_that_blocks_greenlets_does_not_stop_the_worker_whether_it_is_connected_or_not(postgres):
    url = postgres.url.replace("psycopg", "psycopg2")
    with new_shop("sqlite", "redis", QUICK | {"result_backend": f"db+{url}"}, in_nodes(HASTY)) as shop:
        worker, engine = shop.open(pool="gevent"), sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)

        def run_two():
            jobs = [shop.chains.enqueue(shop.call("return")) for _ in range(2)]
            second = jobs[0].then(shop.call("return"))
            assert [job.wait(TIMEOUT).outcome for job in (*jobs, second)] == ["succeeded"] * 3
            return jobs

        assert results(shop, shop.chains.enqueue(shop.call("return"))) == ["'done'"]
        with engine.begin() as connection:
            connection.exec_driver_sql("LOCK celery_taskmeta")
            jobs = run_two()
        wait_until(lambda: worker.logs().count(SILENT) == worker.logs().count("answers again"))
        with frozen_for_now(postgres):
            jobs += run_two()
        assert results(shop, *jobs) == ["'done'"] * 4


def test_an_outcome_is_recorded_and_followed_while_a_driver_holds_up_every_greenlet(postgres):
    backend = {"result_backend": f"db+{postgres.url.replace('psycopg', 'psycopg2')}?connect_timeout=1000"}
    with new_shop("mariadb", "redis", QUICK | backend, in_nodes(HASTY)) as shop:
        worker = shop.open(pool="gevent")
        job = shop.started("hold")
        with frozen_for_now(postgres):
            shop.release(job)
            assert job.wait(TIMEOUT).result == "released"
            shop.wait_sent(job.child)
        assert results(shop, job) == ["'released'"]
        shop.ended(job, "succeeded")
        wait_until(lambda: worker.logs().count(SILENT) == worker.logs().count("answers again"))


DJANGO = """
sys.modules["psycopg"] = None  # so that Django takes psycopg2
import django, sqlalchemy
from django.conf import settings
from django.core.management import call_command
from django.db import connection

url = sqlalchemy.make_url(os.environ["RESULTS"])
login = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **login}},
    INSTALLED_APPS=["django_celery_results"],
)
django.setup()
call_command("migrate", verbosity=0)
ACTS["query"] = lambda task: connection.cursor().execute("SELECT 1") or note(event="queried") or "queried"
ACTS["query_and_hold"] = lambda task: ACTS["query"](task) and hold(task)
ACTS["disconnect_and_hold"] = lambda task: connection.close() or hold(task)
"""


def test_a_write_through_djangos_own_connection_frees_its_slot_whether_it_is_connected_or_not(postgres):
    source = in_nodes(f"{HASTY}\nif 'RESULTS' in os.environ:{textwrap.indent(DJANGO, '    ')}")
    with Relay(postgres.url) as relay, new_shop("sqlite", "redis", QUICK, source) as shop:
        shop.beat()
        worker = shop.worker(
            pool="threads", concurrency=1, env={"RESULTS": relay.url, "CELERY_RESULT_BACKEND": "django-db"}
        )
        first = shop.chains.enqueue(shop.call("query_and_hold"))
        shop.journal.wait_for(event="queried")
        relay.go_silent()
        shop.release(first)
        second = shop.chains.enqueue(shop.call("query"))
        assert [job.wait(TIMEOUT).result for job in (first, second)] == ["released", "queried"]
        wait_until(lambda: notices(shop) == 0 and worker.logs().count(SILENT) == worker.logs().count("answers again"))
        third = shop.chains.enqueue(shop.call("disconnect_and_hold"))
        shop.journal.wait_for(event="ran", id=third.id)
        with frozen_for_now(postgres):
            shop.release(third)
            assert shop.chains.enqueue(shop.call("return")).wait(TIMEOUT).result == "done"


@pytest.mark.parametrize(
    ("act", "outcome", "result"),
    [("hold", "succeeded", "'released'"), ("hold_and_raise", "failed", "ValueError('out of stock')")],
)
def test_a_reply_that_waits_for_the_broker_until_the_time_limit_changes_no_outcome(act, outcome, result):
    celery = {"result_backend": "rpc://", "task_track_started": True}
    with new_shop("sqlite", "redis", QUICK | celery) as shop, Relay(shop.broker.url) as relay:
        worker = shop.worker("--without-heartbeat", concurrency=1, env={"CELERY_BROKER_WRITE_URL": relay.url})
        shop.beat()
        errback = shop.call("return").set(immutable=True, task_id=uuid())
        job = shop.started(act, options={"time_limit": 3, "link_error": errback})
        relay.go_silent()
        shop.release(job)
        shop.outlast(worker, 3)  # and so its time limit
        relay.cut()
        assert results(shop, job) == [result]
        shop.ended(job, outcome)
        worker.wait_for_log("had ended before its process")
        wait_until(lambda: bool(shop.runs(errback)) == (outcome == "failed"))


def test_a_backend_that_is_silent_holds_up_no_other_duty():
    with Redis() as backend, new_shop("sqlite", "redis", QUICK | {"result_backend": backend.url}) as shop:
        with redis.Redis.from_url(backend.url) as client:
            client.client_pause(2000 * TIMEOUT)
        shop.beat()
        for _ in range(2):
            assert shop.chains.enqueue(shop.call("return", expires=1)).wait(TIMEOUT).outcome == "cancelled"
        assert notices(shop) == 2
        backend.kill()


def test_a_step_that_needs_a_result_from_a_silent_backend_holds_up_no_other_job():
    source = in_nodes(f"{HASTY}\nfrom beatstore.db import deadlines\ndeadlines.REPLY_TIMEOUT = 2")
    with Redis() as backend, new_shop("sqlite", "redis", QUICK | {"result_backend": backend.url}, source) as shop:
        worker = shop.open()
        job = shop.chains.enqueue(chain(shop.call("large"), shop.module.add.s("!").set(wait_for="go")))
        wait_until(lambda: list(shop.chains.history(task="shop.act")))
        worker.stop()
        backend.process.freeze()
        shop.chains.emit("go")
        shop.scheduler.wait_for_log("waits for its parent's result. The result backend does not answer.")
        shop.wait_sent(shop.chains.enqueue(shop.call("return"), delay=1))
        backend.process.thaw()
        shop.worker()
        assert shop.app.AsyncResult(job.id).get(TIMEOUT).endswith("é!")


def test_a_node_gives_up_on_connections_that_never_answer_again(server):
    source = in_nodes(f"{HASTY}\nfrom beatstore.db import deadlines\ndeadlines.REPLY_TIMEOUT = 1")
    with (
        Relay(server.url) as relay,
        new_shop("sqlite", "redis", QUICK | {"result_backend": server.url}, source) as shop,
    ):
        beat = shop.beat(env={"CELERY_RESULT_BACKEND": relay.url})
        relay.silences_new = True
        job = shop.chains.enqueue(shop.call("return", expires=1))
        beat.wait_for_log(SILENT)
        before = relay.accepted
        wait_until(lambda: relay.accepted > before)  # so that its question is never answered either
        relay.silences_new = False
        wait_until(lambda: shop.stored_state(job) == "REVOKED")
