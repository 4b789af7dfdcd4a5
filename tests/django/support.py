"""The Django project in `site/`, with a database of its own, since Django's tables take no prefix."""

import pickle
import secrets
import tempfile
import textwrap
from contextlib import contextmanager

import sqlalchemy as sa

from tests.support.brokers import new_broker
from tests.support.needs import need
from tests.support.project import Project

_ENGINES = {"sqlite": "sqlite3", "postgresql": "postgresql", "mysql": "mysql", "mariadb": "mysql"}
_WAITS = {"transaction_mode": "IMMEDIATE"}  # for SQLite's one lock
SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.django.site.settings"}


@contextmanager
def new_database(kind):
    """Yields its URL. The name begins with that of the configured one, which is all that our user may be allowed."""
    if kind == "sqlite":
        with tempfile.TemporaryDirectory(prefix="chains-django-") as folder:
            yield sa.make_url(f"sqlite:///{folder}/site.sqlite3")
        return
    server = sa.create_engine(need(kind), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    name = f"{server.url.database}_{secrets.token_hex(5)}"
    with server.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    try:
        yield server.url.set(database=name)
    finally:
        with server.connect() as connection:
            for each in (name, f"{name}_test"):
                connection.exec_driver_sql(f"DROP DATABASE IF EXISTS {each}{' (FORCE)' * (kind == 'postgres')}")


def described(url):
    """As an item of Django's DATABASES."""
    given = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    engine = _ENGINES[url.get_backend_name()]
    given["OPTIONS"] = {"postgresql": {"prepare_threshold": 5}, "mysql": {"connect_timeout": 9}}.get(engine, _WAITS)
    given["TEST"] = engine != "sqlite3" and {"NAME": f"{url.database}_test"}
    return {"ENGINE": f"django.db.backends.{engine}", **{name: value for name, value in given.items() if value}}


class Site(Project):
    def __init__(self, url, broker, settings):
        super().__init__("from tests.django.site import app", None, broker, env=SETTINGS)
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)
        self.django = {"DATABASES": {"default": described(url)}}
        self.configure(**{f"CELERY_{name.upper()}": value for name, value in broker.settings.items()} | settings)

    def configure(self, **settings):
        self.django |= settings
        (self.dir / "django.pickle").write_bytes(pickle.dumps(self.django))

    def manage(self, *args, fails=False):
        """Run a command to its end, and return what it printed."""
        process = self.python("-m", "django", *args)
        assert bool(process.wait(150)) == fails, process.logs()
        return process.logs()

    def shell(self, code):
        process = self.python("-c", f"import django; django.setup()\n{textwrap.dedent(code)}")
        assert process.wait() == 0, process.logs()
        return process.logs()

    def sql(self, statement):
        with self.engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    @property
    def tables(self):
        return sa.inspect(self.engine).get_table_names()


@contextmanager
def new_site(database, broker="filesystem", **settings):
    with new_database(database) as url, new_broker(broker) as private, Site(url, private, settings) as site:
        yield site
