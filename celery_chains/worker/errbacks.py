"""Giving a `link_error` the arguments that Celery would, where Celery itself cannot call it."""

import json
from typing import Any

from celery.app.task import Context as Request
from celery.exceptions import ChordError

from beatstore.db.transaction import Tx
from beatstore.engine import history
from beatstore.model.rows import RecordRow
from celery_chains.compat import tasks
from celery_chains.core import stored


def first_arguments(tx: Tx, task: Any, inherited: str | None) -> list[Any]:
    """For a canvas's, rebuilt from the record of the first failure."""
    about = json.loads(inherited or "{}")
    failed = history.latest(tx, about.get("cause", ""))
    if failed is None or not tasks.is_called_with_the_error(task):
        return [about.get("cause")]
    call, error = stored.call(lambda read: read(tx), task.app, failed.message), stored.exception(task.app, failed)
    request = Request(id=failed.id, task=failed.task, args=call["args"], kwargs=call["kwargs"], delivery_info={})
    request.update(root_id=failed.root_id or failed.id, parent_id=failed.parent_id, retries=max(failed.attempts - 1, 0))
    if _is_in_a_header(tx, failed, about["id"]):
        cause, error = error, ChordError(f"Dependency {failed.id} raised {error!r}")
        error.__cause__ = cause
    return [request, error, stored.traceback(failed)]


def _is_in_a_header(tx: Tx, step: RecordRow | None, top: str) -> bool:
    while step and step.id != top and step.batch_id:
        if (step := history.latest(tx, step.batch_id)) and json.loads(step.message or "{}").get("header"):
            return True
    return False
