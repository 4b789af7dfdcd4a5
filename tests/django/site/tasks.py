import time

from celery import shared_task, signals

from celery_chains import current
from tests.support.journal import note


@shared_task(name="work")
def work(*args, **kwargs):
    note(event="work", args=args, id=current().id)
    return args


@signals.before_task_publish.connect
def stamp(headers, **_):
    headers["sent_at"] = time.time()
