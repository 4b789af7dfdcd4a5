"""What waking the schedulers costs the callers of `enqueue`, when many of them write at once."""

import multiprocessing
import time

from beatstore.db import waking
from benchmarks.results import Result
from benchmarks.rig import US, Rig

_WRITERS, _SECONDS = 8, 2


def _write(rig, wakes, counts):
    if not wakes:
        waking.wake = lambda database: None
    rig.chains.enqueue(rig.mark)  # which connects
    count, until = 0, time.monotonic() + _SECONDS
    while time.monotonic() < until:
        rig.chains.enqueue(rig.mark)
        count += 1
    counts.put(count)


def writers(plan):
    """A connection listens, and no scheduler runs, so that only the callers' side differs."""
    result, context = Result(f"{_WRITERS} processes"), multiprocessing.get_context("fork")
    with Rig(plan, US) as rig:
        rig.callback((alarm := waking.Alarm(rig.database)).close)
        for _ in range(plan.repeats(5)):
            for side, wakes in ((US, True), ("no waking", False)):
                alarm.wait(0)
                counts = context.SimpleQueue()
                processes = [context.Process(target=_write, args=(rig, wakes, counts)) for _ in range(_WRITERS)]
                for process in processes:
                    process.start()
                result.add("jobs stored", side, "/s", sum(counts.get() for _ in processes) / _SECONDS)
                for process in processes:
                    process.join()
    return result
