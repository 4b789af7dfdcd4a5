"""Local processes and servers in the shape of pytest-celery's containers, so that it needs no Docker."""

import signal as signals

from pytest_celery import CeleryTestContainer, CeleryTestWorker


class LocalBroker(CeleryTestContainer):
    """A private corner of a server that other tests use too, so it cannot be killed or restarted."""

    def __init__(self, broker):
        self.broker = broker

    @property
    def name(self):
        return self.broker.kind

    @property
    def celeryconfig(self):
        return {"url": self.broker.url, "host_url": self.broker.url}

    def ready(self):
        return True

    def logs(self):
        return ""


class LocalWorker(CeleryTestContainer):
    def __init__(self, process, queue):
        self.process = process
        self._queue = queue

    @property
    def name(self):
        return self.process.name

    @property
    def status(self):
        return "running" if self.process.alive else "exited"

    def worker_name(self):
        return self.process.name.partition("@")[0]

    def worker_queue(self):
        return self._queue

    def ready(self):
        return self.process.wait_ready().alive

    def logs(self):
        return self.process.logs()

    def kill(self, signal="SIGKILL"):
        number = signals.Signals[signal] if isinstance(signal, str) else signal
        if number == signals.SIGKILL:
            self.process.kill()
        else:
            self.process.signal(number)

    def restart(self, timeout=10):
        self.process.stop(timeout=timeout)
        self.process.restart().wait_ready()

    def reload(self):
        """Docker caches a container's status; ours is always read afresh."""


class LocalTestWorker(CeleryTestWorker):
    @property
    def process(self):
        return self.container.process

    def hostname(self):
        return self.process.name
