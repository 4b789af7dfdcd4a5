import subprocess
import sys
from datetime import timedelta

import pytest
from celery import Celery

import celery_chains
from celery_chains import Chains, InvalidSettings, StoreUnavailable
from celery_chains.core.settings import Settings


@pytest.fixture
def app(monkeypatch):
    monkeypatch.delenv("CHAINS_STORE_URL", raising=False)
    return Celery("shop", set_as_current=False)


def test_making_a_client_opens_and_finalizes_nothing(app):
    Chains(app)
    assert (app.finalized, app.configured) == (False, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "chains_store_url is not set"),
        ({"chains_store_url": "hunter2"}, "not a database URL"),
        ({"chains_store_url": "postgresql://me:hunter2@x@localhost/db"}, "%40"),
        ({"chains_store_url": "postgresql+pg8000://me:hunter2@localhost/db"}, "postgres extra"),
        ({"chains_store_url": "postgresql+asyncpg://me:hunter2@localhost/db"}, "async driver"),
        ({"chains_store_url": "redis://:hunter2@localhost"}, "postgresql, mysql"),
        ({"chains_store_url": "sqlite://"}, "in-memory"),
        ({"chains_store_url": "sqlite:///x", "chains_table_prefix": "a; b"}, "chains_table_prefix"),
        ({"chains_store_url": "sqlite:///x", "chains_lost_after": -1}, "chains_lost_after"),
    ],
)
def test_a_bad_setting_is_named(app, settings, message):
    app.conf.update(settings)
    with pytest.raises(InvalidSettings, match=message) as caught:
        Chains(app).enqueue("task")
    assert "hunter2" not in str(caught.value)


def test_the_django_store_needs_django(app, monkeypatch):
    for name in ("beatstore.db.adapters.django", "beatstore.db.django_database"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    for name in ("django", "django.core.exceptions", "django.db"):
        monkeypatch.setitem(sys.modules, name, None)
    app.conf.chains_store_url = "django"
    with pytest.raises(InvalidSettings, match="django extra"):
        Chains(app).enqueue("task")


def test_the_django_store_needs_djangos_settings(app, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    app.conf.chains_store_url = "django"
    with pytest.raises(InvalidSettings, match="DJANGO_SETTINGS_MODULE"):
        Chains(app).enqueue("task")


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_an_unreachable_store_is_named_without_its_password(app, scheme, tmp_path):
    socket = {"postgresql": "host", "mysql": "unix_socket"}[scheme]
    app.conf.chains_store_url = f"{scheme}://me:hunter2@/db?{socket}={tmp_path}&password=hunter2"
    with pytest.raises(StoreUnavailable, match=r"me:\*\*\*@") as caught:
        Chains(app).get("x")
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__


def test_settings_come_from_a_namespace_or_the_environment(app, monkeypatch):
    app.config_from_object({"CELERY_CHAINS_LOST_AFTER": 5, "CELERY_CHAINS_KEEP_HISTORY": None}, namespace="CELERY")
    monkeypatch.setenv("CHAINS_POLL_INTERVAL", "0.5")
    settings = Settings.of(app)
    assert (settings.lost_after, settings.keep_history) == (timedelta(seconds=5), None)
    assert (settings.poll_interval, settings.resend_after) == (timedelta(seconds=0.5), timedelta(seconds=60))


@pytest.mark.parametrize("name", ["CHAINS_TABLE_PREFIX", "CELERY_CHAINS_TABLE_PREFIX"])
def test_settings_are_found_among_old_style_ones(app, name):
    app.config_from_object({name: "ours_", "CELERY_TIMEZONE": "UTC"})
    assert Settings.of(app).table_prefix == "ours_"


def test_every_export_exists_and_importing_the_package_loads_none():
    assert sorted(celery_chains.__all__) == sorted(celery_chains._HOMES)
    assert all(getattr(celery_chains, name) for name in celery_chains.__all__)
    code = "import sys, celery_chains; print({'beatstore', 'pydantic', 'sqlalchemy', 'celery'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("given", [90, 90.0, "90", " 90 ", "PT1M30S", "00:01:30", timedelta(seconds=90)])
def test_a_duration_may_be_written_in_several_ways(app, given):
    app.conf.chains_lost_after = given
    assert Settings.of(app).lost_after == timedelta(seconds=90)


@pytest.mark.parametrize("given", [0, "soon", "nan", float("inf"), 1e30, timedelta(days=40_000), None, [1]])
def test_what_is_no_duration_is_refused(app, given):
    app.conf.chains_lost_after = given
    with pytest.raises(InvalidSettings, match="chains_lost_after is"):
        Settings.of(app)
