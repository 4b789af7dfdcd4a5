"""What becomes of a held copy when its check is done."""

from types import SimpleNamespace

import pytest
from celery.worker import state

from celery_chains.worker.checking import Checks
from tests.support.waiting import TIMEOUT


class Message:
    pass


@pytest.mark.parametrize("stopping", [False, True])
def test_it_is_handled_anew_unless_the_worker_has_begun_to_stop(monkeypatch, stopping):
    handled, timers, message = [], [], Message()
    timer = SimpleNamespace(call_after=lambda _, call, args=(): timers.append((call, args)))
    consumer = SimpleNamespace(connection=object(), timer=timer, create_task_handler=lambda: handled.append)
    checks = Checks(SimpleNamespace(consumer=consumer))
    assert checks.verdict(message, lambda: False, is_slow=True) is None
    checks._verdicts[message].result(TIMEOUT)
    monkeypatch.setattr(state, "should_stop", 0 if stopping else None)
    ((call, args),) = timers
    call(*args)
    assert handled == ([] if stopping else [message])
