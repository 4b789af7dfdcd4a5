"""Work that goes through a worker. Both sides stay up and take turns, so that they meet the same noise."""

import functools
import time
from contextlib import ExitStack, contextmanager

from celery import chain, chord, group

from benchmarks.calm import calmly
from benchmarks.relay import counting_relay
from benchmarks.results import Result
from benchmarks.rig import US, Failed, Rig, progress
from celery_chains import Limit

CANVAS, CHORD, PLAIN, UNLIMITED = "canvas", "chord", "plain Celery", "no limit"
RATE = "tasks run"


@contextmanager
def _running(plan, peer, result, *, results=False, beat=True):
    with ExitStack() as stack:
        rigs = [stack.enter_context(Rig(plan, side, results=results)) for side in plan.sides(peer)]
        if beat:
            rigs[0].beat()
        for rig in rigs:
            rig.worker()
        rigs[-1].app.set_current()  # where a canvas looks for its app
        yield rigs
        for rig in rigs:
            result.add_memory(rig)


def _take_turns(rigs, repeats, result, what, unit, measure, size):
    for rig in rigs:
        measure(rig, min(size, 200))

    def turn(order, figures):
        for rig in order:
            time.sleep(0.2)  # for what follows the last task of the turn before
            figures.add(what, rig.side, unit, measure(rig, size))

    for repeat in range(repeats):
        progress(f"  {what}, repeat {repeat + 1}")
        calmly(result, functools.partial(turn, rigs[:: -1 if repeat % 2 else 1]))


def hops(plan, targets=True):
    short, long = plan.size(100, least=3), plan.size(500, least=3)
    result = Result(f"chains of {short:,} and {long:,}")
    with _running(plan, CANVAS, result, results=True) as rigs:
        _take_turns(rigs, plan.repeats(15), result, "a hop, short chain", "ms", _hop, short)
        _take_turns(rigs, plan.repeats(5), result, "a hop, long chain", "ms", _hop, long)
        with_handlers = functools.partial(_hop, handlers=True)
        _take_turns(rigs[:1], plan.repeats(7), result, "a hop that discards a handler", "ms", with_handlers, short)
    if targets:
        result.compare("a hop, short chain", US, CANVAS, most=2.5, aim=1.5)
        result.compare("a hop, long chain", US, CANVAS, most=1.2, aim=0.7)
    return result


def _hop(rig, length, handlers=False):
    """From the first task's start to the last one's, over the hops between them."""
    if rig.ours:
        with rig.chains.transaction() as tx:
            job = tx.enqueue(rig.mark.si(0))
            for number in range(1, length):
                if handlers:
                    job.then(rig.mark.si(-1), on="failure")
                job = job.then(rig.mark.si(number))
    else:
        _kept = chain(*(rig.mark.si(number) for number in range(length))).apply_async()
    numbers, times = zip(*rig.runs(length), strict=True)
    if list(numbers) != list(range(length)):
        raise Failed(f"{rig.side} ran a chain out of order.")
    return (times[-1] - times[0]) / (length - 1) * 1000


def batch(plan):
    size = plan.size(2000)
    result = Result(f"{size:,} members")
    with _running(plan, CHORD, result, results=True) as rigs:
        _take_turns(rigs, plan.repeats(5), result, "first call to last task", "s", _batch, size)
    result.compare("first call to last task", US, CHORD, most=1.8, aim=1)
    return result


def _batch(rig, size):
    """From the client's first call, which builds the signatures, to the end of the continuation."""
    began = time.time()
    members, last = [rig.mark.si(number) for number in range(size)], rig.mark.si(size)
    if rig.ours:
        with rig.chains.transaction() as tx:
            tx.batch(members).then(last)
    else:
        _kept = chord(members)(last)  # freeing the results now would take CPU from the worker
    number, ended = rig.runs(size + 1)[-1]
    if number != size:
        raise Failed(f"{rig.side} ran the continuation before the last member.")
    return ended - began


