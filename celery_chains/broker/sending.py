"""Turning a stored firing back into the call that Celery sends."""

import copy
import functools
from typing import Any

from celery import Task
from kombu import Queue

from beatstore.model import instant_or_none
from beatstore.model.rows import FiringRow
from celery_chains.broker import call_context, overrides, replies
from celery_chains.broker.header import ERRBACK
from celery_chains.compat import task_locks, tasks
from celery_chains.core import codec, packing, tracing
from celery_chains.core.messages import Asked
from celery_chains.core.runtime import Runtime


def options_of(firing: FiringRow) -> dict[str, Any]:
    """What links a firing to its parent in Flower, and keeps a resend from starting its expiry anew."""
    options = {"root_id": firing.root_id, "parent_id": firing.parent_id, "expires": instant_or_none(firing.expires_at)}
    return {name: value for name, value in options.items() if value is not None}


class _Restoring:
    """A producer that puts a message's recorded context and packed body back, after all others have had their say."""

    def __init__(self, producer: Any, app: Any, message: dict[str, Any]) -> None:
        self._producer, self._app, self._message = producer, app, message
        #: The headers that may stay although they were not recorded.
        self.allowed = set(message["options"].get("headers") or ())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        headers, options["body"] = options.get("headers") or {}, body
        if "task" in headers and (context := self._message.get("context")) is not None:
            for name in call_context.of_headers(self._app, headers):  # they would be the sender's, or another job's
                if name not in self.allowed and not call_context.is_trace(name):
                    del headers[name]
            headers.update(context)
        if "task" in headers and "packed" in self._message:
            options |= packing.as_published(self._message["packed"])
        if "task" in headers and (queue := replies.prepare(self._app, self._message, self._producer)):
            options["reply_to"] = queue
        return self._producer.publish(options.pop("body"), **options)


def send_stored(runtime: Runtime, firing: FiringRow, producer: Any) -> None:
    """Send the message that the store has. The task's own `apply_async` is called, unless it has had its say."""
    app, message = runtime.app, codec.loads(firing.next_message or firing.message)
    if message is None:
        raise LookupError("its arguments were not stored")
    name, options = message.get("task", firing.task), message["options"]
    known: Any = app.amqp.queues
    if "queue" in message and options.get("queue") not in (*known, *known.aliases):
        options["queue"] = Queue.from_dict(options["queue"], **message["queue"])
        options["queue"].max_priority = message["queue"]["max_priority"]
    restoring, task = _Restoring(producer, app, message), runtime.tasks.get(name)
    ours: dict[str, Any] = {"task_id": firing.id, "producer": restoring}
    options = {**message.get("caller", {}), **options, **options_of(firing), **ours}
    if context := message.get("context"):
        options["headers"] = {**(options.get("headers") or {}), **copy.deepcopy(context)}

    def send(args: Any, kwargs: Any, changed: dict[str, Any]) -> Any:
        if done:  # a class below a lock's in the task's bases is called all the same
            args, kwargs = (codec.loads(firing.next_message or firing.message)[part] for part in ("args", "kwargs"))
        if "asked" in message:
            changed |= {name: options[name] for name in message["options"] if name != "headers"}
        else:
            restoring.allowed.update(changed.get("headers") or ())
        return app.send_task(name, args, kwargs, **changed | ours)

    args, kwargs, done = message["args"], message["kwargs"], firing.next_message or message.get("asked") == Asked.ALL
    with tracing.own_trace(firing.run_id if firing.is_step else None), overrides.sending_although_eager(app):
        if task is None or ERRBACK in (options.get("headers") or ()):
            send(args, kwargs, message.get("task_options", {}) | options)
        elif tasks.has_own_apply_async(task) or app.conf.task_always_eager:
            apply_async = (task_locks.base_of(task) or Task).apply_async.__get__(task) if done else task.apply_async
            overrides.call(task, functools.partial(apply_async, args, kwargs, **options), send)
        else:
            task.apply_async(args, kwargs, **options)
