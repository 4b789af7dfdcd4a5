"""Which attempts a worker's processes have begun, as they say themselves.

Celery's own lists forget a request that was on its way to the pool when the broker's connection broke, and its pool
gives a job to a second process if the first dies before the worker has read that it accepted it. So each pool process
keeps its last token in a slot of one file, under a lock that goes when the process does, however it dies.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

if os.name == "posix":
    import fcntl

_TOKEN = 36
_SLOT = _TOKEN + 1
_RUNNING, _DONE = b"+", b"-"  # the last byte of a slot. A free one has only zeros


def _lock(descriptor: int, offset: int) -> bytes | None:
    """Lock a slot and return what it says, or None if a live process has it."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, _SLOT, offset)
    except (BlockingIOError, PermissionError):
        return None
    return os.pread(descriptor, _SLOT, offset).strip(b"\0")


def _token_in(slot: bytes) -> str:
    return slot[:_TOKEN].decode(errors="replace").strip()


class Markers:
    """A file that is missing or cannot be made is no error: the main process also asks after its requests."""

    def __init__(self, folder: Path, in_main_process: bool) -> None:
        self._path, self._in_main_process = folder / "markers", in_main_process
        self._held_here: set[str] = set()
        self._slot: tuple[int, int] | None = None  # the file's descriptor, and where the slot begins

    def hold(self, token: str) -> bool:
        """Mark the token as running here. Returns False instead if a pool process has had it before."""
        if self._in_main_process:
            self._held_here.add(token)
        elif os.name == "posix":
            with contextlib.suppress(OSError):
                (descriptor, offset), marker = self._own_slot(), token.ljust(_TOKEN).encode()
                if marker in os.pread(descriptor, os.fstat(descriptor).st_size, 0):
                    return False
                os.pwrite(descriptor, marker + _RUNNING, offset)
        return True

    def let_go(self, token: str) -> None:
        self._held_here.discard(token)
        if self._slot:
            with contextlib.suppress(OSError):
                os.pwrite(self._slot[0], _DONE, self._slot[1] + _TOKEN)

    def _own_slot(self) -> tuple[int, int]:
        if self._slot and not os.fstat(self._slot[0]).st_nlink:  # a cleaner has deleted the file
            (deleted, _), self._slot = self._slot, None
            os.close(deleted)
        if self._slot is None:
            with contextlib.ExitStack() as on_error:
                on_error.callback(os.close, descriptor := self._open(os.O_CREAT))
                offsets = itertools.count(0, _SLOT)
                while _lock(descriptor, offset := next(offsets)) != b"":
                    fcntl.lockf(descriptor, fcntl.LOCK_UN, _SLOT, offset)
                self._slot = descriptor, offset
                on_error.pop_all()
        return self._slot

    def _open(self, flags: int = 0) -> int:
        """Closing it drops every lock that this process has on the file."""
        return os.open(self._path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)

    def held(self) -> set[str]:
        """In the main process: the tokens that some live process of this worker is running."""
        tokens = set(self._held_here)
        with contextlib.suppress(OSError), self._slots() as (descriptor, slots):
            running = {offset: slot for offset, slot in slots.items() if slot.endswith(_RUNNING)}
            tokens.update(_token_in(slot) for offset, slot in running.items() if _lock(descriptor, offset) is None)
        return tokens

    def tidy(self, wanted: Callable[[], Collection[str]]) -> None:
        """In the main process: free the slots of processes that have gone, unless their tokens are still wanted."""
        with contextlib.suppress(OSError), self._slots() as (descriptor, slots):
            if left := {offset: slot for offset in slots if (slot := _lock(descriptor, offset))}:
                tokens = wanted()
                for offset in (offset for offset, slot in left.items() if _token_in(slot) not in tokens):
                    os.pwrite(descriptor, bytes(_SLOT), offset)

    @contextlib.contextmanager
    def _slots(self) -> Iterator[tuple[int, dict[int, bytes]]]:
        """The open file, and the slots that are not free by where they begin."""
        if os.name != "posix":
            raise FileNotFoundError(self._path)
        with open(self._open(), "rb") as file:
            slots = zip(itertools.count(0, _SLOT), iter(lambda: file.read(_SLOT), b""))
            yield file.fileno(), {offset: slot for offset, slot in slots if any(slot)}


def process_exists(pid: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere this is a real signal, and Celery's own word of a death has to do
            os.kill(pid, 0)
    except OSError:
        return False
    return True
