"""Making text fit to store and to show."""

import hashlib
import json
import re
from typing import Any

MAX_REASON = 2000
MAX_VALUE_BYTES = 1024 * 1024

_USER_PASSWORD = re.compile(r"(://[^\s:/]{0,256}:)(?:(?!://)\S){1,1024}@")
_QUERY_PASSWORD = re.compile(r"([?&;]\w{0,32}(?:password|passwd|pwd|secret|token)=)[^\s&;'\"]+", re.IGNORECASE)
_LAST_RETRY = re.compile(r"(Can't retry \S{1,512}\]) args:.*")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def masked(text: str) -> str:
    """The text with the password of every URL in it replaced by stars."""
    return _QUERY_PASSWORD.sub(r"\1***", _USER_PASSWORD.sub(r"\1***@", text))


def without_arguments(error: str) -> str:
    """The text of an error, less the arguments that Celery names after a last retry, which may be hidden ones."""
    return _LAST_RETRY.sub(r"\1", error)


def storable(text: str) -> str:
    """The text with what databases refuse (NUL, half a surrogate pair) written as an escape."""
    return text.replace("\0", "\\u0000").encode(errors="backslashreplace").decode()


def as_reason(text: str) -> str:
    # Masked before it is cut: a URL that lost its end would no longer be recognised.
    return storable(masked(text[: MAX_REASON * 2])[:MAX_REASON])


def error_text(error: BaseException) -> str:
    try:
        words = without_arguments(str(error))
    except Exception:
        words = ""
    return as_reason(f"{type(error).__name__}: {words}" if words else type(error).__name__)


def one_line(text: str) -> str:
    """The text with passwords masked and control characters spelled out, for a log or a terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], masked(storable(text)))


def too_large(text: str) -> bool:
    """Whether the text is past the limit on arguments, payloads and results."""
    return len(text) > MAX_VALUE_BYTES // 4 and len(text.encode()) > MAX_VALUE_BYTES


def to_json(value: Any) -> str:
    text = _dumps(value)
    return text if text.isascii() else storable(text)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
