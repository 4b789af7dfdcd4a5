"""Exchanging the last run times of `beat_schedule` entries and django-celery-beat's rows with their own schedulers."""

from collections.abc import Iterable, Mapping

from beatstore.db.transaction import Tx
from beatstore.engine import timing, trigger_state
from beatstore.model import SECOND, Key, State, micros
from beatstore.model.rows import TriggerRow
from beatstore.schedules import Every, from_json


def has_entries(tx: Tx, app: str) -> bool:
    return bool(tx.rows("SELECT 1 FROM {triggers} WHERE app = :app AND entry <> 0 LIMIT 1", app=app))


def catch_up(tx: Tx, app: str, ran: Mapping[Key, int]) -> None:
    """Move the app's entries past the slots that another scheduler has served since they last fired here."""
    behind = "SELECT id FROM {triggers} WHERE app = :app AND entry <> 0 AND (slot_at <= :moment OR schedule IS NULL)"
    move_past(tx, tx.find(TriggerRow, "id", tx.column(behind, app=app, moment=tx.now), "lock"), ran)


def move_past(tx: Tx, triggers: Iterable[TriggerRow], ran: Mapping[Key, int]) -> None:
    """Move each of these locked triggers past its last run elsewhere, if that served its next slot."""
    for row in triggers:
        position = row.origin if row.live_schedule else row.slot_at
        if row.state == State.NORMAL and position is not None and ran.get(row.key, 0) >= position:
            timing.set_first_slot(tx, row, min(ran[row.key], tx.now))
            trigger_state.save(tx, row)


def last_runs(tx: Tx, app: str) -> dict[Key, int]:
    """For each of the app's entries, the last run from which the stock scheduler would reach the same next slot."""
    columns = "name, grp, schedule, origin, slot_at, state"
    found = {}
    for name, group, schedule, origin, slot, state in tx.rows(
        f"SELECT {columns} FROM {{triggers}} WHERE app = :app AND entry <> 0", app=app
    ):
        if schedule is None:
            last = origin
        elif slot is None or state == State.PAUSED:
            last = None
        else:
            rule = from_json(schedule)
            last = slot - (micros(rule.interval) if isinstance(rule, Every) else SECOND)
        found[Key(name, group)] = tx.now if last is None else min(last, tx.now)
    return found
