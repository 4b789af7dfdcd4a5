"""How a node reads the large results that children need, so that a silent result backend holds up no other firing."""

import time
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from beatstore.db.deadlines import REPLY_TIMEOUT
from beatstore.model.errors import StoreUnavailable
from celery_chains.core import stored
from celery_chains.node.errands import Errands

_PROMPT = 1.0  # seconds


class BackendReader:
    def __init__(self, app: Any) -> None:
        self._app, self._errands = app, Errands("chains-results")
        self._last: Future[str] = Future()
        self._is_silent = False

    def read(self, id: str) -> str:
        """As `stored.from_backend`. Once the backend has kept it waiting in vain, it only asks in the background."""
        if not self._is_silent:
            reading = self._last = self._errands.submit(partial(self._ask, id))
            if wait([reading], REPLY_TIMEOUT).done:
                return reading.result()
            self._is_silent = True
        elif self._last.done():
            self._last = self._errands.submit(partial(self._ask, id))
        raise StoreUnavailable("The result backend does not answer.")

    def _ask(self, id: str) -> str:
        began, in_vain = time.monotonic(), False
        try:
            return stored.from_backend(self._app, id)
        except StoreUnavailable:
            in_vain = time.monotonic() - began > _PROMPT
            raise
        finally:
            self._is_silent = in_vain
