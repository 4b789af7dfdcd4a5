"""Putting firings on the broker as ordinary Celery messages."""

import contextlib
import functools
import itertools
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from amqp.exceptions import MessageNacked
from celery import signals
from celery.exceptions import SoftTimeLimitExceeded
from kombu import Queue
from kombu.common import Broadcast
from kombu.exceptions import EncodeError, OperationalError, SerializerNotInstalled

from beatstore.db.transaction import chunks
from beatstore.engine.claims import MAX_RECOVERIES
from beatstore.engine.history import Ending
from beatstore.engine.outbox import LEASE, Receipt, note_unaccounted
from beatstore.model import SECOND, Outcome
from beatstore.model.rows import FiringRow
from beatstore.model.text import error_text
from celery_chains.broker import consumers, copies
from celery_chains.broker.header import HEADER, FiringHeader
from celery_chains.compat import apps, task_locks, transports
from celery_chains.core.events import log
from celery_chains.core.runtime import Runtime

_BATCH = 500
_BACK_OFF = 1.0  # seconds without a try, after the broker was found to be down
_TIMEOUT = 5
_DECLINED = Ending(Outcome.CANCELLED, "It was skipped: its task allows one run at a time, and another has the lock.")


@dataclass
class Published:
    receipts: list[Receipt] = field(default_factory=list)
    unsendable: list[tuple[FiringRow, Ending]] = field(default_factory=list)

    def note(self, firing: FiringRow, outcome: Receipt | Ending | str) -> None:
        if isinstance(outcome, Receipt):
            self.receipts.append(outcome)
        else:
            self.unsendable.append(
                (firing, Ending(Outcome.NOT_EXECUTED, outcome) if isinstance(outcome, str) else outcome)
            )


class _Sending(threading.local):
    runtime: Runtime
    firing: FiringRow | None = None
    receipt: Receipt | None = None


_sending = _Sending()


def _is_sending() -> bool:
    return _sending.firing is not None


def add_header(
    headers: dict[str, Any], exchange: Any, routing_key: str, declare: Any, properties: dict[str, Any], **_: Any
) -> None:
    """Mark a firing's message, and note where it goes, after any router or `apply_async` has had its say."""
    firing = _sending.firing
    if firing is None or properties.get("correlation_id") != firing.id:
        return
    queue = _queue_name(_sending.runtime, getattr(exchange, "name", exchange), routing_key, declare)
    priority, lifetime = min(max(int(properties.get("priority") or 0), 0), 255), properties.get("expiration")
    _sending.receipt = Receipt(firing, queue, priority, None if lifetime is None else int(lifetime * SECOND))
    if firing.tracked:
        database, again = _sending.runtime.database, firing.sends > firing.attempt
        taken_at = (firing.send_at or LEASE) - LEASE
        sending = firing.attempt, firing.sends, queue, priority, taken_at, again
        headers[HEADER] = FiringHeader(
            database.open(),
            database.label,
            *sending,
            recover=bool(firing.recover),
            app=_sending.runtime.name,
            copy_of=firing.copy_of,
            is_last=firing.recoveries >= MAX_RECOVERIES,
        ).to_json()


def _queue_name(runtime: Runtime, exchange: str, routing_key: str, declared: Sequence[Any] | None) -> str:
    """The queue that the broker will put the message in, or the empty name if this app knows of none."""
    if not exchange:
        return routing_key[:255]
    for queue in (*(declared or ()), *runtime.app.amqp.queues.values()):
        # Each worker has a broadcast queue of its own, under a name that no other process knows.
        if isinstance(queue, Queue) and not isinstance(queue, Broadcast):
            bindings: list[Any] = [queue, *queue.bindings]
            for binding in bindings:
                if binding.exchange and binding.exchange.name == exchange and _is_bound(binding, routing_key):
                    return queue.name[:255]
    return ""


