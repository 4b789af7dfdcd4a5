"""The duty of working off the notices for the result backend that nobody else has."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from beatstore.db import deadlines
from beatstore.engine import notices
from beatstore.model import micros
from celery_chains.broker import backend_calls, backend_kinds, result_backend
from celery_chains.core import timeouts
from celery_chains.core.errands import Errands
from celery_chains.node.dispatcher import Dispatcher


class Notifier:
    def __init__(self, dispatcher: Dispatcher, in_worker: bool) -> None:
        self.dispatcher, self.runtime, self._in_worker = dispatcher, dispatcher.runtime, in_worker
        self._pause = micros(self.runtime.settings.resend_after)
        self._errands = Errands("chains-notices")  # a backend that is down must hold up no other duty
        self._under_way: Future[None] | None = None
        self._woken = False

    def notify(self) -> Iterator[None]:
        if self._under_way is None or self._under_way.done():
            last, self._under_way = self._under_way, None
            if last:
                last.result()
            if not backend_calls.is_silent(self.runtime.app) and self.dispatcher.read(
                lambda tx: notices.any_due(tx, self.runtime.name, self._in_worker)
            ):
                self.wake()
                yield

    def wake(self, *_: object) -> None:
        """Start at once, unless the last try failed: `notify` has yet to report that."""
        self._woken, last = True, self._under_way
        if last is None or (last.done() and not last.exception()):
            self._under_way = self._errands.submit(self._keep_going)

    def _keep_going(self) -> None:
        self._woken, app = False, self.runtime.app
        # Its connection may never answer again, while a new one would.
        timeout = None if backend_kinds.only_replies(app) else deadlines.REPLY_TIMEOUT * 1.5
        try:
            if not backend_calls.is_silent(app) and (timeouts.abandon_after(timeout, self.notify_some) or self._woken):
                self._under_way = self._errands.submit(self._keep_going)
        except TimeoutError:
            backend_calls.note_silence(app)

    def notify_some(self) -> bool:
        """Returns whether there may be more."""
        taken = self.dispatcher.run(
            lambda tx: notices.take(tx, self.runtime.name, self._in_worker, result_backend.STEP, self._pause // 2)
        )
        try:
            result_backend.tell(self.runtime, taken, backend_calls.call_for_node)
        except result_backend.NotTold as error:
            self.dispatcher.run(partial(notices.give_back, taken=taken, refused=error.notice, longest=self._pause))
            raise
        return len(taken) == result_backend.STEP
