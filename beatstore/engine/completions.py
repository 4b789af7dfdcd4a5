"""Step 5: a worker reports how an attempt ended. The report counts only if it passes the fence."""

from __future__ import annotations

import enum
import json
from dataclasses import dataclass, replace

from beatstore.db.transaction import Tx
from beatstore.engine import adoption, canvases, claims, endings, handlers, history, inheritance, lookup, outbox
from beatstore.engine.adoption import PlainRun
from beatstore.engine.children import AWAITING_ONLY
from beatstore.engine.claims import MAX_RECOVERIES, Claimant
from beatstore.engine.history import Ending
from beatstore.engine.settlement import Settlement
from beatstore.model import SECOND, Outcome
from beatstore.model.events import EventKind
from beatstore.model.rows import DEFAULT_PRIORITY, FiringRow, TriggerRow
from beatstore.model.states import Canvas, FiringState
from beatstore.model.text import as_reason
from beatstore.model.transitions import Transition

MAX_REFUSALS = 3


class ReportKind(enum.StrEnum):
    """What a worker has to say of an attempt. The values are in the files of a worker's spool."""

    ENDED = "ended"
    REVOKED = "revoked"  # like ENDED, but the attempt need not have been claimed
    STEP_FAILED = "step_failed"  # a step of the canvas that replaced the task
    RETRY = "retry"
    LET_GO = "let_go"  # Celery retries a plain run by itself, and its next attempt is adopted anew
    REPLACED = "replaced"  # by a canvas, whose plan is the next message
    HANDED_ON = "handed_on"  # Celery carries the next attempt
    DIED = "died"
    NOT_STARTED = "not_started"  # as when the gate could not reach the store, or could not tell whether it had
    REFUSED = "refused"  # the worker does not know the task, cannot read the message, or lost its process over it


#: The kinds of report that say what came of running the task.
AFTER_RUNNING = (ReportKind.ENDED, ReportKind.RETRY, ReportKind.LET_GO, ReportKind.REPLACED, ReportKind.HANDED_ON)


@dataclass
class Report:
    """What became of one attempt."""

    kind: ReportKind
    id: str
    token: str
    attempt: int
    ending: Ending
    trigger_id: str | None = None
    next_message: str | None = None
    delay: int = 0
    sends: int = 0
    expires_at: int | None = None  # of a message that is put back
    plain: PlainRun | None = None  # given if the run may never have been adopted
    unclaimed: bool = False  # it ran, and the store does not have its claim
    needs_requeue: bool = False  # it is let go, and its worker has yet to give its message back
    needs_errbacks: bool = False  # it failed, and its errbacks may not all have been called
    on_death: str | None = None  # of a death, in case the store does not have its claim
    most_refusals: int = MAX_REFUSALS  # after which a refusal ends the firing
    untracked: bool = False  # it is no ending, but says that the store takes no note of this run

    @classmethod
    def not_started(
        cls, id: str, token: str, attempt: int, sends: int, why: str, delay: int = 0, expires_at: int | None = None
    ) -> Report:
        """The report that has the store send the attempt again. Only the reason of its ending is read."""
        ending = Ending(Outcome.NOT_EXECUTED, why)
        return cls(ReportKind.NOT_STARTED, id, token, attempt, ending, delay=delay, sends=sends, expires_at=expires_at)

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def from_json(cls, text: str) -> Report:
        fields = json.loads(text)
        plain = fields["plain"] and PlainRun(**fields["plain"])
        ending = Ending(**fields["ending"] | {"outcome": Outcome(fields["ending"]["outcome"])})
        return cls(**fields | {"kind": ReportKind(fields["kind"]), "ending": ending, "plain": plain})


