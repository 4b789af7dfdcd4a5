"""A tree of jobs that waits in the store for approval, with a payload that flows down it.

export CHAINS_STORE_URL=sqlite:///refunds.sqlite3
python held_tree.py prepare 1250        # prints an id; needs no broker, beat or worker
celery -A held_tree beat -S celery_chains.Scheduler
celery -A held_tree worker
python held_tree.py approve ID          # minutes or weeks later
"""

import sys

from celery import Celery

from celery_chains import Chains, On, current

app = Celery("held_tree", broker="redis://localhost")
chains = Chains(app)


@app.task
def refund():
    payload = current().payload
    if payload["pence"] <= 0:
        raise ValueError("There is nothing to refund.")
    payload["receipt"] = f"R-{payload['pence']}"


@app.task
def notify():
    return "Sent receipt {receipt} for {pence} pence by {channel}.".format_map(current().payload)


@app.task
def escalate():
    return f"A refund of {current().payload['pence']} pence failed. {current().parent.error}"


def prepare(pence):
    with chains.transaction() as tx:
        root = tx.enqueue(refund, hold=True, payload={"pence": pence, "channel": "email"})
        root.then(notify)
        root.then(notify, payload={"channel": "text message"})
        root.then(escalate, on=On.FAILURE)
    print(root.id)


def approve(id):
    root = chains.get_job(id)
    children = [chains.get_job(each.id) for each in chains.triggers(state="awaiting") if each.after == root]
    if not root.start():
        sys.exit("That refund was approved already.")
    for job in (root, *children):
        record = job.wait(timeout=60)
        print(record.task, record.outcome, record.result or record.reason or "")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prepare", pence] if pence.isdecimal():
            prepare(int(pence))
        case ["approve", id]:
            approve(id)
        case _:
            sys.exit(__doc__)
