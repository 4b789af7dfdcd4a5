"""What one scheduler declares, and keeping the store in step with it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence

from beatstore import declarations, triggers
from beatstore.declarations import Declared
from beatstore.errors import AlreadyExists, InvalidSchedule, InvalidTrigger, NotFound
from beatstore.model import Key
from beatstore.rows import UNUSABLE, NodeRow
from beatstore.transaction import Tx
from celery_chains.announcing import log
from celery_chains.beat import entries
from celery_chains.dispatcher import Dispatcher

REFUSALS = (AlreadyExists, InvalidSchedule, InvalidTrigger, NotFound)


class Declarations:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.app = dispatcher, dispatcher.runtime.name
        self.items: dict[Key, Declared] = {}
        #: Stored declarations that this scheduler stands by although it has no item for them, by digest.
        self.inherited: dict[Key, str] = {}
        #: Why the store has refused each of these. They are tried again, since the cause may go away.
        self.refused: dict[Key, str] = {}

    @property
    def digests(self) -> dict[Key, str]:
        return self.inherited | {key: item.digest for key, item in self.items.items()}

    def __contains__(self, key: Key) -> bool:
        return key in self.items or key in self.inherited

    def set(self, sources: Collection[str], items: Iterable[Declared]) -> list[Key]:
        """Replace what these sources declare. Returns the keys that are new or changed."""
        before, changed = self.items, []
        self.items = {key: item for key, item in before.items() if item.source not in sources}
        for item in items:
            key = item.row.key
            if (first := self.items.setdefault(key, item)) is not item:
                both = f"{first.source} ({first.row.task}) and {item.source} ({item.row.task})"
                log(
                    logging.ERROR,
                    f"The key {key} is declared twice, by {both}. The second is refused: rename it.",
                )
            elif key not in before or before[key].digest != item.digest:
                changed.append(key)
                if item.row.live_schedule == UNUSABLE:
                    log(logging.ERROR, f"{key} in {item.source} is refused. {item.row.reason}")
        return changed

    def store(self, keys: Collection[Key]) -> None:
        """One that is refused stops no other, and is parked with the reason unless its key is someone else's."""
        waiting = [item for key, item in self.items.items() if key in keys]
        errors = self._store_some(waiting)
        while errors and len(errors) < len(waiting):  # a child may have come before its parent
            waiting = [self.items[key] for key in errors]
            errors = self._store_some(waiting)
        for key in keys:
            if key not in errors:
                self.refused.pop(key, None)
        for key, error in errors.items():
            item = self.items[key]
            if self.refused.get(key) != str(error):
                log(logging.ERROR, f"{key} in {item.source} is refused. {error}")
            self.refused[key] = str(error)
            if not isinstance(error, AlreadyExists):
                self._store_some([entries.refused(key, item.row.task, str(error), item.source)])

    def _store_some(self, items: Sequence[Declared]) -> dict[Key, Exception]:
        try:
            _, ended = self.dispatcher.run(lambda tx: declarations.declare(tx, self.app, items)) if items else ((), ())
        except REFUSALS as error:
            if len(items) == 1:
                return {items[0].row.key: error}
            return self._store_some(items[: len(items) // 2]) | self._store_some(items[len(items) // 2 :])
        for key in ended:
            log(logging.WARNING, f"{key} in {self.items[key].source} has no slot left, and is left out.")
        return {}

    def retract(self, node: NodeRow) -> None:
        """Remove what no live scheduler declares, and put back what one that is gone had changed."""
        digests = self.digests

        def retract(tx: Tx) -> tuple[list[Key], set[Key]]:
            return declarations.retract(tx, node, digests)

        gone, stale = self.dispatcher.run(retract)
        for key in gone:
            log(logging.INFO, f"Trigger {key} is removed: no scheduler of {self.app} declares it any more.")
        self.store(stale)

    def point_out_removed(self) -> None:
        recurring = [key for key, item in self.items.items() if item.row.recurring and key not in self.refused]
        for key in self.dispatcher.read(lambda tx: triggers.missing(tx, recurring)):
            log(
                logging.WARNING,
                f"{key} is declared, but has ended or was removed. `chains reset` stores it anew.",
            )
