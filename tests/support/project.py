"""A Celery project as a user would have it: an app, real workers and beats, and a client."""

import importlib.util
import inspect
import os
import pickle
import re
import sys
import tempfile
import textwrap
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from celery import _state, signals

from tests.support.journal import JOURNAL_VARIABLE, Journal
from tests.support.needs import ROOT
from tests.support.processes import Process

ENTRY_POINT = """\
import pathlib, pickle
from shop import app
app.conf.update(pickle.loads(pathlib.Path(__file__).with_name("settings.pickle").read_bytes()))
"""


class Project:
    """A context manager that kills, on leaving, every process that it started.

    `source` defines a plain `app = Celery(...)`. It is Python text, a module, a module's dotted name or a
    Path. It always runs as the module `shop`, so its tasks are named "shop.<function>". After it has run,
    the settings of `store` (which may be None), of `broker` and then `settings` are put over its own.
    `env` is added to the environment of every process, and `dir` is their working directory.

    The methods that start a process return a `Process` at once: call its `wait_ready()`.
    """

    executable = sys.executable

    def __init__(self, source, store, broker, settings=None, *, env=None):
        text = _text_of(source)
        self.store = store
        self.broker = broker
        self.settings = {**(store.settings if store else {}), **broker.settings, **(settings or {})}
        self.processes = []
        self._cleanup = ExitStack()
        self.dir = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="chains-project-")))
        self.journal = Journal(self.dir / "journal.jsonl")
        self.journal.path.touch()
        self.env = {
            # The developer's own CELERY_BROKER_URL or CHAINS_STORE_URL would win over the private settings.
            **{key: value for key, value in os.environ.items() if not re.match("CELERY_|CHAINS_(?!TEST)", key)},
            "PYTHONPATH": os.pathsep.join([str(self.dir), str(ROOT)]),
            "PYTHONUNBUFFERED": "1",
            "C_FORCE_ROOT": "1",
            JOURNAL_VARIABLE: str(self.journal.path),
            **(env or {}),
        }
        (self.dir / "shop.py").write_text(text, encoding="utf-8")
        (self.dir / "configured.py").write_text(ENTRY_POINT)
        (self.dir / "settings.pickle").write_bytes(pickle.dumps(self.settings))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    @cached_property
    def module(self):
        """The source, imported afresh into this process as a client: `project.module.some_task.delay()`.

        Its app becomes Celery's current one, which is what a `shared_task` is sent through.
        """
        spec = importlib.util.spec_from_file_location("shop", self.dir / "shop.py")
        module = sys.modules["shop"] = importlib.util.module_from_spec(spec)
        self._cleanup.callback(_state._set_current_app, _state._tls.current_app)
        with _tasks_kept_private():
            spec.loader.exec_module(module)
            module.app.conf.update(self.settings)
            module.app.finalize()
        self._cleanup.callback(module.app.close)
        self._cleanup.callback(_disconnect_receivers, module)
        return module

    @property
    def app(self):
        """The client's Celery app."""
        return self.module.app

    def worker(self, *args, pool="prefork", concurrency=2, queues=(), env=None):
        """Start `celery worker`, with `args` as further options. `queues` are names from `broker.queue()`.

        The process's `name` is the worker's node name.
        """
        name = f"worker{len(self.processes) + 1}@{self.broker.prefix}"
        options = [f"--hostname={name}", f"--pool={pool}", f"--concurrency={concurrency}", "--loglevel=INFO"]
        options += ["--without-gossip", "--without-mingle"]
        if queues:
            options += ["--queues", queues if isinstance(queues, str) else ",".join(queues)]
        return self.celery("worker", *options, *args, name=name, ready=f"{name} ready.", env=env)

    def beat(self, *args, scheduler="celery_chains.Scheduler", env=None):
        """Start `celery beat`. Ready means that Celery is about to build the scheduler: no tick yet."""
        options = ["-S", scheduler, "--loglevel=INFO"]
        return self.celery("beat", *options, *args, ready="beat: Starting...", env=env)

    def celery(self, subcommand, *args, name=None, ready=None, env=None):
        """Start `celery -A <the app> subcommand args`. For a short one, use its `wait()` and `logs()`."""
        name = name or f"{subcommand}{len(self.processes) + 1}"
        return self.python("-m", "celery", "-A", "configured", subcommand, *args, name=name, ready=ready, env=env)

    def python(self, *args, name=None, ready=None, env=None):
        """Start `python args`, in which `from configured import app` gives the app with its settings."""
        number = len(self.processes) + 1
        process = Process(
            name or f"python{number}",
            [self.executable, *args],
            self.dir / f"{number}.log",
            ready=ready,
            cwd=self.dir,
            env={**self.env, **(env or {})},
        )
        self.processes.append(process)
        self._cleanup.callback(process.close)
        return process


@contextmanager
def _tasks_kept_private():
    """Celery copies each task into the other apps of a process, where it would displace one of its name."""
    apps, hooks = set(_state._apps), set(_state._on_app_finalizers)
    _state._apps.clear()
    try:
        yield
    finally:
        _state._apps.update(apps)
        added = _state._on_app_finalizers - hooks
        _state._on_app_finalizers -= {hook for hook in added if hook.__module__.startswith("celery.app")}


def _disconnect_receivers(module):
    """Or they would hear the signals of later tests, until the module is collected."""
    for receiver in vars(module).values():
        if inspect.isfunction(receiver) and receiver.__module__ == module.__name__:
            for name in signals.__all__:
                getattr(signals, name).disconnect(receiver)


def _text_of(source):
    if inspect.ismodule(source):
        source = Path(source.__file__)
    elif isinstance(source, str) and re.fullmatch(r"[\w.]+", source):
        spec = importlib.util.find_spec(source)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {source!r}")
        source = Path(spec.origin)
    return source.read_text(encoding="utf-8") if isinstance(source, Path) else textwrap.dedent(source)
