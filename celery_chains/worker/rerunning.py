"""What the store needs in order to run a task again: whether it may, and the message to send."""

from collections.abc import Mapping
from typing import Any

from celery.app.task import Context as Request

from beatstore.engine.adoption import PlainRun
from beatstore.model.errors import InvalidTrigger
from celery_chains.broker import call_context
from celery_chains.broker.header import DELIVERY, HEADER, RECOVERIES, SENT_AGAIN
from celery_chains.broker.recording import NOT_OPTIONS
from celery_chains.client import limits
from celery_chains.core.messages import Asked, Call, plain_options
from celery_chains.core.runtime import runtime_of
from celery_chains.worker.deliveries import Delivery


def recovers(task: Any) -> bool:
    """Whether the task itself says that it may run again after its process died."""
    return bool(task.acks_late or getattr(task, "retry_on_worker_lost", False))


def message_to_resend(
    app: Any, name: str, args: Any, kwargs: Any, options: Mapping[str, Any], context: Mapping[str, Any]
) -> str | None:
    """The arguments of `send_task` as stored text, if they can be."""
    kept = {name: value for name, value in options.items() if name not in (*NOT_OPTIONS, "headers", "eta", "countdown")}
    stamps = {name: kept.get(name) for name in kept.get("stamped_headers") or ()}
    call = Call(name, None, list(args or ()), dict(kwargs or {}), plain_options(kept) | stamps)
    return _text_of(call, app, task=name, context=context, asked=Asked.ALL)


def _text_of(call: Call, app: Any, **extra: Any) -> str | None:
    try:
        return call.to_json(app, **extra)
    except InvalidTrigger:
        return None


def same_again(task: Any, request: Mapping[str, Any], delivery: Delivery) -> str | None:
    """The message of this request, with its place in any canvas of Celery's."""
    app, args, kwargs = task.app, request["args"], request["kwargs"]
    options = {**task.signature_from_request(Request(dict(request))).options, "serializer": delivery.serializer(task)}
    options |= call_context.hidden_arguments(app, request, args, kwargs)
    return message_to_resend(app, task.name, args, kwargs, options, call_context.to_pass_on(app, request))


def send_same(task: Any, request: Mapping[str, Any], delivery: Delivery, **options: Any) -> None:
    """Give the broker the message of this request, whether or not the store could keep it."""
    app, args, kwargs = task.app, request["args"], request["kwargs"]
    options |= task.signature_from_request(Request(dict(request)), args, kwargs).options
    options |= call_context.hidden_arguments(app, request, args, kwargs)
    headers = {name: value for name, value in (options.get("headers") or {}).items() if name != DELIVERY}
    counts = {RECOVERIES: delivery.recoveries, SENT_AGAIN: delivery.is_sent_again}
    headers |= {HEADER: delivery.header.to_json()} if delivery.header else counts
    app.send_task(task.name, args, kwargs, **options | {"headers": headers, "serializer": delivery.serializer(task)})


def plain_run(task: Any, request: Mapping[str, Any], delivery: Delivery) -> PlainRun:
    args, kwargs = request["args"], request["kwargs"]
    app, route, serializer = task.app, request.get("delivery_info") or {}, delivery.serializer(task)
    options = {"queue": route["routing_key"]} if route.get("routing_key") and not route.get("exchange") else {}
    options |= {} if serializer == task.serializer else {"serializer": serializer}
    context, hidden = call_context.to_pass_on(app, request), call_context.hidden_arguments(app, request, args, kwargs)
    # It has been through its task's own `apply_async`, which must not change it again for an operator's retry.
    message = _text_of(
        Call(task.name, task, list(args), kwargs, options | hidden), app, context=context, asked=Asked.ALL
    )
    again = same_again(task, request, delivery) if task.acks_late else None
    parent_id, root_id = (id and str(id)[:255] for id in (request.get("parent_id"), request.get("root_id")))
    return PlainRun(
        task.name,
        message,
        again,
        request.get("retries") or 0,
        bool(route.get("redelivered") or delivery.is_sent_again),
        None if parent_id == request["id"] else parent_id,  # Celery makes a retry the child of its own task
        root_id,
        app=runtime_of(task.app).name,
        is_limited=bool(limits.of_task(task)),
        recoveries=delivery.recoveries,
        is_sent_again=delivery.is_sent_again,
    )
