"""What a task can learn of the firing that it runs in."""

import contextvars
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any, Self

from celery.exceptions import Ignore

from beatstore.engine import history, results
from beatstore.model import Key, Outcome
from celery_chains.core import runs, stored, views
from celery_chains.core.lazy import Lazy
from celery_chains.core.runs import Run
from celery_chains.core.store import Store
from celery_chains.core.views import Record


class Cancelled(Ignore):
    """Ends the firing as cancelled. It is an `Ignore`, so no `autoretry_for` retries it."""


@dataclass(frozen=True, slots=True)
class Parent(Lazy):
    """What released this firing. A batch, a canvas or a join has no task and no arguments."""

    id: str
    task: str | None
    outcome: Outcome
    error: str | None
    _store: Store = field(repr=False, compare=False)
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = field(default=None, repr=False, compare=False)  # reading it may raise
    #: The step whose ending led here: the parent itself, or the failure above its discard or inside it.
    cause: Record | None = None

    @classmethod
    def of(cls, about: dict[str, Any], store: Store) -> Self:
        def cause() -> Record | None:
            row = store.read(partial(history.latest, id=about.get("cause", about["id"])))
            return Record.of(row, store) if row else None

        call = cache(lambda: stored.call(store.read, store.app, about["message"]))
        return cls(about["id"], about["task"], Outcome(about["outcome"]), about["error"], store)._later(
            args=lambda: call()["args"],
            kwargs=lambda: call()["kwargs"],
            result=lambda: stored.result(store.read, store.app, about["result"]),
            cause=cause,
        )

    def members(self) -> Iterator[Record]:
        """The records of a batch's members or a group's steps, in order."""
        return views.members(self._store, self.id) if self.task is None else iter(())


@dataclass
class Context:
    """The firing that a task runs in. Outside one it is empty, so that a task can still be called directly."""

    id: str | None = None
    task: str | None = None
    trigger: Key | None = None
    scheduled_at: datetime | None = None
    attempt: int = 0
    #: Changes to it flow down to the firing's children.
    payload: dict[str, Any] = field(default_factory=dict)
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    _inherited: str | None = field(default=None, repr=False)
    _store: Store | None = field(default=None, repr=False)
    _run_id: str | None = field(default=None, repr=False)
    _on_progress: Callable[[object, object, object], None] = field(default=lambda *_: None, repr=False)
    _traceback: str | None = field(default=None, repr=False)
    _why_stop: Callable[[], str | None] = field(default=lambda: None, repr=False)
    _on_end: Callable[[str | None, Any], None] | None = field(default=None, repr=False)

    @cached_property
    def parent(self) -> Parent | None:
        about = json.loads(self._inherited or "{}")
        return Parent.of(about, self._store) if self._store and "id" in about else None

    @cached_property
    def parents(self) -> list[Parent]:
        """The parents of a join, in the order given. For any other step, its one parent if it has one."""
        if self._store and (join := json.loads(self._inherited or "{}").get("join")):
            rows = self._store.read(partial(results.parents_of, child_id=join))
            return [Parent.of(json.loads(row.about), self._store) for row in rows if row.about]
        return [self.parent] if self.parent else []

    @property
    def run(self) -> Run | None:
        """The run of this step as it is now. In an `on_failure` or `on_late` task, the run that it reports."""
        id = json.loads(self._inherited or "{}").get("run") or self._run_id
        return Run.of(self._store.read(partial(runs.require, id=id)), self._store) if self._store and id else None

    def progress(self, done: float, total: float | None = None, note: str = "") -> None:
        """Say how far the task has come. It is cheap enough for a tight loop, and never raises."""
        self._on_progress(done, total, note)

    @property
    def cancelled(self) -> bool:
        """Whether the task has been asked to stop. It is cheap enough to read in a loop."""
        return self._why_stop() is not None

    def raise_if_cancelled(self) -> None:
        if (reason := self._why_stop()) is not None:
            raise Cancelled(reason)


active: contextvars.ContextVar[Context | None] = contextvars.ContextVar("celery_chains", default=None)


def current() -> Context:
    """The context of the firing that this code runs in."""
    return active.get() or Context()
