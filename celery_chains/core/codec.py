"""Users' values as the text that the store keeps: Celery's own JSON, within a size limit."""

from json import JSONDecoder
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from kombu.utils import json

from beatstore.model.errors import InvalidTrigger
from beatstore.model.text import MAX_VALUE_BYTES, error_text, storable, too_large

_ADVICE = "Keep the data elsewhere and pass a reference to it."
encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode = JSONDecoder(object_hook=json.object_hook).decode


def _is_huge(value: Any) -> bool:
    """Whether it is far past the limit. Encoding it to find that out could take more memory than there is."""
    room, left = 8 * MAX_VALUE_BYTES, [value]
    while left and room >= 0:
        if isinstance(item := left.pop(), str | bytes):
            room -= len(item)
        elif isinstance(item, dict | list | tuple):
            room -= 8 * len(item)  # each takes at least a byte, and so many are quick to walk
            left += [] if room < 0 else [*item, *item.values()] if isinstance(item, dict) else item
    return room < 0


def refuse_huge(value: Any, what: str) -> None:
    if _is_huge(value):
        raise InvalidTrigger(f"{what} would be far too large, or contains itself, and the limit is 1 MiB. {_ADVICE}")


def dumps(value: Any, what: str) -> str:
    refuse_huge(value, what)
    try:
        text = encode(value)
        if '"__type__"' in text:  # the user's own dict may look like one of kombu's typed values
            _decode(text)
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        raise InvalidTrigger(
            f"{what} cannot be stored as JSON ({error_text(error)}). Use plain values, dates, UUIDs, Decimals "
            "or bytes, and pass an id in place of an object."
        ) from None
    text = text if text.isascii() else storable(text)
    if too_large(text):
        raise InvalidTrigger(f"{what} would take {len(text.encode()):,} bytes, and the limit is 1 MiB. {_ADVICE}")
    return text


def try_dumps(value: Any, what: str) -> tuple[str | None, str | None]:
    """The text, or else why there is none."""
    try:
        return dumps(value, what), None
    except InvalidTrigger as error:
        return None, str(error)


def loads(text: str | None) -> Any:
    return None if text is None else _decode(text)
