"""The app that the workers of these tests run. Only a Project imports it, as `shop`."""

import asyncio
import contextlib
import os
import signal
import sys
import time

import celery
from celery import Celery, Task, shared_task, signals
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded, WorkerLostError
from celery.worker.request import Request

from celery_chains import Cancelled, Chains, On, continues_after, current
from tests.support.journal import JOURNAL_VARIABLE, Journal, note
from tests.support.waiting import wait_until

app = Celery("shop")
chains = Chains(app)


def is_released(id):
    return Journal(os.environ[JOURNAL_VARIABLE]).entries(release=id)


def hold(task):
    wait_until(lambda: is_released(task.request.id), timeout=170)
    return "released"


def listen(task):
    while True:
        current().raise_if_cancelled()
        time.sleep(0.02)


def spin(task):
    """Never yields to another greenlet."""
    while not is_released(task.request.id):
        sum(range(200_000))
    return "released"


def outlast_soft_limit(task):
    try:
        hold(task)
    except SoftTimeLimitExceeded:
        return "tidied up"


def ignore_signals(task):
    while True:
        with contextlib.suppress(BaseException):
            return hold(task)


def die_at_the_write(task, result, after):
    """It returns, and its process dies just before or just after the result backend has the result."""
    backend, store = task.backend, task.backend._store_result
    backend._store_result = lambda *args, **kwargs: (after and store(*args, **kwargs), ACTS["die"](task))
    return result


def throw(error):
    raise error


class Wrapper(Exception):
    exc = KeyError("its cause")


