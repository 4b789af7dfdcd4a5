"""A store that answers and is not well: read-only, silent, out of connections, or behind after a failover."""

import psutil
import pytest
from celery import uuid

from celery_chains import Every, Trigger
from tests.support.relay import Relay
from tests.support.servers import Postgres
from tests.support.waiting import TIMEOUT, wait_until
from tests.worker.support import MORTAL, QUICK, SHOP, in_nodes, new_shop

NO_RESENDS = {"chains_lost_after": 15, "chains_resend_after": 3600}
END_SESSIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND "


@pytest.fixture(scope="module")
def server():
    with Postgres() as server:
        yield server


def test_work_resumes_after_a_read_only_spell_with_no_restart(server):
    with new_shop(server) as shop:
        worker, job = shop.open(), shop.started("hold")
        shop.chains.schedule(Trigger("tick", shop.module.add.s(1, 2), schedule=Every(0.5)))
        # As on a standby, sessions that begin now stay read-only for good.
        server.sql("ALTER DATABASE postgres SET default_transaction_read_only = on")
        try:
            server.sql(END_SESSIONS + "backend_type = 'client backend'")
            shop.release(job)
            for node in (shop.scheduler, worker):
                node.wait_for_log("read-only transaction")
            doctor = shop.celery("chains", "doctor", "--only=store", "--json")
            assert (doctor.wait(), "is read-only" in doctor.logs()) == (1, True)
            assert shop.chains.get("tick").state == "normal"
            said = shop.scheduler.logs().count("The store is back")
        finally:
            server.sql("ALTER DATABASE postgres RESET default_transaction_read_only")
        assert said == 0
        assert shop.ended(job, "succeeded").attempts == 1
        shop.ended(shop.enqueue("return"), "succeeded")


def test_work_resumes_after_a_proxy_has_gone_silent_on_its_open_connections(server):
    with Relay(server.url) as relay, new_shop(server, settings={}) as shop:
        shop.env["CHAINS_STORE_URL"] = relay.url
        shop.open(concurrency=1)
        running = shop.started("hold")
        relay.go_silent()
        shop.release(running)
        later = shop.enqueue("return")
        for job in (running, later):
            assert shop.ended(job, "succeeded").attempts == 1


LOSING_THE_REPLY = """
from beatstore.engine import claims

def claim(tx, id, *args, usual=claims.claim, cut=set()):
    claimed = usual(tx, id, *args)
    if id not in cut:
        cut.add(id)
        tx.rows("SELECT pg_terminate_backend(pg_backend_pid())")
    return claimed

claims.claim = claim
"""


def test_a_task_runs_although_its_connection_broke_after_its_claim_was_committed(server):
    with new_shop(server, settings=NO_RESENDS, source=in_nodes(LOSING_THE_REPLY)) as shop:
        shop.open(concurrency=1)
        assert shop.ended(shop.enqueue("return"), "succeeded").attempts == 1


SLOW_TO_CLAIM = """
from celery_chains.worker.attempt import Attempt
from celery_chains.worker.markers import Marker

def once_claimed(usual):
    return lambda *args: wait_until(lambda: list(chains.running())) and usual(*args)

Attempt.claim, Marker.hold = once_claimed(Attempt.claim), once_claimed(Marker.hold)
"""


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_task_runs_although_it_was_so_slow_to_claim_that_its_worker_did_it(pool):
    with new_shop(settings=NO_RESENDS, source=in_nodes(SLOW_TO_CLAIM)) as shop:
        shop.open(concurrency=1, pool=pool)
        job = shop.chains.enqueue(shop.call("return"))
        assert (job.wait(TIMEOUT).outcome, len(shop.runs(job))) == ("succeeded", 1)


