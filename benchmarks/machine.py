"""The hardware and the versions that a run had."""

import os
import platform
import re
import statistics
import tempfile
import timeit
from importlib.metadata import version
from pathlib import Path

import psutil
import redis

from benchmarks.rig import connect

_PACKAGES = ("celery", "kombu", "celery-redbeat", "django-celery-beat", "procrastinate", "dbos", "pgqueuer")


def _flush_time():
    """The median seconds to write a page and flush it, in the folder for temporary files."""
    with tempfile.TemporaryFile(buffering=0) as file:
        return statistics.median(
            timeit.repeat(lambda: (os.pwrite(file.fileno(), bytes(8192), 0), os.fdatasync(file)), number=1, repeat=201)
        )


def describe():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    with connect(os.environ["CHAINS_TEST_POSTGRES"]) as connection:
        postgres, *settings = (
            (name, connection.exec_driver_sql(f"SHOW {name}").scalar())
            for name in ("server_version", "fsync", "synchronous_commit", "autovacuum", "shared_buffers")
        )
    with redis.Redis.from_url(os.environ["CHAINS_TEST_REDIS"]) as client:
        info = client.info()
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB of memory, Python {platform.python_version()}, "
        f"PostgreSQL {postgres[1].split()[0]} ({', '.join(' '.join(each) for each in settings)}), "
        f"Redis {info['redis_version']} (append-only file {'on' if info['aof_enabled'] else 'off'}), "
        f"a disk flush {_flush_time() * 1000:.1f} ms, " + ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    )
