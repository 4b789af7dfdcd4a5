"""The duty of giving the result backend the endings that only the store knows of, so that no `get()` hangs."""

from collections.abc import Iterator
from concurrent.futures import Future

from beatstore.engine import notices
from beatstore.model import micros
from beatstore.model.cluster_rows import NoticeRow
from beatstore.model.errors import ChainsError
from beatstore.model.text import error_text
from celery_chains.broker import final_states
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.errands import Errands

_STEP = 100


class Notifier:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.runtime = dispatcher, dispatcher.runtime
        self._pause = micros(self.runtime.settings.resend_after)
        self._errands = Errands("chains-notices")  # a backend that is down must hold up no other duty
        self._under_way: Future[None] | None = None

    def notify(self) -> Iterator[None]:
        if self._under_way is None or self._under_way.done():
            last, self._under_way = self._under_way, None
            if last:
                last.result()
            if self.dispatcher.read(lambda tx: notices.any_due(tx, self.runtime.name)):
                self._under_way = self._errands.submit(self._keep_going)
                yield

    def _keep_going(self) -> None:
        if self.notify_some():
            self._under_way = self._errands.submit(self._keep_going)

    def notify_some(self) -> bool:
        """Returns whether there may be more."""
        taken = self.dispatcher.run(lambda tx: notices.take(tx, self.runtime.name, _STEP, self._pause // 2))
        done: list[str] = []
        try:
            for notice in taken:
                self._tell(notice)
                done.append(notice.id)
        finally:
            if done:
                self.dispatcher.run(lambda tx: notices.drop(tx, done))
        return len(taken) == _STEP

    def _tell(self, notice: NoticeRow) -> None:
        """One that fails goes behind the others, in case the fault is its own."""
        try:
            if final_states.keeps_results(self.runtime) and (
                record := self.dispatcher.read(lambda tx: notices.ending_of(tx, notice))
            ):
                final_states.store(self.runtime, record)
        except Exception as error:
            self.dispatcher.run(lambda tx: notices.put_off(tx, notice.id, self._pause))
            trouble = f"The result backend could not be told that {notice.record_id} ended: {error_text(error)}"
            raise ChainsError(trouble) from error
