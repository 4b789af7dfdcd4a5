"""The `rpc://` result backend keeps nothing. It replies to a queue of the thread that called the task."""

import copy
from collections.abc import Mapping
from typing import Any

from celery.backends.rpc import RPCBackend

from celery_chains.compat import transports


def backend_kind(app: Any) -> str:
    """Such as `redis` or `rpc`, or empty if the app has no result backend. It builds none, since that may connect."""
    kind = str(app.backend_cls or app.conf.result_backend or "").partition(":")[0]
    return "" if kind == "disabled" else kind


def address(app: Any) -> dict[str, str]:
    """What to add to a job's stored message, so that its result comes to this thread."""
    return {"reply_to": app.thread_oid} if backend_kind(app) == "rpc" and not app.current_worker_task else {}


def only_replies(backend: Any) -> bool:
    return isinstance(backend, RPCBackend)


def prepare(app: Any, message: Mapping[str, Any], producer: Any = None) -> str | None:
    """The queue for a job's reply. It is declared here, since a client that enqueues touches no broker."""
    if (name := message.get("reply_to")) and only_replies(app.backend):
        queue = copy.copy(app.backend.binding)
        queue.name = queue.routing_key = name
        with app.producer_or_acquire(producer) as using:
            transports.declare_if_allowed(using.connection, queue)
    return name
