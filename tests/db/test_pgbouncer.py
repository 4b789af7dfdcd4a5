"""Every process reaches the store through a real PgBouncer, and shares its sessions with the others."""

from tests.support.brokers import new_broker
from tests.support.servers import PgBouncer
from tests.support.stores import new_store
from tests.support.waiting import TIMEOUT
from tests.worker.support import QUICK, SHOP, Shop


def test_jobs_and_batches_run_and_no_session_keeps_a_setting_a_statement_or_a_listener():
    with PgBouncer() as pooler, new_store("postgres") as store, new_broker("redis") as broker:
        with Shop(SHOP, store, broker, QUICK | {"chains_store_url": pooler.url}) as shop:
            shop.open()
            assert shop.chains._runtime.database.url.port == pooler.port
            shop.ended(shop.enqueue("return"), "succeeded")
            assert shop.chains.batch([shop.call("return")] * 20).wait(TIMEOUT).succeeded == 20
        left = (
            "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'timeout|enable|plan|jit' "
            "UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()"
        )
        assert pooler.sql(left) == []
