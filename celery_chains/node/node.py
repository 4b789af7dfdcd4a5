"""A scheduler or worker as the store knows it: one thread for its heartbeat, and one for upkeep."""

import contextlib
import importlib.util
import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib.machinery import PathFinder
from itertools import accumulate
from typing import Any

from beatstore.commands import deploying
from beatstore.db import forking, threads
from beatstore.db.database import Database
from beatstore.db.transaction import Tx
from beatstore.maintenance import nodes
from beatstore.model import SECOND, Key, micros, new_id
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.errors import LockBusy, StoreUnavailable
from beatstore.model.rows import LinkRow
from beatstore.model.states import NodeKind
from beatstore.model.text import error_text
from celery_chains.broker import backend_calls
from celery_chains.client import declared
from celery_chains.core.events import log
from celery_chains.node import large_results
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.node.upkeep import Upkeep

PULSE = 0.5  # seconds between the upkeep thread's calls of `on_pulse`
_HEAD_START = 0.1  # seconds in which a new node sees to what is due, before its upkeep competes with that


def _can_find(module: str) -> bool:
    """Whether the module could be imported. It imports nothing, since the name comes from the store."""
    spec = None
    for name in accumulate(module.split("."), "{}.{}".format):
        if name in sys.modules:
            continue
        package, _, last = name.rpartition(".")
        if spec is not None:  # `find_spec` would import the package
            spec = PathFinder.find_spec(last, list(spec.submodule_search_locations or ()))
        elif package:
            spec = importlib.util.find_spec(name) if hasattr(sys.modules[package], "__path__") else None
        else:  # Celery imports from the working directory, but does not leave that on the path
            spec = importlib.util.find_spec(name) or PathFinder.find_spec(name, [""])
        if spec is None:
            return False
    return True


class Node:
    def __init__(self, dispatcher: Dispatcher, kind: NodeKind, name: str, queues: Iterable[str] = ()) -> None:
        self.dispatcher, self.runtime = dispatcher, dispatcher.runtime
        self.upkeep = Upkeep(dispatcher, watches=kind == NodeKind.SCHEDULER and declared.reports(self.runtime))
        backend_calls.connect_late(self.runtime.app)
        dispatcher.read_backend = partial(large_results.read_for_node, self.runtime.app)
        dispatcher.tell_backend = self.upkeep.notifier.wake
        self.row = NodeRow(new_id(), kind, name[:255], self.runtime.name, micros(self.runtime.settings.lost_after))
        self.row.tasks, self.row.queues = json.dumps(sorted(self.runtime.tasks)), json.dumps(sorted(queues))
        self.links = declared.links_of(self.runtime)
        #: The digests of the triggers that this node declares.
        self.declared: Mapping[Key, str] = {}
        self.census: nodes.Census | None = None
        self.joined = False
        self._interval = self.runtime.settings.heartbeat.total_seconds()
        self._stopping = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="chains-upkeep", daemon=True)

    def join(self) -> None:
        """Register in the store, with the links that this node declares."""

        def register(tx: Tx) -> int:
            row = self._register(tx)
            deploying.sync_links(tx, row, self.links, self._has_code_of, starting=True)
            return row.started_at

        self.row.started_at = self.dispatcher.run(register, lock_wait=None)
        self.joined = True

    def _register(self, tx: Tx) -> NodeRow:
        row = nodes.register(tx, self.row)
        deploying.announce(tx, row, self.declared, [link.id for link in self.links])
        return row

    def _has_code_of(self, link: LinkRow) -> bool:
        """Whether this node can tell that the link is gone.

        A worker may be built with only a part of the code, so a missing module proves something only
        where the child would be sent.
        """
        if link.child in self.runtime.tasks or link.module in sys.modules:
            return True
        serves_child = json.loads(link.message)["options"].get("queue") in json.loads(self.row.queues)
        return serves_child and link.module is not None and not _can_find(link.module)

    def start(self) -> None:
        # A real thread even under gevent, where a task that never yields would keep a greenlet from running.
        threads.start(self._keep_beating)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def leave(self) -> None:
        self.try_duty(self.dispatcher.mark_sent)
        if self.joined:
            self.try_duty(lambda: self.dispatcher.run(lambda tx: nodes.leave(tx, self.row.id)))
        self.dispatcher.publisher.close()
        self.runtime.close()

    def try_duty(self, duty: Callable[[], object]) -> bool:
        """Run `duty`, and return whether it worked. No error may end a node's threads."""
        try:
            with forking.no_fork(forking.BRIEFLY):
                duty()
        except StoreUnavailable:  # the dispatcher has logged it
            return False
        except Exception as error:
            if not self.dispatcher.publisher.backing_off:
                log(
                    logging.ERROR, f"The upkeep of {self.row.name} failed, and will be tried again: {error_text(error)}"
                )
            return False
        return True

    def after_silence(self, seconds: float) -> None:
        """Told before each heartbeat how old the last one is that the store has."""

    def on_heartbeat(self, tx: Tx) -> None:
        """More statements for each heartbeat."""

    def on_pulse(self) -> None:
        """More work for the upkeep thread."""

    def _keep_beating(self) -> None:
        """The first heartbeat comes at once, so that it has its connection before tasks can take the last."""
        database, healthy = self.runtime.new_database(), True
        while not self._stopping:
            was_healthy, healthy = healthy, self.joined and self.try_duty(lambda: self._beat(database))
            if self.joined and not healthy:
                self.dispatcher.store_in_doubt = True
                if was_healthy:
                    log(logging.WARNING, f"The heartbeat of {self.row.name} does not reach the store.")
            threads.sleep(self._interval if healthy else min(self._interval, PULSE))
        database.close()

    def _beat(self, database: Database) -> None:
        silences = database.read(nodes.silences)
        self.after_silence(silences[self.row.id][0] / SECOND if self.row.id in silences else time.monotonic())
        # A node that is silent for want of a connection is not dead, so this is an outage for everyone.
        can_judge = not any(long for _, long in silences.values()) or database.has_room()
        if not database.read(lambda tx: nodes.heartbeat(tx, self.row, can_judge)) and not self._stopping:
            ignored = "The results of its running tasks will be ignored."
            log(logging.WARNING, f"{self.row.name} was declared dead, and joins again. {ignored}")
            database.run(self._register)
        with contextlib.suppress(LockBusy):
            database.read(self.on_heartbeat)

    def _keep_up(self) -> None:
        underway: dict[Any, Iterator[None]] = {}
        next_round = 0.0
        self._wake.wait(min(_HEAD_START, self._interval))
        while not self._stopping:
            self._wake.clear()
            if self.joined or self.try_duty(self.join):
                self.try_duty(self.on_pulse)
                if time.monotonic() >= next_round:
                    next_round = time.monotonic() + self._interval
                    self.try_duty(self._take_census)
                    underway = {duty: underway.get(duty) or duty() for duty in self.upkeep.duties}
                underway = {duty: steps for duty, steps in underway.items() if self._step(steps)}
            self._wake.wait(0.01 if underway else min(PULSE, self._interval))

    def _step(self, steps: Iterator[None]) -> bool:
        more: list[bool] = []
        self.try_duty(lambda: more.append(next(steps, False) is None))
        return any(more)

    def read_census(self) -> nodes.Census:
        return self.dispatcher.read(lambda tx: nodes.census(tx, self.row.app))

    def _take_census(self) -> None:
        census = self.read_census()
        before, self.census = self.census, census
        if census != before:
            try:
                self.dispatcher.run(lambda tx: deploying.sync_links(tx, self.row, self.links, self._has_code_of, False))
            except StoreUnavailable:
                self.census = before
                raise
