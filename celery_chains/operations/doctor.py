"""Health checks. They change nothing, and need no scheduler or worker to be alive."""

import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from beatstore.db import versions
from beatstore.db.transaction import Tx
from beatstore.engine import ownership
from beatstore.model import SECOND, State, micros
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.errors import ChainsError, SchemaMismatch
from beatstore.model.rows import TriggerRow
from beatstore.model.states import NodeKind
from beatstore.model.text import error_text, masked
from beatstore.queries import listings, stats
from celery_chains.broker import backend_calls, replies, routing
from celery_chains.broker.publisher import Publisher
from celery_chains.client.plugins import FOLLOW_ROWS, has_rows, unfollowed_rows
from celery_chains.compat import transports
from celery_chains.operations import words
from celery_chains.operations.explaining import OVERDUE, START_BEAT, UNHEARD_OF
from celery_chains.operations.operator import Operator

OK, WARNING, PROBLEM, SKIPPED = "ok", "warning", "problem", "skipped"
CHECKS = (
    *("store", "schema", "broker", "schedulers", "overdue", "queues"),
    *("tasks", "links", "parked", "runs", "results", "nodes"),
)

_SAMPLE = 500
_TIMEOUT = 3


@dataclass(frozen=True)
class Finding:
    check: str
    status: str
    message: str
    fix: str | None = None


class _Worker(NamedTuple):
    queues: Collection[str]
    tasks: Collection[str]


_Verdict = tuple[str, str] | tuple[str, str, str]


def examine(operator: Operator, only: Collection[str] = CHECKS) -> Iterator[Finding]:
    """Run the checks. An unusable store is always reported, since every check but the broker's needs it."""
    usable, answering, not_reporting = True, list[_Worker](), dict[str, str]()
    for check in CHECKS:
        basic = check in ("store", "schema") and set(only) != {"broker"}
        if check not in only and not basic:
            continue
        if check == "broker":
            verdict = _broker(operator)
            if verdict[0] == OK and not operator.reports and not {"queues", "tasks"}.isdisjoint(only):
                answering = _ask_workers(operator)
            elif verdict[0] == OK and "queues" in only:
                not_reporting = _ask_who_does_not_report(operator)
        elif not usable:
            verdict = (SKIPPED, "It needs the store.")
        else:
            verdict = _verdict(operator, check, answering, not_reporting)
            usable = not (basic and verdict[0] == PROBLEM)
        if check in only or verdict[0] == PROBLEM:
            yield Finding(check, verdict[0], *map(masked, verdict[1:]))


def _verdict(operator: Operator, check: str, answering: list[_Worker], not_reporting: dict[str, str]) -> _Verdict:
    try:
        if check in ("store", "schema"):
            return _store(operator) if check == "store" else _schema(operator)
        verdict: _Verdict = operator.read(
            lambda tx: getattr(_Examination(operator, tx, answering, not_reporting), check)()
        )
        return verdict
    except ChainsError as error:
        return PROBLEM, str(operator.error(str(error)))


def _store(operator: Operator) -> _Verdict:
    database = operator.database
    where = database.label if operator.reveals else "The store"
    if database.file and not os.path.exists(database.file):
        return PROBLEM, f"{where} does not exist.", "Check chains_store_url and the working directory, or run migrate."
    if database.is_read_only():
        return PROBLEM, f"{where} is read-only, so nothing can fire or finish.", "Point it at the primary server."
    return OK, f"{where} answers."


def _schema(operator: Operator) -> _Verdict:
    if (version := operator.database.found_version()) is None:
        fix = "Check chains_store_url and chains_table_prefix. If they are right, start beat or run migrate."
        return PROBLEM, "The store has no tables, so no node has ever used it.", fix
    try:
        with operator.database.connect(atomic=False) as tx:
            versions.check(tx, version, operator.database.label)
    except SchemaMismatch as error:
        return PROBLEM, str(error)
    return OK, f"Version {version}."


def _broker(operator: Operator) -> _Verdict:
    where, fix = "The broker", "Check broker_url, and that the broker is running. Firings wait in the store meanwhile."
    try:
        with operator.app.connection_for_write(connect_timeout=_TIMEOUT) as connection:
            where = connection.as_uri()
            # Redis goes by these in place of connect_timeout, and would wait for good on a frozen server.
            limits = transports.fail_fast_options(connection.transport.driver_type, _TIMEOUT)
            connection.transport_options = {**connection.transport_options, **limits}
            connection.ensure_connection(max_retries=0)
    except Exception as error:  # each transport has errors of its own
        return PROBLEM, f"{where} cannot be reached: {error_text(error)}", fix
    return OK, f"{where} answers."