def test_a_worker_that_can_get_no_connection_is_not_declared_dead(server):
    server.sql("CREATE ROLE limited LOGIN IN ROLE test")
    with new_shop(server, settings=MORTAL) as shop:
        shop.env["CHAINS_STORE_URL"] = server.url.replace("test@", "limited@")
        shop.open(env={"PGAPPNAME": "starved"})
        job = shop.started("hold", recover=True)
        shop.outlast(shop.scheduler, 1)
        server.sql("ALTER ROLE limited CONNECTION LIMIT 1")
        server.sql(END_SESSIONS + "application_name = 'starved'")
        shop.release(job)
        shop.outlast(shop.scheduler, 2 * MORTAL["chains_lost_after"])
        assert (shop.firing(job).state, shop.firing(job).attempt) == ("running", 1)
        server.sql("ALTER ROLE limited CONNECTION LIMIT -1")
        assert shop.ended(job, "succeeded").attempts == len(shop.runs(job)) == 1


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_tells_a_promoted_standby_what_it_lacks(server, pool):
    with new_shop(server, settings=NO_RESENDS) as shop:
        worker = shop.open(pool=pool, concurrency=3)
        claimed = shop.started("hold")
        queue = shop.broker.queue("later")
        finished, running = (shop.enqueue(act, options={"queue": queue}) for act in ("return", "hold"))
        shop.wait_sent(finished, running)
        for job in (claimed, finished, running):
            shop.chains.cancel(job.child)
        server.copy()

        shop.app.control.add_consumer(queue)
        shop.release(claimed)
        shop.journal.wait_for(event="ran", id=running.id)
        for job in (claimed, finished):
            job.wait(TIMEOUT)
        shop.outlast(worker, 2)  # it now has nothing to say of those two
        server.fail_over()

        assert [job.wait(TIMEOUT).result for job in (claimed, finished)] == ["released", "done"]
        wait_until(lambda: shop.firing(running).state == "running")
        shop.release(running)
        assert running.wait(TIMEOUT).outcome == "succeeded"
        assert [len(shop.runs(job)) for job in (claimed, finished, running)] == [1, 1, 1]


def test_a_claim_that_a_worker_has_made_again_for_a_promoted_standby_has_its_errbacks(server):
    with new_shop(server, settings=NO_RESENDS) as shop:
        shop.open()
        queue = shop.broker.queue("later")
        job = shop.enqueue("hold", options={"queue": queue, "link_error": shop.module.errback.s()})
        shop.wait_sent(job)
        server.copy()
        shop.app.control.add_consumer(queue)
        [run] = shop.journal.wait_for(event="ran", id=job.id)
        server.fail_over()
        wait_until(lambda: shop.firing(job).state == "running")
        psutil.Process(run["pid"]).kill()
        assert (shop.errback_jobs(job), len(shop.errbacks(job))) == (["succeeded"], 1)


def test_a_firing_whose_last_step_of_celerys_own_dies_while_the_store_is_down_is_lost(server):
    with new_shop(server, settings=QUICK | {"worker_lost_wait": 0.5}) as shop:
        worker, first = shop.open(), shop.call("hold", immutable=True, task_id=uuid())
        last = shop.call("die", immutable=True, link_error=shop.module.errback.s())
        job = shop.chains.enqueue(shop.module.act.s("replace_by_extra", extra=first | last))
        wait_until(lambda: (firing := shop.firing(job)) and firing.state == "delegated")
        server.stop()
        try:
            shop.release(first)
            worker.wait_for_log("Task handler raised error: WorkerLostError")
        finally:
            server.start()
        assert (job.wait(TIMEOUT).outcome, shop.errback_jobs(job), len(shop.errbacks(job))) == (
            "lost",
            ["succeeded"],
            1,
        )


