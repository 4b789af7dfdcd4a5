"""Each figure of the audit rises for the journal that should raise it, and no other figure does."""

import pytest

from tests.chaos.audit import ATTEMPTS_TWICE, LOST, OVERLAPS, SLOTS_TWICE, STUCK, TWICE_OR_NEVER, WRONGLY, Audit
from tests.chaos.workload import batch, job, link


def order(*parts, sure=True):
    return [{"event": "order", "parts": parts, "sure": sure}]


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

CASES = {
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
        CHAIN + run("a", 3, 4, attempt=2) + run("b", 5, 6, told="succeeded", result=1),
        [WRONGLY],
    ),
    "a batch": (BATCH + run("y", 3, 4) + run("b", 5, 6, told="failed"), []),
    "a batch that ended early": (BATCH + run("y", 3, 9) + run("b", 5, 6, told="failed"), [WRONGLY]),
    "a death that was told": (FRAGILE + run("a.failure", 3, 4, told="lost"), []),
    "a death that was not": (FRAGILE, [LOST]),
    "a slot twice": (trigger("t") + LATER + run("t", 23, 24, slot=20, id="other"), [SLOTS_TWICE]),
    "a slot that is owed": (trigger("t", misfire="fire_all", recover=True) + run("t", 1, 2, slot=0) + LATER, [LOST]),
    "a trigger that stopped": (trigger("t") + run("t", 1, 2, slot=0), [STUCK]),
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
    assert list(Audit(journal, until=15).found) == damage


def test_only_the_child_of_a_lost_job_may_be_left_in_the_store_and_only_parked():
    journal = FRAGILE + run("a.failure", 3, 4, told="lost")
    assert Audit(journal, leftovers={"a.success": "error"}).found == {}
    assert list(Audit(journal, leftovers={"a.success": "awaiting"}).found) == [STUCK]
    assert list(Audit(journal, leftovers={"a.failure": "error"}).found) == [STUCK]
