"""A call of a Celery task, and the JSON object that the store keeps of it.

That has `args`, `kwargs` and the `options` of `apply_async`, and may have:

    task_options    what the task's definition adds, for a sender that does not import it
    context         the headers of the call that stored it
    caller          the ids of the task that stored it, for Flower
    reply_to        the queue of the thread that stored it, if results come by `rpc://`
    asked           an `Asked`
    steps           the plan of a canvas, as `beatstore/engine/canvases.py` describes it
    packed          the arguments as another serializer wrote them
    task, queue     for a retry, the task to run next; for a link, how to declare its queue
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from celery import Task
from celery.canvas import Signature, chunks, xmap, xstarmap
from kombu import Exchange, Queue
from kombu.common import Broadcast

from beatstore.model.errors import InvalidTrigger
from celery_chains.compat import apps
from celery_chains.compat import tasks as compat
from celery_chains.core import codec, packing
from celery_chains.core.checks import check_options, checked_name

#: Our fields that `.set(...)` may give a task's signature, and the rest, which are refused there.
_SETTABLE = ("limits", "exclusive", "wait_for")
#: Our fields that a call of Celery's own is refused for. The others are words that an app may pass for its own ends.
ONLY_OURS = frozenset(
    f"{' '.join(_SETTABLE)} fire_priority overlap overlap_scope misfire recover pass_result keep_payload finish_within "
    "on_late pause_after_failures unique unique_until debounce debounce_max".split()
)
OUR_FIELDS = ONLY_OURS.union(
    ("name", "group", "description", "schedule", "start_at", "end_at", "at", "delay", "calendar", "jitter"),
    ("after", "on", "on_failure", "payload", "hold"),
)


def take_fields(options: dict[str, Any], whose: str, allowed: Collection[str] = _SETTABLE) -> dict[str, Any]:
    """Take our fields out of a signature's options. `timeout` is kombu's, except beside `wait_for`."""
    ours = OUR_FIELDS.intersection(options).difference(options.get("stamped_headers") or ())
    if refused := sorted(ours.difference(allowed)):
        raise InvalidTrigger(f"`{refused[0]}` cannot be set on {whose}. Give it to enqueue, then or Trigger.")
    return {name: options.pop(name, None) for name in (*ours, *["timeout"] * ("wait_for" in ours))}


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with kombu's objects and enum members replaced by what they stand for."""
    plain = {}
    for name, value in options.items():
        if isinstance(value, Queue | Exchange):
            value = value.name
        elif isinstance(value, enum.Enum):
            value = value.value
        elif isinstance(value, timedelta):
            value = value.total_seconds()
        if value is not None:
            plain[name] = value
    return plain


def is_canvas(given: object) -> bool:
    return issubclass(type(given), chunks) or (issubclass(type(given), Signature) and bool(given.get("subtask_type")))  # type: ignore[attr-defined]


class Asked(enum.StrEnum):
    """How far the task's own `apply_async` had its say when the call was stored."""

    HEADERS = enum.auto()  # it is called again at the send, but changes no header, nor an option that is stored
    ALL = enum.auto()  # it is not called again


@dataclass
class Call:
    name: str
    task: Any = None  # None if this process does not define it
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    #: What `broker/recording.py` has noted, as further parts of the stored message.
    recorded: dict[str, Any] = field(default_factory=dict)
    #: Those of our fields that its signature sets.
    fields: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Any, tasks: Mapping[str, Any]) -> Call:
        """From a signature, a task or a task's name."""
        if isinstance(given, Signature):
            if is_canvas(given):
                raise InvalidTrigger(
                    "A canvas is not one task, as it must be here. Name a task, which may call self.replace(canvas)."
                )
            name = checked_name(given["task"], "The task's name")
            task = compat.bound_to(given) or tasks.get(name)
            call = cls(name, task, list(given["args"]), dict(given["kwargs"]), plain_options(given["options"]))
            call.fields = take_fields(call.options, f"the signature of {name}")
            if isinstance(given, xmap | xstarmap):  # as their own `apply_async` does
                call.kwargs["it"] = list(call.kwargs["it"])
                call.options.setdefault("route_name", call.kwargs["task"]["task"])
            return call
        if isinstance(given, Task):
            return cls(checked_name(given.name, "The task's name"), apps.behind(given))
        if isinstance(given, str):
            return cls(checked_name(given, "The task's name"), tasks.get(given))
        raise InvalidTrigger(
            f"{given!r:.80} is not a task. Give a Celery task, its name, or a signature such as task.s(1, 2)."
        )

    def check(self, pass_result: bool) -> None:
        if "task_id" in self.options:
            raise InvalidTrigger(f"The signature of {self.name} sets task_id, but the store gives each firing its id.")
        check_options(self.options)
        if self.task is not None:
            try:
                compat.check_arguments(self.task, [None, *self.args] if pass_result else self.args, self.kwargs)
            except TypeError as error:
                first = " With pass_result=True the parent's result comes first." if pass_result else ""
                raise InvalidTrigger(f"The arguments do not fit the task {self.name}: {error}.{first}") from None

    def task_options(self) -> dict[str, Any]:
        """What the task's own definition adds, for a sender that does not import it."""
        if self.task is None:
            return {}
        return plain_options(compat.own_options(self.task))

    def is_broadcast(self, app: Any) -> bool:
        """Whether every worker should run it. It cannot be tracked then, since the gate would let only one."""
        if not any(isinstance(queue, Broadcast) for queue in app.amqp.queues.values()):
            return False
        route = app.amqp.router.route(self.task_options() | self.options, self.name, tuple(self.args), self.kwargs)
        return isinstance(route.get("queue"), Broadcast)

    def exclusive_name(self, asked: bool | str = False) -> str | None:
        asked = asked or self.fields.get("exclusive") or getattr(self.task, "exclusive", False)
        if not asked:
            return None
        return self.name if asked is True else checked_name(asked, "exclusive")

    def serializer(self, app: Any) -> str:
        return str(self.options.get("serializer") or getattr(self.task, "serializer", None) or app.conf.task_serializer)

    def needs_packing(self, app: Any) -> bool:
        return self.serializer(app) != "json" and not packing.survives_json(self.args, self.kwargs, self.options)

    def to_json(self, app: Any, pass_result: bool = False, **extra: Any) -> str:
        if self.serializer(app) != "pickle":
            self.args, self.kwargs = compat.dump_models(self.task, self.args, self.kwargs)
        message = {"args": self.args, "kwargs": self.kwargs, "options": self.options}
        if self.needs_packing(app):
            if pass_result or app.conf.task_protocol != 2:
                raise InvalidTrigger(
                    f"JSON would change the arguments of {self.name}, and under {self.serializer(app)} they cannot be "
                    f"{'joined with a result' if pass_result else 'sent by protocol 1'}. Use lists, dicts with text "
                    "as keys, and plain values."
                )
            message = packing.pack(self.name, self.args, self.kwargs, self.options, self.serializer(app))
        return codec.dumps({**message, **extra, **self.recorded}, f"The arguments of {self.name}")

    def to_stored(self, app: Any, pass_result: bool = False) -> str:
        return self.to_json(app, pass_result, task_options=self.task_options())
