"""How long after its time something happens."""

import base64
import json
import random
import time
from collections import Counter
from datetime import UTC, datetime

import redis

from benchmarks.results import Result, percentile
from benchmarks.rig import US, Failed, Rig, progress
from celery_chains import Every, Trigger

_WARM_UP = 2  # seconds of the stream that do not count


def lateness(plan):
    rate, jobs = plan.size(1000), min(300, plan.size(300, least=20))
    seconds = 15 if plan.scale == 1 else 4
    result = Result(f"{rate:,} triggers a second for {seconds} s; {jobs} jobs")
    with Rig(plan, US) as rig:
        rig.beat()
        rig.chains.enqueue(rig.mark.si(0))
        _arrivals(rig, 1)
        _add(result, "due to message", _stream(rig, rate, seconds, _arrivals))
        result.add_memory(rig)
    with Rig(plan, US) as rig:  # a new store, since the first would in time send again what no worker has run
        rig.beat()
        rig.worker()
        rig.chains.enqueue(rig.mark.si(0))
        rig.runs(1)
        _add(result, "enqueue to start", _single_jobs(rig, jobs))
        if plan.scale <= 1:
            _add(result, "due to start", _stream(rig, rate, seconds, Rig.runs))
    if plan.scale <= 1:
        result.limit("due to message, p99", US, 250, aim=120)
        result.limit("enqueue to start, median", US, 15, aim=5)
    return result


def _add(result, what, delays):
    progress(f"  {what}: done")
    for name, share in (("median", 0.5), ("p99", 0.99)):
        result.add(f"{what}, {name}", US, "ms", percentile(delays, share) * 1000)


def _stream(rig, rate, seconds, observe):
    """`rate` every-second triggers, spread evenly over the second. A trigger's nth sighting is its nth slot."""
    start, every = time.time() + 1.5 + rate / 2000, Every(1, count=_WARM_UP + seconds)
    firsts = [start + number / rate for number in range(rate)]
    rig.chains.schedule(
        *(
            Trigger(f"{start}-{number}", rig.mark.si(number), schedule=every, start_at=datetime.fromtimestamp(at, UTC))
            for number, at in enumerate(firsts)
        )
    )
    if time.time() > start:
        raise Failed("The triggers were not stored by their first slot. Is the machine busy?")
    seen, delays = Counter(), []
    for number, at in observe(rig, rate * (_WARM_UP + seconds)):
        if seen[number] >= _WARM_UP:
            delays.append(at - firsts[int(number)] - seen[number])
        seen[number] += 1
    return delays


def _arrivals(rig, count):
    """Empty the queue every 5 ms, and read the messages only afterwards."""
    key = rig.broker.settings["broker_transport_options"]["global_keyprefix"] + rig.broker.default_queue
    taken = []
    with redis.Redis.from_url(rig.broker.url) as client:

        def take():
            messages, now = client.rpop(key, 10_000) or (), time.time()
            taken.extend((message, now) for message in messages)
            return len(taken) >= count

        rig.wait(take, f"{count} messages", pause=0.005)
    return [(json.loads(base64.b64decode(json.loads(message)["body"]))[0][0], at) for message, at in taken]


def _single_jobs(rig, count):
    """At random moments, so that they meet every phase of the poll. Timed from the call, its commit included."""
    pauses, called = random.Random(0), []
    for number in range(count + 10):
        time.sleep(pauses.uniform(0, 0.08))
        called.append(time.time())
        rig.chains.enqueue(rig.mark.si(number))
    return [at - called[int(number)] for number, at in rig.runs(len(called)) if number >= 10]
