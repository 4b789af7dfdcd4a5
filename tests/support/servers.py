"""Servers of a test's own, which it may stop, kill and wipe. Each listens on loopback alone.

    with Postgres() as database, Redis() as redis:
        with new_store(database.kind, database.url) as store, new_broker(redis.kind, redis.url) as broker:
            database.kill()
            database.start()

Entering starts the server, or skips if its program is missing. Leaving ends it and deletes its files.
Its URL and its data survive `stop()`, `kill()` and `restart()`. `SERVERS[kind]` finds a class by its kind.
"""

import os
import random
import shutil
import signal
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import amqp
import redis
import sqlalchemy as sa

from tests.support.needs import need
from tests.support.processes import Process
from tests.support.waiting import wait_until

HOST = "127.0.0.1"
_ports_given = set()


def free_port():
    """A free loopback port below the ephemeral range, where no client takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            if port not in _ports_given:
                _ports_given.add(port)
                return port


class Server:
    """Subclasses give `kind`, `_prepare()`, which sets `url` and `_command`, and `_connect()`."""

    _stop_signal = signal.SIGTERM

    def __enter__(self):
        self.port = free_port()
        self.process = None
        self._options = {}
        with ExitStack() as self._cleanup:
            self.dir = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="chains-server-")))
            self.data = self.dir / "data"
            self.data.mkdir()
            self._prepare()
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def start(self):
        """Start it unless it runs, and wait until it answers."""
        if self.process is None:
            self.process = self._spawn(self.kind, self._command, ready=self._answers)
        elif not self.process.alive:
            self.process.restart()
        self.process.wait_ready(timeout=120)

    def stop(self):
        """Shut it down cleanly."""
        self.process.stop(self._stop_signal)

    def kill(self):
        self.process.kill()

    def restart(self):
        self.stop()
        self.start()

    def _spawn(self, name, command, ready=None):
        process = Process(name, command, self.dir / f"{name}.log", ready=ready, cwd=self.dir, **self._options)
        self._cleanup.callback(process.close)
        return process

    def _install(self, command):
        process = self._spawn("install", command)
        assert process.wait(timeout=120) == 0, process.logs()

    def _answers(self):
        try:
            self._connect()
        except (OSError, sa.exc.OperationalError, redis.RedisError, amqp.AMQPError):
            return False
        return True


class Database(Server):
    """`set_read_only`, `limit_connections` and `sessions` concern the user of `add_user`, who is no superuser."""

    _before_sql = ()

    def sql(self, statement):
        """Run it as the superuser, and return its rows if it has any."""
        engine = sa.create_engine(self.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            for each in (*self._before_sql, statement):
                result = connection.exec_driver_sql(each)
            return result.all() if result.returns_rows else None

    def _connect(self):
        sa.create_engine(self.url, poolclass=sa.NullPool).connect().close()


class Postgres(Database):
    kind = "postgres"
    _stop_signal = signal.SIGINT  # On SIGTERM it would wait for its clients to leave.
    _before_sql = ("SET default_transaction_read_only = off",)

    def _prepare(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb = Path(need("initdb", *debian)).resolve()
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self._options = {"user": "nobody"}
            shutil.chown(self.dir, "nobody")
            shutil.chown(self.data, "nobody")
        self._install([initdb, "-D", self.data, "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"])
        self.url = f"postgresql+psycopg://test@{HOST}:{self.port}/postgres"
        self._command = [initdb.with_name("postgres"), "-D", self.data, "-h", HOST, "-p", self.port, "-k", ""]

    def add_user(self):
        """Returns the user's URL."""
        self.sql("CREATE ROLE nodes LOGIN")
        self.sql("GRANT ALL ON SCHEMA public TO nodes")
        return self.url.replace("test@", "nodes@")

    def set_read_only(self, on):
        """As on a standby, sessions that begin meanwhile stay read-only for good."""
        self.sql(f"ALTER ROLE nodes SET default_transaction_read_only = {on}")
        if on:
            self.end_sessions(self.sessions())

    def limit_connections(self, most):
        self.sql(f"ALTER ROLE nodes CONNECTION LIMIT {most or -1}")

    def sessions(self):
        return [pid for (pid,) in self.sql("SELECT pid FROM pg_stat_activity WHERE usename = 'nodes'")]

    def end_sessions(self, ids):
        self.sql(f"SELECT pg_terminate_backend(pid) FROM unnest(ARRAY{ids}::int[]) pid")

    def copy(self):
        """Take what a standby would have if it stopped following just now."""
        source = ["-h", HOST, "-p", self.port, "-U", "test", "--checkpoint=fast", "--no-sync"]
        self._install([self._command[0].with_name("pg_basebackup"), "-D", self.dir / "standby", *source])

    def fail_over(self):
        """End the server, and serve the last `copy` at its address."""
        self.process.stop(signal.SIGQUIT)
        shutil.rmtree(self.data)
        (self.dir / "standby").rename(self.data)
        self.data.chmod(0o700)
        self.start()

    def fall_back_to_standby(self):
        """As `fail_over`, but it stays a standby until `promote`. Returns the time of the last commit that it has."""
        (self.dir / "standby/standby.signal").touch()
        self.fail_over()
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'RecoveryRetrieveRetryInterval'"
        wait_until(lambda: self.sql(waiting), what="the standby to replay all that it has")
        # If no commit came during the copy, it has all up to the checkpoint with which that began.
        last = "COALESCE(pg_last_xact_replay_timestamp(), checkpoint_time)"
        return self.sql(f"SELECT {last} FROM pg_control_checkpoint()")[0][0].timestamp()

    def promote(self):
        assert self.sql("SELECT pg_promote()")[0][0]

    def __exit__(self, *error):
        with self._cleanup:
            self.start()  # Only a server that shuts down frees its shared memory, or a killed one's.
            self.process.stop(signal.SIGQUIT)


