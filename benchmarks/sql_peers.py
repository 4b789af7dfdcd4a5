"""The job queues that need no broker, each in one process and a database of its own, with no Celery.

As a program it takes NAME URL JOBS HOPS, and prints jobs a second and milliseconds a hop.
"""

import asyncio
import subprocess
import sys
import threading
import time

from benchmarks.results import Result
from benchmarks.rig import PATIENCE, ROOT, Failed
from tests.django.support import new_database

_AT_ONCE = 10


async def _until(done):
    while not done():
        await asyncio.sleep(0.05)


async def _procrastinate(url, jobs, hops, starts):
    import procrastinate

    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))

    @app.task(name="mark")
    async def mark(left):
        starts.append(time.time())
        if left:
            await mark.defer_async(left=left - 1)

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await mark.batch_defer_async(*[{"left": 0}] * jobs)
        worker = asyncio.create_task(
            app.run_worker_async(concurrency=_AT_ONCE, fetch_job_polling_interval=0.1, install_signal_handlers=False)
        )
        await _until(lambda: len(starts) == jobs)
        await mark.defer_async(left=hops)
        await _until(lambda: len(starts) > jobs + hops)
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)


async def _pgqueuer(url, jobs, hops, starts):
    import asyncpg
    from pgqueuer import PgQueuer
    from pgqueuer.db import AsyncpgDriver
    from pgqueuer.queries import Queries

    queries = Queries(AsyncpgDriver(await asyncpg.connect(url)))
    await queries.install()
    queuer = PgQueuer(AsyncpgDriver(await asyncpg.connect(url)))

    @queuer.entrypoint("mark")
    async def mark(job):
        starts.append(time.time())
        if left := int(job.payload):
            await queries.enqueue("mark", b"%d" % (left - 1))

    await queries.enqueue(["mark"] * jobs, [b"0"] * jobs, [0] * jobs)
    worker = asyncio.create_task(queuer.run(batch_size=_AT_ONCE))
    await _until(lambda: len(starts) == jobs)
    await queries.enqueue("mark", b"%d" % hops)
    await _until(lambda: len(starts) > jobs + hops)
    queuer.shutdown.set()
    await worker


async def _dbos(url, jobs, hops, starts):
    """Its hop is from one workflow to the next, which that one starts."""

    def run():
        from dbos import DBOS

        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

        @DBOS.workflow()
        def mark(left):
            starts.append(time.time())
            if left:
                DBOS.start_workflow(mark, left - 1)

        DBOS.launch()
        queue = DBOS.register_queue("jobs", worker_concurrency=0)
        for _ in range(jobs):
            queue.enqueue(mark, 0)
        DBOS.register_queue("jobs", polling_interval_sec=0.1, on_conflict="always_update")
        while len(starts) < jobs:
            time.sleep(0.05)
        time.sleep(2)  # for their outcomes to be written
        DBOS.start_workflow(mark, hops)
        while len(starts) <= jobs + hops:
            time.sleep(0.05)
        DBOS.destroy()

    (thread := threading.Thread(target=run, daemon=True)).start()
    await _until(lambda: not thread.is_alive())


PEERS = {"Procrastinate": _procrastinate, "DBOS": _dbos, "PgQueuer": _pgqueuer}


def sql_peers(plan):
    jobs, hops = plan.size(2000, least=20), plan.size(100, least=3)
    result = Result(f"{jobs:,} jobs, a chain of {hops:,}")
    for name in [*PEERS] * plan.repeats(3):
        with new_database("postgres") as url:
            plain = url.set(drivername="postgresql").render_as_string(hide_password=False)
            command = [sys.executable, "-m", __name__, name, plain, str(jobs), str(hops)]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
        if done.returncode:
            raise Failed(f"{name} gave no figures.\n{done.stderr[-2000:]}")
        rate, hop = map(float, done.stdout.split()[-2:])
        result.add("jobs run", name, "/s", rate)
        result.add("a hop", name, "ms", hop)
    return result


def _main(name, url, jobs, hops):
    import uvloop

    uvloop.run(PEERS[name](url, jobs, hops, starts := []))
    print((jobs - 1) / (starts[jobs - 1] - starts[0]), (starts[jobs + hops] - starts[jobs]) / hops * 1000)


if __name__ == "__main__":
    _main(*sys.argv[1:3], *map(int, sys.argv[3:]))
