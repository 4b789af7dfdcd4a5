"""Tasks of Django's own kind."""

import asyncio
import os

from django.dispatch import receiver

from celery_chains.compat import django_tasks
from tests.support.journal import note

task, signals = django_tasks.base.task, django_tasks.signals


@receiver([signals.task_enqueued, signals.task_started, signals.task_finished])
def on_signal(sender, task_result, **_):
    note(event="signal", id=task_result.id, status=task_result.status, sender=sender.__name__)


@task
def add(a, b=0):
    note(event="add", a=a)
    return a + b


@task
def join(first, second):
    return first + second


@task(queue_name="slow")
async def nap():
    await asyncio.sleep(0)
    return ("rested",)


@task(takes_context=True)
def introspect(context):
    return [context.attempt, context.task_result.id, context.task_result.status]


@task
def fail():
    raise KeyError("no such order")


@task
def die():
    os._exit(1)


@task
def too_much():
    return "x" * 2_000_000


def undeclared():
    note(event="undeclared")
