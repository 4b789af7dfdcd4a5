"""Publishing firings whose first argument is a parent's large result, which is read only as they are sent."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from beatstore.db import deadlines
from beatstore.engine import inheritance
from beatstore.engine.completions import Report
from beatstore.engine.history import Ending
from beatstore.model import Outcome, micros
from beatstore.model.errors import NotFound, StoreUnavailable
from beatstore.model.rows import FiringRow
from celery_chains.broker import backend_calls
from celery_chains.broker.publisher import Published, Publisher, Send
from celery_chains.core import stored
from celery_chains.core.events import log


def read_for_node(app: Any, id: str) -> str:
    """As `stored.from_backend`. A node has the last try, so it gives a slow backend as long as it would the store."""
    return backend_calls.call_aside(app, partial(stored.from_backend, app, id), deadlines.REPLY_TIMEOUT)


def publish(
    publisher: Publisher, firings: list[FiringRow], send: Send, until: float, read_backend: Callable[[str], str]
) -> tuple[Published, list[Report]]:
    """Those that need a large result go last, and one at a time, so that one copy is in memory.

    Also returns the reports that put off those whose result cannot be read just now.
    """
    runtime, put_off = publisher.runtime, list[Report]()
    by_result: dict[str | None, list[FiringRow]] = defaultdict(list)
    for firing in firings:
        by_result[inheritance.first_to_read(firing.next_message or firing.message)].append(firing)
    whole = by_result.pop(None, None)
    published = publisher.publish(whole, send, until) if whole else Published()
    for reference, waiting in by_result.items():
        try:
            first = stored.result_text(runtime.database.read, str(reference), read_backend)
        except NotFound as error:
            published.unsendable += [(firing, Ending(Outcome.NOT_EXECUTED, str(error))) for firing in waiting]
        except StoreUnavailable as error:
            log(logging.WARNING, f"{waiting[0].task}[{waiting[0].id}] waits for its parent's result. {error}")
            why, delay = f"It waits for its parent's result. {error}", micros(runtime.settings.try_again_after)
            put_off += [Report.not_started(each.id, "", each.attempt, each.sends, why, delay) for each in waiting]
        else:
            for firing in waiting:
                publisher.publish([firing], partial(_send_with, send, first), until, published)
                if time.monotonic() > until:
                    break
        if time.monotonic() > until:
            break
    return published, put_off


def _send_with(send: Send, first: str, firing: FiringRow, producer: Any) -> None:
    send(replace(firing, message=inheritance.with_first(str(firing.message), first)), producer)
