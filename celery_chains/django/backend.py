"""A backend for `django.tasks`. Each task is a job, stored in the caller's transaction and run by a Celery worker."""

import json
import math
import traceback
from datetime import datetime
from typing import Any

from celery import current_app, shared_task
from celery.utils.imports import symbol_by_name
from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from beatstore.db.transaction import Tx
from beatstore.engine import history
from beatstore.model import Outcome, instant_or_none
from beatstore.model.errors import InvalidTrigger
from beatstore.model.rows import FiringRow, RecordRow, TriggerRow
from beatstore.model.states import FiringState
from beatstore.queries import listings
from celery_chains.client.chains import Chains
from celery_chains.compat import apps
from celery_chains.compat import django_tasks as tasks
from celery_chains.core import codec, stored
from celery_chains.core.context import current
from celery_chains.core.store import Store

_RUN = "celery_chains.django.run"
_AS_TEXT = "__json_text__"
_Status = tasks.base.TaskResultStatus


class TasksBackend(tasks.BaseTaskBackend):  # type: ignore[misc]
    """Its one option is `"app"`, the dotted path of the Celery app, if that is not Celery's current one."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        Chains(self.app)  # so that its workers report to the store

    @property
    def app(self) -> Any:
        return symbol_by_name(self.options["app"]) if "app" in self.options else apps.behind(current_app)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        _declared(task.module_path)
        run_after = task.run_after and (task.run_after if settings.USE_TZ else task.run_after.astimezone())
        about = {
            "backend": self.alias,
            "queue_name": task.queue_name,
            "priority": task.priority,
            "run_after": task.run_after and task.run_after.isoformat(),
            "enqueued_at": timezone.now().isoformat(),
        }
        call: list[Any] = [task.module_path, _pack(args), _pack(kwargs), about]
        queue = None if task.queue_name == tasks.base.DEFAULT_TASK_QUEUE_NAME else task.queue_name
        options = {"shadow": task.module_path, "queue": queue, "priority": self._broker_priority(task.priority)}
        job = Chains(app := self.app).enqueue(
            app.signature(_RUN, call, options=options),
            # A time that has passed is no misfire.
            at=run_after if run_after and run_after > timezone.now().astimezone() else None,
            fire_priority=5 + task.priority,
            description=task.module_path,
        )
        result = _result(job.id, *call)
        tasks.signals.task_enqueued.send(type(self), task_result=result)
        return result

    def _broker_priority(self, priority: int) -> int:
        """Django's run from -100 to 100, highest first. Redis has four levels, lowest first."""
        conf = self.app.conf
        if str(conf.broker_write_url).startswith(("redis", "sentinel")):
            return 0 if priority > 0 else 3 if priority == 0 else 6 if priority > -50 else 9
        middle = (highest := conf.task_queue_max_priority or 10) // 2
        steps = math.ceil(abs(priority) / 100 * (highest - middle if priority > 0 else middle))
        return int(middle + steps if priority > 0 else middle - steps)

    def get_result(self, result_id: str) -> Any:
        store, id, earlier = Chains(self.app)._scope, str(result_id), list[RecordRow]()
        found = store.read(lambda tx: _find(tx, id)) if len(id) == 36 and id.isprintable() else None
        while isinstance(found, RecordRow) and (retry := found.retried_as):  # an operator has retried it
            earlier.append(found)
            found = store.read(lambda tx: _find(tx, retry))
        if found is None or found.task != _RUN:
            raise tasks.TaskResultDoesNotExist(result_id)
        result = _result(id, *stored.call(store.read, store.app, found.message)["args"])
        attempts = sum(record.attempts for record in earlier)
        result.errors.extend(_error(store, record) for record in earlier)
        if isinstance(found, FiringRow):
            running = found.state == FiringState.RUNNING
            attempts += found.attempt - (not running)
            times = _times(started_at=found.started_at, last_attempted_at=found.claimed_at)
            tasks.change(result, status=_Status.RUNNING if running else _Status.READY, **times)
        elif isinstance(found, RecordRow):
            attempts += found.attempts
            times = _times(
                started_at=found.started_at, last_attempted_at=found.started_at, finished_at=found.finished_at
            )
            if found.outcome == Outcome.SUCCEEDED:
                value = _unpack(stored.result(store.read, store.app, found.result))
                tasks.change(result, status=_Status.SUCCESSFUL, return_value=value, **times)
            else:
                result.errors.append(_error(store, found))
                tasks.change(result, status=_Status.FAILED, **times)
        result.worker_ids.extend(["celery"] * attempts)  # the store does not keep their names
        return result


