"""A call's context: the headers that the app and its tools add to a message, such as a tenant or a trace."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from celery.app.task import Context as Request
from celery.utils.saferepr import saferepr

from celery_chains.broker.header import DELIVERY, ERRBACK, HEADER, RECOVERIES, SENT_AGAIN

# Sentry keeps a copy of the headers under the name "headers".
_TRACE = re.compile(
    r"headers$|trace(parent|state)$|sentry-|(x-)?b3\b|x-(datadog|amzn-trace|cloud-trace)|uber-trace-id|newrelic", re.I
)
_REQUEST_ID = re.compile(r"(x[-_])?((request|correlation|parent_task)[-_]id)$", re.I)
_OF_ONE_MESSAGE = re.compile(
    r"x-((first-|last-)?death|delivery-count|acquired-count)|sentry-monitor-|celery_beat_task|periodic_task_name"
)


@functools.cache
def _celerys_own(app: Any) -> frozenset[str]:
    return frozenset(
        {
            *app.amqp.as_task_v2("id", "name").headers,
            *vars(Request),
            "compression",
            HEADER,
            DELIVERY,
            ERRBACK,
            RECOVERIES,
            SENT_AGAIN,
        }
    ) - {"headers"}


def is_trace(name: str) -> bool:
    return name == "baggage" or bool(_TRACE.match(name))


def of_headers(app: Any, headers: Mapping[str, Any]) -> dict[str, Any]:
    own = _celerys_own(app)
    return {name: value for name, value in headers.items() if name not in own}


def to_pass_on(app: Any, request: Mapping[str, Any]) -> dict[str, Any]:
    """What the children of a delivery inherit from its request."""

    def lasting(headers: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in of_headers(app, headers).items() if not _OF_ONE_MESSAGE.match(name)}

    context = lasting(request)
    if nested := context.pop("headers", None):
        context["headers"] = lasting(nested)
    return context


def without_trace(context: Mapping[str, Any]) -> dict[str, Any]:
    """Baggage is the app's own and stays, but for Sentry's part of it."""
    baggage = ",".join(item for item in str(context.get("baggage", "")).split(",") if not _TRACE.match(item.strip()))
    kept = {name: value for name, value in context.items() if not is_trace(name)}
    return kept | ({"baggage": baggage} if baggage else {})


def without_request_ids(context: Mapping[str, Any]) -> dict[str, Any]:
    """What is left tells tenants apart, and not requests. django-structlog keeps its ids in a dict of its own."""

    def lasting(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if not _REQUEST_ID.match(name)}

    kept = lasting(without_trace(context))
    return kept | {name: lasting(kept[name]) for name in ("__django_structlog__",) if isinstance(kept.get(name), dict)}


def hidden_arguments(app: Any, headers: Mapping[str, Any], args: Any, kwargs: Any) -> dict[str, str]:
    """The `argsrepr` and `kwargsrepr` of a message, unless they are just what Celery makes of its arguments."""

    def usual(value: Any, size: int) -> str:
        return saferepr(value, size, maxlevels=app.conf.get("task_repr_maxlevels", 3))

    amqp, hidden = app.amqp, {}
    if (shown := headers.get("argsrepr")) is not None and all(
        shown != usual(kind(args or ()), amqp.argsrepr_maxsize) for kind in (tuple, list)
    ):
        hidden["argsrepr"] = str(shown)
    if (shown := headers.get("kwargsrepr")) is not None and shown != usual(kwargs or {}, amqp.kwargsrepr_maxsize):
        hidden["kwargsrepr"] = str(shown)
    return hidden
