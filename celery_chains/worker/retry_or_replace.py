"""How a running task passes its id on: by a retry, a replacement or a requeue."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from celery import states
from celery.utils.time import maybe_make_aware

from beatstore.engine.completions import ReportKind
from beatstore.model import SECOND, micros
from beatstore.model.limits import Use
from beatstore.model.text import to_json
from celery_chains.broker import call_context, recording
from celery_chains.broker.header import HEADER, RECOVERIES, FiringHeader
from celery_chains.client import plans
from celery_chains.core.messages import is_canvas
from celery_chains.core.runtime import Runtime
from celery_chains.worker import rerunning
from celery_chains.worker.deliveries import Delivery, Following


class RetryOrReplace:
    """What is to follow one attempt, if anything. `kind` is that of its report."""

    def __init__(self, runtime: Runtime, delivery: Delivery, request: Mapping[str, Any]) -> None:
        self.runtime, self.delivery, self.request, self.id = runtime, delivery, request, request["id"]
        #: The attempt's number, or 0 if the store does not know of it.
        self.attempt = delivery.header.attempt if delivery.header else 0
        self.kind: ReportKind | None = None
        self.message: str | None = None
        self.delay = 0
        #: Whether the store has the claim, and so could keep a canvas; and whether it is about to be given one.
        self.claimed = self.storing = False
        #: Its limits, which the steps of a replacement inherit.
        self.limits: list[Use] = []
        self._sent = self.needs_requeue = False

    def on_send(self, send: Callable[..., Any], name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        """The task is sending a message with its own id: a retry, or its replacement.

        The store keeps it instead if it can, and sends it once this attempt has ended and it is due.
        """
        app, request = self.runtime.app, self.request
        if name == request["task"]:  # Celery would show on a retry what was hidden at first
            options = call_context.hidden_arguments(app, request, request["args"], request["kwargs"]) | options
        if self.kind == ReportKind.HANDED_ON:
            result = send(name, args, kwargs, **options)
            self._sent = True
            return result
        if self.delivery.header:
            options["reply_to"] = self.request.get("reply_to")  # Celery gives a replacement the worker's own
            context = recording.headers_of(app, functools.partial(send, name), args, kwargs, options)
            context = call_context.to_pass_on(app, self.request) | context
            if message := rerunning.message_to_resend(app, name, args, kwargs, options, context):
                self.kind, self.message, self.delay = ReportKind.RETRY, message, self._delay(options)
                return self.runtime.app.AsyncResult(self.id)
            options["headers"] = {**(options.get("headers") or {}), HEADER: self._next_header()}
        elif self.delivery.recoveries:
            options["headers"] = {**(options.get("headers") or {}), RECOVERIES: self.delivery.recoveries}
        result = send(name, args, kwargs, **options)
        self.kind, self._sent = ReportKind.HANDED_ON if self.delivery.header else ReportKind.LET_GO, True
        return result

    def may_store(self, signature: Any) -> bool:
        """Whether the replacement is a canvas that the store might keep. What is wrong with one is Celery's to say."""
        request = self.request
        inside_celerys = request.get("chord") or request.get("chain") or self.delivery.step_of
        malformed = is_canvas(signature) and (
            "chord" in signature.options or (signature.get("subtask_type") == "chain" and not signature.tasks)
        )
        self.storing = bool(self.claimed and is_canvas(signature) and not inside_celerys and not malformed)
        return self.storing

    def store(self, canvas: Any) -> bool:
        """Keep the canvas for the report. Returns False if it has to stay Celery's own."""
        app, request, self.storing = self.runtime.app, self.request, False
        recorder = recording.Recorder(app, inherited=call_context.to_pass_on(app, request))
        if is_canvas(canvas):
            with contextlib.suppress(plans.NotStorable):
                callbacks: dict[str, Any] = {name: request.get(name) for name in ("callbacks", "errbacks")}
                inherited = [use._replace(of_task=False) for use in self.limits]
                plan = plans.plan_of(self.runtime, canvas, recorder, only_json=True, inherited=inherited, **callbacks)
                self.kind, self.message = ReportKind.REPLACED, to_json(plan)
        self.claimed = self.kind == ReportKind.REPLACED
        return self.claimed

    def on_replace(self, signature: Any) -> None:
        """Mark the steps of a replacement that Celery must carry: a canvas, or whatever replaces a plain run."""
        if self.delivery.header and not signature.get("subtask_type"):
            return
        if step_of := self.delivery.step_of:
            signature.stamp(Following(step_of.to_json()))
        elif self.attempt:
            signature.stamp(Following(self._next_header()))
        self.kind = ReportKind.HANDED_ON if self.attempt and not step_of else ReportKind.LET_GO

    def on_end(self, state: str, value: Any, acks_late: bool) -> None:
        if self.kind in (ReportKind.HANDED_ON, ReportKind.LET_GO) and state == states.FAILURE and not self._sent:
            self.kind = None  # its replacement could not be sent
        elif self.kind is None and state == states.REJECTED and value.requeue:
            if self.delivery.header:
                self.kind, self.delay = ReportKind.RETRY, SECOND
            elif acks_late:
                self.kind, self.needs_requeue = ReportKind.LET_GO, True

    def _delay(self, options: Mapping[str, Any]) -> int:
        if self.runtime.app.conf.task_always_eager:
            return 0
        if options.get("countdown"):
            return max(0, int(options["countdown"] * SECOND))
        if eta := options.get("eta"):
            eta = datetime.fromisoformat(eta) if isinstance(eta, str) else eta
            now = self.runtime.database.config.local_time()
            return max(0, micros(maybe_make_aware(eta, self.runtime.app.timezone)) - now)
        return 0

    def _next_header(self) -> str:
        database = self.runtime.database
        store = self.delivery.header.store if self.delivery.header else str(database.identity)
        return FiringHeader(store, database.label, self.attempt + 1, follows=self.id).to_json()
