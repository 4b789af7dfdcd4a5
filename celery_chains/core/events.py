"""A log line and a signal for each event of a transaction, once it has committed."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from logging import ERROR, INFO, WARNING
from typing import Any, NamedTuple

from beatstore.engine.run_rows import as_run
from beatstore.model import Outcome, instant
from beatstore.model.events import Event, EventKind
from beatstore.model.text import error_text, one_line
from celery_chains import signals
from celery_chains.core import tracing
from celery_chains.core.runs import Run
from celery_chains.core.runtime import Runtime
from celery_chains.core.store import Store
from celery_chains.core.views import Progress, Record

logger = logging.getLogger("celery_chains")


def log(level: int, text: str) -> None:
    logger.log(level, "%s", one_line(text))


@contextlib.contextmanager
def only_logging(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log(WARNING, f"{what}: {error_text(error)}")


def _trigger(row: Any) -> str:
    return f"Job {row.id} ({row.task})" if row.name == row.id else f"Trigger {row.key} ({row.task})"


def _firing(row: Any) -> str:
    return f"{row.task}[{row.id}]" + ("" if row.name in (None, row.id) else f" of trigger {row.key}")


def _when(row: Any) -> str:
    return instant(row.scheduled_at).isoformat()


def _about(row: Any, _: Store | None = None, **more: Any) -> dict[str, Any]:
    return {"trigger": row.key, "task": row.task, **more}


def _stretch(row: Any, _: Store) -> dict[str, Any]:
    return _about(row, scheduled_at=instant(row.scheduled_at), count=row.slots)


def _run(row: Any) -> str:
    return f"Run {row.id}" + ("" if row.name in (None, row.id) else f" of trigger {row.key}")


def _about_run(row: Any, store: Store) -> dict[str, Any]:
    return _about(row, id=row.id, outcome=row.outcome, run=Run.of(row, store))


class _Announcement(NamedTuple):
    level: int
    words: Callable[[Any], str]
    signal: Any = None
    arguments: Callable[[Any, Store], dict[str, Any]] = _about


_ANNOUNCEMENTS = {
    EventKind.FIRED: _Announcement(
        INFO,
        lambda row: f"Fired {_firing(row)} for {_when(row)}.",
        signals.trigger_fired,
        lambda row, _: _about(row, id=row.id, scheduled_at=instant(row.scheduled_at)),
    ),
    EventKind.SKIPPED: _Announcement(
        INFO,
        lambda row: f"{_trigger(row)} skipped {row.slots} slot(s) from {_when(row)}: an earlier firing is unfinished.",
        signals.trigger_skipped,
        _stretch,
    ),
    EventKind.MISFIRED: _Announcement(
        WARNING,
        lambda row: f"{_trigger(row)} was late for {row.slots} slot(s) from {_when(row)}.",
        signals.trigger_misfired,
        _stretch,
    ),
    EventKind.FINALIZED: _Announcement(
        logging.DEBUG, lambda row: f"{_trigger(row)} is gone.", signals.trigger_finalized
    ),
    EventKind.ERRORED: _Announcement(
        ERROR,
        lambda row: f"{_trigger(row)} needs attention. {row.reason}",
        signals.trigger_errored,
        lambda row, _: _about(row, reason=row.reason),
    ),
    EventKind.RELEASED: _Announcement(
        INFO,
        lambda row: f"{_trigger(row)} was released by {row.released_by or 'the removal of its parent'}.",
        signals.continuation_released,
        lambda row, _: _about(row, parent_id=row.released_by),
    ),
    EventKind.FINISHED: _Announcement(
        INFO,
        lambda row: f"Firing {_firing(row)} ended as {row.outcome}. {row.reason or ''}".rstrip(),
        signals.firing_finished,
        lambda row, store: _about(row, id=row.id, outcome=row.outcome, record=Record.of(row, store)),
    ),
    EventKind.BATCH_FINISHED: _Announcement(
        INFO,
        lambda row: f"Batch {row.name or row.id} finished: {row.succeeded} succeeded and {row.failed} failed.",
        signals.batch_finished,
        lambda row, _: {"id": row.id, "name": row.name, "outcome": row.outcome, "progress": Progress.of(row)},
    ),
    EventKind.RUN_FINISHED: _Announcement(
        INFO, lambda row: f"{_run(row)} ended as {row.outcome}.", signals.run_finished, _about_run
    ),
    EventKind.RUN_LATE: _Announcement(WARNING, lambda row: f"{_run(row)} is late.", signals.run_late, _about_run),
    EventKind.PAUSED: _Announcement(
        ERROR,
        lambda row: f"{_trigger(row)} needs attention. {row.pause_reason}",
        signals.trigger_paused,
        lambda row, _: _about(row, reason=row.pause_reason),
    ),
    EventKind.CONTINUES: _Announcement(
        INFO, lambda row: f"Firing {_firing(row)} is not over. {row.reason or ''}".rstrip()
    ),
    EventKind.RECOVERED: _Announcement(
        WARNING, lambda row: f"Firing {_firing(row)} gets attempt {row.attempt}. {row.reason}"
    ),
    EventKind.RESENT: _Announcement(
        WARNING, lambda row: f"Firing {_firing(row)} is sent again: the broker may have lost it."
    ),
    EventKind.NODE_DIED: _Announcement(WARNING, lambda name: f"Node {name} has fallen silent and is declared dead."),
}


def announce(runtime: Runtime, store: Store, events: Iterable[Event]) -> None:
    monitored = tracing.monitors_crons()
    for kind, row in events:
        if monitored and kind in (EventKind.FIRED, EventKind.FINISHED) and row.of_a_schedule:
            tracing.check_in(runtime.database, row)
        if kind not in _ANNOUNCEMENTS:
            continue
        level, words, signal, arguments = _ANNOUNCEMENTS[kind]
        if kind == EventKind.FINISHED and row.outcome in (Outcome.LOST, Outcome.NOT_EXECUTED):
            level = WARNING
        elif kind == EventKind.FINISHED and row.outcome == Outcome.SENT:
            level = logging.DEBUG
        if logger.isEnabledFor(level):
            log(level, words(row))
        if signal is not None and signal.receivers:
            signal.send(sender=runtime.app, **arguments(row, store))  # Celery logs and swallows a receiver's error
        if kind == EventKind.FINISHED and row.run_at is not None and signals.run_finished.receivers:
            signals.run_finished.send(sender=runtime.app, **_about_run(as_run(row), store))
