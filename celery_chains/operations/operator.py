"""An operator's access to one app's store."""

import contextlib
import copy
import os
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from beatstore.db.database import Database
from beatstore.db.transaction import Tx
from beatstore.engine import lookup
from beatstore.model import DEFAULT_GROUP, Key, instant, new_id
from beatstore.model.cluster_rows import AuditRow
from beatstore.model.errors import NotFound
from beatstore.model.rows import RecordRow, TriggerRow
from beatstore.model.states import NodeKind
from beatstore.model.text import masked, storable
from beatstore.queries import listings, search, stats
from beatstore.schedules import zone
from celery_chains.client import declared
from celery_chains.client.chains import Chains
from celery_chains.client.scopes import Scope
from celery_chains.core import stored
from celery_chains.core.runtime import fallback_path, runtime_of
from celery_chains.core.schedules import app_zone
from celery_chains.operations import hiding
from celery_chains.operations.auditing import Audited

T = TypeVar("T")

_TIMES = ("start", "end", "since", "until", "start_at", "end_at")
HIDDEN = "(hidden, because Flower has no authentication)"


class Operator:
    """A client for pages, routes and commands. Unless it `reveals` them, it hides arguments, results and errors."""

    def __init__(self, app: Any, reveals: bool = True, format_task: hiding.Formatter | None = None) -> None:
        self.format_task = format_task
        self.who, self.via = "unknown", "api"
        self.app, self.runtime, self.reveals = app, runtime_of(app), reveals
        self.reports = declared.reports(self.runtime)
        had_client = self.runtime.has_client
        self.scope = Scope(self.runtime)  # never Django's connection, which nothing here would close
        self.chains = Chains(app)._within(self.scope)
        self.runtime.has_client = had_client  # looking at a store does not make the app's workers report to it

    def acting_for(self, who: str, via: str) -> "Operator":
        acting = copy.copy(self)
        acting.who, acting.via = storable(who)[:255], via
        return acting

    def doing(
        self, action: str, subject: object, detail: str = "", check: Callable[[Tx], None] | None = None
    ) -> Chains:
        """The client through which to make this change, so that the audit trail has it."""
        change = AuditRow(
            new_id(), 0, self.who, self.via, action, storable(masked(str(subject))), storable(masked(detail))
        )
        return self.chains._within(Audited(self.runtime, change, check))

    def use_beats_own_file(self) -> None:
        """Use the file in which beat keeps an untracked app's triggers, if there is one. It is never created here."""
        path = fallback_path(self.app.conf.beat_schedule_filename)
        if not self.reports and os.path.exists(path):
            self.runtime.fallback_url = f"sqlite:///{path}"

    @property
    def database(self) -> Database:
        return self.runtime.database

    def read(self, work: Callable[[Tx], T]) -> T:
        return self.database.read(work)

    @cached_property
    def zone(self) -> ZoneInfo:
        return zone(app_zone(self.app))

    def clock(self, moment: int | datetime | str) -> str:
        """An instant as people read it, in the app's zone."""
        if not isinstance(moment, datetime):
            moment = instant(moment) if isinstance(moment, int) else datetime.fromisoformat(moment)
        try:
            moment = moment.astimezone(self.zone)
        except OverflowError:  # the last hours of the year 9999
            return moment.isoformat()
        return moment.strftime("%Y-%m-%d %H:%M:%S %Z")

    def with_times_read(self, given: dict[str, Any]) -> dict[str, Any]:
        """A request's fields, with each time that is written as `clock` prints it put in ISO 8601."""
        return given | {name: self._as_iso(given[name]) for name in _TIMES if isinstance(given.get(name), str)}

    def _as_iso(self, text: str) -> str:
        time, _, abbreviation = text.strip().rpartition(" ")
        with contextlib.suppress(ValueError):
            local = datetime.fromisoformat(time)
            for each in (local.replace(tzinfo=tz, fold=fold) for tz in (self.zone, UTC) for fold in (0, 1)):
                if local.tzinfo is None and " " in time and each.tzname() == abbreviation.upper():
                    return f"{time}{each:%z}"
        return text

    def task_behind(self, record: RecordRow) -> str:
        """The task whose error the record's reason quotes, as far as `format_task` needs to know."""
        return (
            self.read(lambda tx: stored.cause(tx, record)).task if record.cause_id and self.format_task else record.task
        )

    def error(self, text: str | None, task: str | None = None) -> str | None:
        """Text that may quote an exception of this task."""
        if text and self.reveals and self.format_task:
            text = hiding.formatted(self.format_task, {"task": task, "reason": masked(text)})["reason"]
        return text and (masked(str(text)) if self.reveals else HIDDEN)


def find(tx: Tx, key: Key) -> TriggerRow | None:
    """The trigger with this key. A job that has a name of its own is found by its id too."""
    row = lookup.find(tx, key, "")
    if row is None and key.group == DEFAULT_GROUP:
        row = tx.get(TriggerRow, key.name)
    return row and listings.show_blocked(tx, [row])[0]


def missing(tx: Tx, key: Key) -> NotFound:
    """The error for an unknown key, which says what was probably meant."""
    if last := listings.last_record(tx, key):
        return NotFound(f"The trigger {key} is gone. Its last firing, {last.id}, ended as {last.outcome}.")
    if groups := [group for group in search.groups(tx) if lookup.find(tx, Key(key.name, group), "")]:
        return NotFound(f"There is no trigger {key}. That name is in the group {', '.join(groups)}: give the group.")
    if ran := listings.last_record(tx, task=key.name):
        return NotFound(f"There is no trigger {key}. It is a task, whose last run, {ran.id}, ended as {ran.outcome}.")
    alike = search.browse(tx, 3, text=key.name).rows
    hint = f" Did you mean {' or '.join(str(row.key) for row in alike)}?" if alike else ""
    if not alike and NodeKind.SCHEDULER not in stats.live_counts(tx):
        hint = " No scheduler is running, and it is beat that stores the triggers which an app declares."
    return NotFound(f"There is no trigger {key}.{hint}")


def require(tx: Tx, key: Key) -> TriggerRow:
    if (row := find(tx, key)) is None:
        raise missing(tx, key)
    return row
