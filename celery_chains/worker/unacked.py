"""Sparing Redis the copy of a firing's message that a worker holds only for a moment.

kombu copies each message that it takes into a hash, and deletes it when it is acknowledged, so that a dead worker's
come back after the visibility timeout. Those two round trips are half of all that a worker's main process does. The
store sends a dead worker's firings again by itself, so their copies are made late, and for a quick task not at all.
"""

from __future__ import annotations

import contextlib
from typing import Any

from kombu.transport import virtual

from celery_chains.stamps import HEADER, Stamp

DELAY = 0.1  # seconds, at most, until a message that is still held is copied


def copy_late(channel: Any, hub: Any) -> None:
    """From its next message on, if this is a Redis channel of a worker that has an event loop."""
    qos = getattr(channel, "qos", None)
    if hub is not None and type(qos).__module__ == "kombu.transport.redis" and "append" not in vars(qos):
        _LateCopies(qos, hub)


class _LateCopies:
    """Stands in front of four methods of one channel's QoS. Only the event loop's thread calls them."""

    def __init__(self, qos: Any, hub: Any) -> None:
        self.qos, self.hub = qos, hub
        self.uncopied: dict[str, Any] = {}
        self._timed = False
        self._append, self._ack, self._reject, self._restore = qos.append, qos.ack, qos.reject, qos.restore_unacked
        qos.append, qos.ack, qos.reject, qos.restore_unacked = self.append, self.ack, self.reject, self.restore

    def append(self, message: Any, tag: str) -> None:
        stamp = Stamp.from_json((message.headers or {}).get(HEADER))
        if stamp is None or stamp.follows is not None:  # the store could not send it again
            self._append(message, tag)
            return
        self.uncopied[tag] = message
        virtual.QoS.append(self.qos, message, tag)  # which counts it against the prefetch
        if not self._timed:
            self._timed = True
            self.hub.call_later(DELAY, self.copy)

    def ack(self, tag: str) -> None:
        if self.uncopied.pop(tag, None) is None:
            self._ack(tag)
        else:
            virtual.QoS.ack(self.qos, tag)

    def copy(self) -> None:
        self._timed = False
        with contextlib.suppress(*self.qos.channel.connection_errors):
            for tag, message in list(self.uncopied.items()):
                self._append(message, tag)
                del self.uncopied[tag]

    def reject(self, *args: Any, **kwargs: Any) -> None:
        self.copy()  # kombu requeues from the copy
        self._reject(*args, **kwargs)

    def restore(self, *args: Any, **kwargs: Any) -> None:
        self.copy()
        self._restore(*args, **kwargs)