class PgBouncer(Database):
    """In transaction mode, in front of the shared PostgreSQL, with two connections to that."""

    kind = "postgres"

    def _prepare(self):
        behind = sa.make_url(need("postgres"))
        parts = {"host": behind.host, "port": behind.port, "user": behind.username, "password": behind.password}
        target = " ".join(f"{name}={value}" for name, value in parts.items() if value)
        (self.dir / "pgbouncer.ini").write_text(
            f"[databases]\n{behind.database} = {target}\n[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        if os.geteuid() == 0:  # it refuses to run as root
            self._options = {"user": "nobody"}
            shutil.chown(self.dir, "nobody")
        self.url = behind.set(host=HOST, port=self.port).render_as_string(hide_password=False)
        self._command = [need("pgbouncer", "/usr/sbin"), self.dir / "pgbouncer.ini"]


class MariaDB(Database):
    kind = "mariadb"

    def _prepare(self):
        server, install = need("mariadbd", "/usr/sbin"), need("mariadb-install-db")
        common = ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.dir}", "--innodb-log-file-size=16M"]
        if os.geteuid() == 0:
            common.append("--user=root")
        self._install([install, *common, "--auth-root-authentication-method=normal"])
        self.url = f"mysql+pymysql://root@{HOST}:{self.port}/test"
        address = [f"--bind-address={HOST}", f"--port={self.port}", f"--socket={self.dir}/socket"]
        self._command = [server, *common, *address]

    def add_user(self):
        """Returns the user's URL."""
        self.sql(f"CREATE USER nodes@'{HOST}'")
        self.sql(f"GRANT ALL ON test.* TO nodes@'{HOST}'")
        return self.url.replace("root@", "nodes@")

    def set_read_only(self, on):
        self.sql(f"SET GLOBAL read_only = {on}")

    def limit_connections(self, most):
        self.sql(f"ALTER USER nodes@'{HOST}' WITH MAX_USER_CONNECTIONS {most or 0}")

    def sessions(self):
        return [id for (id,) in self.sql("SELECT id FROM information_schema.processlist WHERE user = 'nodes'")]

    def end_sessions(self, ids):
        for id in ids:
            with suppress(sa.exc.OperationalError):  # it has ended by itself
                self.sql(f"KILL {id}")


class Broker(Server):
    def wipe(self):
        """Lose every message and queue: kill it, delete its data and start it again."""
        self.kill()
        shutil.rmtree(self.data)
        self.data.mkdir()
        self.start()


class Redis(Broker):
    kind = "redis"

    def _prepare(self):
        self.url = f"redis://{HOST}:{self.port}/0"
        storage = ["--dir", self.data, "--save", "", "--appendonly", "yes"]
        self._command = [need("redis-server"), "--bind", HOST, "--port", self.port, *storage]

    def _connect(self):
        with redis.Redis.from_url(self.url) as client:
            client.ping()


class RabbitMQ(Broker):
    kind = "rabbitmq"

    def _prepare(self):
        # Debian's program on PATH is a wrapper that switches to the system's own user and folders.
        self._command = [need("rabbitmq-server", "/usr/lib/rabbitmq/bin")]
        epmd, epmd_port = need("epmd"), free_port()
        self.url = f"amqp://guest:guest@{HOST}:{self.port}//"
        (self.dir / "rabbitmq.conf").write_text(f"listeners.tcp.1 = {HOST}:{self.port}\n")
        (self.dir / "plugins").write_text("[].\n")
        (self.dir / "env.conf").touch()
        self._options["env"] = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str(self.dir),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(epmd_port),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": f"{self.dir}/env.conf",
            "RABBITMQ_CONFIG_FILE": f"{self.dir}/rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{self.dir}/advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.dir}/plugins",
            "RABBITMQ_MNESIA_BASE": str(self.data),
            "RABBITMQ_LOG_BASE": str(self.dir),
            "RABBITMQ_LOGS": "-",
        }
        # Left to itself, Erlang starts its port mapper as a daemon that outlives the test.
        self._spawn("epmd", [epmd], ready=lambda: _listens(epmd_port)).wait_ready()

    def _connect(self):
        with amqp.Connection(f"{HOST}:{self.port}") as connection:
            connection.channel()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


SERVERS = {server.kind: server for server in (Postgres, MariaDB, Redis, RabbitMQ)}
