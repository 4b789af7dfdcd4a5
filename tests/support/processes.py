"""Real processes, each in a process group of its own and with a log file."""

import atexit
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import psutil

from tests.support.waiting import TIMEOUT, wait_until

started = []  # Whose logs a failing test shows, and what is killed at exit.


class Process:
    """Starts `command` at once. `ready` is text in its log, or a function, that tells when it is ready.

    `options` go to `subprocess.Popen`. The owner (a Project or a server) calls `close()`.
    """

    def __init__(self, name, command, log_path, *, ready=None, **options):
        self.name = name
        self.closed = False
        self._command = [str(word) for word in command]
        self._log_path = Path(log_path)
        self._ready = ready
        self._options = options
        self._start()
        started.append(self)

    def _start(self):
        with self._log_path.open("ab") as log:
            self._log_start = log.tell()
            self._popen = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **self._options
            )

    @property
    def pid(self):
        return self._popen.pid

    @property
    def returncode(self):
        """None while the main process runs."""
        return self._popen.poll()

    @property
    def alive(self):
        return self.returncode is None

    def logs(self):
        """All that it has written to stdout and stderr, across restarts."""
        return self._last_logs if self.closed else self._read_log(0)

    def _read_log(self, start):
        return self._log_path.read_bytes()[start:].decode(errors="replace")

    def wait_ready(self, timeout=TIMEOUT):
        """Wait until it is ready, and return it. Start several processes first, then wait for each."""
        __tracebackhide__ = True
        if isinstance(self._ready, str):
            self.wait_for_log(self._ready, timeout)
        elif self._ready:
            self._wait_alive(self._ready, timeout, "be ready")
        return self

    def has_started(self):
        """Whether it has logged its `ready` text since its last start."""
        return self._ready in self.latest_logs()

    def latest_logs(self):
        """What it has written since its last start."""
        return self._read_log(self._log_start)

    def wait_for_log(self, text, timeout=TIMEOUT):
        """Wait until it has logged `text` since its last start. Fails at once if it exits without."""
        __tracebackhide__ = True
        self._wait_alive(lambda: text in self._read_log(self._log_start), timeout, f"log {text!r}")

    def _wait_alive(self, condition, timeout, what):
        __tracebackhide__ = True
        wait_until(lambda: not self.alive or condition(), timeout, f"{self.name} to {what}")
        if not self.alive and not condition():
            raise AssertionError(
                f"{self.name} exited with {self.returncode} before it could {what}:\n{self.logs()[-3000:]}"
            )

    def wait(self, timeout=TIMEOUT):
        """Wait for the main process to exit, and return its exit code."""
        __tracebackhide__ = True
        wait_until(lambda: not self.alive, timeout, f"{self.name} to exit")
        return self.returncode

    def children(self):
        """Its living descendants, such as a worker's pool, as `psutil.Process` objects."""
        with suppress(psutil.NoSuchProcess):
            if self.alive:
                return list(filter(_running, psutil.Process(self.pid).children(recursive=True)))
        return []

    def signal(self, number, *, group=False):
        """Send a signal to the main process alone or, with `group`, to its pool too."""
        if not group:
            self._popen.send_signal(number)
        # A pid that exists after our process has gone was given to somebody else's.
        elif self.alive or not psutil.pid_exists(self.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def freeze(self):
        """Stop its group, and wait until every thread stands still: some work on for a moment after the signal."""
        self.signal(SIGSTOP, group=True)
        wait_until(lambda: all(map(_stands_still, _threads_of_group(self))), what=f"{self.name} to freeze")

    def thaw(self):
        self.signal(SIGCONT, group=True)

    def stop(self, number=SIGTERM, timeout=TIMEOUT):
        """Ask it to shut down (warm, for a worker), and return its exit code. Fails if it does not."""
        __tracebackhide__ = True
        self.signal(number)
        self.thaw()
        try:
            return self.wait(timeout)
        finally:
            self.kill()

    def kill(self):
        """SIGKILL it with all its descendants, as a power cut would, and wait until they are gone."""
        children = self.children()  # Those of PostgreSQL and Erlang leave the group.
        self.signal(SIGKILL, group=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self._popen.wait()
        wait_until(lambda: not any(map(_running, children)), what=f"the children of {self.name} to die")

    def restart(self):
        """Kill it if it still runs, start the same command again, and return it."""
        self.kill()
        self._start()
        return self

    def close(self):
        """Kill it for good. `logs()` still works after the log file is deleted."""
        if not self.closed:
            self.kill()
            self._last_logs = self.logs()
            self.closed = True


def _running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _threads_of_group(leader):
    for process in (psutil.Process(leader.pid), *leader.children()):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getpgid(process.pid) == leader.pid:
                yield from (thread.id for thread in process.threads())


def _stands_still(thread):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(thread).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return True


@atexit.register
def _kill_leftovers():
    for process in started:
        if not process.closed:
            process.kill()
