"""A job is sent at once although the scheduler's next poll is an hour away."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from beatstore.db import waking
from tests.support.waiting import wait_until
from tests.worker.support import new_shop

# With this, only being woken ends a scheduler's wait.
NEVER_POLLS = {"chains_poll_interval": 3600, "beat_max_loop_interval": 3600}


@pytest.fixture(scope="module")
def shop():
    with new_shop("postgres", settings=NEVER_POLLS) as shop:
        shop.beat()
        yield shop


def listeners(shop, what="pid"):
    query = f"SELECT {what} FROM pg_stat_activity WHERE query = 'LISTEN {shop.store.prefix}due'"
    return shop.read(lambda tx: tx.column(query))


def in_a_block(shop):
    with shop.chains.transaction() as tx:
        return tx.enqueue(shop.call("return"))


def in_a_session(shop):
    with Session(sa.create_engine(shop.store.url, poolclass=sa.NullPool)) as session, session.begin():
        return shop.chains.using(session).enqueue(shop.call("return"))


def by_starting(shop):
    (job := shop.chains.enqueue(shop.call("return"), hold=True)).start()
    return job


@pytest.mark.parametrize(
    "store_job", [lambda shop: shop.chains.enqueue("shop.child"), in_a_block, in_a_session, by_starting]
)
def test_a_commit_wakes_the_scheduler(shop, store_job):
    shop.chains.migrate()
    wait_until(lambda: listeners(shop))
    shop.chains._runtime.database.woke_at = 0
    shop.wait_sent(store_job(shop))


def test_what_is_not_due_or_not_committed_wakes_nobody(shop, monkeypatch):
    woken = []
    monkeypatch.setattr(waking, "is_worth_it", woken.append)
    shop.chains.enqueue(shop.call("return"), delay=600)
    with pytest.raises(KeyError), shop.chains.transaction() as tx:
        tx.enqueue(shop.call("return"))
        raise KeyError
    assert woken == []


def test_a_scheduler_whose_listening_connection_is_ended_polls_and_then_listens_again():
    with new_shop("postgres") as shop:
        shop.beat().wait_for_log("fires from")
        before = wait_until(lambda: listeners(shop))
        listeners(shop, "pg_terminate_backend(pid)")
        shop.wait_sent(shop.chains.enqueue("shop.child"))
        wait_until(lambda: listeners(shop) not in ([], before))
