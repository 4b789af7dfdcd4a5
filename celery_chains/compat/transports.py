"""The insides of kombu's producers, channels and transports."""

import functools
import time
from collections.abc import Callable
from typing import Any

from amqp.exceptions import AccessRefused, NotFound, PreconditionFailed
from amqp.spec import Basic
from kombu import Producer

from celery_chains.compat.confirms import Confirms

_REMEMBER_REFUSAL = 5.0  # seconds


class Refused(Exception):
    """The broker has just refused this message's queue, so it was not sent. The connection is unharmed."""


class OneTryProducer(Producer):
    """A producer that never retries, with publisher confirms on RabbitMQ."""

    def __init__(self, connection: Any, timeout: float, refusals: dict[int, tuple[float, Refused]]) -> None:
        super().__init__(connection.default_channel, auto_declare=False)
        self.confirms, self._refusals = None, refusals
        if connection.transport.driver_name == "py-amqp":
            connection.connection.sock.settimeout(timeout)  # gevent's sockets ignore py-amqp's own timeouts
            self.confirms = Confirms(self.channel)
        #: Whether `batch()` sends many messages in one round trip, as it does on Redis from kombu 5.7.
        self.can_batch = hasattr(self.channel, "create_publish_batch")

    def publish(self, *args: Any, **options: Any) -> Any:
        options["retry"] = False
        return super().publish(*args, **options)

    def maybe_declare(self, entity: Any, *args: Any, **options: Any) -> Any:
        # kombu copies the queue before it finds that it is declared already, which is half the cost of a send.
        channel: Any = self.channel
        if entity.can_cache_declaration and hash(entity) in channel.connection.client.declared_entities:
            return False
        until, refusal = self._refusals.get(hash(entity), (0, None))
        if refusal and until > time.monotonic():
            raise Refused(*refusal.args)
        try:
            return super().maybe_declare(entity, *args, **options)
        except Exception as error:
            if is_refusal(error):  # it has closed the channel, so the next message would cost a connection too
                refusal = Refused(f"The broker refuses its queue {entity.name}: {error}")
                self._refusals[hash(entity)] = time.monotonic() + _REMEMBER_REFUSAL, refusal
            raise


def is_refusal(error: BaseException) -> bool:
    """Whether the broker says that what it was asked can never be done as it stands."""
    if isinstance(response := getattr(error, "response", None), dict):  # from botocore, as for a message too large
        return response.get("Error", {}).get("Code") in ("InvalidParameterValue", "InvalidMessageContents")
    # A queue that is not found may be on a node of the cluster that is down, but a message's exchange does not exist.
    no_exchange = isinstance(error, NotFound) and error.method_sig == Basic.Publish
    return no_exchange or isinstance(error, AccessRefused | PreconditionFailed)


def fail_fast_options(driver_type: str, timeout: float) -> dict[str, Any]:
    """Only for the transports that know them: SQLAlchemy's passes all its options on to `create_engine`."""
    names = {"redis": ("socket_timeout", "socket_connect_timeout"), "amqp": ("read_timeout", "write_timeout")}
    return dict.fromkeys(names[driver_type], timeout) if driver_type in names else {}


def queue_depth(connection: Any, queue: str) -> int:
    if hasattr(connection.default_channel, "_size"):  # a passive declare misses Redis's global_keyprefix
        return int(connection.default_channel._size(queue))
    try:
        with connection.channel() as channel:
            return int(channel.queue_declare(queue, passive=True).message_count)
    except connection.channel_errors as error:
        if getattr(error, "code", None) != 404:
            raise
        connection.declared_entities.clear()  # so that the next message makes the queue again
        return 0


def declare_if_allowed(connection: Any, queue: Any) -> None:
    """On a channel of its own, which a refusal closes. Only AMQP drops a message whose queue nobody has declared."""
    try:
        if connection.transport.driver_type == "amqp":
            with connection.ensure_connection(max_retries=0).channel() as channel:
                queue(channel).declare()
    except Exception as error:
        if not is_refusal(error):
            raise


def counts_exactly(connection: Any) -> bool:
    """Whether `queue_depth` can be trusted. Kafka's queues always look empty, and SQS's counts are approximate."""
    return connection.transport.driver_type in ("amqp", "redis", "sql", "filesystem", "memory")


def ask_workers(app: Any, connection: Any, command: str, names: list[str] | None = None) -> dict[str, Any]:
    """Like `app.control.inspect`, but all on this connection: the app's pool would wait for a broker that hangs."""
    mailbox = app.control.mailbox(connection)
    mailbox.producer_pool = None
    replies = mailbox.call(names, command, timeout=1) or ()
    return {name: answer for reply in replies for name, answer in reply.items()}


def survive_dead_connection(channel: Any) -> None:
    """Keep a Redis channel from ending the worker once its connection has been given up.

    kombu then fails with an AttributeError when it acknowledges, rejects or restores a message.
    """
    qos: Any = getattr(channel, "qos", None)
    if type(qos).__module__ == "kombu.transport.redis" and "ack" not in vars(qos):
        for name in ("ack", "reject", "restore_unacked"):
            setattr(qos, name, functools.partial(_unless_dead, qos, getattr(qos, name)))


def _unless_dead(qos: Any, call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        call(*args, **kwargs)
    except AttributeError:
        if getattr(qos.channel.connection, "client", None) is not None:
            raise
        qos._delivered.clear()  # kombu insists on that if the channel is closed again
