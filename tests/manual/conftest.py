import contextlib
from datetime import timedelta
from functools import partial

import pytest
from celery import group

import celery_chains
from tests.manual.pages import find
from tests.support.simulated import T0, Shop
from tests.support.stores import new_store


@pytest.fixture
def code(request):
    page, snippets = request.param
    texts = [find(page, snippet).text for snippet in snippets]
    return texts if len(texts) > 1 else texts[0]


@pytest.fixture
def store():
    with new_store("sqlite") as private:
        yield private


class Page(Shop):
    """A running Simulation, and a module with the names that the manual takes for granted."""

    def __init__(self, store, cleanup):
        super().__init__(store, cleanup)
        self.app.task = partial(self.app.task, shared=False)  # or each later app of this process would get them
        self.start()
        self.module = {name: getattr(celery_chains, name) for name in celery_chains.__all__}
        self.module |= {"__name__": "page", "app": self.app, "chains": self.chains}
        self.module |= {"contextlib": contextlib, "group": group, "timedelta": timedelta}

    def run(self, code, *tasks, **names):
        """`tasks` are the names of those that the code leaves to its reader, and that need only succeed."""
        self.module |= {name: self.task(name) for name in tasks} | names
        exec(code, self.module)
        self.sim.restart()
        return self.module

    def started(self):
        """The task, the arguments and the start, in seconds from T0, of all that has run. Oldest first."""
        ran = [record for record in self.chains.history() if record.started_at]
        return [(record.task, *record.args, (record.started_at - T0).total_seconds()) for record in ran][::-1]


@pytest.fixture
def page(store):
    with contextlib.ExitStack() as cleanup:
        yield Page(store, cleanup)
