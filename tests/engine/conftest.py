from types import SimpleNamespace

import pytest
from celery.backends.cache import CacheBackend


@pytest.fixture
def refusing(monkeypatch):
    """Set its `times`, and the Simulation's result backend refuses that many writes."""
    refusing = SimpleNamespace(times=0)

    def refusing_first(usual):
        def write(*args):
            if refusing.times:
                refusing.times -= 1
                raise ConnectionError("the backend is down")
            return usual(*args)

        return write

    for name in ("set", "delete"):
        monkeypatch.setattr(CacheBackend, name, refusing_first(getattr(CacheBackend, name)))
    return refusing