def _is_bound(binding: Any, routing_key: str) -> bool:
    if binding.exchange.type != "topic":
        return binding.exchange.type == "fanout" or bool(binding.routing_key == routing_key)
    wildcards = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
    pattern = "".join(wildcards.get(word) or re.escape(f".{word}") for word in binding.routing_key.split("."))
    return bool(re.fullmatch(pattern, f".{routing_key}"))


Send = Callable[[FiringRow, Any], None]


def _masking_copies(send: Send, until: float, firing: FiringRow, producer: Any) -> None:
    if time.monotonic() > until:  # another node may have sent it meanwhile
        note_unaccounted(firing)
    send(firing, copies.Masking(producer, firing.id) if firing.copy_of else producer)


class Publisher:
    """One connection of its own, with publisher confirms, that fails fast: the outbox does the retrying."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.RLock()
        self._producer: Any = None
        self._down_until = 0.0
        self._refusals: dict[int, tuple[float, transports.Refused]] = {}
        #: Nothing is sent ahead of its confirm until the broker has taken a message again.
        self._one_by_one = False
        signals.before_task_publish.connect(add_header, dispatch_uid="celery_chains")

    @property
    def backing_off(self) -> bool:
        """Whether the broker was down a moment ago, so that nothing should be sent just now."""
        return time.monotonic() < self._down_until

    def _connect(self) -> Any:
        app = self.runtime.app
        driver_type = app.connection_for_write().transport.driver_type
        options = app.conf.broker_transport_options
        if timeouts := transports.fail_fast_options(driver_type, _TIMEOUT):
            options = timeouts | options | {"confirm_publish": True, "max_retries": 0}
        connection = app.connection_for_write(heartbeat=0, transport_options=options)
        try:
            connection.ensure_connection(max_retries=len(connection.alt), interval_start=0, interval_step=0)
            producer = transports.OneTryProducer(connection, _TIMEOUT, self._refusals)
        except Exception as error:
            connection.collect()
            if not self._down_until:
                log(logging.WARNING, f"The broker is unavailable, so firings wait in the store: {error_text(error)}")
            self._down_until = time.monotonic() + _BACK_OFF
            raise
        if self._down_until:
            log(logging.INFO, "The broker is back.")
        self._down_until = 0.0
        return producer

    @contextlib.contextmanager
    def producer(self) -> Iterator[Any]:
        with self._lock:
            self._producer = self._producer or self._connect()
            try:
                yield self._producer
            except MessageNacked:  # it concerns one message, and the channel is as good as before
                raise
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._lock, contextlib.suppress(Exception):
            producer, self._producer = self._producer, None
            if producer is not None:
                producer.connection.collect(socket_timeout=1)

    def publish(
        self, firings: Sequence[FiringRow], send: Send, until: float = math.inf, add_to: Published | None = None
    ) -> Published:
        """Send the firings. One that is in neither list was not taken by the broker, and stays in the outbox.

        It stops at the monotonic time `until`, when other nodes are about to take over what is left.
        """
        published = add_to or Published()
        if time.monotonic() > until:  # no gate would drop the copy of an untracked one
            firings = [firing for firing in firings if firing.tracked]
        send = functools.partial(_masking_copies, send, until)
        try:
            with self.producer() as producer:
                size = _BATCH if len(firings) > 1 and producer.can_batch else 1
        except Exception:
            return published
        if len(firings) > 1 and producer.confirms:
            lots: Iterable[Sequence[FiringRow]] = self._publish_ahead(firings, send, published, until)
        else:
            lots = chunks(firings, size)
        for some in lots:
            for last_try in (False, True):  # the first may only show that the connection had gone stale
                try:
                    self._publish_together(some, send, published)
                    break
                except Exception as error:
                    if self.backing_off:
                        return published
                    if last_try and transports.is_refusal(error):
                        published.note(some[0], f"The broker refuses its message: {error}")
                    elif last_try:
                        first = f"{some[0].task}[{some[0].id}]"
                        log(logging.ERROR, f"The broker did not take {first}, which waits: {error_text(error)}")
            if time.monotonic() > until:
                break
        return published

    def _publish_ahead(
        self, firings: Sequence[FiringRow], send: Send, published: Published, until: float
    ) -> Iterator[list[FiringRow]]:
        """Send runs of tracked firings ahead of their confirms. Yields those that must go one by one.

        One bad message leaves those around it in doubt, and nothing would drop the copy of an untracked firing.
        """
        for tracked, run in itertools.groupby(firings, lambda firing: firing.tracked):
            left = list(run)
            if tracked and len(left) > 1 and not self._one_by_one:
                done = self._send_run(left, send, published, until)
                left = [firing for firing in left if firing.id not in done]
            if time.monotonic() > until:
                return
            yield from ([firing] for firing in left)

    def _send_run(self, firings: list[FiringRow], send: Send, published: Published, until: float) -> set[str]:
        """Send the firings ahead of their confirms. Returns the ids of those that need no second try."""
        sent = []
        try:
            with self.producer() as producer, producer.confirms.together():
                for firing in firings:
                    first, outcome = producer.confirms.sent + 1, self._send(firing, send, producer)
                    sent.append((firing, outcome, range(first, producer.confirms.sent + 1)))
                    if time.monotonic() > until:
                        break
        except Exception:  # it is logged if it happens again to a message that is sent by itself
            self._one_by_one = True
        taken = [(firing, outcome) for firing, outcome, numbers in sent if producer.confirms.has_taken(numbers)]
        for firing, outcome in taken:
            published.note(firing, outcome)
        return {firing.id for firing, _ in taken}

    def _publish_together(self, firings: Sequence[FiringRow], send: Send, published: Published) -> None:
        with self.producer() as producer, producer.batch() if len(firings) > 1 else contextlib.nullcontext():
            outcomes = [self._send(firing, send, producer) for firing in firings]
        self._one_by_one = False  # only now has a batch left this process
        for firing, outcome in zip(firings, outcomes, strict=True):
            published.note(firing, outcome)

    def _send(self, firing: FiringRow, send: Send, producer: Any) -> Receipt | Ending | str:
        _sending.runtime, _sending.firing, _sending.receipt = self.runtime, firing, None
        task = self.runtime.tasks.get(firing.task)
        task_locks.prepare(task)
        try:
            # Nobody here will read the result, and the backend may be down.
            apps.skip_result_subscription(self.runtime.app.backend, _is_sending)
            with task_locks.not_asked(None if firing.leases == 1 and not firing.started_at else task):
                send(firing, producer)
        except transports.Refused as refusal:
            return str(refusal)
        except Exception as error:
            reached_broker = _sending.receipt is not None and not isinstance(
                error, EncodeError | SerializerNotInstalled
            )
            if reached_broker or isinstance(error, OperationalError | SoftTimeLimitExceeded):
                raise
            return (
                _DECLINED if task_locks.declined(task, error) else f"Its message could not be sent: {error_text(error)}"
            )
        finally:
            _sending.firing = None
            if _sending.receipt:  # the task's lock is taken, and a second try must not be refused for it
                firing.leases = (firing.leases or 0) + 1
                note_unaccounted(firing)
        if _sending.receipt is None and task_locks.declined(task, None):
            return _DECLINED
        if _sending.receipt is None and firing.tracked:
            return "The task's own apply_async sent no message with the firing's id."
        return _sending.receipt or Receipt(firing, "", 0, None)

    def depth(self, queue: str) -> int | None:
        """How many messages the queue holds, or None where the broker cannot tell."""
        with self.producer() as producer:
            can_tell = queue and transports.counts_exactly(producer.connection)
            return transports.queue_depth(producer.connection, queue) if can_tell else None

    def workers_not_reporting(self) -> dict[str, str] | None:
        """As `consumers.not_reporting`. It waits a second for replies, on a connection of its own."""
        connection = self._connect().connection
        try:
            return consumers.not_reporting(self.runtime.app, connection)
        except Exception as error:
            if transports.is_refusal(error):  # our user may not use remote control
                return {}
            raise
        finally:
            connection.collect(socket_timeout=1)