ACTS = {
    "return": lambda task: "done",
    "raise": lambda task: throw(ValueError("out of stock")),
    "raise_with_object": lambda task: throw(ValueError("out of stock", task)),
    "leak": lambda task: throw(ValueError("no answer from https://ada:hunter2@example.org/")),
    "large": lambda task: "é" * 2**21,
    "unserializable": lambda task: object(),
    "ignore": lambda task: throw(Ignore()),
    "cancel": lambda task: throw(Cancelled("not today")),
    "reject": lambda task: throw(Reject("bad order", requeue=False)),
    "requeue": lambda task: throw(Reject("later", requeue=True)),
    "retry": lambda task: task.retry(countdown=0, max_retries=2, exc=OSError("flaky")),
    "retry_for_no_error": lambda task: task.retry(countdown=0),
    "retry_for_a_death": lambda task: task.retry(countdown=0, exc=WorkerLostError("of a task that it waited for")),
    "raise_a_death": lambda task: throw(WorkerLostError("of a task that it waited for")),
    "apply_under_own_id": lambda task: [each.apply(task_id=task.request.id) for each in inner_calls()] and "done",
    "undecodable": lambda task: {"__type__": "unknown", "__value__": 1},
    "raise_wrapper": lambda task: throw(Wrapper("out of stock")),
    "retry_with_no_extra": lambda task: task.retry(kwargs={}, countdown=1),
    "retry_later": lambda task: task.retry(countdown=3600),
    "retry_quietly": lambda task: task.retry(countdown=0, throw=False) and None,
    "retry_with_headers": lambda task: task.retry(countdown=0, headers={"colour": "red"}),
    "retry_with_arguments": lambda task: task.retry(("never", "echo"), {"extra": "new"}, countdown=0.2),
    "hold_and_retry": lambda task: hold(task) and task.retry(("never", "echo"), {"extra": "new"}, countdown=0.2),
    "hold_and_raise": lambda task: hold(task) and throw(ValueError("out of stock")),
    "hold_and_die": lambda task: hold(task) and ACTS["die"](task),
    "hold_and_exit": lambda task: hold(task) and sys.exit(3),
    "hold_and_listen": lambda task: hold(task) and listen(task),
    "hold_and_read": lambda task: hold(task) and [[each.result for each in current().parents], current().run.outcome],
    "bare_retry": lambda task: throw(Retry()),
    "echo": lambda task: task.request.kwargs["extra"],
    "die": lambda task: os.kill(os.getpid(), signal.SIGKILL),
    "die_before_the_write": lambda task: die_at_the_write(task, "done", after=False),
    "die_after_the_write": lambda task: die_at_the_write(task, "done", after=True),
    "die_before_a_large_write": lambda task: die_at_the_write(task, "x" * 2**21, after=False),
    "die_after_a_large_write": lambda task: die_at_the_write(task, "x" * 2**21, after=True),
    "exit": lambda task: sys.exit(3),
    "cancel_coroutine": lambda task: throw(asyncio.CancelledError()),
    "hold": hold,
    "ignore_signals": ignore_signals,
    "listen": listen,
    "spin": spin,
    "outlast_soft_limit": outlast_soft_limit,
    "replace_by_extra": lambda task: task.replace(app.signature(task.request.kwargs["extra"])),
    "replace_by_task": lambda task: task.replace(add.s(1, 2)),
    "replace_by_failing_task": lambda task: task.replace(act.si("raise")),
    "replace_by_dying_task": lambda task: task.replace(late.si("die")),
    "replace_by_chain": lambda task: task.replace(add.s(1, 2) | add.s(4)),
    "replace_by_group": lambda task: task.replace(celery.group(add.s(1, 2), add.s(3, 4))),
    "replace_by_groups": lambda task: task.replace(celery.group(add.s(1, 2), add.s(3, 4)) | two_totals()),
    "replace_by_chord": lambda task: task.replace(celery.chord([add.s(1, 2), add.s(3, 4)], total.s())),
    "replace_by_failing_chain": lambda task: task.replace(act.si("raise") | add.si(1, 2)),
    "replace_by_chain_failing_last": lambda task: task.replace(add.si(1, 2) | act.si("raise")),
    "replace_by_failing_group": lambda task: task.replace(celery.group(add.s(1, 2), act.si("raise"))),
    "replace_by_failing_chord": lambda task: task.replace(celery.chord([add.s(1, 2), act.si("raise")], total.s())),
    "replace_by_dying_chain": lambda task: task.replace(act.si("die") | add.si(1, 2)),
    "replace_by_celerys_dying_chain": lambda task: task.replace(celerys_own("die")),
    "replace_by_celerys_holding_chain": lambda task: task.replace(celerys_own("hold", queue=queue_of(task))),
    "replace_by_exiting_chain": lambda task: task.replace(celerys_own("exit")),
    "replace_by_cancelled_chain": lambda task: task.replace(celerys_own("cancel_coroutine")),
    "replace_by_retrying_chain": lambda task: task.replace(act.si("retry", "return") | act.si("retry", "return")),
    "replace_by_celerys_retrying_chain": lambda task: task.replace(celerys_own("retry_for_no_error", "return")),
    "replace_twice": lambda task: task.replace(act.si("replace_by_chain") | add.s(10)),
    "replace_twice_and_fail": lambda task: task.replace(act.si("replace_by_failing_chain") | add.si(1, 2)),
}


def perform(self, *acts, extra=None):
    """Each run of an id does the next of the acts, and the last one from then on."""
    id = self.request.id
    runs = len(Journal(os.environ[JOURNAL_VARIABLE]).entries(event="ran", id=id))
    note(event="ran", id=id, attempt=current().attempt, retries=self.request.retries, headers=self.request.headers)
    return ACTS[acts[min(runs, len(acts) - 1)]](self)


def performer(name, **options):
    return app.task(name=f"shop.{name}", bind=True, shared=False, **options)(perform)


