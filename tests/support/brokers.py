"""Private corners of a broker, and of a result backend."""

import secrets
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import kombu
import redis
from amqp.exceptions import NotFound

from tests.support.needs import need

BROKER_KINDS = ("redis", "rabbitmq", "filesystem")


class PrivateBroker:
    """`settings` configures a Celery app for it. `default_queue` is where that app's tasks go."""

    def __init__(self, kind, url):
        self.kind = kind
        self.url = url
        self.prefix = f"t{secrets.token_hex(5)}"
        self._queues = set()
        self.default_queue = self.queue("default")
        self.settings = {
            "broker_url": url,
            "broker_transport_options": {},
            "task_default_queue": self.default_queue,
            "control_exchange": self.prefix,
            "event_exchange": f"{self.prefix}.events",
            "event_queue_prefix": f"{self.prefix}.events",
        }

    def queue(self, name):
        """The private name for a further queue. Name queues in no other way: RabbitMQ would share them."""
        private = f"{self.prefix}.{name}"
        self._queues.add(private)
        return private

    def depth(self, queue=None):
        """How many messages wait in a queue (named by `queue()`, or the default), prefetched ones aside."""
        with self.connect() as connection:
            channel = connection.default_channel
            if self.kind != "rabbitmq":
                # On Redis, a passive declare ignores the key prefix and finds no queue.
                return channel._size(queue or self.default_queue)
            try:
                return channel.queue_declare(queue or self.default_queue, passive=True).message_count
            except NotFound:
                return 0

    def messages(self, queue=None):
        """Drain a queue and return its kombu messages: `.headers["task"]`, `.headers["id"]`, `.payload`."""
        with self.connect() as connection:
            source = kombu.Queue(queue or self.default_queue, channel=connection.default_channel)
            try:
                return list(iter(lambda: source.get(no_ack=True), None))
            except NotFound:
                return []

    def connect(self):
        """A new kombu connection, to use in a `with`."""
        return kombu.Connection(
            self.url,
            transport=self.settings.get("broker_transport"),
            transport_options=self.settings["broker_transport_options"],
        )

    def _delete_queues(self):
        # Control and event queues delete themselves when their consumer goes.
        exchanges = {f"{self.prefix}.pidbox", f"reply.{self.prefix}.pidbox", self.settings["event_exchange"]}
        with self.connect() as connection:
            for name in self._queues:
                connection.default_channel.queue_delete(name)
            for name in self._queues | exchanges:
                connection.default_channel.exchange_delete(name)


@contextmanager
def new_broker(kind, url=None):
    """Yield a PrivateBroker of one of BROKER_KINDS; skip if the broker is not configured.

    "filesystem" needs no server. Afterwards the broker's own keys and queues are deleted. `url` names a
    server from `servers.py`; nothing is deleted there, as it may be dead by then.
    """
    if kind not in BROKER_KINDS:
        raise ValueError(f"Unknown broker kind {kind!r}: use one of {BROKER_KINDS}")
    broker = PrivateBroker(kind, "filesystem://" if kind == "filesystem" else url or need(kind))
    options = broker.settings["broker_transport_options"]
    with ExitStack() as cleanup:
        if kind == "filesystem":
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="chains-broker-")))
            for name in ("queued", "taken", "control"):
                (folder / name).mkdir()
            broker.settings["broker_transport"] = "tests.support.folder_transport:Transport"
            options.update(
                data_folder_in=f"{folder}/queued",
                data_folder_out=f"{folder}/queued",
                processed_folder=f"{folder}/taken",
                control_folder=f"{folder}/control",
                store_processed=True,
                polling_interval=0.05,
            )
        elif kind == "redis":
            options["global_keyprefix"] = f"{broker.prefix}:"
            if not url:
                cleanup.callback(_delete_keys, broker.url, options["global_keyprefix"])
        elif not url:
            cleanup.callback(broker._delete_queues)
        yield broker


@contextmanager
def new_result_backend():
    """Yield the Celery settings of a private Redis result backend, to go with any broker."""
    url, prefix = need("redis"), f"t{secrets.token_hex(5)}:"
    try:
        yield {"result_backend": url, "result_backend_transport_options": {"global_keyprefix": prefix}}
    finally:
        _delete_keys(url, prefix)


def _delete_keys(url, prefix):
    with redis.Redis.from_url(url) as client:
        if keys := list(client.scan_iter(f"{prefix}*", count=1000)):
            client.delete(*keys)
