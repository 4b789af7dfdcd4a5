"""The stock scheduler's schedule file: last run times come from it at a start, and go back to it at a stop."""

import logging
import os
import shelve
import shutil
import tempfile
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from celery.beat import ScheduleEntry
from celery.utils.time import maybe_make_aware

from beatstore.model.text import error_text
from celery_chains.core.events import log

_SUFFIXES = ("", ".db", ".dat", ".dir", ".pag", "-wal")  # each of Python's dbm modules has its own


class StockFile:
    """The file is never made, removed or repaired here, and no trouble with it stops beat."""

    def __init__(self, app: Any, filename: str) -> None:
        self.app, self.filename = app, os.path.abspath(filename)

    def _suffixes(self) -> list[str]:
        return [suffix for suffix in _SUFFIXES if os.path.isfile(self.filename + suffix)]

    def _entries(self, shelf: Mapping[str, Any]) -> dict[Any, Any] | None:
        """The file's entries, or None where the stock scheduler would start over."""
        same_zone = shelf.get("tz") in (None, self.app.conf.timezone)
        return shelf.get("entries") if same_zone and shelf.get("utc_enabled") == self.app.conf.enable_utc else None

    def read(self) -> dict[Any, datetime]:
        if not (suffixes := self._suffixes()):
            return {}
        try:
            with tempfile.TemporaryDirectory() as folder:  # a copy, since a running scheduler may have it locked
                copy = os.path.join(folder, "schedule")
                for suffix in suffixes:
                    shutil.copyfile(self.filename + suffix, copy + suffix)
                with shelve.open(copy, "w") as shelf:  # read-only, SQLite would pass over what is still in its log
                    entries = self._entries(shelf) or {}
            return {name: maybe_make_aware(entry.last_run_at, self.app.timezone) for name, entry in entries.items()}
        except Exception as error:
            log(logging.WARNING, f"No last run times are taken from {self.filename}: {error_text(error)}")
            return {}

    @property
    def exists(self) -> bool:
        return bool(self._suffixes())

    def write(self, last_runs: Mapping[Any, datetime]) -> None:
        """Move the file's last run times forward to these, adding the entries that it lacks."""
        try:
            with shelve.open(self.filename, "w") as shelf:
                if (entries := self._entries(shelf)) is None:
                    return
                for name, moment in last_runs.items():
                    local = moment.astimezone(self.app.timezone)
                    entry = entries.setdefault(name, ScheduleEntry(name, last_run_at=local))
                    entry.last_run_at = max(local, maybe_make_aware(entry.last_run_at, self.app.timezone))
                shelf["entries"] = entries
        except Exception as error:
            log(logging.WARNING, f"The last run times in {self.filename} stay as they were: {error_text(error)}")
