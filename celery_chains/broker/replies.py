"""The `rpc://` result backend keeps nothing. It replies to a queue of the thread that called the task."""

import copy
from collections.abc import Mapping
from typing import Any

from celery.backends.rpc import RPCBackend


def address(app: Any) -> dict[str, str]:
    """What to add to a job's stored message, so that its result comes to this thread. It builds no backend."""
    by_rpc = str(app.backend_cls or app.conf.result_backend).partition(":")[0] == "rpc"
    return {"reply_to": app.thread_oid} if by_rpc and not app.current_worker_task else {}


def only_replies(backend: Any) -> bool:
    return isinstance(backend, RPCBackend)


def queues_for(app: Any, message: Mapping[str, Any]) -> list[Any]:
    """The caller's queue, which its sender must declare: a client that enqueues touches no broker."""
    if "reply_to" not in message or not only_replies(app.backend):
        return []
    queue = copy.copy(app.backend.binding)
    queue.name = queue.routing_key = message["reply_to"]
    return [queue]


def prepare(backend: Any, message: Mapping[str, Any]) -> str | None:
    """The address for a reply about a job that may never have been sent."""
    for queue in queues_for(backend.app, message):
        with backend.app.producer_or_acquire() as producer:
            producer.maybe_declare(queue, retry=True, max_retries=1)
    return message.get("reply_to")
