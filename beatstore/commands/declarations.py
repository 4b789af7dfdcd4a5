"""Storing the triggers that code or a file declares, unless they are stored as declared already."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from beatstore.commands import edits, triggers, updating
from beatstore.db.sql import copy_of
from beatstore.db.transaction import Tx
from beatstore.engine import links, lookup, ownership, timing, trigger_state, values
from beatstore.engine.history import DEFINITION
from beatstore.model import SECOND, Key, instant, new_id
from beatstore.model.cluster_rows import DeclarationRow
from beatstore.model.errors import AlreadyExists, InvalidTrigger
from beatstore.model.rows import FiringRow, TriggerRow
from beatstore.model.states import Stage
from beatstore.model.text import digest
from beatstore.schedules import zone

#: The source of django-celery-beat's rows. They may be very many, so a scheduler announces one key for all of them.
ROWS = "django-celery-beat"
ALL_ROWS = Key(ROWS, "")
# These count only if they are set. A stored digest must not change with the release, or a finished one-off runs again.
_LATER = (*DEFINITION[DEFINITION.index("canvas") :], "parent_list")


@dataclass
class Declared:
    row: TriggerRow
    digest: str  # while this stays the same, the stored trigger is left alone
    source: str
    last_run: int | None = None  # under another scheduler; counts only when the trigger is first stored
    job: Key | None = None  # the job of a schedule file that it runs
    start_in: int | None = None  # its start, counted from when it is stored
    keeps_position: bool = False  # in place of `start_in`, it takes the start of the trigger that it replaces


class Fingerprint(NamedTuple):
    """The parts of a declaration's digest, which let a later one ask what about it was the same."""

    whole: str
    timing: str
    job_group: str
    job: str

    @classmethod
    def of(cls, job: Key, whole: str = "", timing: str = "") -> Fingerprint:
        return cls(whole[:22], timing[:14], cls.of_group(job.group), cls.of_job(job))

    @staticmethod
    def of_group(group: str) -> str:
        return digest(group)[:14]

    @staticmethod
    def of_job(job: Key) -> str:
        return id_of(job)[:14]

    @classmethod
    def parse(cls, text: str) -> Fingerprint:
        return cls(text[:22], text[22:36], text[36:50], text[50:])


def as_declared(row: TriggerRow, source: str, job: Key | None = None, start_in: int | None = None) -> Declared:
    names = (*DEFINITION, *triggers.PARENT, "tracked", "entry", "is_job")
    chosen = [getattr(row, name) for name in names if name not in _LATER]
    chosen += [(name, value) for name in _LATER if (value := getattr(row, name)) is not None]
    if job is None:
        return Declared(row, digest(chosen), source)
    parts = Fingerprint.of(job, digest(chosen, start_in, job.group, job.name), digest(row.schedule, start_in))
    return Declared(row, "".join(parts), source, job=job, start_in=start_in)


def check_tracking(row: TriggerRow) -> None:
    if not row.tracked and (row.parent_kind or updating.needs_tracking(row)):
        raise InvalidTrigger(trigger_state.untracked_advice(row.key))


def id_of(key: Key) -> str:
    return digest(key.group, key.name)


def _describe(declaration: DeclarationRow | None) -> str:
    if declaration is None:
        return "a trigger made at run time"
    return f"{declaration.source} of the app {declaration.app!r}" if declaration.app else declaration.source


def by_keys(tx: Tx, keys: Iterable[Key]) -> dict[Key, DeclarationRow]:
    return {Key(row.name, row.grp): row for row in tx.find(DeclarationRow, "id", map(id_of, keys), "lock")}


def known_of(tx: Tx, app: str | None, items: Sequence[Declared]) -> dict[Key, DeclarationRow]:
    """What is stored of these declarations, once the app has taken over those of a name that it had before.

    That is a key under which it declares the same task, and whose app has no live scheduler.
    """
    known = by_keys(tx, (item.row.key for item in items))
    others = {row.app for row in known.values() if app is not None and row.app not in (app, None)}
    gone = {other for other in others if not ownership.has_live_scheduler(tx, str(other))}
    for item in items if gone else ():
        if (old := known.get(item.row.key)) and old.app in gone:
            trigger = tx.get(TriggerRow, old.trigger_id, "lock")
            if trigger is None or old.digest == item.digest or trigger.task == item.row.task:
                old.app = app
                rows: list[TriggerRow | FiringRow] = [trigger] if trigger else []
                for row in (*rows, *tx.find(FiringRow, "trigger_id", [old.trigger_id], "lock")):
                    row.app = app
                    tx.save(row)
                tx.save(old)
    return known


def is_stored(known: DeclarationRow | None, app: str | None, item: Declared) -> bool:
    return known is not None and (known.app, known.digest) == (app, item.digest)


