"""Why a trigger, job or firing is where it is, and what would move it."""

import json
from dataclasses import dataclass, field

from beatstore.db.transaction import Tx
from beatstore.engine import dependencies, exclusives, history, ownership, results, timing, trigger_state
from beatstore.model import SECOND, Outcome, State, micros
from beatstore.model.choices import FAILURES
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.key_rows import LimitRow
from beatstore.model.rows import BatchRow, FiringRow, RecordRow, TriggerRow
from beatstore.model.states import BlockedBy, FiringState, MisfireReason, NodeKind, ParentKind, Paused, Stage
from beatstore.queries import limits, listings, related, stats
from celery_chains.broker import routing
from celery_chains.operations import words
from celery_chains.operations.operator import Operator

#: A healthy scheduler has fired a trigger, or sent a firing, long before it is this late.
OVERDUE = 5 * SECOND
START_BEAT = "Start a scheduler: celery -A YOUR_APP beat -S celery_chains.Scheduler"
UNHEARD_OF = "Unless they are waiting in a long queue, the broker has lost them: cancel the firing, and retry it."
_MOST_ANCESTORS = 50


@dataclass
class Why:
    """An explanation, in sentences. `fixes` is empty unless something is up to an operator."""

    facts: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)


def explain(operator: Operator, tx: Tx, row: TriggerRow | FiringRow | RecordRow) -> Why:
    explainer = _Explainer(operator, tx)
    if not isinstance(row, RecordRow) and (pause := stats.pause_of_all(tx)):
        explainer.say(f"Everything has been paused since {explainer.at(pause[0])}. {pause[1]}".strip(), "Resume all.")
    if isinstance(row, TriggerRow):
        explainer.trigger(row)
    elif isinstance(row, FiringRow):
        explainer.firing(row, "It")
    else:
        explainer.record(row, "It")
    return explainer.why


