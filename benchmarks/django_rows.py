"""How `celery_chains.django.Scheduler` copes with many of django-celery-beat's rows.

    python -m benchmarks.django_rows [ROWS]

It needs CHAINS_TEST_POSTGRES and CHAINS_TEST_REDIS. Beside the rows, which are not due, one fires ten times a second.
It times the first import, a restart, and five edits, each from its commit until its trigger has it. Meanwhile it
notes how late the firings are sent. It exits with 1 if an edit takes over 5 s.
"""

import sys
import time

from tests.django.support import new_site
from tests.support.waiting import wait_until

FILL = """
from django_celery_beat.models import *
daily = [CrontabSchedule.objects.create(minute=n, hour=3, day_of_month=29, month_of_year=2) for n in range(60)]
rows = (PeriodicTask(name=f"report {{n}}", task="work", args=f"[{{n}}]", crontab=daily[n % 60]) for n in range({count}))
PeriodicTask.objects.bulk_create(rows, batch_size=2000)
often = IntervalSchedule.objects.create(every=100_000, period="microseconds")
PeriodicTask.objects.create(name="often", task="work", interval=often)
"""
EDIT = """
UPDATE django_celery_beat_periodictask SET args = '["edit {number}"]' WHERE name = 'report {number}';
UPDATE django_celery_beat_periodictasks SET last_update = now()
"""


def seconds_until(site, query, pause=0.05):
    began = time.monotonic()
    wait_until(lambda: time.sleep(pause) or site.sql(query)[0][0], timeout=900)
    return time.monotonic() - began


def main(count=100_000):
    apps = ["tests.django.site", "celery_chains.django", "django_celery_beat"]
    with new_site("postgres", "redis", INSTALLED_APPS=apps) as site:
        site.manage("migrate")
        assert site.python("-c", "import django; django.setup()" + FILL.format(count=count)).wait(600) == 0
        beat = site.beat(scheduler="celery_chains.django.Scheduler")
        print(f"first import: {seconds_until(site, f'SELECT COUNT(*) > {count} FROM chains_declarations', 1):.0f} s")
        beat.stop()
        site.sql("DELETE FROM chains_firings")
        beat.restart()
        print(f"restart, until it fires: {seconds_until(site, 'SELECT COUNT(*) FROM chains_firings'):.1f} s")
        since, waits = time.time_ns() // 1000, []
        for number in range(5):
            site.sql(EDIT.format(number=number))
            where = f"WHERE grp = 'default' AND name = 'report {number}'"
            has_it = f"SELECT position('edit' IN message) FROM chains_triggers {where}"
            waits.append(seconds_until(site, has_it))
        print("edits, one straight after another:", ", ".join(f"{wait:.1f} s" for wait in waits))
        [(late,)] = site.sql(f"SELECT MAX(sent_at - scheduled_at) FROM chains_firings WHERE scheduled_at > {since}")
        print(f"latest firing meanwhile: {late / 1000:.0f} ms")
        return int(max(waits) > 5)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
