"""Connections that are open and useless: silent, read-only, or closed by the server while they were idle."""

import contextlib

import pytest
from celery import Celery

from beatstore.db import deadlines
from beatstore.db.database import Database
from celery_chains import Chains, StoreUnavailable
from tests.support.relay import Relay

pytestmark = pytest.mark.parametrize("store", ["postgres", "mariadb"], indirect=True)


@pytest.fixture
def relay(store):
    with Relay(store.url) as relay:
        yield relay


def pause(tx):
    tx.execute("INSERT INTO {paused_groups} VALUES ('reports')")


def paused(database):
    return database.read(lambda tx: tx.column("SELECT grp FROM {paused_groups}"))


@pytest.mark.parametrize("other_driver", [False, True])
def test_work_goes_on_over_a_new_connection_when_the_open_ones_fall_silent(store, relay, monkeypatch, other_driver):
    with contextlib.closing(Database(store.url, store.prefix)) as direct:
        direct.open()
    monkeypatch.setattr(deadlines, "REPLY_TIMEOUT", 2)
    url = relay.url.replace("+psycopg:", "+psycopg2:") if other_driver else relay.url
    with contextlib.closing(Database(url, store.prefix)) as database:
        for connection in [database.pool.take() for _ in range(3)]:
            connection.give_back(reusable=True)
        database.open()
        relay.go_silent()
        database.run(pause)
        assert paused(database) == ["reports"]


@pytest.mark.parametrize("silent", [True, False], ids=["silent", "refused"])
def test_a_look_for_room_gives_up_the_open_connection_only_if_it_met_silence(store, relay, monkeypatch, silent):
    """Two deadlines in a row would let a worker be declared dead, and on a full server it needs what it has."""
    monkeypatch.setattr(deadlines, "REPLY_TIMEOUT", 2 if silent else 120)  # a busy machine is slow even to refuse
    with contextlib.closing(Database(relay.url, store.prefix)) as database:
        database.open()
        own, dialect = database.read(lambda tx: tx.channel), type(database.config.dialect)
        usual, used = dialect.is_read_only, []

        def is_read_only(*args):
            if not silent:
                raise database.pool.driver.OperationalError("too many connections")
            relay.go_silent()
            return usual(*args)

        with monkeypatch.context() as patch:
            patch.setattr(dialect, "is_read_only", is_read_only)
            assert not database.has_room()
        database.read(lambda tx: used.append(tx.channel) or tx.value("SELECT 1"))
        assert [channel is own for channel in used] == [not silent]


def test_a_commit_that_gets_no_answer_is_an_outage_and_is_not_repeated(store, relay, monkeypatch):
    monkeypatch.setattr(deadlines, "REPLY_TIMEOUT", 2)
    tries = []

    def work(tx):
        tries.append(tx.value("SELECT 1"))
        relay.go_silent()

    with contextlib.closing(Database(relay.url, store.prefix)) as database, pytest.raises(StoreUnavailable):
        database.run(work)
    assert tries == [1]


def test_a_connection_that_has_become_read_only_is_given_up(store):
    session = "SET SESSION CHARACTERISTICS AS" if store.kind == "postgres" else "SET SESSION"
    with contextlib.closing(Database(store.url, store.prefix)) as database:
        database.read(lambda tx: tx.execute(f"{session} TRANSACTION READ ONLY"))
        database.run(pause)
        assert paused(database) == ["reports"]


@pytest.mark.parametrize("call", ["transaction", "migrate"])
def test_a_call_outlasts_an_idle_connection_that_the_server_has_closed(store, relay, call):
    app = Celery("shop", set_as_current=False)
    app.conf.update(store.settings, chains_store_url=relay.url)
    chains = Chains(app)
    chains.enqueue("first")
    relay.cut()
    if call == "migrate":
        chains.migrate()
    with chains.transaction() as tx:
        tx.enqueue("second")
    assert sorted(trigger.task for trigger in chains.triggers()) == ["first", "second"]