def canvases(plan):
    size = plan.size(2000, least=40)
    result = Result(f"{size:,} steps")

    def flat(mark):
        return chord([mark.si(n) for n in range(size)], mark.si(-1))

    def nested(mark):
        """Chords of chains of two, in a chord."""
        inner = (
            group([mark.si(0) | mark.si(0) for _ in range(9)]) | mark.si(0) | mark.si(0) for _ in range(size // 20)
        )
        return chord(list(inner), mark.si(-1))

    def run(build, rig, _):
        began, canvas = time.time(), build(rig.mark)
        _kept = rig.chains.enqueue(canvas) if rig.ours else canvas.apply_async()
        number, ended = rig.runs(size + 1 if build is flat else size // 20 * 20 + 1)[-1]
        if number != -1:
            raise Failed(f"{rig.side} ran the last step too soon.")
        return ended - began

    with _running(plan, CANVAS, result, results=True) as rigs:
        for what, build in (("a chord", flat), ("a nested canvas", nested)):
            _take_turns(rigs, plan.repeats(3), result, what, "s", functools.partial(run, build), size)
            result.compare(what, US, CANVAS, most=1.8, aim=1)
    return result


def tracked(plan, least=None, aim=None, tasks=4000, seconds=0, is_rate=False):
    """Each task takes `seconds`. The target is a share of plain Celery's rate, unless it `is_rate`."""
    size = plan.size(tasks)
    result = Result(f"{size:,} tasks")
    with _running(plan, PLAIN, result) as rigs:
        _take_turns(rigs, plan.repeats(5), result, RATE, "/s", lambda rig, n: _drain(rig, n, rig.ours, seconds), size)
    if is_rate:
        result.limit(RATE, US, least=least, aim=aim)
    elif least:
        result.compare(RATE, US, PLAIN, least=least, aim=aim, paired=True)
    return result


def limited(plan, tasks=3000, seconds=0):
    """The same jobs with and without one limit that they never reach, through one worker."""
    size, sides = plan.size(tasks), {US: Limit("roomy", concurrent=1_000_000), UNLIMITED: None}
    result = Result(f"{size:,} tasks")
    with Rig(plan, US) as rig:
        rig.beat()
        rig.worker()

        def turn(order, figures):
            for side in order:
                figures.add(RATE, side, "/s", _drain(rig, size, True, seconds, sides[side]))

        _drain(rig, min(size, 200), True, 0, sides[US])
        for repeat in range(plan.repeats(4)):
            calmly(result, functools.partial(turn, list(sides)[:: -1 if repeat % 2 else 1]))
    result.compare(RATE, US, UNLIMITED, least=0.9, paired=True)
    return result


def untouched(plan):
    size = plan.size(1500)
    result = Result(f"{size:,} tasks")
    with _running(plan, PLAIN, result, beat=False) as rigs:
        _take_turns(rigs, plan.repeats(30), result, RATE, "/s", lambda rig, n: _drain(rig, n, False), size)
    result.compare(RATE, US, PLAIN, least=0.95, aim=1, paired=True)
    return result


def _enqueue(rig, size, seconds=0, limit=None):
    with rig.chains.transaction() as tx:
        for number in range(size):
            tx.enqueue(rig.mark.si(number, seconds), limits=limit)


def _drain(rig, size, as_jobs, seconds=0, limit=None):
    """From freeing the pool, with every message in the queue already, to the end of the last task."""
    with rig.blocked():
        if as_jobs:
            _enqueue(rig, size, seconds, limit)
        else:
            for number in range(size):
                rig.mark.delay(number, seconds)
        rig.wait(lambda: rig.depth() >= size - 4 * rig.plan.concurrency, "the queue to fill")
        time.sleep(0.2 if as_jobs else 0.02)  # beat has yet to mark the last ones as sent
        began = time.time()
    return size / (max(at for _, at in rig.runs(size)) - began)


def _jobs(rig, size):
    _enqueue(rig, size)
    rig.runs(size)


def kinds_of_work(size, length):
    """What each is called, what does it, and its number of firings."""
    return ("job", _jobs, size), ("batch member", _batch, size), ("hop", _hop, length)


def round_trips(plan):
    """What beat and the worker say to PostgreSQL. The client does not go through the relay."""
    size, length = plan.size(2000), plan.size(500, least=3)
    result = Result(f"{size:,} jobs, {size:,} members, a chain of {length:,}")
    with Rig(plan, US) as rig:
        url, counts = rig.enter_context(counting_relay(rig.store.url))
        rig.configure(chains_store_url=url)
        rig.beat()
        rig.worker()
        for what, work, firings in kinds_of_work(size, length):
            for count in (min(firings, 50), firings):  # the first prepares the statements
                counts.clear()
                work(rig, count)
                time.sleep(0.7)  # a worker marks what it has sent a little later
            for name in ("commits", "round trips"):
                result.add(f"{name} per {what}", US, "", counts.count(name) / firings)
    return result
