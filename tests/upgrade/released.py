"""Run by the released code, as a client: it fills a store, and later tries to write to it again."""

import json
import os
import sys
from datetime import timedelta

from configured import app
from shop import act, add, chains, child, linked

from celery_chains import Calendar, Every, Trigger
from tests.support.journal import JOURNAL_VARIABLE, Journal, note
from tests.support.waiting import wait_until

journal, later = Journal(os.environ[JOURNAL_VARIABLE]), sys.argv[1]
database = chains._runtime.database


def state_of(job):
    return database.read(lambda tx: tx.value("SELECT state FROM {firings} WHERE id = :id", id=job.id))


def fill():
    chains.set_calendar("weekends", Calendar(weekdays="sat,sun"))
    chains.schedule(Trigger("paused", add.s(1, 2), group="reports", schedule=Every(3600), calendar="weekends"))
    chains.pause_group("reports")
    jobs = {
        "finished": chains.enqueue(act.s("return")),
        "lost": chains.enqueue(act.s("die", "return")),
        "held": chains.enqueue(linked.s("return"), hold=True),
        "delayed": chains.enqueue(act.s("return"), delay=timedelta(days=1)),
        "retrying": chains.enqueue(act.s("retry_later")),
        "delegated": chains.enqueue(app.signature("shop.hand_on", [later])),
        "running": chains.enqueue(act.s("hold", "return"), exclusive="books", recover=True),
        "spooled": chains.enqueue(act.s("hold")),
        "in_no_queue": chains.enqueue(act.s("return").set(exchange="unbound", routing_key="unbound", declare=[])),
    }
    jobs["parked"], jobs["awaiting"] = jobs["lost"].then(add.s(1, 1)), jobs["held"].then(child)
    batch = chains.batch([add.s(1, 1), add.s(2, 2).set(queue=later)])
    jobs["after_batch"] = batch.then(app.signature("shop.total"), pass_result=True)
    states = {"retrying": "pending", "delegated": "delegated", "running": "running", "spooled": "running"}
    states["in_no_queue"] = "sent"
    journal.wait_for(event="ran", id=jobs["retrying"].id)
    wait_until(lambda: all(state_of(jobs[name]) == state for name, state in states.items()))
    wait_until(lambda: state_of(batch.jobs[1]) == "sent" and batch.progress().succeeded == 1)
    jobs["in_line"] = chains.enqueue(act.s("return"), exclusive="books")
    wait_until(lambda: chains.get(jobs["parked"]).state == "error" and chains.get(jobs["in_line"]).state == "blocked")
    return jobs


def spool(job):
    """What a worker leaves that has finished the job while the store was down."""
    from beatstore.completions import Report
    from beatstore.records import Ending

    from celery_chains.worker.spool import Spool

    token = database.read(lambda tx: tx.value("SELECT token FROM {firings} WHERE id = :id", id=job.id))
    Spool.create(database).put(Report("ended", job.id, token, 1, Ending("succeeded", result='"kept"'), job.id))


def writes(jobs):
    from beatstore.records import Ending
    from beatstore.rows import FiringRow, NodeRow

    from beatstore import attempts, completions, nodes, outbox, polling, shortcut

    by = attempts.Claimant("token", "node", False)
    queued, running = database.read(lambda tx: [tx.get(FiringRow, jobs[name].id) for name in ("retrying", "spooled")])
    report = completions.Report("ended", running.id, running.token, 1, Ending("succeeded", result="1"), running.id)
    on_postgres = {
        "complete in one statement": lambda: database.read(lambda tx: shortcut.complete(tx, running, report))
    }
    return (on_postgres if app.conf.chains_store_url.startswith("postgresql") else {}) | {
        "fire": lambda: database.run(lambda tx: polling.fire_due(tx, [jobs["delayed"].id], bool)),
        "mark": lambda: database.run(lambda tx: outbox.mark_sent(tx, [outbox.Receipt(queued, "celery", 0, None)], 1)),
        "complete": lambda: database.run(lambda tx: completions.record(tx, report)),
        "enqueue": lambda: chains.enqueue(add.s(1, 2)),
        "empty batch": lambda: chains.batch([]),
        "start": jobs["held"].start,
        "cancel": jobs["delayed"].cancel,
        "retry": lambda: chains.retry(jobs["finished"]),
        "add_link": lambda: chains.add_link("a", "b"),
        "pause_group": lambda: chains.pause_group("empty"),
        "resume_group": lambda: chains.resume_group("reports"),
        "set_calendar": lambda: chains.set_calendar("new", Calendar(weekdays="mon")),
        "claim": lambda: database.read(lambda tx: attempts.claim(tx, jobs["retrying"].id, 2, by)),
        "register": lambda: database.run(lambda tx: nodes.register(tx, NodeRow("id", "worker", "old", "shop", 1))),
        "heartbeat": lambda: database.read(lambda tx: nodes.heartbeat(tx, NodeRow("id", "worker", "old", "shop", 1))),
    }


jobs = fill()
note(event="filled", ids=json.dumps({name: job.id for name, job in jobs.items()}))
journal.wait_for(event="killed")
spool(jobs["spooled"])
late_writes = writes(jobs)
note(event="spooled")
journal.wait_for(event="migrated")
for name, write in late_writes.items():
    try:
        write()
    except Exception as error:
        note(event="refused", name=name, error=str(error))
    else:
        note(event="accepted", name=name)
