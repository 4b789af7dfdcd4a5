"""What users hide from Celery's logs and from Flower is hidden by us too."""

import logging

import pytest
from celery import Task

from celery_chains import Trigger, continues_after, scheduled
from celery_chains.testing import Simulation
from celery_chains.worker import deaths
from tests.flower.test_access import CALLS
from tests.support.flower import BASIC_AUTH, LOGIN, Flower, new_project

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
TRACE = "celery.app.trace"
HIDDEN = {"argsrepr": "(hidden)", "kwargsrepr": "{hidden}"}


class Discreet(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, kwargs, **{**options, **HIDDEN, "headers": {"token": "hunter2"}})


def test_the_command_line_and_the_log_show_no_hidden_argument_and_no_header(shop, cli, caplog):
    caplog.set_level(logging.DEBUG)
    flaky = shop.task(
        "flaky", lambda task, *_, **__: shown.append(task.request.argsrepr) or task.retry(exc=OSError(), max_retries=1)
    )
    secret, shown = flaky.s("hunter2", password="hunter2").set(**HIDDEN), []
    continues_after(flaky, on="failure")(shop.task("handler"))
    shop.app.add_periodic_task(60, secret)
    spent = shop.task("spent", lambda task, *_: task.retry(max_retries=0))
    discreet = shop.task("discreet", base=Discreet)
    scheduled(60, args=["hunter2"])(discreet)
    sim, chains = shop.start()
    chains.schedule(
        Trigger("stored", secret, schedule=60), Trigger("callback", shop.ok.s().set(link=[secret]), schedule=10**6)
    )
    chains.update("stored", task=flaky)
    batch = chains.batch([secret, discreet.s("hunter2")])
    chains.enqueue(shop.ok).then(secret, pass_result=True)
    chains.enqueue(spent.s("hunter2").set(**HIDDEN))
    sim.lose_next(doomed := shop.task("doomed"))
    chains.enqueue(doomed.s("hunter2").set(**HIDDEN, headers={"token": "hunter2"}, link_error=shop.ok.si()))
    secret.delay()
    sim.advance(300)
    ids = [record.id for record in chains.history()] + [trigger.name for trigger in chains.triggers()]
    commands = [["list"], ["history"], ["running"], ["batches", batch.id], *(["show", id] for id in ids)]
    seen = "".join(cli(*words) + cli(*words, "--json") for words in commands)
    assert "(hidden)" in seen and deaths.TASK in seen and "Can't retry" in seen
    ours = (
        line.getMessage() for line in caplog.records if "Can't retry" not in line.getMessage() or line.name != TRACE
    )
    assert "hunter2" not in seen + "".join(ours)
    assert set(shown) == {"(hidden)"}
    assert chains.get("stored").args == ["hunter2"]


def test_an_argument_that_only_looks_like_the_error_of_a_last_retry_is_shown_whole(shop, cli):
    _, chains = shop.start()
    job = chains.enqueue(shop.ok.s("Can't retry mail[7] args:(1,) kwargs:{}"))
    assert "kwargs:{}" in cli("show", job.id)


def test_flower_applies_format_task_and_without_authentication_shows_no_argument(store):
    config = """
def format_task(task):
    if task.name == "shop.bad":
        task.args = task.exception = task.traceback = "(masked)"
    else:
        task.result = task.result.replace("hunter2", "(masked)")
        task.args = task.args.replace("hunter2", "(masked)")
    return task
"""
    with new_project() as project:
        (project.dir / "flowerconfig.py").write_text(config)
        flowers = Flower(project, BASIC_AUTH, login=LOGIN), Flower(project)
        project.app.add_periodic_task(60, project.module.bad.s("hunter2"))
        with Simulation(project.app, store_url=project.store.url, table_prefix=project.store.prefix) as sim:
            sim.chains.schedule(Trigger("tick", project.module.bad.s("hunter2"), schedule=60))
            batch = sim.chains.batch([project.module.ok.s("hunter2"), project.module.bad.s("hunter2")])
            sim.advance(60)
        paths = [path for method, path in CALLS if method == "GET" and "doctor" not in path]
        paths += [f"{base}/jobs/{job.id}" for job in batch.jobs for base in ("/chains", "/api/chains")]
        paths += [f"/chains/batches/{batch.id}", f"/api/chains/batches/{batch.id}/members"]
        for flower in flowers:
            pages = {path: flower.get(path).text for path in paths}
            assert [path for path, text in pages.items() if "hunter2" in text] == []
            assert ("(masked)" in pages[f"/chains/jobs/{batch.jobs[0].id}"]) == bool(flower.login)
