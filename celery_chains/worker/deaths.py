"""What Celery owes a task whose process has died: calling its errbacks, and failing the chord or chain that it is in.

Its worker may die too, so a job does it. The claim leaves that job with the store, for the death that ends the firing.
"""

from collections.abc import Mapping
from typing import Any

from celery import Task, shared_task, states
from celery.app.task import Context as Request
from celery.exceptions import WorkerLostError

from beatstore.model.keys import is_random
from beatstore.model.text import to_json
from celery_chains.broker import backend_calls, call_context, result_backend
from celery_chains.core.context import current
from celery_chains.core.runtime import runtime_of
from celery_chains.worker import rerunning
from celery_chains.worker.deliveries import Delivery

#: The prefix keeps it out of the lists of an app's tasks, as it does Celery's own helpers.
TASK = "celery.chains_errbacks"
#: The parts of a request that Celery tells of its failure.
TOLD = ("errbacks", "chord", "chain")
_OF_REQUEST = (
    *TOLD,
    *("id", "task", "args", "kwargs", "argsrepr", "kwargsrepr", "shadow", "retries", "ignore_result", "reply_to"),
    *("root_id", "parent_id", "group", "group_index", "stamps", "stamped_headers", "correlation_id"),
    *("origin", "hostname", "delivery_info", "eta", "expires", "timelimit"),
)
_ROUTE = ("queue", "exchange", "routing_key", "priority")


def job_for(task: Any, request: Mapping[str, Any], delivery: Delivery) -> str | None:
    """The columns of the job, as JSON. None if nothing is owed, or it has to stay Celery's to do."""
    if delivery.is_left_to_celery or not any(request.get(name) for name in TOLD):
        return None
    app, id, like_a_retry = task.app, request["id"], task.signature_from_request(Request(dict(request))).options
    options = {name: like_a_retry.get(name) for name in _ROUTE}
    options |= {"serializer": delivery.serializer(task), "argsrepr": repr((id,)), "kwargsrepr": "{}"}
    options |= {"parent_id": id, "root_id": request.get("root_id") or id, "ignore_result": True}
    whole: dict[str, Any] = {name: request[name] for name in _OF_REQUEST if name in request}
    context = call_context.to_pass_on(app, request)
    bare: dict[str, Any] = whole | {"args": [], "kwargs": {}}
    for kept in (whole, bare):  # arguments may be too large for the store
        if message := rerunning.message_to_resend(app, TASK, [kept], {}, options, context):
            return to_json({"task": TASK, "message": message, "sender": runtime_of(app).name})
    return None


@shared_task(name=TASK, base=Task, bind=True, max_retries=None, default_retry_delay=5)
def call_errbacks(self: Any, kept: dict[str, Any]) -> None:
    task, request = self.app.tasks.get(kept["task"], self), Request((self.request.headers or {}) | kept)
    in_canvas = bool(request.chord or request.chain)
    # Under an id that its caller chose, a success may be another run's. But a canvas must not count a step twice.
    asks = result_backend.keeps_result(task, kept) and (in_canvas or is_random(kept["id"]))
    try:
        if asks and _has_succeeded(task, kept):
            return  # it died after it had succeeded, and its callbacks have been sent
    except Exception as error:  # each backend has errors of its own
        if in_canvas:
            raise self.retry(exc=error) from None
    died = WorkerLostError((parent := current().parent) and parent.error)
    task.backend.mark_as_failure(kept["id"], died, request=request, store_result=in_canvas)


def _has_succeeded(task: Any, kept: dict[str, Any]) -> bool:
    state = backend_calls.call_for_task(task, lambda: result_backend.state_in(task.backend, kept["id"], kept))
    return state == states.SUCCESS
