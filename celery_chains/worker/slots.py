"""What each pool process tells its worker in a way that outlasts it, in its own slot of a file that they share.

A slot has the last *token* that the process began. Celery's own lists forget a request that was on its way to the pool
when the broker's connection broke, and its pool gives a job to a second process if the first dies before the worker has
read that it accepted it. A slot is locked until its process goes, however that dies.

It also has that attempt's *fallbacks*: reports, of which the last counts if the process does not live to return one.

Forked processes inherit a file that has no name, so no cleaner can take it. Spawned ones open one by its name.
"""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from beatstore.engine.completions import Report

if os.name == "posix":
    import fcntl

_SLOTS = 1024
_TOKEN = 36
_SLOT = _TOKEN + 1
_RUNNING, _DONE = b"+", b"-"  # the last byte of a slot. A free one has only zeros
#: Bytes for the fallbacks of each slot. They follow the slots, and take space only once they are written.
ROOM = 32 * 1024 * 1024
_HEAD = _TOKEN + 10  # of a fallback: its token and its length
_NAME = "slots"


def _mark(token: str) -> bytes:
    return token.ljust(_TOKEN).encode()


def _token_in(slot: bytes) -> str:
    return slot[:_TOKEN].decode(errors="replace").strip()


def _all_slots(file: int) -> bytes:
    return os.pread(file, _SLOTS * _SLOT, 0)


def _lock(file: int, number: int) -> bytes | None:
    """Lock a slot and return what it says, or None if a live process has it."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, _SLOT, number * _SLOT)
    except (BlockingIOError, PermissionError):
        return None
    return os.pread(file, _SLOT, number * _SLOT).strip(b"\0")


def _unlock(file: int, number: int) -> None:
    fcntl.lockf(file, fcntl.LOCK_UN, _SLOT, number * _SLOT)


class Slot:
    """A pool process's side. Having no slot is no error: the main process also asks after its requests."""

    def __init__(self, folder: Path, inherited: "Slots | None") -> None:
        self._path = folder / _NAME
        self._file = inherited.nameless if inherited else None
        self._number: int | None = None
        self._room_used = 0

    def hold(self, token: str) -> bool:
        """Mark the token as running here. Returns False instead if a pool process has had it before."""
        if os.name == "posix":
            with contextlib.suppress(OSError):
                (file, number), self._room_used = self._place(), 0
                if _mark(token) in _all_slots(file):
                    return False
                os.pwrite(file, _mark(token) + _RUNNING, number * _SLOT)
        return True

    def let_go(self, token: str) -> None:
        if self._file is not None and self._number is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._file, _DONE, self._number * _SLOT + _TOKEN)

    def leave_fallback(self, report: Report) -> None:
        """Its head is written last, so one that was cut short does not count."""
        text = report.to_json().encode()
        if self._file is not None and self._number is not None and self._room_used + _HEAD + len(text) <= ROOM:
            start = (self._number + 1) * ROOM + self._room_used
            with contextlib.suppress(OSError):
                if os.pwrite(self._file, text, start + _HEAD) == len(text):
                    os.pwrite(self._file, _mark(report.token) + b"%10d" % len(text), start)
                    self._room_used += _HEAD + len(text)

    def _place(self) -> tuple[int, int]:
        if self._number is None or self._file is None:
            self._file = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW) if self._file is None else self._file
            self._number = self._free_slot(self._file)
        return self._file, self._number

    @staticmethod
    def _free_slot(file: int) -> int:
        for number in range(_SLOTS):
            if _lock(file, number) == b"":
                return number
            _unlock(file, number)
        raise OSError(errno.ENOSPC, "Every slot is taken.")


class Slots:
    """The main process's side. It marks in memory what it runs itself."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._held_here: set[str] = set()
        self.nameless: int | None = None
        #: Oldest first. All but the last have been deleted, and are kept while they have a slot in use.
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
        """The file, the number and the content of each slot that is not free."""
        for file in (self.nameless, *self._named) if self.nameless is not None else ():
            slots = _all_slots(file).rstrip(b"\0")
            for number, start in enumerate(range(0, len(slots), _SLOT)):
                if slots[start]:
                    yield file, number, slots[start : start + _SLOT]

    def _left_behind(self, file: int, number: int) -> bytes | None:
        """What a slot says if its process has gone. No other takes it until it is freed."""
        try:
            return _lock(file, number)
        finally:
            _unlock(file, number)

    def held(self) -> set[str]:
        """The tokens that some live process of this worker is running."""
        running = ((file, number, slot) for file, number, slot in self._in_use() if slot.endswith(_RUNNING))
        alive = {_token_in(slot) for file, number, slot in running if self._left_behind(file, number) is None}
        return alive | self._held_here

    def last_fallback(self, token: str) -> Report | None:
        text = None
        with contextlib.suppress(OSError):
            for file, number in (each[:2] for each in self._in_use() if each[2].startswith(_mark(token))):
                start = (number + 1) * ROOM
                while (head := os.pread(file, _HEAD, start)).startswith(_mark(token)):
                    text = os.pread(file, int(head[_TOKEN:]), start + _HEAD)
                    start += _HEAD + len(text)
        return Report.from_json(text.decode()) if text else None

    def tidy(self, wanted: Callable[[], Collection[str]]) -> None:
        """Free the slots of processes that have gone, unless their tokens are still wanted."""
        with contextlib.suppress(OSError):
            in_use = list(self._in_use())
            left = [(file, number, slot) for file, number, _ in in_use if (slot := self._left_behind(file, number))]
            tokens = wanted() if left else ()
            for file, number, slot in left:
                if _token_in(slot) not in tokens:
                    os.pwrite(file, bytes(_SLOT), number * _SLOT)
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
