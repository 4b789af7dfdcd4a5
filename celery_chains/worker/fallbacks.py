"""A *fallback* is the report that counts only if its pool process does not live to return one.

Each process adds them as lines to a file of its own, since making and deleting a file would slow every task.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from beatstore.engine.completions import Report
from celery_chains.worker.markers import process_exists

FULL = 64 * 1024  # bytes, after which a process begins another file


def _lines(path: Path) -> list[tuple[str, str]]:
    """The token and the report of each line."""
    with contextlib.suppress(FileNotFoundError):
        return [line.partition(" ")[::2] for line in path.read_text().splitlines()]
    return []


class Fallbacks:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None
        self._files_made = 0

    def leave(self, report: Report) -> None:
        with contextlib.suppress(OSError):
            os.write(self._file(), f"\n{report.token} {report.to_json()}".encode())

    def _file(self) -> int:
        if self._descriptor is not None:
            status = os.fstat(self._descriptor)
            if status.st_nlink and status.st_size < FULL:
                return self._descriptor
            finished, self._descriptor = self._descriptor, None
            os.close(finished)
        self._files_made += 1
        self._descriptor, _ = tempfile.mkstemp(".fallbacks", f"{os.getpid()}.{self._files_made:012}.", self.folder)
        return self._descriptor

    def last(self, token: str) -> Report | None:
        """In the main process. A line that was cut short does not count."""
        for path in sorted(self.folder.glob("*.fallbacks"), reverse=True):
            for text in (text for each, text in reversed(_lines(path)) if each == token):
                with contextlib.suppress(ValueError):
                    return Report.from_json(text)
        return None

    def tidy(self, wanted: Callable[[], Collection[str]]) -> None:
        """In the main process: delete the files that will get no more lines, and have none that is still wanted."""
        with contextlib.suppress(OSError):
            if finished := [path for path in self.folder.glob("*.fallbacks") if _is_finished(path)]:
                tokens = wanted()
                for path in finished:
                    if not any(token in tokens for token, _ in _lines(path)):
                        path.unlink()


def _is_finished(path: Path) -> bool:
    return path.stat().st_size >= FULL or not process_exists(int(path.name.partition(".")[0]))
