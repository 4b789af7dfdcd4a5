"""The header that marks a message as an attempt of a tracked firing."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

HEADER = "chains"


class Stamp(NamedTuple):
    """What a tracked message says of itself, in one header."""

    store: str
    where: str
    attempt: int
    sends: int = 0
    queue: str | None = None
    priority: int = 0
    taken_at: int = 0
    again: bool = False  # an earlier message of this attempt may be about
    follows: str | None = None  # the id of the firing, if its last attempt sent this and the store did not
    recover: bool = False  # its trigger asks for a new attempt if this one dies

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: Any) -> Stamp | None:
        try:
            return cls(*json.loads(text[-1] if isinstance(text, list) else text)[: len(cls._fields)])
        except (TypeError, ValueError, LookupError):
            return None
