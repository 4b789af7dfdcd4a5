"""Finding the workers that take a queue's messages and do not report to any store, by Celery's remote control."""

from typing import Any

from celery_chains.compat import transports

#: A key that a reporting worker has among its `inspect stats`.
REPORTS = "celery-chains"


def not_reporting(app: Any, connection: Any) -> dict[str, str] | None:
    """By queue, the name of such a worker, or None if no worker of any kind answered.

    The empty name stands for any queue that a pattern is bound to.
    """
    if not connection.supports_exchange_type("fanout"):  # the broker has no remote control
        return {}
    if not (stats := transports.ask_workers(app, connection, "stats")):
        return None
    if not (names := [name for name, reply in stats.items() if REPORTS not in reply and "error" not in reply]):
        return {}
    found = {}
    for name, queues in transports.ask_workers(app, connection, "active_queues", names).items():
        for queue in queues if isinstance(queues, list) else ():
            found[queue["name"]] = name
            if (queue.get("exchange") or {}).get("type") != "direct":
                found[""] = name
    return found
