"""The store "django" behaves as a model does. Django's settings are global, so each case has a process of its own."""

import pytest

from beatstore.db import urls, versions
from tests.django.support import new_site
from tests.support.stores import STORE_KINDS

IN_MEMORY = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
ENQUEUE = "from tests.django.site import chains; chains.enqueue('work')"


@pytest.mark.parametrize("database", STORE_KINDS)
def test_tests_stay_isolated_and_their_database_is_dropped(database):
    with new_site(database) as site:
        site.configure(DATABASES=site.django["DATABASES"] | {"other": IN_MEMORY})
        said = site.manage("test", "--noinput", "--debug-mode", "tests.django.site.store_cases")
        assert ("Ran 20 tests" in said, "Destroying test database" in said, site.tables) == (True, True, [])


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_without_the_app_the_tables_are_built_at_first_use_and_only_in_the_test_database(database):
    with new_site(database, INSTALLED_APPS=["tests.django.site"]) as site:
        assert "Ran 8 tests" in site.manage("test", "--noinput", "tests.django.site.store_cases.Wrapped")
        assert site.tables == []


UNMARKED = """
import pytest
from tests.django.site import chains

def test_unmarked():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        chains.enqueue("work")

@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("_", [pytest.param(0, marks=pytest.mark.django_db(transaction=t)) for t in (False, True)])
def test_marked(_, again):
    chains.enqueue("work")
    assert len(list(chains.triggers())) == 1
"""


def test_pytest_djangos_guard_keeps_a_test_from_the_development_database():
    with new_site("postgres") as site:
        site.manage("migrate")
        (site.dir / "test_it.py").write_text(UNMARKED)
        run = site.python("-m", "pytest", "-q", "test_it.py")
        assert (run.wait(), "5 passed" in run.logs()) == (0, True)
        assert site.sql("SELECT COUNT(*) FROM chains_triggers") == [(0,)]


@pytest.mark.parametrize("database", STORE_KINDS)
def test_migrate_brings_a_released_store_up_to_date_and_flush_empties_it(database):
    with new_site(database) as site:
        versions.replay_migrations(urls.parse(site.engine.url.render_as_string(False)), "chains_", up_to="0001")
        site.manage("migrate")
        site.shell(ENQUEUE)
        kept = ("SELECT * FROM chains_version", "SELECT * FROM chains_meta ORDER BY id")
        before = [*map(site.sql, kept)]
        assert (before[0], site.sql("SELECT task FROM chains_triggers")) == ([(versions.REVISION,)], [("work",)])
        site.manage("flush", "--noinput")
        assert ([*map(site.sql, kept)], site.sql("SELECT task FROM chains_triggers")) == (before, [])


def test_a_flush_that_is_not_confirmed_deletes_nothing():
    with new_site("sqlite") as site:
        answer = (
            "import builtins, django.core.management as m; builtins.input = lambda _: '%s'; m.call_command('flush')"
        )
        for word, left in (("no", 1), ("yes", 0)):
            site.shell(f"{ENQUEUE}; {answer % word}")
            assert site.sql("SELECT COUNT(*) FROM chains_triggers") == [(left,)]


def test_the_store_can_be_in_another_of_the_projects_databases():
    with new_site("sqlite", CELERY_CHAINS_STORE_URL="django:jobs") as site:
        site.configure(DATABASES={"default": IN_MEMORY, "jobs": site.django["DATABASES"]["default"]})
        site.manage("migrate")
        assert site.tables == []
        site.manage("migrate", "--database=jobs")
        assert "chains_triggers" in site.tables
        site.shell(f"""
            from django.db import transaction
            for alias in ("default", "jobs"):
                with transaction.atomic(alias):
                    {ENQUEUE}
                    transaction.set_rollback(True, alias)
        """)
        site.beat(), site.worker(pool="solo")
        site.journal.wait_for(event="work")
        assert len(site.journal.entries()) == 1


def test_a_call_outside_a_block_reports_an_outage_and_then_recovers():
    with new_site("postgres") as site:
        site.shell(f"""
            import pytest
            from django.db import connection
            from celery_chains import StoreUnavailable
            {ENQUEUE}
            with connection.copy().cursor() as other:
                other.execute("SELECT pg_terminate_backend(%s, 10000)", [connection.connection.info.backend_pid])
            with pytest.raises(StoreUnavailable):
                chains.enqueue("work")
            chains.enqueue("work")
        """)
        assert site.sql("SELECT COUNT(*) FROM chains_triggers") == [(2,)]


@pytest.mark.parametrize(
    ("settings", "fails", "words"),
    [
        ({}, False, "no issues"),
        ({"CELERY_CHAINS_STORE_URL": "django:jobs"}, True, 'DATABASES["jobs"]'),
        ({"CELERY_CHAINS_LOST_AFTER": "soon"}, True, "chains_lost_after is 'soon'"),
        ({"CELERY_CHAINS_TABLE_PREFIX": "Big"}, True, "chains_table_prefix"),
        ({"CELERY_CHAINS_STORE_URL": None}, False, "has no chains_store_url"),
        ({"CELERY_CHAINS_LOST_AFTR": 5}, False, "Did you mean CELERY_CHAINS_LOST_AFTER?"),
    ],
)
def test_check_reports_wrong_settings(settings, fails, words):
    with new_site("sqlite", **settings) as site:
        assert words in site.manage("check", fails=fails)
