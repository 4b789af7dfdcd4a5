"""Named crash points and switched-off safeguards, put around the product's functions by a test's app.

This file is the only place that names those functions. A name that no longer exists fails the app's import.
"""

import functools
import os
import pkgutil
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.journal import note

SWITCH_OFF = "CHAINS_TEST_SWITCH_OFF"  # "gate" or "fence"


class Point(NamedTuple):
    process: str  # "scheduler" or "pool"
    when: str  # "before" or "after"
    function: str
    firings: object  # from the call's arguments, the firings at stake; a call with none is passed over


def _published(publisher, firings, *_):
    return firings


def _claimed(attempt, *_):
    return [attempt.firing] if attempt.firing else []


_PUBLISH = "celery_chains.broker.publisher:Publisher.publish"
POINTS = {
    "before_commit": Point("scheduler", "after", "beatstore.engine.polling:fire_due", lambda tx, *_: tx.outgoing),
    "before_publish": Point("scheduler", "before", _PUBLISH, _published),
    "before_mark": Point("scheduler", "after", _PUBLISH, _published),
    "after_claim": Point("pool", "after", "celery_chains.worker.attempt:Attempt.claim", _claimed),
    "before_report": Point("pool", "before", "celery_chains.worker.attempt:Attempt.on_marked", _claimed),
    "before_settlement": Point("pool", "before", "celery_chains.worker.reporter:Reporter.record", _claimed),
    "before_children": Point("pool", "before", _PUBLISH, _published),
}


def arm(folder, name, whole_node=False):
    """The next process working in `folder` to reach the point is killed there, alone or with its whole node."""
    assert name in POINTS
    trap = Path(folder, f"{name}.{'node' if whole_node else 'process'}.armed")
    trap.touch()
    return trap


def install():
    """Call this when the app is imported, which is before a worker forks its pool."""
    main, kind = os.getpid(), "scheduler" if "beat" in sys.argv else "pool"
    for name, point in POINTS.items():
        if point.process == kind:
            _wrap(point.function, functools.partial(_with_point, name, point, main))
    for function, replacement in _SWITCHED_OFF.get(os.environ.get(SWITCH_OFF), {}).items():
        _wrap(function, replacement)


def _wrap(function, around):
    module, _, path = function.partition(":")
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    real = getattr(owner, name)
    setattr(owner, name, functools.wraps(real)(lambda *args, **kwargs: around(real, *args, **kwargs)))


def _with_point(name, point, main, real, *args, **kwargs):
    if point.process == "pool" and os.getpid() == main:
        return real(*args, **kwargs)
    if point.when == "before":
        _crash_if_armed(name, point.firings(*args))
    result = real(*args, **kwargs)
    if point.when == "after":
        _crash_if_armed(name, point.firings(*args))
    return result


def _crash_if_armed(name, firings):
    for scope in ("process", "node") if firings else ():
        try:
            os.unlink(f"{name}.{scope}.armed")  # succeeds in one process only
        except FileNotFoundError:
            continue
        note(event="crash", point=name, scope=scope, node=os.getpgrp(), ids=[firing.id for firing in firings])
        if scope == "node":
            os.killpg(os.getpgrp(), signal.SIGKILL)  # the harness gives each node a group of its own
        os.kill(os.getpid(), signal.SIGKILL)


def _claim_again(real, tx, id, *args, **kwargs):
    if claimed := real(tx, id, *args, **kwargs):
        return claimed
    tx.execute("UPDATE {firings} SET state = 'sent' WHERE id = :id AND state = 'running'", id=id)
    return real(tx, id, *args, **kwargs)


def _yes(real, *args, **kwargs):
    return True


_SWITCHED_OFF = {
    "gate": {"beatstore.engine.claims:claim": _claim_again, "beatstore.engine.claims:is_wanted": _yes},
    "fence": {"beatstore.engine.completions:_passes_fence": _yes},
}
