"""Values that JSON would change, under a serializer that would not. They are kept as that serializer's bytes.

Only workers read those bytes. Listings and routers go by a likeness in JSON.
"""

import base64
from collections.abc import Mapping
from typing import Any

from celery.utils.functional import maybe_list
from kombu import serialization

from beatstore.model.errors import InvalidTrigger, NotFound
from beatstore.model.text import error_text
from celery_chains.core import codec

#: The options of `apply_async` that travel in a message's body, with their names there.
IN_BODY = {"link": "callbacks", "link_error": "errbacks", "chain": "chain", "chord": "chord"}


def survives_json(args: list[Any], kwargs: dict[str, Any], options: Mapping[str, Any]) -> bool:
    others = [each for name in IN_BODY for each in maybe_list(options.get(name)) or ()]
    calls = [[args, kwargs], *([list(each["args"]), each["kwargs"]] for each in others)]
    text, _ = codec.try_dumps(calls, "")
    return text is not None and _is_unchanged(text, calls)


def _is_unchanged(as_json: str, value: Any) -> bool:
    return repr(codec.loads(as_json)) == repr(value)


def pack(
    name: str, args: list[Any], kwargs: dict[str, Any], options: Mapping[str, Any], serializer: str
) -> dict[str, Any]:
    """The parts of a stored message."""
    embedded = {inside: options.get(name) for name, inside in IN_BODY.items()}
    embedded |= {inside: maybe_list(embedded[inside]) for inside in ("callbacks", "errbacks")}
    codec.refuse_huge([args, kwargs], f"The arguments of {name}")
    try:
        content_type, encoding, data = serialization.dumps((tuple(args), kwargs, embedded), serializer)
    except Exception as error:
        raise InvalidTrigger(f"The arguments of {name} cannot be sent as {serializer}: {error_text(error)}") from None
    likeness, _ = codec.try_dumps({"args": args, "kwargs": kwargs}, "")
    return {
        **(codec.loads(likeness) or sketch(args, kwargs)),
        "options": {name: value for name, value in options.items() if name not in IN_BODY},
        "packed": [content_type, encoding, _as_text(data)],
    }


def _as_text(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def pack_result(backend: Any, value: Any, as_json: str | None) -> str | None:
    """A result as the backend would store it, or None if its JSON will do. `as_json` is None if it has none."""
    return None if is_enough(as_json, backend, value) else _as_text(backend.encode(backend.prepare_value(value)))


def is_enough(as_json: str | None, backend: Any, value: Any) -> bool:
    """Whether the backend could be given this result from its JSON."""
    return bool(as_json and (backend.serializer == "json" or _is_unchanged(as_json, value)))


def unpack_result(backend: Any, text: str) -> Any:
    try:
        return backend.decode(base64.b64decode(text))
    except Exception as error:  # as when this app does not accept its own result serializer
        raise NotFound(
            f"The result backend missed its result, which workers cannot read: {error_text(error)}"
        ) from None


def as_published(packed: list[str]) -> dict[str, Any]:
    """The arguments of a producer's `publish` that send these bytes as they are."""
    content_type, encoding, text = packed
    data = base64.b64decode(text)
    return {
        "body": data if encoding == "binary" else data.decode(),
        "content_type": content_type,
        "content_encoding": encoding,
    }


def sketch(args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """For listings only: the types of the arguments."""
    return {
        "args": [f"<{type(value).__name__}>" for value in args[:100]],
        "kwargs": {str(name): f"<{type(value).__name__}>" for name, value in kwargs.items()},
    }
