"""With `task_always_eager`, the jobs that are due run in the process that has committed them."""

import tempfile
from functools import partial
from pathlib import Path

from beatstore.commands import deploying
from beatstore.engine import polling
from beatstore.model import new_id
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.states import NodeKind
from beatstore.queries import stats
from celery_chains.client import declared
from celery_chains.core.runtime import Runtime
from celery_chains.node.dispatcher import Dispatcher
from celery_chains.testing.broker import InlineProducer, InlinePublisher
from celery_chains.testing.worker import InlineWorker
from celery_chains.worker import gate

_STEP = 500


def run_due_jobs(runtime: Runtime) -> None:
    """Run the due jobs, their continuations and retries, and the children of their links. Schedules are for beat."""
    look = partial(stats.due_one_offs, app=runtime.name, limit=_STEP)
    if not any((due := runtime.database.read(look))[:2]):
        return
    producer = InlineProducer(runtime.database.config.local_time)
    dispatcher = Dispatcher(runtime, publisher=InlinePublisher(runtime, producer))
    if links := declared.links_of(runtime):
        node = NodeRow(new_id(), NodeKind.WORKER, "eager", runtime.name, 0)
        dispatcher.run(lambda tx: deploying.sync_links(tx, node, links, lambda link: False, starting=True))
    gate.intercept(runtime.app)
    with tempfile.TemporaryDirectory(prefix="chains-eager-") as folder:
        worker, before, ran = InlineWorker(dispatcher, Path(folder)), None, False
        while due[:2] != before or ran:  # what stays due is somebody else's
            ran = False
            dispatcher.run(partial(polling.fire_due, ids=due.triggers, accepts=lambda trigger: True))
            dispatcher.send_due(due.firings)
            while request := producer.next_request():
                worker.receive(request)
                ran = worker.finish_one()
            before, due = due[:2], dispatcher.read(look)
