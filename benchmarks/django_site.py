"""The settings of a Django site with django-celery-beat. As a program, it migrates and stores `COUNT DUE`."""

import json
import os
import sys

SECRET_KEY = "benchmark"
USE_TZ = True
TIME_ZONE = "UTC"
INSTALLED_APPS = ["django_celery_beat"]
DATABASES = {"default": json.loads(os.environ["BENCH_DATABASE"])}

if __name__ == "__main__":
    import django
    from django.core.management import call_command

    from benchmarks.apps import INTERVAL, due_times

    django.setup()
    call_command("migrate", verbosity=0)

    from django_celery_beat.models import IntervalSchedule, PeriodicTask

    every = IntervalSchedule.objects.create(every=INTERVAL.days, period=IntervalSchedule.DAYS)
    tasks = [
        PeriodicTask(name=name, task="mark", interval=every, last_run_at=at - INTERVAL)
        for name, at in due_times(*map(int, sys.argv[1:]))
    ]
    PeriodicTask.objects.bulk_create(tasks, batch_size=1000)
