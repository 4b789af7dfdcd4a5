"""Each figure of the audit rises for the journal that should raise it, and no other figure does."""

import pytest

from tests.chaos.audit import (
    ATTEMPTS_TWICE,
    CALLED_LOST,
    FIGURES,
    LOST,
    NOT_REFUSED,
    OVER_LIMIT,
    OVERLAPS,
    SLOTS_TWICE,
    STUCK,
    TWICE_OR_NEVER,
    UNMOVED,
    UNREPORTED_TWICE,
    WRONGLY,
    Audit,
)
from tests.chaos.workload import batch, job, link


def event(kind, time=0, **fields):
    return [{"event": kind, "time": time, **fields}]


def order(*parts, sure=True, at=0):
    return event("order", at, since=at, parts=[{"id": part["name"], **part} for part in parts], sure=sure)


def record(id, ended, outcome="lost", reason="Its worker fell silent.", slot=0, trigger=None):
    about = {"id": id, "attempt": 1, "task": "shop.step", "trigger": trigger or id, "slot": slot}
    return event("record", outcome=outcome, reason=reason, ended=ended, **about)


def promotion(since, time, jobs=("a",), claims=(), sent=()):
    return event("promotion", time, since=since, jobs=jobs, claims=claims, sent=sent)


def unreported(id, time):
    return event("unreported", time, id=id, attempt=1, worker="old@host")


def trigger(name, **fields):
    return [{"event": "trigger", "name": name, "first": 0, "interval": 10, **fields}]


def run(name, start, end, *, id=None, attempt=1, told=None, result=None, **fields):
    who = {"id": id or f"{name}{fields.get('slot', '')}", "attempt": attempt, "pid": start}
    parent = told and {"outcome": told, "result": result}
    started = {"event": "start", "name": name, "time": start, "node": 7, "parent": parent, **who, **fields}
    return [started] + ([{"event": "end", "time": end, **who}] if end else [])


CHAIN = order(job("a"), job("b", "a")) + run("a", 1, 2)
BATCH = order(batch("all", [job("x"), job("y", fails=True)]), job("b", "all", "failure")) + run("x", 1, 2)
FRAGILE = order(job("a", recover=False), job("a.success", "a"), job("a.failure", "a", "failure")) + run("a", 1, None)
LATER = run("t", 21, 22, slot=20)
LONG = run("t", 1, 15, slot=0) + run("t", 11, 12, slot=10) + LATER
ONE = order(job("a"))
TWICE = ONE + run("a", 2, 3) + run("a", 6, 7)
RECOVERED = ONE + run("a", 1, 2) + run("a", 6, 7, attempt=2)
ROLLBACK = event("rolled_back", 1, worker="old@host") + event("rolled_forward", 5, worker="old@host")
BLAME = "The worker old@host serves its queue and does not report."
REFUSED = event("refused", ids=["a"])


def unmoved(claimed):
    return event("unmoved", 5, id="a", attempt=1, claimed=claimed, seconds=38)


def limited(key, *starts):
    return [entry for n, start in enumerate(starts) for entry in run(f"m{n}", start, start + 2, key=key)]