def _passes_fence(firing: FiringRow, report: Report) -> bool:
    """Whether the report is about the firing as it is now, and not about an earlier attempt or message."""
    same_attempt = firing.attempt == report.attempt
    if report.kind in (ReportKind.REFUSED, ReportKind.NOT_STARTED) and firing.queued:
        # A copy of the message may be turned away too, or the report may come after the next message has gone.
        return same_attempt and firing.sends == report.sends
    if report.kind == ReportKind.STEP_FAILED:
        return firing.state in (FiringState.RUNNING, FiringState.DELEGATED) and same_attempt
    if report.kind == ReportKind.REVOKED and firing.queued:
        return same_attempt
    return firing.state == FiringState.RUNNING and firing.token == report.token


def record(tx: Tx, report: Report) -> bool:
    """Apply a report, and settle the firing if it has ended. Returns whether the report counted."""
    if report.plain:
        _adopt_late(tx, report, report.plain)
    if report.unclaimed:
        claims.claim(
            tx, report.id, report.attempt, Claimant(report.token, "", False, on_death=report.on_death), follows=True
        )
    children: dict[str, list[TriggerRow]] = {}
    if (
        tx.channel.pipelined and report.trigger_id and report.kind == ReportKind.ENDED
    ):  # they come in the same round trip
        waiting = TriggerRow, "parent_id", report.trigger_id, AWAITING_ONLY
        triggers, firings, children[report.trigger_id] = tx.lock_each(
            (TriggerRow, "id", report.trigger_id, ""), (FiringRow, "id", report.id, ""), waiting
        )
        firing, trigger = next(iter(firings), None), next(iter(triggers), None)
    else:
        firing, trigger = lookup.firing_and_trigger(tx, report.id, report.trigger_id)
    if firing is None and report.kind == ReportKind.ENDED and report.ending.silent:
        _announce_again(tx, report)
    if firing is None or not _passes_fence(firing, report):
        return False
    tx.all_paused = bool(firing.all_paused)  # which spares a statement
    with Settlement(tx, children) as settlement:
        outbox.give_back(settlement, firing)
        replaced = report.kind == ReportKind.REPLACED and not firing.cancel
        if ending := _replace(settlement, firing, trigger, report) if replaced else _apply(settlement, firing, report):
            ended = endings.end_firing(settlement, firing, trigger, ending)
            if report.kind == ReportKind.DIED and firing.on_death:
                handlers.start(settlement, firing.on_death, inheritance.shared_about(tx, ended))
    return True


def _announce_again(tx: Tx, report: Report) -> None:
    """Its process recorded it, and did not live to tell Celery."""
    if (record := history.latest(tx, report.id)) and record.outcome == report.ending.outcome:
        tx.emit(EventKind.ENDED_SILENTLY, record)


def _adopt_late(tx: Tx, report: Report, run: PlainRun) -> None:
    """Make a firing of a plain run that began while the store was down, or never began."""
    unheard_death = report.kind == ReportKind.DIED and _is_news(tx.get(FiringRow, report.id, "lock"), run)
    if unheard_death or report.kind in (ReportKind.ENDED, ReportKind.REVOKED):
        by = Claimant(report.token, "", recover=run.next_message is not None, again=True, on_death=report.on_death)
        adopted = adoption.adopt(tx, report.id, replace(run, is_over=True), by)
        if isinstance(adopted, FiringRow):
            adopted.linked = 1


def _is_news(firing: FiringRow | None, run: PlainRun) -> bool:
    """Whether the store has yet to hear of this run. If it was adopted in time, its death may have been dealt with."""
    return firing is None or not firing.tracked or run.follows(firing)


