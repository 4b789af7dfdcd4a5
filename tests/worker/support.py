"""The shop's processes, with what its store, its result backend and Flower say of a firing."""

import textwrap
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from celery.events.state import State

from beatstore.model import SECOND
from beatstore.model.rows import FiringRow
from celery_chains.worker import deaths
from tests.support.brokers import new_broker
from tests.support.project import Project
from tests.support.stores import new_store
from tests.support.waiting import TIMEOUT, wait_until

SHOP = Path(__file__).with_name("shop.py")
QUICK = {"chains_lost_after": 30, "chains_resend_after": 2}
MORTAL = {"chains_lost_after": 4, "chains_resend_after": 2}


def in_nodes(code):
    """The shop's source, with code that the test's own process must not run as it imports that."""
    return f"{SHOP.read_text()}\nif JOURNAL_VARIABLE in os.environ:\n{textwrap.indent(code, '    ')}"


def impatient_backend(server):
    """The settings of a result backend on this Redis, which soon gives up when that is down."""
    patience = {"retry_policy": {"max_retries": 1, "interval_start": 0}}
    return {"result_backend": server.url, "result_backend_transport_options": patience}


def notices(shop):
    return shop.read(lambda tx: tx.value("SELECT COUNT(*) FROM {notices}"))


class Shop(Project):
    flower = None

    @property
    def chains(self):
        return self.module.chains

    def open(self, **worker_options):
        """Start a beat and a worker, and return the worker."""
        self.scheduler, self.first_worker = self.beat(), self.worker(**worker_options)
        self.scheduler.wait_ready()
        return self.first_worker.wait_ready()

    def call(self, *acts, task="act", **options):
        return self.app.tasks[f"shop.{task}"].s(*acts).set(**options)

    def enqueue(self, *acts, task="act", options=None, **fields):
        """A job, with a child that follows any outcome."""
        with self.chains.transaction() as tx:
            job = tx.enqueue(self.call(*acts, task=task, **(options or {})), **fields)
            job.child = job.then(self.module.child, on="always")
        return job

    def started(self, *acts, **more):
        job = self.enqueue(*acts, **more)
        self.journal.wait_for(event="ran", id=job.id)
        return job

    def release(self, *jobs):
        for job in jobs:
            self.journal.note(release=job.id)

    def runs(self, job):
        return self.journal.entries(event="ran", id=job.id)

    def errbacks(self, job):
        return self.journal.entries(event="errback", id=job.id)

    def errback_jobs(self, job):
        """The outcomes of the jobs that called its errbacks after its death, once there is one."""
        query = "SELECT outcome FROM {history} WHERE task = :task AND message LIKE :id"
        return wait_until(lambda: self.read(lambda tx: tx.column(query, task=deaths.TASK, id=f"%{job.id}%")))

    def firing(self, job):
        """Its row, while it is unfinished."""
        return self.read(lambda tx: tx.get(FiringRow, job.id))

    def read(self, work):
        return self.chains._runtime.database.read(work)

    def outlast(self, process, seconds):
        """Wait until the node of this process has been beating for that much longer, by the store's clock."""
        until = self.read(lambda tx: tx.now) + seconds * SECOND
        name = process.name if "@" in process.name else None
        query = "SELECT MAX(seen_at) FROM {nodes} WHERE " + ("name = :name" if name else "kind = 'scheduler'")
        wait_until(lambda: (self.read(lambda tx: tx.value(query, name=name)) or 0) > until, what="heartbeats")

    def wait_sent(self, *jobs):
        wait_until(lambda: all((row := self.firing(job)) and row.state == "sent" for job in jobs))

    def ended(self, job, outcome, state=None):
        """Check that the job ended once, that its child ran once, and that Celery shows `state`."""
        __tracebackhide__ = True
        record = job.wait(TIMEOUT)
        assert record.outcome == outcome, record.reason
        assert [each.id for each in self.chains.history(trigger=job)] == [job.id]
        if outcome != "lost":  # nobody knows whether the work was done, so some children are parked
            assert job.child.wait(TIMEOUT).outcome == "succeeded"
            assert [entry["outcome"] for entry in self.journal.entries(event="child", parent=job.id)] == [outcome]
        if state:
            self.shows(job, state)
        return record

    def stored_state(self, job):
        return self.app.backend.get_task_meta(job.id, cache=False)["status"]

    def shows(self, job, state):
        __tracebackhide__ = True
        with suppress(AssertionError):
            wait_until(lambda: self.stored_state(job) == self.flower.state_of(job) == state, timeout=30)
        assert (self.stored_state(job), self.flower.state_of(job)) == (state, state), self.flower.types(job)

    def send_copy(self, message, queue=None, **changed_headers):
        """Publish a message again, as a broker that delivers at least once may."""
        with self.broker.connect() as connection:
            connection.Producer().publish(
                message.body,
                routing_key=queue or self.broker.default_queue,
                headers=message.headers | changed_headers,
                content_type=message.content_type,
                content_encoding=message.content_encoding,
                correlation_id=message.headers["id"],
            )

    def intercepted(self, *acts, options=None, **more):
        """A job and its message, which no worker has seen."""
        queue = self.broker.queue("unserved")
        job = self.enqueue(*acts, options={"queue": queue, **(options or {})}, **more)
        self.wait_sent(job)
        (message,) = self.broker.messages(queue)
        return job, message


class Flower(threading.Thread):
    """Follows Celery's events with the class that Flower keeps its state in."""

    def __init__(self, app):
        super().__init__(daemon=True)
        self.app, self.state, self.events = app, State(), []

    def __enter__(self):
        self.receiver = self.app.events.Receiver(self.app.connection(), handlers={"*": self.on_event})
        listening = threading.Event()
        self.receiver.on_consume_ready = lambda *args, **kwargs: listening.set()
        self.start()
        assert listening.wait(TIMEOUT)
        return self

    def __exit__(self, *error):
        self.receiver.should_stop = True
        self.join(TIMEOUT)
        self.receiver.connection.release()

    def run(self):
        self.receiver.capture(wakeup=False)

    def on_event(self, event):
        self.state.event(event)
        self.events.append(event)

    def state_of(self, job):
        return getattr(self.state.tasks.get(job.id), "state", None)

    def types(self, job):
        return [event["type"] for event in list(self.events) if event.get("uuid") == job.id]


@contextmanager
def new_shop(store="sqlite", broker="redis", settings=QUICK, source=SHOP):
    """`store` and `broker` are kinds, or servers of the test's own."""
    with ExitStack() as stack:
        store = stack.enter_context(new_store(store) if isinstance(store, str) else new_store(store.kind, store.url))
        broker = stack.enter_context(
            new_broker(broker) if isinstance(broker, str) else new_broker(broker.kind, broker.url)
        )
        yield stack.enter_context(Shop(source, store, broker, settings))
