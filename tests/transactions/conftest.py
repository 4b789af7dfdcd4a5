import contextlib

import pytest

from tests.store.conftest import shop
from tests.support.stores import STORE_KINDS, new_store
from tests.transactions.support import Office

__all__ = ["shop"]


@pytest.fixture
def office(store):
    """With no tables of the store yet."""
    with contextlib.closing(Office(store)) as office:
        yield office


@pytest.fixture(scope="module", params=STORE_KINDS)
def _shared_office(request):
    with new_store(request.param) as store, contextlib.closing(Office(store)) as office:
        office.chains.migrate()
        yield office


@pytest.fixture
def warm(_shared_office):
    """An office whose tables exist, and are empty."""
    yield _shared_office
    _shared_office.empty()