CASES = {
    "a firing that stood still": (ONE + unmoved(False) + run("a", 8, 9), [UNMOVED]),
    "one in a line that moved": (ONE + unmoved(False) + run("a", 8, 9, key="two") + limited("two", 2), []),
    "one in a line that did not": (ONE + unmoved(False) + run("a", 8, 9, key="two") + limited("paced", 2), [UNMOVED]),
    "a firing that was truly running": (ONE + unmoved(True) + run("a", 1, 9), []),
    "a firing that was only said to be": (ONE + unmoved(True) + run("a", 1, 2), [UNMOVED]),
    "a finished attempt recorded as lost": (ONE + run("a", 1, 2) + record("a", 5), [CALLED_LOST]),
    "a finished attempt that was recovered": (RECOVERED, [CALLED_LOST]),
    "one whose worker died": (RECOVERED + event("gone", 3, node=7), []),
    "one whose worker died later": (RECOVERED + event("gone", 8, node=7), [CALLED_LOST]),
    "one while another worker died": (RECOVERED + event("gone", 3, node=8), [CALLED_LOST]),
    "one whose process died": (RECOVERED + event("killed", 3, process=1), []),
    "one whose process died in its next task": (
        RECOVERED + run("b", 3, None, pid=1) + event("killed", 4, process=1),
        [CALLED_LOST],
    ),
    "one whose worker was frozen until dead": (RECOVERED + event("given_up", 9, node=7, since=2), []),
    "a retry": (ONE + run("a", 1, 2, retries=True) + run("a", 6, 7, attempt=2), []),
    "an order that a standby lacked": (order(job("a"), at=2) + promotion(1, 5, jobs=[]), []),
    "an order that it had": (order(job("a"), at=2) + promotion(1, 5), [LOST]),
    "an order that it should have had": (ONE + promotion(1, 5, jobs=[]), [LOST]),
    "half of an order that outlived a promotion": (
        order(job("a"), job("b", "a"), at=2) + run("a", 6, 7) + promotion(1, 5, jobs=[]),
        [TWICE_OR_NEVER],
    ),
    "an order after its promotion": (order(job("a"), at=6) + promotion(1, 5, jobs=[]), [LOST]),
    "a claim that a standby lacked": (TWICE + promotion(1, 5), []),
    "a claim that it had": (TWICE + promotion(1, 5, claims=[["a", 1]]), [ATTEMPTS_TWICE]),
    "a claim that it should have had": (TWICE + promotion(4, 5), [ATTEMPTS_TWICE]),
    "an attempt twice before a promotion": (TWICE + promotion(1, 8), [ATTEMPTS_TWICE]),
    "an attempt twice after one": (TWICE + run("a", 8, 9) + promotion(1, 5), [ATTEMPTS_TWICE]),
    "a child of an ending that a standby lacked": (
        order(job("a"), job("b", "a")) + TWICE[1:] + run("b", 4, 4.5, told="succeeded") + promotion(1, 5),
        [],
    ),
    "an overlap with a claim that a standby lacked": (trigger("t", overlap="skip") + LONG + promotion(0, 5), []),
    "an overlap before its promotion": (trigger("t", overlap="skip") + LONG + promotion(0, 12), [OVERLAPS]),
    "a job that an old worker took": (ONE + ROLLBACK + unreported("a", 2) + record("a", 6, reason=BLAME), []),
    "one whose retry it took": (ONE + ROLLBACK + run("a", 1, 2, retries=True) + record("a", 6, reason=BLAME), []),
    "one that had finished elsewhere": (ONE + ROLLBACK + run("a", 1, 2) + record("a", 6, reason=BLAME), [CALLED_LOST]),
    "one that never ended": (ONE + ROLLBACK + unreported("a", 2), [LOST]),
    "one lost without its name": (ONE + ROLLBACK + unreported("a", 2) + record("a", 6), [LOST]),
    "one that was due after it had left": (ONE + ROLLBACK + record("a", 20, reason=BLAME, slot=15), [LOST]),
    "one that ran again": (ONE + ROLLBACK + unreported("a", 2) + run("a", 6, 7), [UNREPORTED_TWICE]),
    "one whose sending a standby lacked": (ONE + ROLLBACK + unreported("a", 2) + promotion(1, 5) + run("a", 6, 7), []),
    "one whose sending it had": (
        ONE + ROLLBACK + unreported("a", 2) + promotion(1, 5, sent=["a"]) + run("a", 6, 7),
        [UNREPORTED_TWICE],
    ),
    "one that had run before": (ONE + run("a", 1, 2) + ROLLBACK + unreported("a", 3), [UNREPORTED_TWICE]),
    "one that it took twice": (ROLLBACK + unreported("a", 2) + unreported("a", 4), [UNREPORTED_TWICE]),
    "a refusal": (REFUSED + record("a", 1, "not_executed", "inequivalent arg 'x-max-priority'"), []),
    "a refusal without its reason": (REFUSED + record("a", 1, "not_executed"), [NOT_REFUSED]),
    "a refusal that never came": (REFUSED, [NOT_REFUSED]),
    "a chain": (CHAIN + run("b", 3, 4, told="succeeded", result=1), []),
    "a recovery": (order(job("a")) + run("a", 1, None) + run("a", 3, 4, attempt=2), []),
    "a job that never ran": (order(job("a"), job("b", "a")), [LOST]),
    "a job that never ended": (order(job("a")) + run("a", 1, None), [LOST]),
    "a retry that never came": (order(job("a")) + run("a", 1, 2, retries=True), [LOST]),
    "an order that was rolled back": (order(job("a"), sure=False), []),
    "half of such an order": (order(job("a"), job("b", "a"), sure=False) + run("a", 1, 2), [TWICE_OR_NEVER]),
    "a job as two firings": (order(job("a")) + run("a", 1, 2) + run("a", 3, 4, id="other"), [SLOTS_TWICE]),
    "an attempt twice": (order(job("a")) + run("a", 1, 2) + run("a", 3, 4), [ATTEMPTS_TWICE]),
    "a child that never ran": (CHAIN, [TWICE_OR_NEVER]),
    "two children of one link": (
        order(job("a"), link("a"))
        + run("a", 1, 2)
        + run("a.follower", 3, 4, told="succeeded")
        + run("a.follower", 5, 6, told="succeeded", id="other"),
        [TWICE_OR_NEVER],
    ),
    "a child of the wrong outcome": (
        order(job("a"), job("b", "a", "failure")) + run("a", 1, 2) + run("b", 3, 4, told="succeeded"),
        [WRONGLY],
    ),
    "a child told the wrong outcome": (CHAIN + run("b", 3, 4, told="failed"), [WRONGLY]),
    "a child of a stale attempt": (
        CHAIN + event("gone", 2, node=7) + run("a", 3, 4, attempt=2) + run("b", 5, 6, told="succeeded", result=1),
        [WRONGLY],
    ),
    "a batch": (BATCH + run("y", 3, 4) + run("b", 5, 6, told="failed"), []),
    "a batch that ended early": (BATCH + run("y", 3, 9) + run("b", 5, 6, told="failed"), [WRONGLY]),
    "a death that was told": (FRAGILE + run("a.failure", 3, 4, told="lost"), []),
    "a death that was not": (FRAGILE, [LOST]),
    "a slot twice": (trigger("t") + LATER + run("t", 23, 24, slot=20, id="other"), [SLOTS_TWICE]),
    "a slot that is owed": (trigger("t", misfire="fire_all", recover=True) + run("t", 1, 2, slot=0) + LATER, [LOST]),
    "a trigger that stopped": (trigger("t") + run("t", 1, 2, slot=0), [STUCK]),
    "a limit that is kept": (limited("two", 0, 1, 3, 4), []),
    "one that is not": (limited("two", 0, 1, 1.5), [OVER_LIMIT]),
    "a rate that is kept": (limited("paced", *(n / 5 for n in range(60))), []),
    "a burst": (limited("paced", *(n / 6 for n in range(60))), [OVER_LIMIT]),
    "an overlap that is allowed": (trigger("t") + LONG, []),
    "an overlap that is not": (trigger("t", overlap="skip") + LONG, [OVERLAPS]),
    "an overlap across triggers": (
        trigger("t", exclusive="x") + trigger("u", exclusive="x") + LATER + run("u", 20, 30, slot=20),
        [OVERLAPS],
    ),
    "an overlap with a worker that was frozen until dead": (
        trigger("t", overlap="skip") + LONG + [{"event": "given_up", "node": 7, "since": 2, "time": 9}],
        [],
    ),
    "an overlap while another worker was": (
        trigger("t", overlap="skip") + LONG + [{"event": "given_up", "node": 8, "since": 2, "time": 9}],
        [OVERLAPS],
    ),
}


@pytest.mark.parametrize(("journal", "damage"), CASES.values(), ids=CASES)
def test_the_audit_of(journal, damage):
    assert list(Audit(event("noting_deaths") + journal, until=15).found) == damage


def test_every_figure_has_a_journal_that_raises_it():
    assert {figure for _, damage in CASES.values() for figure in damage} == set(FIGURES)


def test_only_the_child_of_a_lost_job_may_be_left_in_the_store_and_only_parked():
    journal = FRAGILE + run("a.failure", 3, 4, told="lost")
    assert Audit(journal, leftovers={"a.success": "error"}).found == {}
    assert list(Audit(journal, leftovers={"a.success": "awaiting"}).found) == [STUCK]
    assert list(Audit(journal, leftovers={"a.failure": "error"}).found) == [STUCK]
