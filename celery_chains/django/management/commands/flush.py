"""`flush`, which `TransactionTestCase` calls too, empties the store along with the models' tables.

Django's signal after a flush would not do: some tests leave it out, and projects send it for reasons of their own.
"""

from typing import Any

from django.core.management.commands import flush
from django.db import connections

from beatstore.maintenance import emptying
from celery_chains.django import stores


class Command(flush.Command):  # type: ignore[misc]
    def handle(self, **options: Any) -> None:
        alias = options["database"]
        if options["interactive"]:
            name = connections[alias].settings_dict["NAME"]
            question = f'This deletes everything in the database "{name}" for good, its jobs and triggers too.\n'
            if input(f"{question}Type 'yes' to go on: ") != "yes":
                self.stdout.write("Nothing was deleted.")
                return
        for database in stores.kept_in(alias):  # first, since receivers of Django's signal may store triggers
            database.run(emptying.empty)
        super().handle(**options | {"interactive": False})
