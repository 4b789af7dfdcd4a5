"""Rows as the JSON objects that `--json` prints, the API returns and the pages show."""

import dataclasses
import enum
import functools
import json
import math
from datetime import date, time, timedelta
from typing import Any

from beatstore.commands import edits
from beatstore.engine import results, timing
from beatstore.model import Key, Outcome, instant_or_none
from beatstore.model.cluster_rows import AuditRow, DeadNodeRow, NodeRow
from beatstore.model.errors import NotFound
from beatstore.model.key_rows import LimitRow
from beatstore.model.rows import BatchRow, FiringRow, MisfireRow, RecordRow, RunRow, TriggerRow
from beatstore.model.text import digest, masked
from beatstore.queries import stats
from beatstore.schedules.base import Value
from celery_chains.client.handles import Batch, Job
from celery_chains.client.limits import LimitInfo
from celery_chains.client.trigger_info import TriggerInfo
from celery_chains.core import codec, stored
from celery_chains.core.runs import Run
from celery_chains.core.views import Firing, MisfireRecord, Record
from celery_chains.operations import hiding, words
from celery_chains.operations.operator import Operator

Json = dict[str, Any]

_PRIVATE = ("args", "kwargs", "options", "payload", "result", "traceback", "progress")
_DEEPEST = 100


def plain(value: Any, depth: int = 0) -> Any:
    """Any value as strict JSON, with the password of every URL in it masked."""
    if type(value) is str:
        return masked(value)
    if isinstance(value, enum.Enum):
        return str(value)
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth > _DEEPEST:
        return "…"
    if dataclasses.is_dataclass(value) and not isinstance(value, Key):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {masked(str(key)): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Value):
        return json.loads(value.to_json())
    return masked(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))


def moment(micros: int | None) -> str | None:
    return None if (found := instant_or_none(micros)) is None else found.isoformat()


def _guarded(operator: Operator, shape: Json) -> Json:
    if not operator.reveals:
        return shape | {name: None for name in _PRIVATE if name in shape}
    values: Json = {
        name: shape[name] for name in ("id", "task", "args", "kwargs", "result", "traceback") if name in shape
    }
    return shape | plain(hiding.formatted(operator.format_task, values)) if operator.format_task else shape


def _keyed(view: Record | MisfireRecord | Firing | Run, *but: str) -> Json:
    key, names = view.trigger, [field.name for field in dataclasses.fields(view)]
    shown = {name: getattr(view, name) for name in names if name not in but and not name.startswith("_")}
    return {**plain(shown), "trigger": key and key.name, "group": key and key.group}


def _call(operator: Operator, task: str, message: str | None) -> Json:
    """The `args`, `kwargs` and `options` to show. A large result of its parent is left out."""
    call = codec.loads(message) or {"args": None, "kwargs": None}
    shown = {name: plain(call.get(name)) for name in ("args", "kwargs", "options")}
    if "first" in call:
        shown["args"].insert(0, "(its parent's result)")
    if "packed" in call:  # as text, which nobody can send back in their place
        shown |= {name: f"about {shown[name]}" for name in ("args", "kwargs") if shown[name]}
    if "asked" not in call and hiding.may_hide(operator.runtime.tasks.get(task)):
        shown |= {
            name: "(hidden, since the task's own apply_async may hide them)"
            for name in ("args", "kwargs")
            if shown[name]
        }
    return dict(hiding.with_reprs(shown))


def _result(operator: Operator, result: str | None, whole: bool) -> Any:
    """The result to show. A list that has to be put together is read only if `whole`, and only if it is short."""
    if not results.is_reference(result):
        return plain(codec.loads(result))
    try:
        text = operator.read(lambda tx: results.read_small(tx, str(result))) if whole else None
    except NotFound as error:
        return str(error)
    return "(too large to show here)" if text is None else plain(codec.loads(text))


@functools.lru_cache(maxsize=4096)
def _described(schedule: Value) -> str:
    return schedule.describe()


def _parent(parent: Key | Job | Batch | None) -> Json:
    if isinstance(parent, Key):
        return {"after": parent.name, "after_group": parent.group, "after_kind": "trigger"}
    return {"after": parent and parent.id, "after_group": None, "after_kind": parent and str(parent.kind)}


def version_of(row: TriggerRow) -> str:
    """A digest that changes with any field that an edit can change, and with nothing else."""
    fields = edits.fields_of(row)
    if row.keep_payload:  # its firings change that
        del fields["payload"]
    return digest(row.id, fields)[:16]


def trigger(operator: Operator, row: TriggerRow) -> Json:
    info = TriggerInfo.of(row, operator.scope)
    shape = plain(dict(info) | {"after": None}) | {"name": row.name, "group": row.grp}
    shape |= _call(operator, row.task, row.message) | {"run_id": row.run}
    if isinstance(info.after, list):
        shape |= {"after": [*map(_parent, info.after)], "after_group": None, "after_kind": "join"}
    else:
        shape |= _parent(info.after)
    named = info.after is not None and row.parent_grp is not None and row.parent_name not in (None, row.parent_id)
    shape["after_name"] = str(Key(str(row.parent_name), str(row.parent_grp))) if named else None
    in_words = _described(info.schedule) if isinstance(info.schedule, Value) else info.schedule
    shape |= {
        "schedule_text": plain(in_words) or "Once",
        "reason": row.pause_reason or operator.error(row.reason, row.task),
        "is_job": bool(row.is_job),
        "version": version_of(row) if operator.reveals else None,
        "backfilling": sum(bool(extra.backfill) for extra in timing.extra_slots(row)),
    }
    return _guarded(operator, shape)