act = performer("act")
late = performer("late", acks_late=True)
requeued = performer("requeued", acks_late=True, reject_on_worker_lost=True)
stubborn = performer("stubborn", autoretry_for=(Exception,), max_retries=2, default_retry_delay=0)
linked = performer("linked")
linked_acked = performer("linked_acked", acks_late=True)  # at its death, by Celery
linked_late = performer("linked_late", acks_late=True, reject_on_worker_lost=True)
RETRIED = {"retry_on_worker_lost": True, "max_retries": 1, "default_retry_delay": 2}
linked_retried = performer("linked_retried", **RETRIED)
linked_late_retried = performer("linked_late_retried", acks_late=True, **RETRIED)


@app.task(shared=False)
def add(a, b):
    return a + b


@app.task(shared=False)
def total(numbers):
    return sum(numbers)


@app.task(shared=False)
def errback(request, error, traceback, then="return"):
    """Celery calls it in the process that fails the task. It acts the first time."""
    note(
        event="errback",
        id=request.id,
        error=type(error).__name__,
        args=list(request.args),
        tenant=request.get("tenant"),
    )
    if len(Journal(os.environ[JOURNAL_VARIABLE]).entries(event="errback", id=request.id)) == 1:
        ACTS[then](None)


def follow(event, result=None):
    parent = current().parent
    note(event=event, parent=parent.id, outcome=parent.outcome, result=result, error=parent.error)


@app.task(shared=False)
def child():
    follow("child")


@continues_after(linked, pass_result=True)
@continues_after(linked_acked, pass_result=True)
@continues_after(linked_late, pass_result=True)
@continues_after(linked_retried, pass_result=True)
@continues_after(linked_late_retried, pass_result=True)
@app.task(shared=False)
def on_success(result):
    follow("on_success", result)


@continues_after(linked, on=On.FAILURE | On.CANCELLATION)
@continues_after(linked_acked, on=On.FAILURE | On.CANCELLATION)
@continues_after(linked_late, on=On.FAILURE | On.CANCELLATION)
@continues_after(linked_retried, on=On.FAILURE | On.CANCELLATION)
@continues_after(linked_late_retried, on=On.FAILURE | On.CANCELLATION)
@app.task(shared=False)
def on_trouble():
    follow("on_trouble")


class OwnRequest(Request):
    def on_accepted(self, *args, **kwargs):
        note(event="own_request", id=self.id)
        super().on_accepted(*args, **kwargs)


class OwnBase(Task):
    Request = OwnRequest

    def before_start(self, task_id, args, kwargs):
        note(event="own_before_start", id=task_id)

    def __call__(self, *args, **kwargs):
        note(event="own_call", id=self.request.id)
        return super().__call__(*args, **kwargs)

    def apply_async(self, args=None, kwargs=None, **options):
        options["headers"] = {**(options.get("headers") or {}), "tenant": "eu"}
        return super().apply_async(args, kwargs, **options)


custom = performer("custom", base=OwnBase)


@shared_task(name="shop.shared")
def shared():
    return current().id


@chains.veto
def closed(context):
    if context.parent:  # which has passed its payload down
        return None
    if context.payload.get("veto") == "raise":
        raise KeyError("calendar")
    return context.payload.get("veto")


@signals.task_success.connect
@signals.task_failure.connect
@signals.task_retry.connect
def act_in_hook(sender, **_):
    """With `extra="hook:die"`, it dies after Celery has stored its state and before it has reported."""
    kind, _, act = str((sender.request.kwargs or {}).get("extra")).partition(":")
    if sender.app is app and kind == "hook" and current().id:
        note(event="hook", id=sender.request.id)
        ACTS[act](sender)


@signals.task_postrun.connect
def die_after_the_report(task, kwargs, **_):
    if task.app is app and kwargs.get("extra") == "die last":
        ACTS["die"](task)


def celerys_own(*first, **options):
    """A chain that the store cannot keep, since a step has an id of its own."""
    return act.si(*first).set(task_id=celery.uuid(), **options) | add.si(1, 2)


def queue_of(task):
    return task.request.delivery_info["routing_key"]


def inner_calls():
    return add.s(1, 2), add.s(1, None)


def two_totals():
    return celery.group(total.s(), total.s())
