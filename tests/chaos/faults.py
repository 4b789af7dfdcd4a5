"""What is done to a cluster and its servers. Every fault heals by itself, and several can be under way at once."""

import contextlib
import itertools
import re
import time
from collections import Counter
from signal import SIGCONT, SIGQUIT, SIGSTOP, SIGTERM

import psutil

from beatstore.db.deadlines import REPLY_TIMEOUT
from tests.chaos.site_faults import SiteFaults
from tests.chaos.store_faults import StoreFaults
from tests.faults import points

#: How many of each kind there are in one deck. Decks are shuffled and dealt whole, so a short round has variety.
DECK = {
    "kill_scheduler": 4,
    "kill_worker": 4,
    "kill_pool_process": 4,
    "freeze_scheduler": 2,
    "freeze_worker": 4,
    "freeze_pool_process": 2,
    "stop_scheduler": 2,
    "stop_worker": 2,
    "crash_point": 8,
    "restart_database": 2,
    "kill_database": 2,
    "freeze_database": 2,
    "wipe_broker": 2,
    "read_only_database": 1,
    "promote_standby": 1,
    "silence_connections": 1,
    "limit_connections": 1,
    "hold_rows": 2,
    "empty_temporary_folder": 2,
    "fill_disk": 2,
    "roll_back_worker": 1,
    "refuse_queue": 1,
}
_ONLY_ON = {"promote_standby": "postgres", "refuse_queue": "rabbitmq"}
_TIME_TO_STOP = 60


def applicable(kinds, database, broker):
    return {kind for kind in kinds if _ONLY_ON.get(kind) in (None, database, broker)}


def deal(random, count, kinds=DECK):
    """The kinds of a round's faults, in order. Each kind comes once before any comes again."""
    dealt = random.sample(sorted(kinds), len(kinds))
    while kinds and len(dealt) < count:
        deck = [kind for kind in sorted(kinds) for _ in range(DECK[kind])]
        dealt += random.sample(deck, len(deck))
    return dealt[:count]