def declare(tx: Tx, app: str | None, items: Sequence[Declared]) -> tuple[list[Key], list[Key]]:
    """Store those that are new or changed, all or none. Returns their keys, and those whose end has passed.

    With no `app` they are loaded at run time, and so may replace whatever else was made at run time.
    """
    links.lock_writers(tx)
    known = known_of(tx, app, items)
    changed = {item.row.key: item for item in items if not is_stored(known.get(item.row.key), app, item)}
    existing = lookup.by_keys(tx, changed)
    rows = [_to_store(tx, app, item, known.get(key), existing.get(key)) for key, item in changed.items()]
    starts = {row.key: _count_from(existing[row.key], row) for row in rows if row.key in existing}
    ran = {key: min(item.last_run, tx.now) for key, item in changed.items() if item.last_run is not None}
    ids, standing = {}, {row.key: row.edits for row in rows}
    for row in triggers.store(tx, rows, replace=True, leave_out_ended=True, last_runs=ran):
        if row.key in existing:
            row.edits = standing[row.key]
            _after_replacing(tx, row, changed[row.key], starts[row.key])
        if row.stage != Stage.COMPLETE:
            ids[row.key] = row.id
    for item in items:
        key, old = item.row.key, known.get(item.row.key)
        if key in changed:
            if old:
                tx.remove(old)
            tx.add(DeclarationRow(id_of(key), key.group, key.name, app, item.digest, ids.get(key, ""), item.source))
        elif old and old.source != item.source:
            old.source = item.source
            tx.save(old)
    # Or a scheduler that came and went between two censuses would pass unseen. All see the same rows, though.
    if app is not None and any(item.source != ROWS for item in changed.values()):
        _ask_for_review(tx)
    return list(ids), [key for key in changed if key not in ids]


def _to_store(
    tx: Tx, app: str | None, item: Declared, old: DeclarationRow | None, stored: TriggerRow | None
) -> TriggerRow:
    row = copy_of(item.row)
    row.app, ours = app, old is not None and stored is not None and stored.id == old.trigger_id
    if (stored and (stored.app != app or (stored.is_job and not ours))) or (old and old.app not in (app, None)):
        owner = f" of the app {app!r}" if app else ""
        raise AlreadyExists(
            f"The key {row.key}, declared by {item.source}{owner}, belongs to "
            f"{_describe(old if ours or stored is None else None)}. Rename one of them, or remove the other."
        )
    if stored:
        if ours:
            edits.keep(stored, row)
        stored.is_job = False  # unlike other jobs, one that a file holds can be replaced
        if stored.keep_payload and row.keep_payload:
            row.payload = values.merged(row.payload, values.whole_payload(tx, stored.payload))
    if item.start_in is not None:
        row.start_at = tx.now + item.start_in
        if stored and stored.stage == Stage.ACTIVE and row.parent_kind is None:
            if old and ours and Fingerprint.parse(old.digest).timing == Fingerprint.parse(item.digest).timing:
                row.start_at = stored.start_at
            elif item.keeps_position and stored.recurring and row.recurring:
                row.start_at = stored.origin
    if row.end_at is not None and row.end_at < tx.now:  # it must neither wait for a parent nor fire late
        row.parent_kind = row.parent_grp = row.parent_name = row.parent_list = row.start_at = None
    return row


def _count_from(old: TriggerRow, new: TriggerRow) -> int | None:
    """For a crontab whose minute alone has moved: the moment before the hour in which it is to fire next.

    Some apps draw the minute at random at each start. Counted from each change, the hour could pass unserved.
    """
    if not (new.entry and old.schedule and new.schedule and old.slot_at) or old.schedule == new.schedule:
        return None
    before, after = json.loads(old.schedule), json.loads(new.schedule)
    minutes = before.pop("minute", ()), after.pop("minute", ())
    if before != after or len(minutes[0]) != 1 or len(minutes[1]) != 1:
        return None
    return old.slot_at - instant(old.slot_at).astimezone(zone(before["tz"])).minute * 60 * SECOND - 1


def _after_replacing(tx: Tx, row: TriggerRow, item: Declared, count_from: int | None) -> None:
    row.is_job = item.row.is_job
    tx.save(row)
    if row.stage != Stage.ACTIVE or row.schedule is None or row.blocked:
        return
    if count_from is not None and count_from < tx.now:
        timing.set_first_slot(tx, row, max(count_from, row.last_slot_at or 0))
    elif row.slot_at is not None and row.last_slot_at is not None and row.slot_at <= row.last_slot_at:
        row.slot_at = timing.slots_of(tx, row).after(row.last_slot_at) or row.slot_at  # its start has fired
    trigger_state.save(tx, row)


def of_app(tx: Tx, app: str, with_rows: bool = False) -> list[DeclarationRow]:
    return tx.find(DeclarationRow, "app", [app], also="" if with_rows else f"AND t.source <> '{ROWS}'")


def forget(tx: Tx, key: Key, only_loaded: bool = False) -> bool:
    """Drop what is known of a declaration, so that whoever declares it stores it anew."""
    row = tx.get(DeclarationRow, id_of(key))
    if row is None or (row.app is None) != only_loaded:
        return False
    tx.remove(row)
    if row.app is not None:
        _ask_for_review(tx)
    return True


def _ask_for_review(tx: Tx) -> None:
    change = tx.dialect.upsert("id", "value = :mark")
    tx.execute("INSERT INTO {meta} (id, value) VALUES ('declarations', :mark) " + change, mark=new_id())