def _find(tx: Tx, id: str) -> RecordRow | FiringRow | TriggerRow | None:
    """In the order in which a job's rows come and go, so that one which moves on meanwhile is not missed."""
    waiting, firing = tx.get(TriggerRow, id), tx.get(FiringRow, id)
    return firing or listings.outcome_of(tx, id) or waiting or history.latest(tx, id)


def _times(**moments: int | None) -> dict[str, datetime | None]:
    aware = {name: instant_or_none(moment) for name, moment in moments.items()}
    return {name: at if at is None or settings.USE_TZ else timezone.make_naive(at) for name, at in aware.items()}


def _error(store: Store, record: RecordRow) -> Any:
    if record.failure:
        failure = codec.loads(record.failure)
        path = f"{failure['exc_module']}.{failure['exc_type']}"
    else:
        path = _path_of(stored.exception(store.app, record))
    return tasks.base.TaskError(exception_class_path=path, traceback=stored.traceback(record) or str(record.reason))


def _path_of(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def _pack(value: Any) -> Any:
    """As plain JSON. Celery would take a dict with `__type__` for a date or the like, so such a value goes as text."""
    text = json.dumps(plain := tasks.normalize_json(value))
    return {_AS_TEXT: text} if '"__type__"' in text or _AS_TEXT in text else plain


def _unpack(value: Any) -> Any:
    return json.loads(value[_AS_TEXT]) if isinstance(value, dict) and _AS_TEXT in value else value


def _declared(path: str) -> Any:
    """The task of that name. Nothing else is ever called, whatever a message asks for."""
    found = None if "__main__" in path.split(".") else import_string(path)
    if not isinstance(found, tasks.base.Task) or found.module_path != path:
        raise InvalidTrigger(f"{path} is not declared with @task in a module that workers can import.")
    return found


def _result(id: str, path: str, args: list[Any], kwargs: dict[str, Any], about: dict[str, Any]) -> Any:
    chosen = {name: about[name] for name in ("backend", "queue_name", "priority")}
    task = _declared(path).using(**chosen, run_after=about["run_after"] and datetime.fromisoformat(about["run_after"]))
    return tasks.base.TaskResult(
        task=task,
        id=id,
        status=_Status.READY,
        enqueued_at=datetime.fromisoformat(about["enqueued_at"]),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=_unpack(args),
        kwargs=_unpack(kwargs),
        backend=about["backend"],
        errors=[],
        worker_ids=[],
    )


@shared_task(name=_RUN, bind=True, ignore_result=True)
def run(self: Any, path: str, args: list[Any], kwargs: dict[str, Any], about: dict[str, Any]) -> Any:
    result, now = _result(self.request.id, path, args, kwargs, about), timezone.now()
    task, sender = result.task, type(result.task.get_backend())
    tasks.change(result, status=_Status.RUNNING, started_at=now, last_attempted_at=now)
    result.worker_ids.extend([self.request.hostname] * max(current().attempt, 1))
    tasks.signals.task_started.send(sender, task_result=result)
    try:
        context = [tasks.base.TaskContext(task_result=result)] if task.takes_context else []
        value = _pack(task.call(*context, *_unpack(args), **_unpack(kwargs)))
        codec.dumps(value, "The result")  # one that the store cannot keep must not be read as None
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        result.errors.append(tasks.base.TaskError(exception_class_path=_path_of(error), traceback=text))
        tasks.change(result, status=_Status.FAILED, finished_at=timezone.now())
        tasks.signals.task_finished.send_robust(sender, task_result=result)
        raise
    tasks.change(result, status=_Status.SUCCESSFUL, finished_at=timezone.now(), return_value=_unpack(value))
    tasks.signals.task_finished.send_robust(sender, task_result=result)
    return value
