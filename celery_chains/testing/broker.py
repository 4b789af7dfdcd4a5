"""What stands in for the broker in a Simulation: a list of messages, each with the time that it is due."""

import heapq
import itertools
from collections.abc import Callable
from datetime import datetime
from typing import Any

from kombu import Connection, serialization

from beatstore.model import micros
from celery_chains.broker.publisher import Publisher
from celery_chains.core.runtime import Runtime


class InlineProducer:
    """Messages are built and serialized by Celery as usual, and come out as the requests that a worker sees."""

    channel = confirms = None
    can_batch = False

    def __init__(self, clock: Callable[[], int]) -> None:
        self.connection = Connection("memory://")
        self.waiting: list[tuple[int, int, dict[str, Any]]] = []
        self._clock, self._order = clock, itertools.count()

    def publish(self, body: Any, headers: Any = None, serializer: Any = None, **properties: Any) -> None:
        if not headers or "task" not in headers:  # an event
            return
        content_type, encoding, data = properties.get("content_type"), properties.get("content_encoding", ""), body
        if content_type is None:
            content_type, encoding, data = serialization.dumps(body, serializer)
        args, kwargs, canvas = serialization.loads(data, content_type, encoding, accept=[content_type])
        delivery = {name: properties.get(name) for name in ("exchange", "routing_key")}
        delivery |= {"priority": properties.get("priority") or 0, "redelivered": False}
        request = {**headers, **canvas, "args": args, "kwargs": kwargs, "delivery_info": delivery}
        request |= {
            "content_type": content_type,
            "hostname": "simulation",
            "is_eager": False,
            "correlation_id": headers["id"],
            "reply_to": properties.get("reply_to"),
        }
        due = micros(datetime.fromisoformat(headers["eta"])) if headers["eta"] else self._clock()
        heapq.heappush(self.waiting, (due, next(self._order), request))

    def next_request(self) -> dict[str, Any] | None:
        return heapq.heappop(self.waiting)[2] if self.waiting and self.waiting[0][0] <= self._clock() else None


class InlinePublisher(Publisher):
    def __init__(self, runtime: Runtime, producer: InlineProducer) -> None:
        super().__init__(runtime)
        self._inline = producer

    def _connect(self) -> Any:
        return self._inline

    def workers_not_reporting(self) -> dict[str, str]:
        return {}
