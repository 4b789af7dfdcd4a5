"""What a worker's main process tells the pool about a delivery that the store has an interest in."""

from __future__ import annotations

from collections.abc import Container, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from celery.canvas import StampingVisitor  # type: ignore[attr-defined]

from beatstore.completions import REFUSED, STEP_FAILED, Report
from beatstore.model import Outcome, micros, new_id
from beatstore.records import Ending
from beatstore.text import as_reason
from celery_chains.final_states import BY_A_STEP
from celery_chains.stamps import HEADER, Stamp

TICKET = "chains_ticket"
#: Celery carries this stamp through every step of a canvas that replaces a firing's task.
FOLLOWS = "chains_follows"


class Following(StampingVisitor):  # type: ignore[misc]
    """Without a visitor, Celery leaves the body of a chord unstamped."""

    def __init__(self, stamp: str) -> None:
        self.stamp = stamp

    def on_signature(self, sig: Any, **headers: Any) -> dict[str, Any]:
        return {FOLLOWS: self.stamp}


class Desk(NamedTuple):
    """The worker that issues tickets."""

    node: str
    spool: str
    pid: int
    time_limit: float | None = None


class Ticket(NamedTuple):
    """The main process draws the token, so that it can report a death or a time limit under the same fence."""

    desk: Desk
    token: str
    stamp: Stamp | None  # the delivery is an attempt of a firing
    plain: bool  # or a plain run of a linked task
    step_of: Stamp | None  # and perhaps a step of a canvas that stands in for some other firing
    linked: bool = False

    def pack(self) -> tuple[Any, ...]:
        """Plain tuples cross to a pool process several times faster than named ones."""
        desk, token, stamp, plain, step_of, linked = self
        return desk[:], token, stamp and stamp[:], plain, step_of and step_of[:], linked

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> Ticket:
        desk, token, stamp, plain, step_of, linked = packed
        return cls(Desk(*desk), token, stamp and Stamp(*stamp), plain, step_of and Stamp(*step_of), linked)

    def report(self, kind: str, id: str, ending: Ending, **more: Any) -> Report:
        attempt, sends = (self.stamp.attempt, self.stamp.sends) if self.stamp else (0, 0)
        return Report(kind, id, self.token, attempt, ending, sends=sends, **more)


def issue(desk: Desk, id: str, task: str, headers: Mapping[str, Any], linked: Container[str]) -> Ticket | None:
    stamp = Stamp.from_json(headers[HEADER]) if HEADER in headers else None
    step_of = Stamp.from_json(stamps[FOLLOWS]) if (stamps := headers.get("stamps")) and FOLLOWS in stamps else None
    if step_of and step_of.follows == id:
        stamp, step_of = stamp or step_of, None
    plain = stamp is None and task in linked and len(id) <= 255
    return Ticket(desk, new_id(), stamp, plain, step_of, task in linked) if stamp or plain or step_of else None


def step_failure(ticket: Ticket, step_of: Stamp, ending: Ending) -> Report:
    ending = Ending(ending.outcome, as_reason(f"{BY_A_STEP} {ending.reason}"))
    return Report(STEP_FAILED, str(step_of.follows), ticket.token, step_of.attempt - 1, ending)


def unknown_task(name: str) -> str:
    return f"Workers do not know the task {name}. Import it in the workers of its queue."


def refusal(ticket: Ticket, id: str, reason: str, resend_after: timedelta) -> Report:
    """The store sends its own message a few more times, since one old worker proves little. It cannot a canvas's."""
    if other := ticket.step_of or (ticket.stamp if ticket.stamp and ticket.stamp.follows else None):
        return step_failure(ticket, other, Ending(Outcome.FAILED, reason))
    return ticket.report(REFUSED, id, Ending(Outcome.NOT_EXECUTED, reason), delay=micros(resend_after / 4))
