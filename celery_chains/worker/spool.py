"""Where a worker keeps its reports: in the memory of its main process, and in files in case that dies.

The files are in a private temporary folder, which may be emptied or full at any time. Nothing depends on them while
the worker lives: a pool process also returns its reports with the task's result.
"""

import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Self

from beatstore.db.database import Database
from beatstore.engine.completions import AFTER_RUNNING, Report, ReportKind
from beatstore.model.text import digest, error_text
from celery_chains.core.events import log
from celery_chains.worker.markers import Marker, Markers

_ABANDONED_AFTER = 24 * 3600
#: Roughly the most bytes of recorded reports that are remembered, in case the store loses its last commits.
MOST_REMEMBERED = 32 * 1024 * 1024


def _weight(report: Report) -> int:
    ending = report.ending
    return 1000 + sum(len(text or "") for text in (ending.reason, ending.result, ending.payload, report.next_message))


def _name(token: str, kind: ReportKind) -> str:
    return f"{token}.{kind}.json"


class Spool:
    """A pool process's side."""

    def __init__(self, folder: Path, marker: Marker | None = None) -> None:
        self.folder, self.marker = folder, marker
        self._to_return: list[tuple[Report, bool]] = []

    def write(self, report: Report) -> None:
        path = self.folder / _name(report.token, report.kind)
        with contextlib.suppress(OSError):
            (draft := path.with_suffix(".draft")).write_text(report.to_json())
            draft.replace(path)

    def erase(self, report: Report) -> None:
        with contextlib.suppress(OSError):
            (self.folder / _name(report.token, report.kind)).unlink()

    def has(self, token: str, kind: ReportKind) -> bool:
        return os.path.exists(self.folder / _name(token, kind))

    def put(self, report: Report) -> None:
        """Leave a report for the main process to record."""
        self.write(report)
        self.keep(report, recorded=False)

    def keep(self, report: Report, recorded: bool) -> None:
        self._to_return.append((report, recorded))

    def to_return(self) -> list[tuple[Report, bool]]:
        """What the main process should `keep`."""
        reports, self._to_return = self._to_return, []
        return reports


class MainSpool(Spool):
    """The main process's side."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.markers = Markers(folder)
        self._owner = folder.stat().st_uid
        self._waiting: dict[str, Report] = {}
        self._recorded: OrderedDict[str, tuple[float, Report]] = OrderedDict()
        self._weight = 0
        self._leftovers: dict[str, Path] = {}
        #: Reports that were left under another URL, which may be another store's or another spelling of ours.
        self.unsure: dict[str, Path] = {}
        self._unreadable: set[Path] = set()

    @classmethod
    def create(cls, database: Database) -> Self:
        """A new folder, with the reports that earlier workers of this store and user have left on this host."""
        prefix = f"celery-chains-{digest(database.label, database.config.prefix)[:12]}-"
        spool = cls(Path(tempfile.mkdtemp(prefix=prefix)))
        for other in spool.folder.parent.glob("celery-chains-*"):
            with contextlib.suppress(OSError):
                if other != spool.folder and spool._is_ours(other):
                    reports = {path.name: path for path in other.glob("*.json")}
                    (spool._leftovers if other.name.startswith(prefix) else spool.unsure).update(reports)
                    if (
                        other.name.startswith(prefix)
                        and not reports
                        and time.time() - other.stat().st_mtime > _ABANDONED_AFTER
                    ):
                        shutil.rmtree(other)
        return spool

    def sort_out(self, ours: Callable[[set[str]], Collection[str]]) -> None:
        """Take up those of the unsure reports whose tokens are `ours`."""
        known = ours({name.partition(".")[0] for name in self.unsure})
        self._leftovers |= {name: path for name, path in self.unsure.items() if name.partition(".")[0] in known}
        self.unsure = {}

    def _is_ours(self, folder: Path) -> bool:
        return folder.lstat().st_uid == self._owner and not folder.is_symlink()

    def has(self, token: str, kind: ReportKind) -> bool:
        return _name(token, kind) in self._waiting or super().has(token, kind)

    def keep(self, report: Report, recorded: bool) -> None:
        if not recorded:
            self._waiting[_name(report.token, report.kind)] = report
        elif report.token not in self._recorded:
            report.ending.missed_result = None  # it could push all other reports out
            self._recorded[report.token] = time.monotonic(), report
            weight = _weight(report)  # apart from the sum, which a pool of threads must not interrupt
            self._weight += weight
            while self._weight > MOST_REMEMBERED and self._recorded:
                weight = _weight(self._recorded.popitem(last=False)[1][1])
                self._weight -= weight

    def waiting(self) -> list[Report]:
        """The reports that are not recorded yet, oldest first: a token begins with the time of its message."""
        paths = list(self._leftovers.values())
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            paths += self.folder.glob("*.json") if self._is_ours(self.folder) else ()
        for path in paths:
            if path.name not in self._waiting and path not in self._unreadable:
                self._read(path)
        return [report for _, report in sorted(list(self._waiting.items()))]  # noqa: C414

    def _read(self, path: Path) -> None:
        try:
            self._waiting[path.name] = Report.from_json(path.read_text())
        except FileNotFoundError:
            self._leftovers.pop(path.name, None)
        except Exception as error:
            self._unreadable.add(path)
            log(logging.ERROR, f"The report {path} cannot be read, and is kept: {error_text(error)}")

    def erase(self, report: Report) -> None:
        name = _name(report.token, report.kind)
        super().erase(report)
        if leftover := self._leftovers.pop(name, None):
            leftover.unlink(missing_ok=True)
        self._waiting.pop(name, None)

    def recorded(self, token: str) -> Report | None:
        return found[1] if (found := self._recorded.get(token)) else None

    def last_report(self, token: str) -> Report | None:
        """What came of an attempt whose process has died or is being killed, if it got so far.

        That report now waits to be recorded, as one that Celery knows nothing of.
        """
        waiting = (self._waiting.get(_name(token, kind)) for kind in AFTER_RUNNING)
        known = next(filter(None, waiting), None) or self.recorded(token)
        if (report := known or self.markers.last_fallback(token)) and not (known and known.ending.silent):
            self.put(report := replace(report, ending=replace(report.ending, silent=True)))
        return report

    def recorded_since(self, moment: float) -> list[Report]:
        """Oldest first. `moment` is on the monotonic clock."""
        return [report for at, report in list(self._recorded.values()) if at >= moment]

    def keep_fresh(self) -> None:
        """Touch our files, since cleaners of the temporary folder, ours included, go by age."""
        with contextlib.suppress(OSError):
            for path in (self.folder, *self.folder.iterdir()):
                os.utime(path)

    def close(self) -> list[Report]:
        """Write out the reports that still wait, for the next worker on this host, and return them."""
        for report in (waiting := self.waiting()):
            self.write(report)
        if not waiting and not self._unreadable:
            shutil.rmtree(self.folder, ignore_errors=True)
        return waiting