class _Explainer:
    def __init__(self, operator: Operator, tx: Tx) -> None:
        self.operator, self.tx, self.why = operator, tx, Why()

    def say(self, fact: str, fix: str | None = None) -> None:
        if fact not in self.why.facts:
            self.why.facts.append(fact)
        if fix and fix not in self.why.fixes:
            self.why.fixes.append(fix)

    def at(self, moment: int) -> str:
        return f"{self.operator.clock(moment)} ({words.relative((moment - self.tx.now) / SECOND)})"

    def trigger(self, row: TriggerRow) -> None:
        if row.stage == Stage.AWAITING:
            self.awaiting(row)
            if row.lacks_event:
                self.say(f"After that it waits for the event {row.wait_for}.")
            return
        self.standing(row, "It", "it")
        if row.recurring:
            self.lately(row)

    def standing(self, row: TriggerRow, subject: str, it: str) -> None:
        """Explain a trigger's state. `subject` and `it` name it at the start of a sentence and inside one."""
        firings = related.unfinished(self.tx, row.id, 3)
        if row.state == State.ERROR:
            fix = f"Mend the cause, then reset {it}; or remove {it}."
            self.say(f"{subject} is parked in error. {self.operator.error(row.reason, row.task) or ''}".strip(), fix)
        elif row.state == State.HELD:
            self.say(f"{subject} is held, and does nothing until it is started.", f"Start {it}.")
        elif row.lacks_event and row.state == State.AWAITING:
            self.say(
                f"{subject} is awaiting the event {row.wait_for}.", f"Emit the event {row.wait_for}, or cancel {it}."
            )
        elif row.state == State.PAUSED:
            since = f" since {self.at(row.paused_at)}" if row.paused_at else ""
            if row.paused == Paused.BY_FAILURES:
                self.say(f"{subject} has been paused{since}. {row.pause_reason}", f"Mend the cause, then resume {it}.")
            elif row.paused == Paused.BY_GROUP:
                fix = f"Resume the group {row.grp}, or resume {it} alone."
                self.say(f"{subject} is paused with its group, {row.grp},{since}.", fix)
            else:
                self.say(f"{subject} has been paused{since}. {row.pause_reason or ''}".strip(), f"Resume {it}.")
        elif row.state == State.BLOCKED and row.stage != Stage.COMPLETE:
            self.blocked(row, subject)
        elif row.stage == Stage.COMPLETE:
            if row.recurring or not firings:
                self.say(f"{subject} has no slot left, and goes once its last firing has ended.")
        else:
            self.normal(row, subject)
        if (end := trigger_state.gives_up_at(row)) is not None:
            self.say(f"If it is still waiting at {self.at(end)}, it is cancelled.")
        for firing in firings:
            self.firing(firing, f"The firing {firing.id}" if row.recurring else subject)
        if extra := len(timing.extra_slots(row)):
            self.say(f"Backfill or fire now has left {words.counted(extra, 'extra slot')} to run.")
        if row.reason and row.state != State.ERROR:
            self.say(
                f"It carries on, but is in trouble: {self.operator.error(row.reason, row.task)}", "Mend the cause."
            )

    def normal(self, row: TriggerRow, subject: str) -> None:
        overdue = row.due_at is not None and row.due_at < self.tx.now - OVERDUE
        if row.due_at is None:
            self.say(f"{subject} fires when its beat_schedule entry says so, which only beat can tell.")
        elif overdue:
            self.say(f"{subject} is overdue: it should have fired at {self.at(row.due_at)}.")
        else:
            verb = "fires next" if row.due_at > self.tx.now else "fell due"
            self.say(f"{subject} {verb} at {self.at(row.due_at)}.")
        if self.has_scheduler(row) and overdue and not stats.pause_of_all(self.tx):
            fact = "A scheduler is alive, so it is behind or cannot send, or an open transaction holds this trigger."
            self.say(fact, "Read beat's log, and run doctor.")
        if row.canvas:
            return
        if row.tracked and (workers := stats.live_nodes(self.tx, NodeKind.WORKER)):
            self.served(workers, routing.queue_of(self.operator.app, row.task, row.message), row.task)
        elif row.tracked and self.operator.reports:
            self.served([], None, row.task)

    def has_scheduler(self, row: TriggerRow | FiringRow) -> bool:
        app, live = ownership.owner(self.tx, row), stats.live_nodes(self.tx, NodeKind.SCHEDULER)
        if not live:
            self.say("No scheduler is running, so nothing that falls due is fired.", START_BEAT)
        elif app is not None and app not in {node.app for node in live}:
            self.say(f"It belongs to the app {app}, and no scheduler of that app is running.", START_BEAT)
        else:
            return True
        return False

    def served(self, workers: list[NodeRow], queue: str | None, task: str) -> bool:
        serving = [node for node in workers if queue is None or queue in json.loads(node.queues)]
        if not serving:
            start = "Start a worker: celery -A YOUR_APP worker" + (f" -Q {queue}" if queue else "")
            self.say(f"No live worker serves the queue {queue}." if queue else "No worker is running.", start)
        elif not any(task in json.loads(node.tasks) for node in serving):
            fix = "Deploy the task to the workers, or correct its name."
            self.say(f"No live worker that serves its queue knows the task {task}.", fix)
        else:
            return True
        return False

    def blocked(self, row: TriggerRow, subject: str) -> None:
        name = self.tx.get(LimitRow, row.turn_for or exclusives.id_of(row.exclusive_name or ""))
        if row.blocked == BlockedBy.TURN and (owner := self.tx.get(TriggerRow, str(row.turn_with))):
            self.say(f"{subject} is a retry, and waits its turn under the policy {owner.overlap} of {owner.key}.")
        elif row.blocked == BlockedBy.OWN_FIRING or name is None or name.trigger_id == row.id:
            scope = row.overlap_scope or "firing"
            self.say(
                f"{subject} is blocked: its overlap policy is {row.overlap}, and an earlier {scope} is unfinished.",
                f"Wait for that {scope}, cancel it, or change the overlap policy.",
            )
        elif holder := self.tx.get(FiringRow, name.firing_id or ""):
            self.say(
                f"{subject} is blocked: {words.label(holder)} holds the exclusive name {name.name}.",
                f"Wait for the firing {holder.id}, or cancel it.",
            )
            self.firing(holder, f"The firing {holder.id}")
        else:
            self.say(f"{subject} is blocked, in line for the exclusive name {name.name}.")

    def awaiting(self, row: TriggerRow) -> None:
        """Say what it awaits, and explain the first ancestor that is not awaiting in its turn."""
        parent = self.parent_of(row)
        name = words.label(parent) if parent else row.parent_name or row.parent_id
        if row.parent_kind == ParentKind.JOIN:
            self.say(f"It is awaiting {row.unmet} of its {len(dependencies.named_by(row))} parents, among them {name}.")
        elif row.parent_kind == ParentKind.TURN:
            self.say(f"It is debounced, and is awaiting the end of the job before it, {name}.")
        elif row.parent_kind == ParentKind.START:
            self.say(f"It is a step of the canvas {row.parent_id}, and is awaiting its start.")
        else:
            self.say(f"It is awaiting its parent {name}, and runs {words.condition(row.released_on)}.")
        steps = 0
        while isinstance(parent, TriggerRow) and parent.stage == Stage.AWAITING and steps < _MOST_ANCESTORS:
            parent, steps = self.parent_of(parent), steps + 1
        if parent is None:
            self.say("What it waits for is gone. The next upkeep of any node will release or park it.")
            return
        name = words.label(parent)
        if steps:
            self.say(f"That is awaiting too, {words.counted(steps, 'step')} below {name}.")
        if isinstance(parent, BatchRow):
            self.say(f"{parent.pending:,} of the {parent.total:,} members of {name} have not ended.")
        elif isinstance(parent, FiringRow):
            self.firing(parent, name)
        elif parent.state != State.AWAITING:
            self.standing(parent, name, name)

    def parent_of(self, row: TriggerRow) -> TriggerRow | BatchRow | FiringRow | None:
        tx, id = self.tx, str(row.parent_id)
        if row.parent_kind == ParentKind.JOIN:
            id = next((each.parent_id for each in results.parents_of(tx, row.id) if each.outcome is None), "")
        if trigger := tx.get(TriggerRow, id):
            return listings.show_blocked(tx, [trigger])[0]
        return tx.get(FiringRow, id) or tx.get(BatchRow, id) or next(iter(related.unfinished(tx, id, 1)), None)

    def firing(self, row: FiringRow, subject: str) -> None:
        why = self.operator.error(row.reason, row.task) or ""
        if row.state == FiringState.RUNNING:
            node = self.tx.get(NodeRow, row.node or "")
            since = self.at(row.claimed_at or row.started_at or self.tx.now)
            self.say(f"{subject} has been running on {node.name if node else 'a worker'} since {since}.")
            if node is None or not stats.is_live(node, self.tx.now):
                fix = None if stats.live_counts(self.tx) else "No node is alive to do that: start a worker or beat."
                self.say("That worker has gone silent. Another node will recover the firing or end it as lost.", fix)
            if row.cancel:
                self.say("It has been asked to stop.", "If it ignores that, cancel it with terminate.")
        elif row.state == FiringState.SENT:
            queue = f"the queue {row.queue}" if row.queue else "the broker"
            self.say(f"{subject} was sent to {queue} at {self.at(row.sent_at or 0)}, and has not started.")
            if worker := stats.may_have_taken(self.tx, row):
                self.say(f"The worker {worker} does not report, and may have run it. If so, it will end as lost.")
            elif self.served(stats.live_nodes(self.tx, NodeKind.WORKER), row.queue or None, row.task):
                self.say("A worker serves that queue, so it is waiting behind other tasks, or will be sent again.")
        elif row.state == FiringState.BLOCKED:
            self.limited(row, subject)
        elif row.state == FiringState.WAITING:
            self.canvas(row, subject)
        elif row.state == FiringState.DELEGATED:
            self.say(
                f"{subject} is carried on by Celery tasks, its replacement or next attempt, and ends when they do."
            )
            if row.id in stats.silent_delegations(self.tx, micros(self.operator.runtime.settings.resend_after), 100):
                self.say(f"No worker has had one of them since {self.at(row.claimed_at or 0)}.", UNHEARD_OF)
        elif row.refusals and (row.send_at or 0) > self.tx.now:
            self.say(
                f"{subject} was turned away by a worker, and is sent again at {self.at(row.send_at or 0)}. {why}",
                "Mend the cause, and restart the workers.",
            )
        elif row.attempt > 1 and (row.send_at or 0) > self.tx.now:
            self.say(f"{subject} waits for attempt {row.attempt}, due at {self.at(row.send_at or 0)}. {why}".strip())
        elif why and row.tracked and (row.send_at or 0) > self.tx.now:
            self.say(f"{subject} is sent again at {self.at(row.send_at or 0)}. {why}")
        else:
            self.say(f"{subject} is in the store, and the broker does not have it yet.")
            if (
                self.has_scheduler(row)
                and (row.send_at or 0) < self.tx.now - OVERDUE
                and not stats.pause_of_all(self.tx)
            ):
                self.say("A scheduler is alive, so the broker may be down.", "Run doctor, which checks the broker.")

    def limited(self, row: FiringRow, subject: str) -> None:
        if (key := limits.waited_for(self.tx, row)) is None:
            self.say(f"{subject} is blocked, in line for a limit.")
            return
        name = key.name if self.operator.reveals else "(hidden, since it may hold arguments)"
        self.say(
            f"{subject} is blocked by the limit {name}: {words.limit(key.concurrent, json.loads(key.rate or 'null'))}."
        )
        if holders := limits.holders(self.tx, key, 5):
            held_by = ", ".join(f"{holder.task}[{holder.id}]" for holder in holders)
            more = f" and {key.taken - len(holders):,} more" if key.taken > len(holders) else ""
            self.say(f"That is held by {held_by}{more}.")
        if key.concurrent and key.taken >= key.concurrent and holders and not any(each.node for each in holders):
            self.firing(holders[0], f"The firing {holders[0].id}")

    def canvas(self, row: FiringRow, subject: str) -> None:
        """Say how far a canvas has come, and explain a task inside it that is under way."""
        if batch := self.tx.get(BatchRow, row.id):
            self.say(f"{subject} is a {row.canvas}, and {batch.pending:,} of its {batch.total:,} steps have not ended.")
        id, step = row.id, None
        for _ in range(_MOST_ANCESTORS):
            step = related.member_under_way(self.tx, id)
            if not isinstance(step, FiringRow) or step.state != FiringState.WAITING:
                break
            id = step.id
        if isinstance(step, TriggerRow):
            self.standing(step, f"Its step {step.task}[{step.id}]", "that step")
        elif step and not step.canvas:
            self.firing(step, f"Its step {step.task}[{step.id}]")

    def record(self, row: RecordRow, subject: str) -> None:
        reason = (
            row.reason
            if row.outcome == Outcome.DISCARDED
            else self.operator.error(row.reason, self.operator.task_behind(row))
        )
        fix = None
        if row.retried_as:
            reason = f"{reason or ''} It has been retried" + (
                "." if row.retried_as == row.id else f" as {row.retried_as}."
            )
        elif row.outcome == Outcome.DISCARDED and (
            cause := history.latest(self.tx, row.cause_id or row.parent_id or "")
        ):
            fix = (
                None
                if cause.outcome == Outcome.SUCCEEDED
                else f"Retry the step above it that did not succeed, {cause.id}."
            )
        elif row.canvas and (step := self.tx.get(TriggerRow, row.cause_id or "")) and step.stage == Stage.ERROR:
            fix = f"Mend the cause, then reset its step {step.id}."
        elif row.outcome in FAILURES:
            fix = f"Mend the cause, then retry {row.id}."
        self.say(f"{subject} ended as {row.outcome} at {self.at(row.finished_at)}. {reason or ''}".strip(), fix)

    def lately(self, row: TriggerRow) -> None:
        last = listings.last_record(self.tx, row.key)
        if last and last.outcome not in (Outcome.SUCCEEDED, Outcome.SENT):
            self.record(last, "Its last firing")
        elif last and (step := history.decisive(self.tx, "run_id", last.run)) and step.outcome in FAILURES:
            reason = self.operator.error(step.reason, step.task) or ""
            self.say(
                f"After its last firing, the step {words.label(step)} ended as {step.outcome}. {reason}".strip(),
                f"Look at the graph of that step, {step.id}, and retry it once the cause is mended.",
            )
        for each in listings.misfires(self.tx, 1, trigger=row.key):
            if last is None or each.recorded_at >= (last.scheduled_at or 0):
                cause = (
                    f"{each.held_by or 'an earlier firing'} was unfinished"
                    if each.reason == MisfireReason.OVERLAP
                    else "it was not fired in time"
                )
                verb = "skipped" if each.reason == MisfireReason.OVERLAP else "missed"
                self.say(f"It {verb} {words.counted(each.slots, 'slot')} from {self.at(each.scheduled_at)}: {cause}.")
