"""What installing the app does: the store is built by `migrate`, and its settings are checked."""

from typing import Any

from django.apps import AppConfig
from django.core.checks import register
from django.core.management import CommandError
from django.db.models.signals import pre_migrate

from beatstore.model.errors import ChainsError
from celery_chains.django import checks, stores


def _migrate(using: str, **_: Any) -> None:
    """Before the project's own migrations, which may store triggers."""
    try:
        for database in stores.kept_in(using):
            database.migrate()
    except ChainsError as error:
        raise CommandError(str(error)) from None


class ChainsConfig(AppConfig):  # type: ignore[misc]
    name = "celery_chains.django"
    label = "celery_chains"
    verbose_name = "celery-chains"

    def ready(self) -> None:
        register(checks.check_settings, "celery_chains")
        pre_migrate.connect(_migrate, sender=self)
        checks.our_backends()  # so that workers know the task that they send
