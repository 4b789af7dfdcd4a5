"""Calls of a real result backend that has frozen."""

import contextvars
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial
from types import SimpleNamespace

import pytest
from celery import Celery
from celery.backends.cache import CacheBackend

from celery_chains.broker import backend_calls, backend_kinds
from celery_chains.broker.backend_calls import Silent, call, call_for_task
from celery_chains.core import timeouts
from tests.support.relay import Relay
from tests.support.servers import HOST, Redis
from tests.support.waiting import TIMEOUT, wait_until

call_aside = partial(backend_calls.call_aside, timeout=0.3)


@pytest.fixture(scope="module")
def server():
    with Redis() as server:
        yield server


@pytest.fixture
def app(server, monkeypatch):
    monkeypatch.setattr(backend_calls, "TIMEOUT", 0.3)
    monkeypatch.setattr(backend_calls, "ASK_EVERY", 0.1)
    app = Celery("shop", backend=server.url, set_as_current=False)
    server.process.freeze()
    yield app
    server.process.thaw()
    wait_until(lambda: not backend_calls.is_silent(app))


def asking(owner):
    return partial(backend_calls.ask, owner)


@pytest.mark.parametrize("how", [call, call_for_task, call_aside])
def test_a_silent_backend_is_waited_for_once_and_called_again_when_it_answers(server, app, how):
    app.conf.redis_socket_timeout = 1.1 if how is call else 120
    with pytest.raises(Exception, match=r"Timeout reading|does not answer"):
        how(app, asking(app))
    with pytest.raises(Silent):
        how(app, lambda: 1 / 0)
    server.process.thaw()
    wait_until(lambda: not backend_calls.is_silent(app))
    assert how(app, lambda: "called") == "called"


def test_a_backend_that_refuses_at_once_is_not_silent():
    app = Celery("shop", backend="cache+memory://", set_as_current=False)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            call(app, lambda: 1 / 0)


def test_a_task_shares_the_silence_of_its_app_unless_it_has_a_backend_of_its_own(app):
    usual, own = (app.task(name=name, shared=False)(asking) for name in ("usual", "own"))
    own.backend = CacheBackend(app, backend="memory")
    with pytest.raises(Silent):
        call_for_task(usual, asking(usual))
    assert [backend_calls.is_silent(owner) for owner in (app, usual, own)] == [True, True, False]


@pytest.mark.parametrize("configured", [True, False])
def test_an_alarm_of_the_tasks_own_stays_and_djangos_connections_are_closed(app, monkeypatch, configured):
    closed = []
    connection = SimpleNamespace(close=lambda: closed.append(True))
    django = SimpleNamespace(connections=SimpleNamespace(all=lambda: [connection]))
    monkeypatch.setitem(sys.modules, "django.db", django)
    monkeypatch.setitem(sys.modules, "django.conf", SimpleNamespace(settings=SimpleNamespace(configured=configured)))
    handler, timer = signal.signal(signal.SIGALRM, print), signal.setitimer(signal.ITIMER_REAL, 900)
    try:
        with pytest.raises(Silent):
            call_for_task(app, asking(app))
        assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)[0] > 800) == (print, True)
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)
    assert bool(closed) == configured


def test_calls_that_are_set_aside_share_one_connection():
    app = Celery("shop", backend="cache+memory://", set_as_current=False)
    first, second = (call_aside(app, lambda: app.backend, timeout=TIMEOUT) for _ in range(2))
    assert first is second is not app.backend


def test_a_library_that_makes_an_error_of_its_own_of_the_interruption_and_tries_again_is_broken_off(app):
    tries = []

    def stubborn():
        for _ in range(2):
            with pytest.raises(timeouts._TimeIsUp):
                backend_calls.ask(app)
        tries.append(2)
        raise RuntimeError("cannot tidy up")

    with pytest.raises(Silent):
        call_for_task(app, stubborn)
    assert tries == [2]


class OwnBackend(CacheBackend):
    pass


@pytest.mark.parametrize(
    ("backend", "value", "pool", "stays"),
    [
        ("cache+memory://", 1, "prefork", True),
        ("db+sqlite://", 1, "prefork", False),
        ("cache+memory://", {"days": [date.min]}, "threads", False),
        ("cache+memory://", ValueError("out of stock"), "threads", False),
        ("cache+memory://", [object()], "threads", True),
        ("db+sqlite://", ValueError(object()), "prefork", True),
        (f"{__name__}:OwnBackend+memory://", 1, "threads", True),
        ("rpc://", 1, "threads", True),
    ],
)
def test_only_celerys_own_code_leaves_the_tasks_thread_and_only_if_it_must(backend, value, pool, stays):
    app, trace = Celery("shop", backend=backend, set_as_current=False), contextvars.ContextVar("trace")

    def task():
        trace.set("its own")
        thread, seen = call_for_task(app, lambda: (threading.current_thread(), trace.get()), value)
        return thread is threading.current_thread(), seen

    with ThreadPoolExecutor(1) as threads:
        assert (threads.submit(task).result() if pool == "threads" else task()) == (stays, "its own")


def test_a_block_that_ends_while_its_watchdog_is_at_work_waits_for_that():
    begun, left, overtaken = threading.Event(), threading.Event(), []

    def overdue():
        begun.set()
        overtaken.append(left.wait(0.3))

    with timeouts.watchdog(0, overdue):
        assert begun.wait(TIMEOUT)
    left.set()
    assert overtaken == [False]


def test_a_watchdog_whose_thread_starts_after_the_block_does_nothing(monkeypatch):
    late, called = [], []
    monkeypatch.setattr(timeouts, "threads", SimpleNamespace(start=late.append))
    with timeouts.watchdog(0, lambda: called.append(True)):
        wait_until(lambda: late)
    late[0]()
    assert called == []


def test_a_sql_backend_does_not_connect_again_once_its_time_is_up():
    with Relay("postgresql+psycopg2://nobody@127.0.0.1/none") as relay, socket.create_server((HOST, 0)) as mute:
        relay.target = mute.getsockname()
        backend_calls.connect_late(app := Celery("shop", backend=f"db+{relay.url}", set_as_current=False))
        with pytest.raises(TimeoutError):
            backend_kinds.cutting_off(app, asking(app), 1)
        assert relay.accepted == 1
