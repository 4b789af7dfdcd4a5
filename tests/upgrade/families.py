"""Run by the released code and by ours: it leaves families of jobs at every point of their way."""

import itertools
import sys
from datetime import UTC, datetime
from unittest import mock

from celery import Celery

from celery_chains import Every, Trigger, current
from celery_chains.testing import Simulation

START = datetime(2030, 1, 7, 12, tzinfo=UTC)


def succeed(*_):
    pass


def fail():
    raise OSError


def fail_until_mended(task):
    return task.app.is_mended or fail()


def spoil_payload():
    current().payload["odd"] = object()


def new_app():
    app = Celery("shop", broker="memory://", set_as_current=False)
    app.task(name="bad", shared=False)(fail)
    app.task(name="flaky", bind=True, shared=False)(fail_until_mended)
    app.is_mended = False
    app.task(name="odd", shared=False)(spoil_payload)
    for name in ("ok", "doomed", "linked"):
        app.task(name=name, shared=False)(succeed)
    return app


def fill(sim, app):
    chains, (ok, bad, odd, doomed, linked) = sim.chains, map(app.signature, ("ok", "bad", "odd", "doomed", "linked"))
    chains.add_link("linked", "ok")
    flaky = app.signature("flaky")
    for _ in range(3):
        sim.lose_next("doomed")

    def nightly():
        chains.schedule(Trigger("nightly", ok, schedule=Every(86_400), start_at=sim.now))
        chains.enqueue(ok, after="nightly", delay=3600)
        sim.advance(1)
        chains.enqueue(ok, after="nightly").then(ok)

    def recurring_continuation():
        chains.schedule(Trigger("later", linked, schedule=Every(86_400), after=chains.enqueue(ok).then(ok)))

    def mended(job, times=1, ends_well=True):
        """The failure is retried, and so is each retry that fails."""
        for left in reversed(range(times)):
            sim.advance(1), sim.advance(1)
            app.is_mended = ends_well and not left
            job = chains.retry(job)
        sim.advance(1)
        app.is_mended = False

    def chain_of(*tasks):
        jobs = [chains.enqueue(tasks[0])]
        for task in tasks[1:]:
            jobs.append(jobs[-1].then(task))
        return jobs

    def twins():
        """None is a retry, although each is like one that had failed before it."""
        parent = chains.enqueue(ok, delay=1)
        parent.then(flaky), parent.then(flaky, delay=1)
        sim.advance(3)
        parent.then(flaky, payload={"another": "job"})

    def retry_that_has_yet_to_run():
        job = chains.enqueue(ok).then(flaky, payload={"its": "own"})
        sim.advance(1), sim.advance(1)
        chains.pause(chains.retry(job))

    def discarded_step_run_by_hand(parent):
        step = parent.then(ok)
        step.then(ok)
        sim.advance(1), sim.advance(1)
        chains.retry(step)

    def mended_firing():
        recurring = Trigger("daily", flaky, schedule=Every(86_400), start_at=sim.now)
        chains.schedule(recurring, Trigger("after daily", ok, after="daily"))
        sim.advance(1)
        mended(next(iter(chains.history(trigger="daily"))).id)

    def one_off_trigger():
        chains.schedule(Trigger("once", ok, after=chains.enqueue(ok)))

    for family in (
        lambda: chains.enqueue(ok),
        lambda: chains.enqueue(ok).then(bad).then(ok),
        lambda: chains.enqueue(ok).then(linked),
        lambda: chains.enqueue(ok).then(ok, delay=3600).then(ok).then(bad),
        lambda: chains.enqueue(ok, delay=3600).then(ok).then(ok).then(ok),
        lambda: chains.enqueue(doomed).then(ok).then(ok),
        lambda: chains.enqueue(odd).then(ok),
        lambda: chains.batch([ok, ok]).then(ok).then(bad),
        lambda: chains.batch([ok, bad]).then(ok).then(ok, on="always"),
        lambda: chains.batch([ok, linked]).jobs[0].then(ok, delay=3600).then(ok),
        lambda: chains.batch([ok]).then(ok, delay=3600).then(ok),
        lambda: chains.batch([ok, ok.clone().set(countdown=3600)]).then(ok).then(ok),
        lambda: chains.enqueue(ok).then(doomed).then(ok).then(ok),
        lambda: mended(chain_of(ok, flaky)[1]),
        lambda: mended(chain_of(ok, flaky, ok, linked)[1], times=2),
        lambda: mended(chain_of(ok, flaky, ok)[1], ends_well=False),
        lambda: mended(chain_of(flaky, ok, ok)[0], times=2),
        lambda: mended(chain_of(ok, doomed, ok)[1]),
        lambda: discarded_step_run_by_hand(chains.enqueue(flaky)),
        lambda: discarded_step_run_by_hand(chains.batch([ok, flaky])),
        mended_firing,
        twins,
        retry_that_has_yet_to_run,
        one_off_trigger,
        recurring_continuation,
        nightly,
    ):
        family()
        sim.advance(1)


def fill_with_lookalikes(sim, app):
    """Nothing shows which step each of the last jobs is the retry of, if it is one."""
    chains, (ok, bad, flaky) = sim.chains, map(app.signature, ("ok", "bad", "flaky"))
    parent = chains.enqueue(ok)
    parent.then(ok, on="failure")
    parent.then(flaky).then(ok, pass_result=True, name="takes a result")
    twin = parent.then(flaky)
    (failure := parent.then(bad)).then(ok)
    sim.advance(1), sim.advance(1)
    app.is_mended = True
    parent.then(ok, on="failure"), failure.then(ok, on="failure"), chains.retry(twin)
    sim.advance(1)


if __name__ == "__main__":
    ticks = itertools.count()
    with (
        Simulation(app := new_app(), START, store_url=sys.argv[1], table_prefix=sys.argv[2]) as sim,
        mock.patch("time.time_ns", lambda: int(sim.now.timestamp()) * 10**9 + next(ticks) * 1000),  # for the ids
    ):
        globals()[sys.argv[3]](sim, app)
