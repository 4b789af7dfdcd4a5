"""A copy of a message travels masked, so that only a worker which claims its attempt will run it.

To any other worker it is an expired task with an id of its own. Celery discards that, and leaves the firing's own id
alone in the result backend and in Flower.
"""

import json
from typing import Any

from beatstore.model import new_id

_MASKED = "chains_masked"
_LONG_AGO = "2000-01-01T00:00:00+00:00"


class Masking:
    """A producer that masks the message of one firing."""

    def __init__(self, producer: Any, id: str) -> None:
        self._producer, self._id = producer, id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if (headers := options.get("headers") or {}).get("id") == self._id:
            true = json.dumps({"id": self._id, "expires": headers.get("expires")})
            options["headers"] = headers | {"id": new_id(), "expires": _LONG_AGO, _MASKED: true}
        return self._producer.publish(body, **options)


def unmask(headers: dict[str, Any]) -> None:
    if _MASKED in headers:
        headers.update(json.loads(headers.pop(_MASKED)))
