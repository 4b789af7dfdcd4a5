"""Following django-celery-beat's rows, in a thread of its own so that no edit holds up firing."""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from beatstore.commands import declarations, deploying, following, switching
from beatstore.commands.declarations import ROWS, Declared
from beatstore.db.transaction import Tx, chunks
from beatstore.engine import links, lookup
from beatstore.model import Key
from beatstore.model.cluster_rows import RowRunRow
from beatstore.model.errors import AlreadyExists
from beatstore.model.rows import UNUSABLE, TriggerRow
from beatstore.model.states import Stage
from celery_chains.beat import entries
from celery_chains.beat.declaring import Declarations, refusals
from celery_chains.core.events import log
from celery_chains.django import rows, writing_back
from celery_chains.django.rows import Past, Row
from celery_chains.node.dispatcher import Dispatcher

_STEP = 500
#: Seconds between comparisons with the store. django-celery-beat too reads all rows this often, marker or not.
_COMPARE_EVERY = 300.0


class _Seen(NamedTuple):
    id: int
    content: int  # a hash


class Follower:
    """Keeps an app's triggers in step with the rows. It rereads them under the store's lock, so no two disagree."""

    def __init__(self, dispatcher: Dispatcher, own: Declarations, reports: bool) -> None:
        self.dispatcher, self.own, self.app = dispatcher, own, dispatcher.runtime.name
        self.translator = rows.Translator(dispatcher.runtime, reports)
        #: The names whose triggers may fire, since they have been compared with their rows.
        self.checked: set[str] = set()
        self.has_compared = False
        self._seen: dict[str, _Seen] = {}
        #: The ids of names that no enabled row has now, and whose triggers are still there.
        self._gone: dict[str, int] = {}
        self._expiring: dict[str, int] = {}
        self._waiting: dict[str, None] = {}  # names to follow, most urgent last
        self._refused: dict[str, str] = {}
        self._marker: Any = self
        self._compare_at = self._scan_at = 0.0

    def compare_soon(self) -> None:
        self._compare_at = min(self._compare_at, time.monotonic())

    def step(self) -> bool:
        """Look for changes, write back, and store some of what has changed. Returns whether more is waiting."""
        began, marker = time.monotonic(), rows.marker()
        if (compares := began >= self._compare_at) or (marker != self._marker and began >= self._scan_at):
            self._scan(compares)
            self._marker, self._scan_at = marker, 2 * time.monotonic() - began  # so scans take half the time at most
        # In this order, so that a row which was renamed goes on from the last run under its old name.
        for gone in chunks(list(self._gone)):
            self._follow(gone)
        self.write_back()
        self._gone = {}
        now = self.dispatcher.runtime.database.config.local_time()
        if expired := [name for name, at in self._expiring.items() if at <= now][:_STEP]:
            self._disable(expired, lambda row, _: (rows.expiry(row) or math.inf) <= now)
        if names := [self._waiting.popitem()[0] for _ in range(min(_STEP, len(self._waiting)))]:
            try:
                self._follow(names)
            except BaseException:
                self._waiting |= dict.fromkeys(names)
                raise
        self.has_compared |= not self._waiting
        return bool(self._waiting)

    def _scan(self, compares: bool) -> None:
        """Find the rows that differ from the last scan or, if it `compares`, from the store."""
        stored = self.dispatcher.read(partial(following.digests, app=self.app)) if compares else {}
        seen, expiring, changed, can_wait = {}, {}, list[str](), list[str]()
        for row in rows.enabled():
            name = row.key.name
            seen[name] = _Seen(row.id, hash(row))
            if row.expires:
                expiring[name] = rows.expiry(row) or 0
            if stored.get(name) != self.translator.digest_of(row) if compares else self._seen.get(name) != seen[name]:
                (can_wait if row.crontab or row.solar else changed).append(name)
        if not self._compare_at:  # it takes over, and django-celery-beat may have run what is due here
            changed += self.dispatcher.read(partial(following.behind, app=self.app))
        self._gone |= {name: self._seen[name].id for name in self._seen.keys() - seen.keys()}
        changed += stored.keys() - seen.keys() - self._gone.keys()
        self._seen, self._expiring = seen, expiring
        self.checked.intersection_update(seen)
        self._waiting |= dict.fromkeys([*can_wait, *changed])
        self.checked |= seen.keys() - self._waiting.keys()
        if compares:
            self._compare_at = time.monotonic() + _COMPARE_EVERY

    def write_back(self) -> None:
        """Write the runs to the rows, and disable the one-offs that have had theirs."""
        read = self.dispatcher.read
        while self._compare_at and (names := read(partial(following.names_that_ran, app=self.app, limit=_STEP))):
            ids = self._ids_of(names)
            runs = writing_back.write_runs(ids, partial(read, partial(following.runs_of, app=self.app, names=names)))
            self._disable_one_offs(runs, ids)
            self.dispatcher.run(partial(following.forget_runs, runs=runs))
            if len(names) < _STEP:
                return

    def _ids_of(self, names: Collection[str]) -> dict[str, int]:
        """The ids of these rows by name, also of those that are disabled or that another scheduler has seen first."""
        ids = {name: self._gone[name] for name in names if name in self._gone}
        ids |= {name: self._seen[name].id for name in names if name in self._seen}
        return dict(rows.table().filter(name__in=set(names) - ids.keys()).values_list("name", "id")) | ids

    def _disable_one_offs(self, runs: Sequence[RowRunRow], ids: dict[str, int]) -> None:
        fired = {run.trigger_id for run in runs}

        def has_run(row: Row, _: Past) -> bool:
            armed = declared.get(row.key.name)
            return armed is not None and armed.trigger_id in fired and armed.digest == self.translator.digest_of(row)

        if once := rows.once_among(ids.values()):
            names = [name for name, id in ids.items() if id in once]
            declared = self.dispatcher.read(partial(following.stored, app=self.app, names=names))
            self._disable(names, has_run)

    def _disable(self, names: Collection[str], is_finished: Callable[[Row, Past], bool]) -> None:
        """Disable the finished rows, and drop their declarations at once so that enabling one arms it again."""
        before = self.dispatcher.read(partial(following.stored, app=self.app, names=names))
        done = [row.key.name for row in writing_back.disable(self._ids_of(names).values(), is_finished)]

        def drop(tx: Tx) -> None:
            links.lock_writers(tx)
            now = following.stored(tx, self.app, [name for name in done if name in before], "lock")
            deploying.drop(tx, [row for name, row in now.items() if row.trigger_id == before[name].trigger_id])

        if done:
            self.dispatcher.run(drop, lock_wait=None)
        for name in names:
            self._expiring.pop(name, None)
        for name in done:
            self._seen.pop(name, None)
        self._waiting |= dict.fromkeys(done)

    def _follow(self, names: Sequence[str]) -> None:
        spent: list[str] = []

        def store(some: Sequence[str]) -> None:
            parked, has_run = self.dispatcher.run(partial(self._store, names=some))
            spent.extend(has_run)
            for name in some:
                self._note_refusal(name, parked.get(name))

        for name, error in refusals(names, store):
            self._note_refusal(name, str(error))
            if not isinstance(error, AlreadyExists):
                self.dispatcher.run(partial(self._store, names=[name], refusal=str(error)))
        self.checked.update(names)
        for name in spent:
            log(logging.WARNING, f"{Key(name)} in {ROWS} is a one-off that counts a run already, so it is disabled.")
        if spent:
            self._disable(spent, rows.is_spent)

    def _note_refusal(self, name: str, reason: str | None) -> None:
        if reason is None:
            self._refused.pop(name, None)
        elif self._refused.get(name) != reason:
            self._refused[name] = reason
            log(logging.ERROR, f"{Key(name)} in {ROWS} is refused. {reason}")

    def _store(self, tx: Tx, names: Sequence[str], refusal: str | None = None) -> tuple[dict[str, str], list[str]]:
        """Make the store match these rows as they are now. Returns why some are parked, and the spent one-offs."""
        links.lock_writers(tx)
        read = rows.with_pasts(rows.table().filter(id__in=self._ids_of(names).values()))
        found = {row.key.name: (row, past) for row, past in read if row.key.name in names}
        spent = [name for name, (row, past) in found.items() if rows.is_spent(row, past)]
        if taken := next((name for name in found if Key(name) in self.own), None):
            raise AlreadyExists(f"The app's code declares the key {Key(taken)} too. Rename one of them.")
        known = following.stored(tx, self.app, names, "lock")
        triggers = {key.name: row for key, row in lookup.by_keys(tx, map(Key, found)).items() if row.app == self.app}
        items: list[Declared] = []
        for name, (row, past) in found.items():
            if refusal:
                items.append(entries.refused(row.key, row.task, refusal, ROWS))
            elif name not in spent and (name not in known or known[name].digest != self.translator.digest_of(row)):
                stored = triggers.get(name)
                items.append(self.translator.declare(row, past, tx.now, stored))
        # A one-off that has fired, or a parked row that is mended, begins anew.
        anew = {each.row.name for each in items if each.row.live_schedule != UNUSABLE}
        anew = {name for name in anew if name not in triggers or _is_over(triggers[name])}
        deploying.drop(tx, [row for name, row in known.items() if name in anew or name in spent or name not in found])
        tx.flush()
        declarations.declare(tx, self.app, items)
        if not self.has_compared:
            ran = {Key(name): past.last_run or 0 for name, (_, past) in found.items()}
            switching.move_past(tx, (row for name, row in triggers.items() if row.schedule and name not in anew), ran)
        return {each.row.name: str(each.row.reason) for each in items if each.row.live_schedule == UNUSABLE}, spent


def _is_over(trigger: TriggerRow) -> bool:
    return trigger.stage == Stage.COMPLETE or trigger.live_schedule == UNUSABLE
