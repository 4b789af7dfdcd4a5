"""What one scheduler declares, and keeping the store in step with it."""

import logging
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import TypeVar

from beatstore.commands import declarations, deploying, loading
from beatstore.commands.declarations import Declared
from beatstore.commands.loading import Loaded, Plan
from beatstore.db.transaction import Tx
from beatstore.engine import lookup
from beatstore.model import Key
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.errors import AlreadyExists, InvalidSchedule, InvalidTrigger, NotFound
from beatstore.model.rows import UNUSABLE
from celery_chains.beat import entries
from celery_chains.beat.watching import WatchedFile
from celery_chains.core.events import log
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.quartz import sources

T = TypeVar("T")

#: What is wrong with one declaration, as opposed to the store or the settings.
REFUSALS = (AlreadyExists, InvalidSchedule, InvalidTrigger, NotFound, ArithmeticError)


def refusals(items: Sequence[T], store: Callable[[Sequence[T]], None]) -> list[tuple[T, Exception]]:
    """Store all that can be, in as few calls as possible. Returns each of the others with its error."""
    try:
        if items:
            store(items)
    except REFUSALS as error:
        if not (half := len(items) // 2):
            return [(items[0], error)]
        return refusals(items[:half], store) + refusals(items[half:], store)
    return []


class Declarations:
    """One scheduler's declarations. Those in code are stored or refused one by one, and a file's as a whole."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.app = dispatcher, dispatcher.runtime.name
        self.items: dict[Key, Declared] = {}
        paths = {sources.source_of(path): path for path in dispatcher.runtime.settings.schedule_files}
        self.files = [WatchedFile(path) for path in paths.values()]
        #: Stored declarations that this scheduler stands by although it has no item for them, by digest.
        self.inherited: dict[Key, str] = {}
        #: Why the store has refused each of these. They are tried again, since the cause may go away.
        self.refused: dict[Key, str] = {}
        #: Tells other schedulers what this one declares, so that they do not remove what it has just stored.
        self.announce: Callable[[Tx, Mapping[Key, str]], None] = lambda tx, digests: None
        self._from_files: dict[Key, Declared] = {}
        #: Set if this scheduler follows django-celery-beat's rows: the names whose triggers are known to be up to date.
        self.rows: Container[str] | None = None

    @property
    def digests(self) -> dict[Key, str]:
        own = self.inherited | {key: item.digest for key, item in (self._from_files | self.items).items()}
        return own if self.rows is None else own | {declarations.ALL_ROWS: ""}

    @property
    def unsettled(self) -> bool:
        return bool(self.refused) or any(file.pending for file in self.files)

    def __contains__(self, key: Key) -> bool:
        return key in self.items or key in self._from_files or key in self.inherited

    def set(self, items: Iterable[Declared]) -> list[Key]:
        """Replace what the app's code declares. Returns the keys that are new or changed."""
        before, changed = self.items, []
        self.items = {}
        for item in items:
            key = item.row.key
            if (first := self._from_files.get(key) or self.items.setdefault(key, item)) is not item:
                log(logging.ERROR, f"{_declared_twice(first, item)} The second is refused.")
            elif key not in before or before[key].digest != item.digest:
                changed.append(key)
                if item.row.live_schedule == UNUSABLE:
                    log(logging.ERROR, f"{key} in {item.source} is refused. {item.row.reason}")
        self.refused = {key: why for key, why in self.refused.items() if key in self.items}
        return changed

    def store(self, keys: Collection[Key]) -> None:
        """Store these, and the files that have changed.

        One that is refused stops no other, and is parked with the reason unless its key is someone else's.
        """
        waiting = [item for key, item in self.items.items() if key in keys]
        stale = {self._from_files[key].source for key in keys if key in self._from_files}
        plans = {file: file.good for file in self.files if file.good and file.source in stale}
        plans |= {file: file.pending for file in self.files if file.pending}
        while True:  # a child may have come before its parent
            errors = self._store_some(waiting)
            failures = {file: error for file, plan in plans.items() if (error := self._load(file, plan))}
            if len(errors) + len(failures) in (0, len(waiting) + len(plans)):
                break
            waiting, plans = [self.items[key] for key in errors], {file: plans[file] for file in failures}
        for file, error in failures.items():
            file.refuse(error)
            if file.good and file.pending and file.source in stale:
                self._load(file, file.good)
        self.refused = {key: why for key, why in self.refused.items() if key in errors or key not in keys}
        for key, error in errors.items():
            self._park(self.items[key], error)

    def _park(self, item: Declared, error: Exception) -> None:
        key = item.row.key
        if self.refused.get(key) != str(error):
            log(logging.ERROR, f"{key} in {item.source} is refused. {error}")
        self.refused[key] = str(error)
        if not isinstance(error, AlreadyExists):
            self._store_some([entries.refused(key, item.row.task, str(error), item.source)])

    def _store_some(self, items: Sequence[Declared]) -> dict[Key, Exception]:
        def store(some: Sequence[Declared]) -> None:
            for key in self.dispatcher.run(lambda tx: declarations.declare(tx, self.app, some))[1]:
                log(logging.WARNING, f"{key} in {self.items[key].source} has no slot left, and is left out.")

        return {item.row.key: error for item, error in refusals(items, store)}

    def _load(self, file: WatchedFile, plan: Plan) -> Exception | None:
        others = {key: item for key, item in self._from_files.items() if item.source != file.source}
        own = {item.row.key: item for item in plan.items}

        def load(tx: Tx) -> Loaded:
            loaded = loading.load(tx, self.app, plan)
            self.announce(tx, self.digests | {key: item.digest for key, item in own.items()})
            return loaded

        try:
            with sources.naming(file.path):
                for key, item in own.items():
                    if first := self.items.get(key) or others.get(key):
                        raise AlreadyExists(_declared_twice(first, item))
                loaded = self.dispatcher.run(load)
        except REFUSALS as error:
            return error
        ignored = {*loaded.ignored}
        self._from_files = others | {key: item for key, item in own.items() if key not in ignored}
        file.accept(plan, loaded)
        return None

    def inherit(self) -> None:
        """Stand by the stored triggers of a file that has been bad since the start, and by ignored duplicates."""
        good = {file.source: file.good for file in self.files if file.good}
        ignored = {item.row.key for plan in good.values() for item in plan.items} - self._from_files.keys()
        any_bad = len(good) < len(self.files)
        rows = self.dispatcher.read(lambda tx: declarations.of_app(tx, self.app)) if any_bad or ignored else []
        self.inherited = {
            key: row.digest
            for row in rows
            # Not just the bad file's own path, which may hold the number of a release.
            if (key := Key(row.name, row.grp)) in ignored
            or (any_bad and row.source.startswith(sources.SOURCE) and row.source not in good)
        }

    def retract(self, node: NodeRow) -> None:
        """Remove what no live scheduler declares, and put back what one that is gone had changed."""
        self.inherit()
        digests = self.digests

        def retract(tx: Tx) -> tuple[list[Key], set[Key]]:
            self.announce(tx, digests)
            return deploying.retract(tx, node, digests)

        gone, stale = self.dispatcher.run(retract)
        for key in gone:
            log(logging.INFO, f"Trigger {key} is removed: no scheduler of {self.app} declares it any more.")
        if stale:
            self.store(stale)

    def point_out_removed(self) -> None:
        items = self._from_files | self.items
        recurring = [key for key, item in items.items() if item.row.recurring and key not in self.refused]
        for key in self.dispatcher.read(lambda tx: lookup.missing(tx, recurring)):
            log(logging.WARNING, f"{key} is declared, but has ended or was removed. `chains reset` stores it anew.")


def _declared_twice(first: Declared, second: Declared) -> str:
    both = f"{first.source} ({first.row.task}) and {second.source} ({second.row.task})"
    return f"The key {first.row.key} is declared twice, by {both}. Rename one."