class Faults(StoreFaults, SiteFaults):
    """`inject` does one. Call `tend` often, since that is what heals them."""

    def __init__(self, cluster, database, broker, random):
        self.cluster, self.database, self.broker, self.random = cluster, database, broker, random
        self.done = Counter()
        self.exits = []  # nodes that ended unasked, or did not when asked
        self.celery_crashes = 0  # such workers, where the traceback has no line of ours
        self.celery_hangs = 0
        self._lost_after = cluster.settings["chains_lost_after"]
        self._stopping = set()
        self._kept_down = set()
        self._healing = {}  # by process or other thing: when, and how
        self._refusing = None
        self._numbers = itertools.count(1)
        cluster.journal.note(event="noting_deaths")

    def inject(self, kind):
        """Returns False if there was nothing to do it to just now."""
        began = time.time()
        target = getattr(self, f"_{kind}")()
        if target:
            self.done[kind] += 1
            self.cluster.journal.note(event="fault", kind=kind, target=target, since=began)
        return bool(target)

    def tend(self):
        """Heal what is due, and start again any node that has died. Returns whether everything is whole."""
        for process, (when, heal) in list(self._healing.items()):
            if time.monotonic() >= when or (process in self._stopping and not process.alive):
                del self._healing[process]
                heal()
        for node in self.cluster.nodes:
            if not node.alive and node not in self._healing:
                if node.returncode != -9:
                    self._note_exit(node)
                self._note_gone(node)
                self._later(node, 0.5, node.restart)
        return not self._healing

    def _new_name(self, word):
        return f"{word}{next(self._numbers)}"

    def _note_gone(self, node):
        self.cluster.journal.note(event="gone", node=node.pid)

    def _note_exit(self, node):
        """Celery 5.7 can crash by itself when Redis goes away under unacknowledged messages."""
        _, crashed, traceback = node.latest_logs().partition("Unrecoverable error")
        if crashed and node in self.cluster.workers and not re.search(r"/(celery_chains|beatstore)/", traceback):
            self.celery_crashes += 1
        else:
            self.exits.append(f"{node.name} exited with {node.returncode}:\n{node.latest_logs()[-1500:]}")

    def _later(self, process, seconds, heal):
        self._healing[process] = time.monotonic() + seconds, heal

    def _pick(self, nodes):
        """One that is up and has finished starting."""
        whole = [node for node in nodes if node.alive and node not in self._healing and node.has_started()]
        return self.random.choice(whole) if whole else None

    def _pick_pool(self):
        worker = self._pick(self.cluster.workers)
        pool = [child for child in worker.children() if child not in self._healing] if worker else []
        return self.random.sample(pool, len(pool))

    def _pick_pool_process(self):
        return next(iter(self._pick_pool()), None)

    def _kill(self, node):
        if node:
            self._note_gone(node)
            node.kill()
            self._later(node, self.random.uniform(0, 2), node.restart)
        return node and node.name

    def _kill_scheduler(self):
        return self._kill(self._pick(self.cluster.schedulers))

    def _kill_worker(self):
        return self._kill(self._pick(self.cluster.workers))

    def _kill_pool_process(self):
        pool = self._pick_pool()[: self.random.randint(1, 2)]
        for child in pool:
            self.cluster.journal.note(event="killed", process=child.pid)
        _each(pool, psutil.Process.kill)
        return " ".join(str(child.pid) for child in pool) or None

    def _stop(self, node, number):
        def start_again():
            self._stopping.remove(node)
            logs = node.latest_logs()
            # Celery's handler for SIGQUIT says the first of these when it begins, and the second when it ends.
            if node.alive and "Hitting Ctrl+C" in logs and "Cold shutdown" not in logs:
                self.celery_hangs += 1
            elif node.alive:
                self.exits.append(f"{node.name} outlived {number.name} by {_TIME_TO_STOP} s:\n{node.logs()[-1500:]}")
            node.kill()
            self._note_gone(node)
            self._start_unless_kept_down(node)

        if node:
            if number == SIGQUIT:  # a warm shutdown finishes its attempts
                self._note_gone(node)
            node.signal(number)
            self._stopping.add(node)
            self._later(node, _TIME_TO_STOP, start_again)
        return node and f"{node.name} {number.name}"

    def _start_unless_kept_down(self, node):
        if node in self._kept_down:
            self._later(node, 0.1, lambda: self._start_unless_kept_down(node))
        else:
            node.restart()

    def _stop_scheduler(self):
        return self._stop(self._pick(self.cluster.schedulers), SIGTERM)

    def _stop_worker(self):
        """A warm or a cold shutdown."""
        return self._stop(self._pick(self.cluster.workers), self.random.choice([SIGTERM, SIGQUIT]))

    def _freeze_time(self):
        """Either too short to be declared dead, or long enough."""
        return self._lost_after * self.random.choice([0.25, 1.5])

    def _freeze(self, node):
        if not node:
            return None
        since = time.time()
        if self.cluster.lost_after(node) > self._lost_after and since - self._silenced_at < REPLY_TIMEOUT + 1:
            since = self._silenced_at  # it is behind the proxy, and has not been heard since then

        def thaw():
            if time.time() - since > 0.8 * self.cluster.lost_after(node):
                self.cluster.journal.note(event="given_up", node=node.pid, since=since)
            node.signal(SIGCONT, group=True)

        node.signal(SIGSTOP, group=True)
        self._later(node, self._freeze_time(), thaw)
        return node.name

    def _freeze_scheduler(self):
        return self._freeze(self._pick(self.cluster.schedulers))

    def _freeze_worker(self):
        return self._freeze(self._pick(self.cluster.workers))

    def _freeze_pool_process(self):
        if child := self._pick_pool_process():
            _each([child], psutil.Process.suspend)
            self._later(child, self._freeze_time(), lambda: _each([child], psutil.Process.resume))
        return child and child.pid

    def _crash_point(self):
        name = self.random.choice(sorted(points.POINTS))
        trap = points.arm(self.cluster.dir, name, whole_node=self.random.random() < 0.3)
        self._pause(5, until=lambda: not trap.exists())
        try:
            trap.unlink()
        except FileNotFoundError:
            return name
        return None

    def _pause(self, seconds, until=lambda: False):
        end = time.monotonic() + seconds
        while time.monotonic() < end and not until():
            self.tend()
            time.sleep(0.05)

    def _take_database_down(self, how):
        how()
        self._pause(self._freeze_time())
        self.database.start()
        return self.database.kind

    def _restart_database(self):
        return self._take_database_down(self.database.stop)

    def _kill_database(self):
        return self._take_database_down(self.database.kill)

    def _freeze_database(self):
        """Connections stay open, and nothing answers."""
        main = psutil.Process(self.database.process.pid)
        main.suspend()
        processes = [*self.database.process.children(), main]
        try:
            _each(processes, psutil.Process.suspend)
            self._pause(self._freeze_time())
        finally:
            _each(processes, psutil.Process.resume)
        return self.database.kind

    def _wipe_broker(self):
        if self._is_refusing():
            return None
        self.broker.wipe()
        return self.broker.kind


def _each(processes, action):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)
