"""What each pool process tells its worker in a way that outlasts it, in its own part of a file that they share.

Its *marker* has the token of the attempt that it began last, and is locked until the process goes, however it dies.
Celery cannot always tell: it forgets a request that was on its way to the pool when the broker's connection broke, and
gives a job to a second process if the first dies before the worker has read that it accepted it.

Its *fallbacks* are reports on that attempt, of which the last counts if the process does not live to return one.

Forked processes inherit a file that has no name, so no cleaner can take it. Spawned ones open one by its name.
"""

import contextlib
import errno
import os
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from beatstore.engine.completions import Report

if os.name == "posix":
    import fcntl

_MARKERS = 1024
_TOKEN = 36
_MARKER = _TOKEN + 1
#: The last byte of a marker. A free one has only zeros.
_CLAIMING, _NOT_BEGUN, _RUNNING, _DONE = b"?", b"!", b"+", b"-"
#: Bytes for the fallbacks of each marker. They follow the markers, and take space only once they are written.
ROOM = 32 * 1024 * 1024
_HEAD = _TOKEN + 10  # of a fallback: its token and its length
_NAME = "markers"
#: How many attempts that never began are remembered, in case their claims have yet to reach the store.
LATE_CLAIMS = 1000


def _padded(token: str) -> bytes:
    return token.ljust(_TOKEN).encode()


def _token_in(marker: bytes) -> str:
    return marker[:_TOKEN].decode(errors="replace").strip()


def _all_markers(file: int) -> bytes:
    return os.pread(file, _MARKERS * _MARKER, 0)


def _lock(file: int, number: int) -> bytes | None:
    """Lock a marker and return what it says, or None if a live process has it."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, _MARKER, number * _MARKER)
    except (BlockingIOError, PermissionError):
        return None
    return os.pread(file, _MARKER, number * _MARKER).strip(b"\0")


def _unlock(file: int, number: int) -> None:
    fcntl.lockf(file, fcntl.LOCK_UN, _MARKER, number * _MARKER)


def _left_behind(file: int, number: int) -> bytes | None:
    """What a marker says if its process has gone. No other takes it until it is freed."""
    try:
        return _lock(file, number)
    finally:
        _unlock(file, number)


def _take_free_marker(file: int) -> int:
    for number in range(_MARKERS):
        if _lock(file, number) == b"":
            return number
        _unlock(file, number)
    raise OSError(errno.ENOSPC, "Every marker is taken.")


class Marker:
    """A pool process's side. Having no marker is no error: the main process also asks after its requests."""

    def __init__(self, folder: Path, inherited: "Markers | None") -> None:
        self._path = folder / _NAME
        self._file = inherited.nameless if inherited else None
        self._number: int | None = None
        self._room_used = 0
        self._has_begun = False

    @property
    def exists(self) -> bool:
        return self._number is not None

    def hold(self, token: str) -> bool:
        """Mark the token as being claimed here. Returns False instead if a pool process has had it before."""
        self._has_begun = False
        if os.name == "posix":
            with contextlib.suppress(OSError):
                (file, number), self._room_used = self._place(), 0
                if _padded(token) in _all_markers(file):
                    return False
                os.pwrite(file, _padded(token) + _CLAIMING, number * _MARKER)
        return True

    def begin(self) -> None:
        """If this fails the task must not run, since its death would have it put back."""
        self._mark(_RUNNING)
        self._has_begun = True

    def let_go(self, token: str) -> None:
        with contextlib.suppress(OSError):
            self._mark(_DONE if self._has_begun else _NOT_BEGUN)

    def _mark(self, state: bytes) -> None:
        if self._file is not None and self._number is not None:
            os.pwrite(self._file, state, self._number * _MARKER + _TOKEN)

    def leave_fallback(self, report: Report) -> None:
        """Its head is written last, so one that was cut short does not count."""
        text = report.to_json().encode()
        if self._file is not None and self._number is not None and self._room_used + _HEAD + len(text) <= ROOM:
            start = (self._number + 1) * ROOM + self._room_used
            with contextlib.suppress(OSError):
                if os.pwrite(self._file, text, start + _HEAD) == len(text):
                    os.pwrite(self._file, _padded(report.token) + b"%10d" % len(text), start)
                    self._room_used += _HEAD + len(text)

    def _place(self) -> tuple[int, int]:
        if self._number is None or self._file is None:
            self._file = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW) if self._file is None else self._file
            self._number = _take_free_marker(self._file)
        return self._file, self._number


