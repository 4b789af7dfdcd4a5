"""The command line runs in this process against a Simulation. Flower always runs as a process of its own."""

import contextlib
import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from celery_chains.cli import chains as command
from tests.store.conftest import Shop


class Terminal:
    def __init__(self, app):
        self.app = app

    def run(self, *words):
        return CliRunner().invoke(command, words, obj=SimpleNamespace(app=self.app), catch_exceptions=False)

    def __call__(self, *words, code=0):
        result = self.run(*words)
        assert result.exit_code == code, result.output
        return result.output

    def json(self, *words, code=0):
        result = self.run(*words, "--json")
        assert result.exit_code == code, result.output
        return json.loads(result.stdout)


@pytest.fixture
def shop(store):
    with contextlib.ExitStack() as cleanup:
        made = Shop(store, cleanup)
        made.app.conf.broker_url = "memory://"
        yield made


@pytest.fixture
def cli(shop):
    return Terminal(shop.app)
