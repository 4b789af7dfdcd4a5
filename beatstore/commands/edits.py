"""An operator's edit outlives a changed declaration, unless the declaration changes that same field."""

import enum
import json
from typing import Any

from beatstore.engine.history import DEFINITION
from beatstore.model.rows import UNUSABLE, TriggerRow
from beatstore.model.states import EntryKind
from beatstore.model.text import digest, to_json

_TOGETHER = [("schedule", "live_schedule"), ("calendar", "own_calendar")]
_COLUMNS = [*_TOGETHER, *((name,) for name in DEFINITION if name not in ("message", *sum(_TOGETHER, ())))]
_PARTS = [("args", "packed"), ("kwargs", "packed"), ("options",)]


def fields_of(row: TriggerRow) -> dict[str, list[Any]]:
    """The values of each field that an edit can change. Flags are numbers, as some databases return them."""
    message = json.loads(row.message)
    columns = {names[0]: [getattr(row, name) for name in names] for names in _COLUMNS}
    columns = {
        field: [int(each) if isinstance(each, bool) else each for each in values] for field, values in columns.items()
    }
    return columns | {names[0]: [message.get(name) for name in names] for names in _PARTS}


def note(row: TriggerRow, before: dict[str, list[Any]]) -> None:
    """Note which fields the row has had changed, each with a digest of what it was before any edit."""
    edits = json.loads(row.edits or "{}")
    for field, value in fields_of(row).items():
        if value != before[field]:
            declared, _ = edits.pop(field, (digest(before[field]), None))
            if declared != digest(value):
                edits[field] = declared, value
    row.edits = to_json(edits) if edits else None


def keep(stored: TriggerRow, declared: TriggerRow) -> None:
    """Put into a new declaration the edits that it leaves standing."""
    if declared.live_schedule == UNUSABLE:  # they wait for it to be mended
        declared.edits = stored.edits
    elif stored.edits and declared.tracked >= stored.tracked:
        fields, message = fields_of(declared), json.loads(declared.message)
        edits = {field: edit for field, edit in json.loads(stored.edits).items() if edit[0] == digest(fields[field])}
        for names in _COLUMNS:
            for name, value in zip(names, edits[names[0]][1], strict=True) if names[0] in edits else ():
                usual = getattr(declared, name)
                setattr(declared, name, type(usual)(value) if isinstance(usual, bool | enum.Enum) else value)
        for names in _PARTS if declared.entry != EntryKind.LIVE else ():
            if names[0] in edits:
                message |= dict(zip(names, edits[names[0]][1], strict=True))
                declared.message = to_json({name: value for name, value in message.items() if value is not None})
        declared.edits = to_json(edits) if edits else None
