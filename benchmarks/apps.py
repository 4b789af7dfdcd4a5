"""The one app that every side runs. A peer's process never imports celery-chains."""

import fcntl
import functools
import os
import struct
import time
from datetime import UTC, datetime, timedelta

from celery import Celery, signals

MARK = struct.Struct("dd")  # a number, and the time
INTERVAL = timedelta(days=1)
WARM_UP = 50  # triggers that are due as soon as a scheduler starts


@functools.cache
def _file(name):
    return os.open(name, os.O_WRONLY | os.O_APPEND)


def write_mark(name, number):
    """One system call, which is all that observing costs a measured process."""
    os.write(_file(name), MARK.pack(number, time.time()))


def build(ours):
    """Returns the app and, for our side, its client."""
    app = Celery("bench")

    @app.task(name="mark", shared=False)
    def mark(number=0, seconds=0):
        if seconds:
            time.sleep(seconds)
        write_mark("tasks.marks", number)

    @app.task(name="block", shared=False)
    def block(gate):
        """Occupies a pool process until the harness unlocks the file."""
        write_mark("blocks.marks", 0)
        with open(gate) as file:
            fcntl.flock(file, fcntl.LOCK_SH)

    if plan := os.environ.get("BENCH_ENTRIES"):
        count, due, warm_up = map(int, plan.split())
        app.conf.beat_schedule = {
            name: {"task": "mark", "schedule": INTERVAL, "last_run_at": at - INTERVAL}
            for name, at in due_times(count, due, warm_up)
        }
    if os.environ.get("BENCH_TICKS"):
        signals.beat_init.connect(_mark_ticks)
    if not ours:
        return app, None

    from celery_chains import Chains, continues_after

    # A link between two other tasks, so that the worker has to tell what the store has an interest in.
    above = app.task(name="above", shared=False)(mark.run)
    continues_after(above)(app.task(name="below", shared=False)(mark.run))
    return app, Chains(app)


def due_times(count, due, warm_up=WARM_UP):
    """The name and the first due time of each trigger."""
    now, then = datetime.now(UTC), datetime.fromtimestamp(due, UTC)
    return [(f"warm-{n}", now) for n in range(warm_up)] + [(f"trigger-{n}", then) for n in range(count)]


def _mark_ticks(sender, **_):
    tick = sender.scheduler.tick

    def marked():
        pause = tick()
        write_mark("ticks.marks", time.process_time())
        return pause

    sender.scheduler.tick = marked
