"""What every verb shares: the app's store, the options, and the exit codes."""

import functools
import getpass
import os
import socket
from collections.abc import Callable
from typing import Any

import click

from beatstore.model import DEFAULT_GROUP, Key
from beatstore.model.errors import ChainsError, InvalidSettings, SchemaMismatch, StoreUnavailable
from celery_chains.cli import terminal
from celery_chains.operations.operator import Operator
from celery_chains.operations.requests import Address, BadField

REFUSED, USAGE, NO_STORE = 1, 2, 3

group_option = click.option("--group", "-g", metavar="G", help="The trigger's group, if it is not the default one.")


def key_of(name: str, group: str | None) -> Key:
    return Address.of({"name": name, "group": DEFAULT_GROUP if group is None else group}).key


def verb(group: click.Group, name: str, **settings: Any) -> Callable[[Callable[..., None]], click.Command]:
    """Adds a command whose function takes a Operator and `as_json`. Our errors become a line and an exit code."""

    def add(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(**options: Any) -> None:
            context = click.get_current_context()
            try:
                context.call_on_close((operator := _operator(context.obj.app)).runtime.close)
                function(operator, **options)
            except ChainsError as error:
                terminal.say(f"Error: {error}", err=True)
                unusable = isinstance(error, InvalidSettings | SchemaMismatch | StoreUnavailable)
                context.exit(NO_STORE if unusable else USAGE if isinstance(error, BadField) else REFUSED)

        command = group.command(name, **settings)(run)
        command.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."))
        return command

    return add


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container that runs under a number
        return f"user {os.getuid()}"


def _operator(app: Any) -> Operator:
    app.loader.import_default_modules()  # they may hold the Chains, the decorators and the routes
    app.finalize()
    operator = Operator(app).acting_for(f"{_user()}@{socket.gethostname()}", "command line")
    operator.use_beats_own_file()
    return operator
