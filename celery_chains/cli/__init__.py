"""`celery -A app chains`. Every `celery` command imports this module, so it loads nothing until it is used."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import click
from celery import signals


class _LazyGroup(click.Group):
    def _load(self) -> None:
        if not self.commands:
            for name in ("looking", "changing"):
                self.commands.update(import_module(f"{__name__}.{name}").group.commands)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._load()
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        self._load()
        return self.commands.get(cmd_name)


@click.group(cls=_LazyGroup)
def chains(**_: Any) -> None:
    """Watch and operate triggers, jobs and batches."""


@signals.import_modules.connect
def _join_flower(**_: Any) -> None:
    """Flower has no plug-ins, but it has the app import its task modules while it starts."""
    context = click.get_current_context(silent=True)
    if context and context.command.name == "flower":
        from celery_chains.flower import install_at_start

        install_at_start()
