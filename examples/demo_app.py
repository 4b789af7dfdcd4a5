"""The shop with a folder for its broker, so that the demo needs no server. Not for production."""

import time
import uuid
from pathlib import Path

from kombu.transport import filesystem
from kombu.utils.json import dumps
from shop import app


class Channel(filesystem.Channel):
    def _put(self, queue, payload, **kwargs):
        # kombu creates a message's file before it writes it, so a worker may take an empty one.
        draft = Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4()}")
        draft.write_text(dumps(payload), encoding="utf-8")
        draft.rename(f"{draft}.{queue}.msg")


class Transport(filesystem.Transport):
    Channel = Channel


# The folders are in the working directory, which demo.py makes and removes.
app.conf.update(
    broker_url="filesystem://",
    broker_transport=f"{__name__}:Transport",
    broker_transport_options={"data_folder_in": "queue", "data_folder_out": "queue", "polling_interval": 0.05},
    worker_enable_remote_control=False,
)
