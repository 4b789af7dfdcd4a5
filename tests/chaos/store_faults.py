"""Faults of a store that answers and is not well."""

import contextlib
import threading
import time

from celery_chains import ChainsError
from tests.chaos import workload

_FEW_CONNECTIONS = 4


class _RollBack(Exception):
    pass


class StoreFaults:
    """A part of `Faults`."""

    _silenced_at = 0

    def _read_only_database(self):
        self.database.set_read_only(True)
        self._pause(self._freeze_time())
        self.database.set_read_only(False)
        return self.database.kind

    def _limit_connections(self):
        """Half of the sessions end, and cannot come back."""
        self.database.limit_connections(_FEW_CONNECTIONS)
        sessions = self.database.sessions()
        self.database.end_sessions(self.random.sample(sessions, len(sessions) // 2))
        self._pause(self._freeze_time())
        self.database.limit_connections(None)
        return self.database.kind

    def _silence_connections(self):
        """They never speak again: it is for the nodes to give up on them."""
        self.cluster.relay.close_abandoned()
        self._silenced_at = time.time()
        self.cluster.relay.go_silent()
        return "proxy"

    def _promote_standby(self):
        self.database.copy()
        self._pause(self.random.uniform(0.2, 1))
        since = self.database.fall_back_to_standby()
        prefix = self.cluster.store.prefix
        names = [name for (name,) in self.database.sql(f"SELECT name FROM {prefix}triggers")]
        claims = self.database.sql(f"SELECT id, attempt FROM {prefix}firings WHERE state = 'running'")
        sent = [id for (id,) in self.database.sql(f"SELECT id FROM {prefix}firings WHERE state = 'sent'")]
        self.cluster.journal.note(event="promotion", since=since, jobs=names, claims=list(map(list, claims)), sent=sent)
        self.database.promote()
        return self.database.kind

    def _hold_rows(self):
        """A caller holds a job, a recurring trigger and an exclusive name, and in the end rolls back."""
        if "rows" in self._healing:
            return None
        parent = workload.job(self._new_name("held"), seconds=0.5)
        if not workload.submit(self.cluster, [parent]):
            return None
        holding, release = threading.Event(), threading.Event()

        def hold():
            with contextlib.suppress(_RollBack, ChainsError), self.cluster.chains.transaction() as tx:
                tx.get_job(parent["id"]).then(self.cluster.task("step", f"{parent['name']}.late"))
                tx.pause("skip")
                tx.enqueue(self.cluster.task("step", f"{parent['name']}.rival"), exclusive="shared", hold=True)
                tx.fire_now("exclusive_a")
                holding.set()
                end = time.monotonic() + 60
                while not release.wait(1) and time.monotonic() < end:
                    tx.get("skip")  # a caller that is busy, and not one that the server may take for gone
                raise _RollBack

        caller = threading.Thread(target=hold, daemon=True)
        caller.start()
        self._later("rows", 1.5 * self._lost_after, release.set)
        self._pause(5, until=lambda: holding.is_set() or not caller.is_alive())
        return holding.is_set() and parent["name"]
