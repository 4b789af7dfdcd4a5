"""Threads that share a commit get their own answers, and one that cannot go on holds up no other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from beatstore.db.together import Together
from beatstore.model.rows import TriggerRow
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)
CHANGE = "UPDATE {triggers} SET description = 'done' WHERE id = :id RETURNING id, txid_current()"


@pytest.fixture
def at_once(office):
    """Start the statements while a round trip is under way, and return their futures."""
    office.chains.migrate()
    together, under_way = Together(office.database), threading.Event()
    with ThreadPoolExecutor(10) as pool:

        def start(statements):
            usual = together._send
            together._send = lambda *lot: under_way.wait(TIMEOUT) and usual(*lot)
            pool.submit(together.run, lambda tx: tx.rows("SELECT 1"))
            wait_until(lambda: together._sending and not together._waiting)
            futures = [
                pool.submit(lambda sql, id: together.run(lambda tx: tx.rows(sql, id=id))[0][0], *each)
                for each in statements
            ]
            wait_until(lambda: len(together._waiting) == len(statements))
            under_way.set()
            return futures

        yield start


def test_statements_that_are_ready_together_share_a_commit(office, at_once):
    ids = [office.chains.enqueue(office.work).id for _ in range(8)]
    answers = [future.result(TIMEOUT) for future in at_once([(CHANGE, id) for id in ids])]
    assert ([id for id, _ in answers], len({transaction for _, transaction in answers})) == (ids, 1)
    assert {each.description for each in office.chains.triggers()} == {"done"}


def test_a_held_row_or_a_bad_statement_stops_only_its_own_thread(office, at_once):
    held, free = (office.chains.enqueue(office.work).id for _ in range(2))
    with office.database.connect(may_idle=True) as tx:
        tx.get(TriggerRow, held, "lock")
        waits, goes_on, bad = at_once([(CHANGE, held), (CHANGE, free), ("SELECT CAST(:id AS integer)", "x")])
        assert goes_on.result(TIMEOUT)[0] == free
        assert "invalid input" in str(bad.exception(TIMEOUT))
        assert not waits.done()
    assert waits.result(TIMEOUT)[0] == held
