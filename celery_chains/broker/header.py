"""The header that marks a message as an attempt of a tracked firing."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

HEADER = "chains"
#: Under this name a worker's main process adds its own notes to a request.
DELIVERY = "chains_delivery"
#: Marks a canvas's `link_error`, whose first arguments its worker makes.
ERRBACK = "chains_errback"
#: Counts how often workers have sent a plain run again after its death, where the store could not.
RECOVERIES = "chains_recoveries"
#: On the message that a worker sends after such a death, and not on a retry that follows.
SENT_AGAIN = "chains_sent_again"


class FiringHeader(NamedTuple):
    """Which attempt of which store a message is, and how it was sent. It travels as a JSON list."""

    store: str  # its identity
    where: str  # its URL, for messages
    attempt: int
    sends: int = 0
    queue: str | None = None
    priority: int = 0
    taken_at: int = 0
    again: bool = False  # an earlier message of this attempt may be about
    follows: str | None = None  # the id of the firing, if its last attempt sent this and the store did not
    recover: bool = False  # its trigger asks for a new attempt if this one dies
    app: str | None = None  # whose node sent it, and so whose broker it went through
    copy_of: int | None = None  # when the attempt's first message was sent, if nobody knows what became of that
    is_last: bool = False  # it has had all its recoveries, so it is lost if it dies

    @property
    def lane(self) -> tuple[str, str, int]:
        return self.app or "", self.queue or "", self.priority

    def to_json(self) -> str:
        return _text(self)

    @classmethod
    def from_json(cls, text: Any) -> FiringHeader | None:
        text = text[-1] if isinstance(text, list) and text else text
        return _parse(text) if isinstance(text, str) else None


# Firings that are sent together have the same header.
_text = functools.lru_cache(maxsize=64)(json.dumps)


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> FiringHeader | None:
    try:
        return FiringHeader(*json.loads(text)[: len(FiringHeader._fields)])
    except (TypeError, ValueError, LookupError):
        return None
