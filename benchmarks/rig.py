"""One side of a comparison: its own store, broker and processes, and cheap ways to watch them."""

import fcntl
import os
import pickle
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from benchmarks.apps import MARK
from benchmarks.relay import delaying_relay
from tests.support.brokers import new_broker, new_result_backend
from tests.support.needs import ROOT
from tests.support.processes import Process
from tests.support.project import Project
from tests.support.stores import new_store

US = "celery-chains"
PATIENCE = 300  # seconds that any one wait may take
PROFILES = ROOT / "build" / "profiles"
SERVICES = {
    "CHAINS_TEST_POSTGRES": "postgresql+psycopg://127.0.0.1:5432/test",
    "CHAINS_TEST_MARIADB": "mysql+pymysql://root@127.0.0.1:3306/test",
    "CHAINS_TEST_REDIS": "redis://127.0.0.1:6379/0",
    "CHAINS_TEST_RABBITMQ": "amqp://guest:guest@127.0.0.1:5672//",
}


class Failed(Exception):
    """The work was not done as planned, so there is no figure."""


@dataclass(frozen=True)
class Plan:
    """How to run one row."""

    row: str
    scale: float = 1
    store: str = "postgres"
    broker: str = "redis"
    only_us: bool = False
    most_repeats: int | None = None
    profiler: str | None = None
    profiled: str = "all"
    pool: str = "prefork"
    concurrency: int = 2
    distance: float = 0  # seconds that a round trip to the database or the broker takes
    commit_time: float = 0  # seconds that PostgreSQL adds to each flush

    def size(self, full, least=1):
        return max(least, round(full * self.scale))

    def repeats(self, usual):
        return min(usual, self.most_repeats or usual)

    def sides(self, *peers):
        return [US] if self.only_us else [US, *peers]


def progress(text):
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