def _apply(work: Settlement, firing: FiringRow, report: Report) -> Ending | None:
    """Do what the report calls for. Returns the firing's ending, or None if it goes on."""
    tx, ending = work.tx, report.ending
    if report.kind in (ReportKind.ENDED, ReportKind.REVOKED, ReportKind.STEP_FAILED):
        if firing.cancel and ending.outcome == Outcome.SUCCEEDED:
            return replace(ending, reason=f"It was asked to stop, and ran to its end. {firing.reason}")
        asked = firing.cancel and ending.outcome == Outcome.CANCELLED
        return replace(ending, reason=firing.reason) if asked else ending
    if firing.cancel:
        return replace(ending, outcome=Outcome.CANCELLED, reason=firing.reason)
    if report.kind == ReportKind.DIED:
        return _after_death(work, firing, str(ending.reason), is_acknowledged=report.plain is not None)
    if report.kind in (ReportKind.REFUSED, ReportKind.NOT_STARTED) and not firing.queued:
        claims.undo(firing, report.expires_at)
    if report.kind == ReportKind.REFUSED:
        firing.refusals += 1
        if firing.refusals > report.most_refusals:
            return ending
        outbox.queue(work, firing, tx.now + report.delay * 2 ** (firing.refusals - 1))
    elif report.kind == ReportKind.NOT_STARTED:
        outbox.queue(work, firing, tx.now + (report.delay or SECOND))
    elif report.kind == ReportKind.LET_GO:
        outbox.remove(work, firing)
    elif report.kind == ReportKind.HANDED_ON:
        Transition.DELEGATE.apply(firing)
        firing.token, firing.node, firing.claimed_at = None, None, tx.now
        tx.save(firing)
    else:
        firing.attempt, firing.resends, firing.refusals = firing.attempt + 1, 0, 0
        firing.next_message = report.next_message or firing.next_message
        outbox.queue(work, firing, tx.now + report.delay)
    firing.payload = ending.payload or firing.payload
    firing.reason = ending.reason and as_reason(ending.reason)
    tx.emit(EventKind.CONTINUES, firing)
    return None


def _replace(work: Settlement, firing: FiringRow, trigger: TriggerRow | None, report: Report) -> Ending | None:
    """Store the canvas that the task has replaced itself with. Returns an ending if it cannot be."""
    tx, plan, depth = work.tx, json.loads(str(report.next_message)), canvases.depth_of(work.tx, firing)
    trouble = report.ending.payload_error
    if depth + plan["depth"] > canvases.MAX_DEPTH:
        trouble = f"Canvases can be {canvases.MAX_DEPTH:,} deep, and its replacement would be deeper."
    if trouble:
        return Ending(Outcome.FAILED, trouble, silent=True)
    Transition.EXPAND.apply(firing)
    firing.canvas, firing.payload = Canvas(plan["canvas"]), report.ending.payload or firing.payload
    firing.token = firing.node = firing.progress = firing.reason = None
    canvases.store_steps(tx, firing, plan, trigger.priority if trigger else DEFAULT_PRIORITY, depth)
    work.children.clear()  # its callbacks are not among them
    work.canvases.append(firing)
    return None


def _after_death(work: Settlement, firing: FiringRow, why: str, is_acknowledged: bool) -> Ending | None:
    tx = work.tx
    if not firing.recover:
        return Ending(Outcome.LOST, why)
    if firing.recoveries >= MAX_RECOVERIES:
        return Ending(Outcome.LOST, f"{why} It had been recovered {MAX_RECOVERIES} times already.")
    if firing.trigger_id is None and firing.next_message is None:
        if is_acknowledged:
            return Ending(Outcome.LOST, why)
        outbox.remove(work, firing)  # only the broker can send this plain run again
        return None
    firing.attempt, firing.recoveries, firing.reason = firing.attempt + 1, firing.recoveries + 1, as_reason(why)
    outbox.queue(work, firing, tx.now)
    tx.emit(EventKind.RECOVERED, firing)
    return None


def unsendable(tx: Tx, id: str, sends: int, ending: Ending) -> None:
    """End a firing whose message was not sent, for a reason that waiting will not mend."""
    firing, trigger = lookup.firing_and_trigger(tx, id)
    if firing and firing.queued and firing.sends == sends:
        with Settlement(tx) as settlement:
            endings.end_firing(settlement, firing, trigger, ending)
