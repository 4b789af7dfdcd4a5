"""Run by the released code: it leaves a store with misfires, and a recurring trigger's firing that is still running."""

import sys
from datetime import UTC, datetime

from celery import Celery

from celery_chains import Trigger
from celery_chains.testing import Simulation

app = Celery("shop", broker="memory://")


@app.task(name="ok")
def ok(*args):
    pass


@app.task(name="slow")
def slow():
    pass


@app.task(name="bad")
def bad():
    raise OSError


app.add_periodic_task(86_400, ok.s("unnamed"))

with Simulation(app, datetime(2030, 1, 7, 12, tzinfo=UTC), store_url=sys.argv[1]) as sim:
    chains = sim.chains
    sim.takes(slow, 1000)
    chains.batch([ok.s(1), bad.s()]).then(ok.s(2), on="always")
    chains.enqueue(ok.s(3), hold=True).then(ok.s(4))
    chains.schedule(Trigger("tick", ok, schedule=60))
    sim.advance(1)
    sim.outage(299)
    chains.schedule(Trigger("busy", slow, schedule=60, overlap="skip", start_at=sim.now))
    chains.enqueue(slow, exclusive="books")
    sim.advance(1)
    chains.enqueue(ok.s("in line"), exclusive="books")
    sim.advance(99)
