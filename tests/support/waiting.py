"""Waiting on conditions, in place of sleeps."""

import time

TIMEOUT = 60  # Generous, since a passing test never waits it out and the machine may be busy.


def wait_until(condition, timeout=TIMEOUT, what=None):
    """Call `condition` until it returns something true, and return that. Fail after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what or condition.__qualname__}")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return value