class Markers:
    """The main process's side. It marks in memory what it runs itself."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._held_here: set[str] = set()
        self._freed_unbegun: deque[str] = deque(maxlen=LATE_CLAIMS)
        self.nameless: int | None = None
        #: Oldest first. All but the last have been deleted, and are kept while they have a marker in use.
        self._named: list[int] = []
        if os.name == "posix":
            self.nameless = _nameless_file()
            self.tidy(set)

    def hold(self, token: str) -> bool:
        self._held_here.add(token)
        return True

    def let_go(self, token: str) -> None:
        self._held_here.discard(token)

    def _in_use(self) -> Iterator[tuple[int, int, bytes]]:
        """The file, the number and the content of each marker that is not free."""
        for file in (self.nameless, *self._named) if self.nameless is not None else ():
            markers = _all_markers(file).rstrip(b"\0")
            for number, start in enumerate(range(0, len(markers), _MARKER)):
                if markers[start]:
                    yield file, number, markers[start : start + _MARKER]

    def held(self) -> set[str]:
        """The tokens that some live process of this worker is running."""
        running = (each for each in self._in_use() if each[2].endswith((_CLAIMING, _RUNNING)))
        alive = {_token_in(marker) for file, number, marker in running if _left_behind(file, number) is None}
        return alive | self._held_here

    def claiming(self) -> set[str]:
        """The tokens whose pool processes are at the claim, or died there."""
        return {_token_in(marker) for *_, marker in self._in_use() if marker.endswith(_CLAIMING)}

    def may_have_begun(self, token: str) -> bool:
        """Whether a pool process, dead or alive, has got past the claim. True where there are no markers."""
        begun = _padded(token) + _RUNNING, _padded(token) + _DONE
        with contextlib.suppress(OSError):
            return self.nameless is None or any(marker in begun for *_, marker in self._in_use())
        return True

    def never_begun(self) -> set[str]:
        """The tokens whose tasks have not begun and now never will, since their processes gave up or have gone."""
        found = set(self._freed_unbegun)
        for file, number, marker in self._in_use():
            if marker.endswith(_NOT_BEGUN) or (marker.endswith(_CLAIMING) and _left_behind(file, number) == marker):
                found.add(_token_in(marker))
        return found

    def last_fallback(self, token: str) -> Report | None:
        text = None
        with contextlib.suppress(OSError, ValueError):
            for file, number in (each[:2] for each in self._in_use() if each[2].startswith(_padded(token))):
                start = (number + 1) * ROOM
                while (head := os.pread(file, _HEAD, start)).startswith(_padded(token)):
                    text = os.pread(file, int(head[_TOKEN:]), start + _HEAD)
                    start += _HEAD + len(text)
            return Report.from_json(text.decode()) if text else None
        return None

    def tidy(self, wanted: Callable[[], Collection[str]]) -> None:
        """Free the markers of processes that have gone, unless their tokens are still wanted."""
        with contextlib.suppress(OSError):
            in_use = list(self._in_use())
            left = [(file, number, marker) for file, number, _ in in_use if (marker := _left_behind(file, number))]
            tokens = wanted() if left else ()
            for file, number, marker in left:
                if _token_in(marker) not in tokens:
                    if marker.endswith((_CLAIMING, _NOT_BEGUN)):
                        self._freed_unbegun.append(_token_in(marker))
                    os.pwrite(file, bytes(_MARKER), number * _MARKER)
            for file in set(self._named[:-1]) - {file for file, _, _ in in_use}:
                self._named.remove(file)
                os.close(file)
            if self.nameless is not None and not (self._named and os.fstat(self._named[-1]).st_nlink):
                self._named.append(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))


def _nameless_file() -> int:
    """In memory where the system can do that, so that a full disk does not matter."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("celery-chains")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