def test_an_outcome_that_neither_the_store_nor_the_disk_takes_is_kept(server):
    with new_shop(server, settings=QUICK) as shop:
        (temporary := shop.dir / "tmp").mkdir()
        worker = shop.open(env={"TMPDIR": str(temporary)})
        job = shop.started("hold")
        server.stop()
        temporary.rename(shop.dir / "was-tmp")
        temporary.touch()  # every write below it now fails, as on a full disk
        shop.release(job)
        worker.wait_for_log(f"[{job.id}] succeeded")
        server.start()
        assert shop.ended(job, "succeeded").result == "released"
        assert len(shop.runs(job)) == 1


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_plain_run_that_dies_while_the_store_is_down_is_recovered_as_usual(server, broker):
    with new_shop(server, broker, settings=QUICK | {"worker_lost_wait": 0.5, "chains_lost_after": 6}) as shop:
        worker, callback = shop.open(concurrency=3), shop.call("return", immutable=True, task_id=uuid())
        adopted = shop.call("hold", "return", task="linked_late").delay()
        large = shop.module.linked_acked.s("hold_and_die", extra="x" * 2**20).on_error(shop.module.errback.s()).delay()
        [first], _ = (shop.journal.wait_for(event="ran", id=run.id) for run in (adopted, large))
        shop.outlast(worker, 3)
        server.stop()
        try:
            worker.wait_for_log("Waiting for it.")
            psutil.Process(first["pid"]).kill()
            shop.release(large)
            mended = shop.call("die", "return", task="linked_acked", link=callback, headers={"tenant": "eu"}).delay()
            doomed = shop.call("die", task="linked_late", link_error=shop.module.errback.s()).delay()
            unrecovered = shop.call("die", task="linked", link_error=shop.module.errback.s()).delay()
            shop.journal.wait_for(event="ran", id=callback.id)
            wait_until(lambda: all(worker.logs().count(f"[{run.id}] died") == 4 for run in (doomed, large)))
            worker.wait_for_log(f"[{adopted.id}] died")
            assert len(shop.runs(adopted)) == 1  # the store has it, and may have recovered it before it went down
        finally:
            server.start()
        for run in (adopted, mended):
            shop.journal.wait_for(event="on_success", parent=run.id)
            assert [each["attempt"] for each in shop.runs(run)] == [1, 2]
        assert [each["headers"] for each in shop.runs(mended)] == [{"tenant": "eu"}] * 2
        for run, runs in ((doomed, 4), (large, 4), (unrecovered, 1)):
            shop.journal.wait_for(event="on_trouble", parent=run.id, outcome="lost")
            assert (shop.errback_jobs(run), len(shop.errbacks(run)), len(shop.runs(run))) == (["succeeded"], 1, runs)
            assert [each.attempts for each in shop.chains.history() if each.id == run.id] == [runs]


def test_a_run_that_reuses_an_id_and_dies_while_the_store_is_down_has_its_errback_called(server):
    with new_shop(server, settings=QUICK | {"worker_lost_wait": 0.5}) as shop:
        worker = shop.open()
        call = shop.call("return", "die", task="linked", link_error=shop.module.errback.s(), task_id=f"order-{uuid()}")
        run = call.delay()
        shop.journal.wait_for(event="on_success", parent=run.id)
        server.stop()
        try:
            call.delay()
            worker.wait_for_log("Task handler raised error: WorkerLostError")
        finally:
            server.start()
        assert (shop.errback_jobs(run), len(shop.errbacks(run))) == (["succeeded"], 1)


FILLS_UP = """
import sqlalchemy

def limit_pages(connection, *_):
    # SQLite takes a number below the file's size to mean that it may not grow.
    connection.execute(f"PRAGMA max_page_count = {1 if os.path.exists('full') else 2**30}")

@signals.worker_init.connect(weak=False)
def limit_in_workers(**_):
    sqlalchemy.event.listen(sqlalchemy.pool.Pool, "checkout", limit_pages)

ACTS["hold_and_return_much"] = lambda task: hold(task) and "x" * 500_000
"""


def test_a_full_sqlite_store_is_an_outage_and_gets_the_outcome_once_it_has_room():
    with new_shop(source=SHOP.read_text() + FILLS_UP) as shop:
        worker, job = shop.open(concurrency=1), shop.started("hold_and_return_much")
        (shop.dir / "full").touch()
        shop.release(job)
        worker.wait_for_log("is unavailable: database or disk is full")
        assert shop.firing(job).state == "running"
        (shop.dir / "full").unlink()
        assert len(shop.ended(job, "succeeded").result) == 500_000
        assert len(shop.runs(job)) == 1