def _backend_trouble(operator: Operator) -> _Verdict | None:
    fix = "See that it runs and can be reached. Plain tasks wait for it, and may fill the workers."
    try:
        backend_calls.call_aside(operator.app, partial(backend_calls.ask, operator.app), _TIMEOUT)
    except backend_calls.Silent as error:
        return PROBLEM, str(error), fix
    except Exception as error:  # each backend has errors of its own
        cause = f": {error_text(error)}" if operator.reveals else "."
        return PROBLEM, f"The result backend cannot be reached{cause}", fix
    return None


def _ask_workers(operator: Operator) -> list[_Worker]:
    """Find workers by Celery's remote control, which is the only way to those that do not report to the store."""
    try:
        queues = operator.app.control.inspect(timeout=1).active_queues() or {}
        tasks = queues and operator.app.control.inspect(timeout=1, limit=len(queues)).registered()
    except Exception:  # not every transport has remote control
        return []
    return [
        _Worker([queue["name"] for queue in queues[name]], [task.partition(" [")[0] for task in tasks[name]])
        for name in queues.keys() & (tasks or {}).keys()
    ]


def _ask_who_does_not_report(operator: Operator) -> dict[str, str]:
    try:
        return Publisher(operator.runtime).workers_not_reporting() or {}
    except Exception:  # each transport has errors of its own
        return {}


