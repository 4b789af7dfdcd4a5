"""Fixtures and reporting for every test. The harness itself is described in `tests/support/__init__.py`.

An end-to-end test takes pytest-celery's `celery_setup`, and runs once on Redis and once on RabbitMQ:

    @pytest.fixture
    def app_source():
        return SOURCE

    def test_night(celery_setup, project):
        project.beat().wait_ready()
        project.journal.wait_for(event="imported")
        celery_setup.worker.assert_log_exists("shop.import_orders")
        celery_setup.worker.kill()

Override or parametrize `app_settings` and `worker_options` likewise. To share processes between tests, use
`new_store`, `new_broker` and `Project` in a fixture of wider scope.
"""

import contextlib
import functools
import inspect
import signal
from collections import defaultdict

import pytest
from pytest_celery import CeleryTestBroker

from beatstore.db.database import Database
from beatstore.maintenance import emptying
from tests.support import processes
from tests.support.brokers import new_broker
from tests.support.containers import LocalBroker, LocalTestWorker, LocalWorker
from tests.support.office import Office
from tests.support.project import Project
from tests.support.simulated import Shop
from tests.support.stores import STORE_KINDS, new_store
from tests.support.terminal import Terminal

LOG_LINES_SHOWN = 100


@pytest.fixture(scope="module")
def _shared_store():
    with contextlib.ExitStack() as cleanup:
        yield functools.cache(lambda kind: cleanup.enter_context(new_store(kind)))


@pytest.fixture(params=STORE_KINDS)
def store(request, _shared_store):
    """A private store on each database. For one: `parametrize("store", ["postgres"], indirect=True)`.

    Building tables takes longer than most Simulations, so the tests of a module that have a store only through `shop`
    share them, emptied. A test that asks for `store` itself has no tables yet.
    """
    if "shop" in request.fixturenames and "store" not in inspect.signature(request.function).parameters:
        yield (shared := _shared_store(request.param))
        with contextlib.closing(Database(shared.url, shared.prefix)) as database:
            database.run(emptying.empty)
    else:
        with new_store(request.param) as private:
            yield private


@pytest.fixture(params=["redis", "rabbitmq"])
def broker(request):
    """A private broker on Redis and on RabbitMQ. It can be narrowed as `store` can, or be "filesystem"."""
    with new_broker(request.param) as private:
        yield private


@pytest.fixture
def project_store(request):
    """The store of `project`: SQLite, or `parametrize("project_store", ["postgres"], indirect=True)`."""
    with new_store(getattr(request, "param", "sqlite")) as private:
        yield private


@pytest.fixture
def app_settings():
    """Further Celery settings for `project`."""
    return {}


@pytest.fixture
def worker_options():
    """Keyword arguments of `Project.worker` for the worker of `celery_setup`."""
    return {}


@pytest.fixture
def project(app_source, project_store, broker, app_settings):
    """A Project of the test module's `app_source` fixture. Only `celery_setup` starts a worker in it."""
    with Project(app_source, project_store, broker, app_settings) as running:
        yield running


@pytest.fixture
def shop(store):
    """An app for a Simulation on each database."""
    with contextlib.ExitStack() as cleanup:
        yield Shop(store, cleanup)


@pytest.fixture
def cli(shop):
    return Terminal(shop.app)


@pytest.fixture
def office(store):
    """With no tables of the store yet."""
    with contextlib.closing(Office(store)) as office:
        yield office


@pytest.fixture(scope="module", params=STORE_KINDS)
def _shared_office(request):
    with new_store(request.param) as store, contextlib.closing(Office(store)) as office:
        office.chains.migrate()
        yield office


@pytest.fixture
def warm(_shared_office):
    """An office whose tables exist, and are empty."""
    yield _shared_office
    _shared_office.empty()


# These four replace pytest-celery's fixtures of the same names, which would start Docker containers.


@pytest.fixture
def celery_setup_app(project):
    return project.app


@pytest.fixture
def celery_broker(broker):
    return CeleryTestBroker(LocalBroker(broker))


@pytest.fixture
def celery_backend_cluster():
    """None: a test that wants results yields `new_result_backend()`'s settings from `app_settings`."""
    return None


@pytest.fixture
def celery_worker(project, worker_options):
    process = project.worker(**worker_options)
    worker = LocalTestWorker(LocalWorker(process, project.broker.default_queue), project.app)
    process.wait_ready()
    return worker


@pytest.fixture(scope="session")
def docker_client():
    pytest.fail("This pytest-celery fixture needs Docker: use celery_setup, or tests/support/servers.py")


def pytest_configure():
    # Started processes have groups of their own, so a terminated run must unwind its fixtures to end them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Short files come last, so that they keep the cores busy while the last long ones wait for their processes."""
    items.sort(key=lambda item: item.path.parent.name in ("engine", "quartz", "schedules"))


def pytest_runtest_logfinish():
    processes.started[:] = [process for process in processes.started if not process.closed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for process in processes.started:
            tail = process.logs().splitlines()[-LOG_LINES_SHOWN:]
            report.sections.append((f"End of the log of {process.name}", "\n".join(tail)))
    return report


def pytest_terminal_summary(terminalreporter):
    files_by_reason = defaultdict(list)
    for report in terminalreporter.stats.get("skipped", []):
        _path, _line, reason = report.longrepr
        files_by_reason[reason.removeprefix("Skipped: ")].append(report.nodeid.partition("::")[0])
    if files_by_reason:
        terminalreporter.section("skipped suites", yellow=True)
    for reason, files in sorted(files_by_reason.items()):
        terminalreporter.line(f"{len(files)} skipped, {reason}")
        terminalreporter.line(f"    in {', '.join(sorted(set(files)))}")
