"""Schedulers and workers of the app under test, and a client that knows its tasks only by name."""

from celery import Celery

from celery_chains import Chains
from tests.support.project import Project
from tests.support.waiting import wait_until

#: Short, so that a fault is over in seconds. Every other setting keeps its default.
QUICK = {"chains_lost_after": 6, "chains_resend_after": 4}


class Cluster(Project):
    def __init__(self, store, broker, settings=None, *, env=None):
        super().__init__("tests.chaos.app", store, broker, settings, env=env)
        self.env["TMPDIR"] = str(self.dir)  # a killed worker leaves its spool behind
        self.schedulers, self.workers = [], []
        self.client = Celery("shop", set_as_current=False)
        self.client.conf.update(self.settings)
        self.chains = Chains(self.client)
        self._cleanup.callback(self.client.close)
        self._cleanup.callback(self.chains._runtime.database.close)

    @property
    def nodes(self):
        return [*self.schedulers, *self.workers]

    def start(self, schedulers=0, workers=0, concurrency=2):
        """Start more nodes, all at once, and wait until the store knows them."""
        self.schedulers += [self.beat() for _ in range(schedulers)]
        self.workers += [self.worker("--without-heartbeat", concurrency=concurrency) for _ in range(workers)]
        for node in self.nodes:
            node.wait_ready(timeout=120)
        wait_until(lambda: self.joined() >= len(self.nodes), what="every node to join")
        return self

    def joined(self, since=0):
        """How many of the nodes that the store knows have started since this time."""
        query = "SELECT COUNT(*) FROM {nodes} WHERE started_at >= :since"
        return self.chains._runtime.database.read(lambda tx: tx.value(query, since=int(since * 1e6)))

    def node_of(self, entry):
        """The process whose group wrote this journal entry."""
        return next(node for node in self.nodes if node.pid == entry["node"])

    def task(self, task, *args, **kwargs):
        return self.client.signature(f"shop.{task}", args, kwargs)
