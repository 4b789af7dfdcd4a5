"""What a firing costs PostgreSQL on this host, and how many connections each process keeps."""

import time

import psutil
import sqlalchemy as sa

from benchmarks import flows
from benchmarks.results import Result
from benchmarks.rig import US, Rig, connect


def capacity(plan):
    size, length = plan.size(4000), plan.size(1000, least=3)
    result = Result(f"{size:,} jobs, {size:,} members, a chain of {length:,}")
    with Rig(plan, US) as rig, connect(rig.store.url) as server:
        rig.beat()
        rig.worker()
        beat, worker = rig.running.values()
        postmaster = psutil.Process(server.exec_driver_sql("SELECT pg_backend_pid()").scalar()).parent()

        def used():
            """The server's seconds of CPU, those of ended sessions included, and its bytes of WAL."""
            wal = server.exec_driver_sql("SELECT pg_current_wal_lsn() - '0/0'").scalar()
            return sum(sum(each.cpu_times()[:4]) for each in (postmaster, *postmaster.children())), float(wal)

        for what, work, firings in flows.kinds_of_work(size, length):
            work(rig, min(firings, 50))
            for _ in range(plan.repeats(3)):
                before = used()
                work(rig, firings)
                time.sleep(0.7)  # a worker marks what it has sent a little later
                cpu, wal = (now - then for now, then in zip(used(), before, strict=True))
                result.add(f"server CPU per {what}", US, "ms", cpu / firings * 1000)
                result.add(f"WAL per {what}", US, "kB", wal / firings / 1000)
        port = sa.make_url(rig.store.url).port or 5432
        for what, process in (("a scheduler", beat), ("a worker's main process", worker)):
            result.add(f"connections of {what}", US, "", _connections(process.pid, port))
        for child in worker.children():
            result.add("connections of a pool process", US, "", _connections(child.pid, port))
    return result


def _connections(pid, port):
    """Those that a pool process has from before its fork are its parent's."""

    def local_ports(process):
        return {each.laddr.port for each in process.net_connections("tcp") if each.raddr and each.raddr.port == port}

    process = psutil.Process(pid)
    return len(local_ports(process) - local_ports(process.parent()))