class _Examination:
    def __init__(self, operator: Operator, tx: Tx, answering: list[_Worker], not_reporting: dict[str, str]) -> None:
        self.operator, self.tx, self.answering, self.not_reporting = operator, tx, answering, not_reporting

    @cached_property
    def workers(self) -> list[_Worker]:
        live = stats.live_nodes(self.tx, NodeKind.WORKER)
        return [_Worker(json.loads(node.queues), json.loads(node.tasks)) for node in live] + self.answering

    @cached_property
    def sample(self) -> list[TriggerRow]:
        """A trigger of every task, and those that fire soonest. Untracked ones count only if workers answered."""
        rows = (*stats.one_per_task(self.tx, _SAMPLE), *stats.soonest(self.tx, _SAMPLE))
        return [step for row in rows if row.tracked or self.answering for step in routing.tasks_of(row)]

    def schedulers(self) -> _Verdict:
        live: list[NodeRow] = stats.live_nodes(self.tx, NodeKind.SCHEDULER)
        if not live:
            fix = FOLLOW_ROWS if has_rows() else START_BEAT
            return PROBLEM, "No scheduler is running, so nothing that falls due is fired.", fix
        owners = {app for row in stats.soonest(self.tx, _SAMPLE) if (app := ownership.owner(self.tx, row))}
        if absent := sorted(owners - {node.app for node in live}):
            return PROBLEM, f"No scheduler is running for the app {words.some(absent)}, which has triggers.", START_BEAT
        if missed := unfollowed_rows(self.operator.runtime):
            return PROBLEM, *missed
        return OK, f"{len(live)} live: {words.some(node.name for node in live)}."

    def overdue(self) -> _Verdict:
        if pause := stats.pause_of_all(self.tx):
            since = self.operator.clock(pause[0])
            return WARNING, f"Everything has been paused since {since}. {pause[1]}".strip(), "Resume all."
        triggers, firings = stats.overdue(self.tx, _SAMPLE), stats.unsent(self.tx, _SAMPLE)
        said = []
        if triggers.age > OVERDUE:
            oldest = "".join(f", is {row.key}" for row in stats.soonest(self.tx, 1))
            late = words.span(triggers.age / SECOND)
            said.append(f"{_amount(triggers.size, 'trigger')} overdue. The oldest, {late} late{oldest}.")
        if firings.age > OVERDUE:
            late = words.span(firings.age / SECOND)
            said.append(f"{_amount(firings.size, 'firing')} not sent to the broker, the oldest for {late}.")
        if not said:
            return OK, "Nothing is overdue."
        grave = max(triggers.age, firings.age) > micros(self.operator.runtime.settings.misfire_threshold)
        fix = "See that beat runs and can reach the broker, and that no open transaction holds the trigger."
        return PROBLEM if grave else WARNING, " ".join(said), fix

    def _unseen_workers(self) -> _Verdict | None:
        if self.workers or self.sample or self.operator.reports:
            return None
        return SKIPPED, "This app's workers do not report to the store, and none was found through the broker."

    def queues(self) -> _Verdict:
        if unseen := self._unseen_workers():
            return unseen
        calls = {(row.task, row.message) for row in self.sample}
        calls |= {(link.child, link.message) for link in stats.links(self.tx)}
        needed = {routing.queue_of(self.operator.app, *call) for call in calls}
        needed |= {queue for queue, _ in stats.waiting_messages(self.tx, 10 * _SAMPLE)}
        served = {queue for worker in self.workers for queue in worker.queues}
        used = needed | served | stats.queues_used(self.tx)
        if risky := [f"{worker} (on {queue})" for queue, worker in self.not_reporting.items() if queue in used]:
            fix = "Restart it with this release and Chains(app), or take it off that queue."
            return (
                PROBLEM,
                f"A worker does not report, so the firings that it takes are lost: {words.some(risky)}.",
                fix,
            )
        if idle := sorted(queue for queue in needed - served if queue):
            fix = f"Start a worker: celery -A YOUR_APP worker -Q {','.join(idle[:5])}"
            return PROBLEM, f"No live worker serves the queue {words.some(idle)}.", fix
        if not self.workers:
            return PROBLEM if needed else WARNING, "No worker is running.", "Start one: celery -A YOUR_APP worker"
        return OK, f"{words.counted(len(self.workers), 'live worker')}, serving {words.some(sorted(served))}."

    def tasks(self) -> _Verdict:
        if unseen := self._unseen_workers():
            return unseen
        needed = {row.task for row in self.sample} | {link.child for link in stats.links(self.tx)}
        needed |= {task for _, task in stats.waiting_messages(self.tx, 10 * _SAMPLE)}
        known = {task for worker in self.workers for task in worker.tasks} or self.operator.app.tasks.keys()
        who = "No live worker knows" if self.workers else "This app does not define"
        if unknown := sorted(task for task in needed - known if not task.startswith("celery.")):
            fix = "Deploy the task to the workers, or correct or remove what names it."
            return PROBLEM, f"{who} the task {words.some(unknown)}.", fix
        return OK, f"{words.counted(len(needed), 'task')} in use, and none is unknown."

    def links(self) -> _Verdict:
        links = stats.links(self.tx)
        defined = {task for node in stats.nodes(self.tx) for task in json.loads(node.tasks)}
        defined |= self.operator.app.tasks.keys()
        if loose := [f"{link.parent} (for {link.child})" for link in links if link.parent not in defined]:
            fix = "Correct the name in @continues_after, or start a worker that has the task."
            return PROBLEM, f"No node defines the parent task {words.some(loose)}.", fix
        return OK, f"{words.counted(len(links), 'link')}, and no parent is unknown."

    def parked(self) -> _Verdict:
        if rows := listings.triggers(self.tx, _SAMPLE, state=State.ERROR):
            message = f"{_amount(len(rows), 'trigger')} parked in error: {words.some(row.key for row in rows)}."
            return PROBLEM, message, "See why each is parked, then reset or remove it."
        return OK, "No trigger is parked in error."

    def results(self) -> _Verdict:
        runtime = self.operator.runtime
        if not replies.backend_kind(runtime.app):
            return SKIPPED, "This app has no result backend."
        if replies.backend_kind(runtime.app) != "rpc" and (trouble := _backend_trouble(self.operator)):
            return trouble
        untold = stats.untold(self.tx, runtime.name, _SAMPLE)
        if untold.age > micros(runtime.settings.resend_after):
            late = words.span(untold.age / SECOND)
            message = f"{_amount(untold.size, 'state')} waiting for the result backend, the oldest for {late}."
            return PROBLEM, message, "See that a worker runs and can reach the result backend. Its log has the error."
        return OK, "Nothing is overdue for the result backend."

    def nodes(self) -> _Verdict:
        said = []
        if idle := [node.name for node in stats.live_nodes(self.tx, NodeKind.WORKER) if not json.loads(node.queues)]:
            fix = "Its main loop may hang, which its log would say. Restart it if so."
            said.append((f"A live worker serves no queue: {words.some(idle)}.", fix))
        if dead := stats.dead_nodes(self.tx):
            names = words.some(dict.fromkeys(node.name for node in dead))
            fix = "Find out why each died. The list of nodes says which attempts each had."
            said.append((f"{_amount(len(dead), 'node')} declared dead in the last day: {names}.", fix))
        if said:
            return WARNING, " ".join(message for message, _ in said), " ".join(fix for _, fix in said)
        return OK, "None has been declared dead in the last day."

    def runs(self) -> _Verdict:
        if rows := stats.paused_by_failures(self.tx, _SAMPLE):
            message = (
                f"{_amount(len(rows), 'trigger')} paused after failed runs: {words.some(row.key for row in rows)}."
            )
            return PROBLEM, message, "See what failed in its runs, mend that, and resume each."
        if ids := stats.silent_delegations(self.tx, micros(self.operator.runtime.settings.resend_after), _SAMPLE):
            return (
                PROBLEM,
                f"No worker has had the tasks that carry on the firing {words.some(ids)} for a while.",
                UNHEARD_OF,
            )
        return OK, "No trigger has paused itself, and no replacement has gone missing."


def _amount(number: int, noun: str) -> str:
    return f"{'At least ' if number == _SAMPLE else ''}{words.counted(number, noun)} {'is' if number == 1 else 'are'}"
