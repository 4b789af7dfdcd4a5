"""The worker's code and Django's are called by name, as a plug-in's is, so that only who needs them loads them."""

import functools
import sys
from typing import Any

from celery import current_app, signals
from celery.utils.imports import symbol_by_name

from celery_chains.core.runtime import Runtime

FOLLOW_ROWS = "Start beat with -S celery_chains.django.Scheduler."


@functools.cache
def install() -> None:
    signals.worker_init.connect(_on_worker_init)
    signals.worker_process_init.connect(_on_pool_process_init)


def _on_worker_init(sender: Any, **_: Any) -> None:
    # Unlike a signal's receiver, a step can stop a bad start.
    sender.app.steps["worker"].add("celery_chains.worker.bootstep:ChainsStep")


def _on_pool_process_init(**_: Any) -> None:
    symbol_by_name("celery_chains.worker.gate:install_in_pool_process")(current_app)


def has_rows() -> bool:
    """Whether the project has django-celery-beat installed."""
    return "django_celery_beat.models" in sys.modules


def unfollowed_rows(runtime: Runtime) -> tuple[str, str] | None:
    """If it has enabled rows there that nothing fires: that in words, and the fix."""
    if count := has_rows() and symbol_by_name("celery_chains.django.unfollowed:count")(runtime):
        return (
            f"django-celery-beat has {count:,} enabled {'row' if count == 1 else 'rows'} that no trigger stands for, "
            "so nothing fires them.",
            FOLLOW_ROWS,
        )
    return None