class Marks:
    """A file to which measured processes append (number, time)."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def __len__(self):
        return self.path.stat().st_size // MARK.size

    def take(self):
        found = list(MARK.iter_unpack(self.path.read_bytes()))
        os.truncate(self.path, 0)
        return found


class Rig(ExitStack):
    """With `results`, tasks store their results in Redis."""

    def __init__(self, plan, side, *, results=False):
        super().__init__()
        self.plan, self.side, self.ours = plan, side, side == US
        self._results = results
        self.running = {}

    def __enter__(self):
        with ExitStack() as cleanup:
            self.store = cleanup.enter_context(new_store(self.plan.store)) if self.ours else None
            self.broker = cleanup.enter_context(new_broker(self.plan.broker))
            settings = cleanup.enter_context(new_result_backend()) if self._results else {}
            if self.side == "RedBeat":
                settings |= _redbeat_settings(cleanup.enter_context(new_result_backend()))
            source = f"from benchmarks.apps import build\napp, chains = build({self.ours})\n"
            env = {} if self.ours else {"BENCH_PEER": "1"}
            self.project = cleanup.enter_context(Project(source, self.store, self.broker, settings, env=env))
            self.tasks, self.blocks, self.ticks = (
                Marks(self.project.dir / f"{name}.marks") for name in ("tasks", "blocks", "ticks")
            )
            self.app, self.chains = self.project.app, self.project.module.chains
            self.mark = self.app.tasks["mark"]
            if self.ours:
                cleanup.callback(lambda: self.database.close())
                self.chains.migrate()  # as a deploy does, or the first node would load SQLAlchemy to build the tables
            self.channel = cleanup.enter_context(self.broker.connect()).default_channel
            name = self.broker.default_queue
            self.app.amqp.queues[name](self.channel).declare()
            self._slow_down(cleanup)
            self.push(cleanup.pop_all())
        return self

    def _slow_down(self, cleanup):
        plan, urls = self.plan, {"broker_url": self.broker.url}
        if self.ours:
            slow = {"options": f"-c commit_delay={plan.commit_time * 1e6:.0f} -c commit_siblings=0"}
            url = sa.make_url(self.store.url).update_query_dict(slow if plan.commit_time else {})
            urls["chains_store_url"] = url.render_as_string(hide_password=False)
        for name, url in urls.items() if plan.distance else ():
            urls[name] = cleanup.enter_context(delaying_relay(url, plan.distance / 2))
        self.configure(**urls)

    def configure(self, **settings):
        """Change settings for the processes that start from now on, and not for the client."""
        (self.project.dir / "settings.pickle").write_bytes(pickle.dumps(self.project.settings | settings))

    @property
    def database(self):
        return self.chains._runtime.database

    def beat(self, scheduler="celery_chains.Scheduler", env=None):
        return self._start("beat", "--scheduler", scheduler, env=env)

    def worker(self):
        """Returns once every pool process has run a task."""
        self._start(
            "worker",
            f"--pool={self.plan.pool}",
            f"--concurrency={self.plan.concurrency}",
            "--without-gossip",
            "--without-mingle",
        )
        with self.blocked():
            pass

    def _start(self, role, *args, env=None):
        plan, env = self.plan, dict(env or {})
        profiler = plan.profiler if self.ours and plan.profiled in (role, "all") else None
        stem = PROFILES / f"{plan.row}-{role}"
        if profiler:
            PROFILES.mkdir(parents=True, exist_ok=True)
            self.callback(progress, f"  profile: {stem}*")
        if profiler == "cprofile":
            env["BENCH_CPROFILE"] = str(stem)
        process = self.project.python("-m", "benchmarks.launch", "-A", "configured", role, *args, name=role, env=env)
        self.running[role] = process
        if profiler == "cprofile":
            self.callback(process.stop)
        elif profiler:
            options = ["--subprocesses", "--nonblocking", "--format=raw", f"--output={stem}.folded"]
            command = [Path(sys.executable).with_name("py-spy"), "record", f"--pid={process.pid}", *options]
            spy = Process("py-spy", command, self.project.dir / f"spy-{role}.log")
            self.callback(spy.stop, signal.SIGINT)
            spy.wait_for_log("Sampling process")
        return process

    @contextmanager
    def blocked(self):
        """Keep the whole pool busy, so that the queue can be filled before anything is timed."""
        # A new file each time, or a task that is slow to leave the last one would be caught again.
        gate = self.project.dir / f"gate-{time.monotonic_ns()}"
        with gate.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            for _ in range(self.plan.concurrency):
                self.app.tasks["block"].apply_async([str(gate)], ignore_result=True)
            self.wait(lambda: len(self.blocks) >= self.plan.concurrency, "the pool to start")
            self.blocks.take()
            yield

    def depth(self):
        if self.plan.broker == "redis":
            return self.channel.client.llen(self.broker.default_queue)
        return self.channel.queue_declare(self.broker.default_queue, passive=True).message_count

    def wait(self, condition, what, pause=0.05):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self.check_alive()
            if time.monotonic() > deadline:
                raise Failed(f"{self.side}: waited {PATIENCE} s for {what}.\n{self._logs()}")
            time.sleep(pause)

    def check_alive(self):
        if dead := [role for role, process in self.running.items() if not process.alive]:
            raise Failed(f"{self.side}: {dead[0]} exited.\n{self._logs()}")

    def _logs(self):
        return "\n".join(process.logs()[-2000:] for process in self.running.values())

    def runs(self, count):
        """Wait for exactly so many runs of the task, and return their marks."""
        self.wait(lambda: len(self.tasks) >= count, f"{count} tasks to run")
        if len(marks := self.tasks.take()) != count:
            raise Failed(f"{self.side}: {len(marks)} tasks ran instead of {count}.")
        return marks

    def peak_memory(self, role):
        """The most megabytes that any one process of this role has had resident."""
        process = self.running[role]
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children()))
        return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) / 1024


def _redbeat_settings(corner):
    """RedBeat's keys go under a prefix that is cleaned up like a result backend's."""
    return {
        "redbeat_redis_url": corner["result_backend"],
        "redbeat_redis_options": {},
        "redbeat_key_prefix": corner["result_backend_transport_options"]["global_keyprefix"],
        "redbeat_lock_timeout": 1500,  # its default, which would otherwise shrink with the tick interval
    }


@contextmanager
def connect(url):
    """A connection for the harness's own SQL."""
    with sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
        yield connection
