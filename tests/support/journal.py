"""What tasks really did, in their own words: an append-only file with one JSON object a line."""

import json
import os
import time
from pathlib import Path

from tests.support.waiting import TIMEOUT, wait_until

JOURNAL_VARIABLE = "CHAINS_TEST_JOURNAL"


def note(**fields):
    """Append `fields`, with `time` and `pid`, to the journal. For code in a process that a Project started.

    A value that JSON cannot hold is written as its `str`.
    """
    Journal(os.environ[JOURNAL_VARIABLE]).note(**fields)


class Journal:
    def __init__(self, path):
        self.path = Path(path)

    def note(self, **fields):
        line = json.dumps({"time": time.time(), "pid": os.getpid(), **fields}, default=str) + "\n"
        # One unbuffered append, so that lines of several processes never mix and a kill loses none.
        with self.path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def entries(self, **match):
        """The entries that have all the given field values, as dicts, oldest first."""
        return [
            entry
            for entry in self.read_from(0)[0]
            if all(key in entry and entry[key] == value for key, value in match.items())
        ]

    def read_from(self, offset):
        """The entries from this byte on, and where the next will begin. For following a long journal."""
        with self.path.open("rb") as file:
            file.seek(offset)
            *lines, unfinished = file.read().split(b"\n")
            return [json.loads(line) for line in lines], file.tell() - len(unfinished)

    def wait_for(self, count=1, *, timeout=TIMEOUT, **match):
        """Wait for at least `count` matching entries, and return all that match."""
        __tracebackhide__ = True
        wait_until(lambda: len(self.entries(**match)) >= count, timeout, f"{count} journal entries {match}")
        return self.entries(**match)