def record(operator: Operator, row: RecordRow) -> Json:
    return _guarded(operator, _record(operator, row, whole=False))


def _record(operator: Operator, row: RecordRow, whole: bool) -> Json:
    view = Record.of(row, operator.scope)
    shape = _keyed(view, "args", "kwargs", "result", "traceback") | {
        "result": _result(operator, results.held_for(row), whole)
    }
    shape |= {name: value for name, value in _call(operator, row.task, row.message).items() if name != "options"}
    shape["traceback"] = view.traceback if whole or not row.canvas else None
    if row.outcome != Outcome.DISCARDED:  # whose reason names a parent and an outcome, and quotes no error
        shape["reason"] = operator.error(row.reason, operator.task_behind(row))
    return shape


def limit(operator: Operator, row: LimitRow, waiting: int) -> Json:
    """A limit in use. Its key is made of arguments, so whoever may not see those does not see it."""
    info = LimitInfo.of(row, waiting)
    return dict(plain(info)) | ({} if operator.reveals or info.exclusive else {"key": None})


def run(operator: Operator, row: RunRow) -> Json:
    about = {"task": row.task, "label": words.label(row), "status": row.outcome or "active"}
    return {**_keyed(Run.of(row, operator.scope)), **plain(about)}


def misfire(operator: Operator, row: MisfireRow) -> Json:
    return _keyed(MisfireRecord.of(row))


def firing(operator: Operator, row: FiringRow) -> Json:
    shape = _keyed(Firing.of(row)) | {"queue": row.queue, "reason": operator.error(row.reason, row.task)}
    return shape if operator.reveals else shape | {"progress": None}


def batch(operator: Operator, row: BatchRow) -> Json:
    return {
        "id": row.id,
        "name": plain(row.name),
        **{name: getattr(row, name) for name in ("total", "pending", "succeeded", "failed")},
        "outcome": plain(row.outcome),
        "created_at": moment(row.stored_at),
        "finished_at": moment(row.finished_at),
    }


def status(row: TriggerRow | FiringRow | RecordRow | BatchRow) -> str:
    """A trigger's state, a record's outcome, or how far a firing or batch has come."""
    if isinstance(row, BatchRow):
        return row.outcome or "active"
    return row.outcome if isinstance(row, RecordRow) else "queued" if row.state in ("pending", "sent") else row.state


def job(operator: Operator, row: TriggerRow | FiringRow | RecordRow, whole: bool = False) -> Json:
    """One shape for a job or firing at any point of its life: a record's fields, those unknown so far null."""
    shape: Json = dict.fromkeys([*(field.name for field in dataclasses.fields(Record)), "progress"])
    if isinstance(row, RecordRow):
        shape |= _record(operator, row, whole)
    elif isinstance(row, FiringRow):
        shape |= {name: value for name, value in firing(operator, row).items() if name in shape}
        shape |= {"attempts": row.attempt - row.queued}
    else:
        shape |= {"id": row.id, "trigger": row.name, "task": row.task, "reason": operator.error(row.reason, row.task)}
        shape |= {"scheduled_at": moment(row.slot_at), "attempts": 0, "parent_id": row.parent_id, "run_id": row.run}
    message = _call(operator, row.task, row.message)
    shape |= {"group": row.grp, "label": words.label(row), "status": status(row), "batch_id": row.batch_id}
    shape |= {
        "args": message.get("args"),
        "kwargs": message.get("kwargs"),
        "payload": plain(stored.payload(operator.read, row.payload)),
    }
    return _guarded(operator, shape | {"position": row.batch_index})


def node(row: NodeRow, now: int) -> Json:
    return {
        **{name: getattr(row, name) for name in ("id", "kind", "name", "app")},
        "live": stats.is_live(row, now),
        "died_at": None,
        "took": [],
        "started_at": moment(row.started_at),
        "seen_at": moment(row.seen_at),
        "queues": json.loads(row.queues),
        "tasks": [task for task in json.loads(row.tasks) if not task.startswith("celery.")],
    }


def dead_node(row: DeadNodeRow) -> Json:
    about = {name: getattr(row, name) for name in ("id", "kind", "name", "app")} | {"live": False, "tasks": []}
    times = {"started_at": None, "seen_at": moment(row.seen_at), "died_at": moment(row.died_at)}
    took = [{"id": id, "task": task} for id, task in json.loads(row.took)]
    return about | times | {"queues": json.loads(row.queues), "took": took}


def change(operator: Operator, row: AuditRow) -> Json:
    shape = {name: getattr(row, name) for name in ("id", "who", "via", "action", "subject", "detail", "changes")}
    return shape | {"at": moment(row.recorded_at)} | ({} if operator.reveals else {"who": None, "detail": None})
