"""Jobs that are kept as the JSON of their columns, and stored only if something goes wrong."""

import json
from typing import Any

from beatstore.engine import timing
from beatstore.engine.agenda import Agenda
from beatstore.model import new_id
from beatstore.model.rows import TriggerRow
from beatstore.model.text import to_json
from beatstore.model.transitions import Transition


def start(work: Agenda, handler: str, inherited: dict[str, Any]) -> None:
    """It is a job of its own, and no step of the run that it is about."""
    tx, id = work.tx, new_id()
    job = TriggerRow(id, id, **json.loads(handler), is_job=True, created_at=tx.now, inherited=to_json(inherited))
    Transition.SCHEDULE.apply(job)
    timing.set_first_slot(tx, job)
    tx.add(job)
    work.wake(job)
