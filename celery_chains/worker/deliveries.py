"""What a worker's main process tells the pool about a delivery that the store has an interest in."""

from __future__ import annotations

import logging
from collections.abc import Container, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery.canvas import StampingVisitor  # type: ignore[attr-defined]
from celery.utils.time import maybe_make_aware
from kombu.serialization import registry  # type: ignore[attr-defined]

from beatstore.engine.claims import MAX_RECOVERIES
from beatstore.engine.completions import Report, ReportKind
from beatstore.engine.history import Ending
from beatstore.model import Outcome, micros, new_id
from beatstore.model.keys import MAX_NAME
from beatstore.model.text import as_reason
from celery_chains.broker.header import HEADER, RECOVERIES, SENT_AGAIN, FiringHeader
from celery_chains.core.events import log

#: Celery carries this stamp through every step of a canvas that replaces a firing's task.
FOLLOWS = "chains_follows"


class Following(StampingVisitor):  # type: ignore[misc]
    """Stamps every step of a canvas. Without a visitor, Celery leaves the body of a chord unstamped."""

    def __init__(self, header: str) -> None:
        self.header = header

    def on_signature(self, sig: Any, **headers: Any) -> dict[str, Any]:
        return {FOLLOWS: self.header}


class WorkerInfo(NamedTuple):
    """What a pool process needs to know of its worker."""

    node: str
    spool: str
    pid: int
    time_limit: float | None = None


class Delivery(NamedTuple):
    """One message as it reached a worker.

    The main process draws the token, so that it can report a death or a time limit under the same fence.
    """

    worker_info: WorkerInfo
    token: str
    header: FiringHeader | None  # the delivery is an attempt of a firing
    plain: bool  # or a plain run of a task that has links or limits
    step_of: FiringHeader | None  # and perhaps a step of a canvas that stands in for some other firing
    linked: bool = False
    content_type: str | None = None
    recoveries: int = 0  # as the message of a plain run counts them
    is_sent_again: bool = False  # by a worker, after the last of those deaths
    #: Its request is of Celery's own class, since its task gained a link after it was received.
    is_left_to_celery: bool = False

    def pack(self) -> tuple[Any, ...]:
        """Plain tuples cross to a pool process several times faster than named ones."""
        worker_info, token, header, plain, step_of, *others = self
        return worker_info[:], token, header and header[:], plain, step_of and step_of[:], *others

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> Delivery:
        worker_info, token, header, plain, step_of, *others = packed
        return cls(
            WorkerInfo(*worker_info),
            token,
            header and FiringHeader(*header),
            plain,
            step_of and FiringHeader(*step_of),
            *others,
        )

    def serializer(self, task: Any) -> str:
        """That of its message, which its caller may have chosen."""
        return str(registry.type_to_name.get(self.content_type) or task.serializer)

    @property
    def may_run_unclaimed(self) -> bool:
        """Whether it begins even while the store is down."""
        return self.plain or bool(self.header and self.header.follows)

    @property
    def is_last(self) -> bool:
        """Whether it has had all its recoveries, and so is lost if it dies."""
        return self.header.is_last if self.header else self.recoveries >= MAX_RECOVERIES

    @property
    def _attempt_and_sends(self) -> tuple[int, int]:
        return (self.header.attempt, self.header.sends) if self.header else (0, 0)

    def report(self, kind: ReportKind, id: str, ending: Ending, **more: Any) -> Report:
        attempt, sends = self._attempt_and_sends
        return Report(kind, id, self.token, attempt, ending, sends=sends, **more)

    def put_back(self, id: str, why: str, expires_at: int | None = None) -> Report:
        return Report.not_started(id, self.token, *self._attempt_and_sends, why, expires_at=expires_at)


def expiry(request: Mapping[str, Any]) -> int | None:
    return micros(maybe_make_aware(datetime.fromisoformat(expires))) if (expires := request.get("expires")) else None


def of_message(
    worker_info: WorkerInfo,
    id: str,
    task: str,
    headers: Mapping[str, Any],
    linked: Container[str],
    limited: bool = False,
    content_type: str | None = None,
) -> Delivery | None:
    header = FiringHeader.from_json(headers[HEADER]) if HEADER in headers else None
    step_of = (
        FiringHeader.from_json(stamps[FOLLOWS]) if (stamps := headers.get("stamps")) and FOLLOWS in stamps else None
    )
    if step_of and step_of.follows == id:
        header, step_of = header or step_of, None
    plain = header is None and (limited or task in linked)
    if plain and len(id) > MAX_NAME:
        log(logging.ERROR, f"{task}[{id}] runs without its links and limits: an id may have {MAX_NAME} characters.")
        plain = False
    if not (header or plain or step_of):
        return None
    recoveries = headers[RECOVERIES] if headers.get(RECOVERIES) in range(MAX_RECOVERIES + 1) else 0
    again = bool(headers.get(SENT_AGAIN))
    return Delivery(worker_info, new_id(), header, plain, step_of, task in linked, content_type, recoveries, again)


def step_failure(delivery: Delivery, step_of: FiringHeader, ending: Ending) -> Report:
    ending = Ending(ending.outcome, as_reason(f"A step of its replacement ended it. {ending.reason}"), silent=True)
    return Report(ReportKind.STEP_FAILED, str(step_of.follows), delivery.token, step_of.attempt - 1, ending)


def unknown_task(name: str) -> str:
    return f"Workers do not know the task {name}. Import it in the workers of its queue."


def refusal(delivery: Delivery, id: str, reason: str, again_after: timedelta) -> Report:
    """The report of a message that this worker cannot run.

    The store sends its own message a few more times, since one old worker proves little. A canvas's step just fails.
    """
    if other := delivery.step_of or (delivery.header if delivery.header and delivery.header.follows else None):
        return step_failure(delivery, other, Ending(Outcome.FAILED, reason))
    return delivery.report(ReportKind.REFUSED, id, Ending(Outcome.NOT_EXECUTED, reason), delay=micros(again_after))
