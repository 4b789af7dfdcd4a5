"""The store and the model side by side: the steps of triggers, firings and nodes, and the check that both agree."""

import functools
import itertools
import json
from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from beatstore.commands import pausing, starting, stopping, triggers
from beatstore.db import sql
from beatstore.engine import childless, claims, completions, lookup, outbox, polling
from beatstore.engine.completions import ReportKind
from beatstore.engine.history import Ending
from beatstore.maintenance import nodes, recovery, resending
from beatstore.model import DEFAULT_GROUP, SECOND, Key, On, Outcome, Overlap
from beatstore.model.cluster_rows import NodeRow
from beatstore.model.events import EventKind
from beatstore.model.rows import BatchRow, TriggerRow
from beatstore.model.states import ParentKind
from beatstore.schedules import Every
from tests.faults.broker import Broker, Message
from tests.faults.link_model import CONDITIONS, child_name
from tests.faults.model import Model, Trigger
from tests.faults.resend_model import GRACE, LANES, RESEND_AFTER

EPOCH = 1_900_000_000
LOST_AFTER = 45
WORKERS = ("worker1", "worker2")
TABLES = sorted(set(sql.TABLES) - {"meta", "version"})

picks = st.integers(0, 30)  # which of the candidates, counted from the newest
workers = st.sampled_from(WORKERS)
outcomes = st.sampled_from(["retry", "died", "succeeded", "failed", "cancelled", "vetoed"])
conditions = st.sampled_from(list(CONDITIONS))


def pick(candidates, number):
    candidates = list(candidates)
    return candidates[-1 - number % len(candidates)]


def when(condition):
    """Unlike a precondition, it keeps what Hypothesis draws from depending on how the database breaks a tie."""

    def decorate(step):
        @functools.wraps(step)
        def guarded(self, *args, **kwargs):
            if condition(self):
                step(self, *args, **kwargs)

        return guarded

    return decorate


def seconds_of(instant):
    return None if instant is None else instant // SECOND - EPOCH


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, database, reached):
        super().__init__()
        self.database, self.reached, self.model = database, reached, Model()
        database.config.clock = lambda: (EPOCH + self.model.now) * SECOND
        self.names = (f"t{n:04}" for n in itertools.count())
        self.ids = {}  # of firings, by the model's key
        self.tasks = itertools.cycle("aeabdac")
        self.aliases = {}  # by id: the model's names for the children and discards of links
        self.messages, self.claims, self.claimed = [], [], {}
        self.broker, self.unmarked, self.marks_stall = Broker(self.see_strangers), [], False
        self.nodes = {name: NodeRow(name, "worker", name, "app", LOST_AFTER * SECOND) for name in WORKERS}
        for node in self.nodes.values():
            node.queues = '["main"]'
        self.run(lambda tx: [tx.execute(f"DELETE FROM {{{table}}}") for table in TABLES])
        self.run(lambda tx: [nodes.register(tx, node) for node in self.nodes.values()])

    def run(self, work):
        return self.commit(work)[0]

    def commit(self, work):
        def with_outbox(tx):
            tx.can_send = lambda firing: True
            return work(tx)

        result, tx = self.database.run(with_outbox)
        self.name_children(tx.events)
        for firing in tx.outgoing:
            key = self.key(firing.trigger_id, firing.scheduled_at)
            assert self.ids.setdefault(key, firing.id) == firing.id, "a slot has fired twice"
            copy = 1 + sum(message.key == key for message in self.messages)
            receipt = outbox.Receipt(firing, *LANES[firing.task], None)
            for place in (self.messages, self.broker.queued, self.unmarked):
                place.append(Message(key, firing.attempt, copy, self.model.now, receipt))
        return result, tx.events

    def name_children(self, events):
        """The store draws the ids of links' children and discards. Their events follow that of their ending."""
        ended = None
        for event in events:
            row = event.row
            if event.kind == EventKind.FINISHED and row.name:
                ended = self.key(row.name, row.scheduled_at)
            elif event.kind == EventKind.FINISHED:
                self.aliases[row.id] = child_name(ended, row.task)
                self.reached["link discard"] += 1
            elif event.kind == EventKind.RELEASED and not row.name.startswith("t"):
                name, parent = child_name(ended, row.task), json.loads(row.inherited)
                self.aliases[row.id], self.model.stored_parents[name] = name, (parent["task"], parent["outcome"])
                self.reached[f"child after {parent['outcome']}"] += 1

    def key(self, trigger_id, scheduled_at):
        slot = seconds_of(scheduled_at) if trigger_id.endswith("recurring") else None
        return self.aliases.get(trigger_id, trigger_id), slot

    def stored_name(self, name):
        return next((id for id, alias in self.aliases.items() if alias == name), name)

    def job(self, delay=0, **fields):
        name, task = next(self.names), next(self.tasks)
        trigger = Trigger(name, self.model.now + delay, task=task, **fields)
        row = TriggerRow(name, name, task, is_job=True, delay=delay * SECOND, batch_id=trigger.batch)
        row.recover, row.exclusive_name = trigger.recover, "shared" if trigger.exclusive else None
        return trigger, row

    def store(self, trigger, row):
        self.run(lambda tx: triggers.store(tx, [row]))
        self.model.add(trigger)

    @rule(delay=st.sampled_from([0, 0, 20]), recover=st.booleans(), exclusive=st.booleans())
    def add_job(self, delay, recover, exclusive):
        self.store(*self.job(delay, recover=recover, exclusive=exclusive))

    @rule(interval=st.sampled_from([10, 35]), overlap=st.sampled_from(Overlap), recover=st.booleans())
    def add_recurring(self, interval, overlap, recover):
        name, task = f"{next(self.names)}-recurring", next(self.tasks)
        row = TriggerRow(name, name, task, schedule=Every(interval).to_json(), overlap=overlap.value, recover=recover)
        self.store(Trigger(name, self.model.now + interval, interval, overlap.value, recover, task=task), row)

    @rule(size=st.integers(0, 3), on=conditions)
    def add_batch(self, size, on):
        name = next(self.names)
        members = [self.job(batch=name) for _ in range(size)]
        for index, (_, row) in enumerate(members):
            row.batch_index = index
        self.run(lambda tx: triggers.store_batch(tx, BatchRow(name, None, size, 0), [row for _, row in members]))
        self.model.add_batch(name, [trigger for trigger, _ in members])
        self.continue_after(name, on)

    @rule(which=picks, on=conditions, recover=st.booleans(), exclusive=st.booleans())
    @when(lambda self: self.model.triggers or self.model.finished)
    def add_continuation(self, which, on, recover, exclusive):
        model = self.model
        running_jobs = [name for name, slot in model.firings if slot is None]
        parent = pick(sorted({*model.triggers, *model.finished, *model.batches, *running_jobs}), which)
        self.continue_after(parent, on, recover=recover, exclusive=exclusive)

    def continue_after(self, parent, on, **fields):
        trigger, row = self.job(parent=parent, on=on, **fields)
        row.released_on = On(on).value
        if parent.endswith("recurring"):
            row.parent_kind, row.parent_grp, row.parent_name = ParentKind.KEY, DEFAULT_GROUP, parent
        else:
            row.parent_kind, row.parent_id = (
                ParentKind.BATCH if parent in self.model.batches else ParentKind.JOB,
                self.stored_name(parent),
            )
        self.store(trigger, row)

    @rule(seconds=st.sampled_from([0, 1, 10, 25, 60, 100]), then_fire=st.booleans())
    def pass_time(self, seconds, then_fire):
        """Every node is silent meanwhile, as in an outage of the store, which must kill none."""
        if not self.marks_stall:
            self.mark(self.unmarked)
        self.model.now += seconds
        self.heartbeat(WORKERS[0])
        assert self.run(lambda tx: recovery.dead_nodes(tx, LOST_AFTER * SECOND)) == []
        self.heartbeat(WORKERS[1])
        if then_fire:
            self.fire()

    def heartbeat(self, worker):
        """It says what the worker holds, and the newest message that it has had from each lane."""
        held, received = {message.key for message in self.broker.held[worker]}, self.broker.received.pop(worker, [])
        newest = {message.lane: message.sent for message in sorted(received, key=lambda message: message.sent)}

        def beat(tx):
            resending.confirm_held(tx, [self.ids[key] for key in held], RESEND_AFTER * SECOND, GRACE * SECOND)
            for lane, sent in newest.items():
                resending.note_received(tx, "app", *lane, (EPOCH + sent) * SECOND)
            return nodes.heartbeat(tx, self.nodes[worker])

        assert self.run(beat)
        self.reached["spared as held"] += len(self.model.hold(held))
        for lane, sent in newest.items():
            self.model.queues.lanes[lane].hear(sent, self.model.now)

    @rule()
    def fire(self):
        due = self.run(lambda tx: polling.due(tx, "app", 0, 10_000))
        for _scheduler in range(2):  # the second saw the same things due, and came a moment later
            self.run(lambda tx: polling.send_due(tx, due.firings))
            self.run(lambda tx: polling.fire_due(tx, due.triggers, lambda trigger: True))
        self.model.poll()

    def waiting(self):
        """The messages that a worker could get and claim."""
        queued = {(key, firing.attempt) for key, firing in self.model.firings.items() if not firing.token}
        return [message for message in self.broker.all_held() + self.broker.queued if message[:2] in queued]

    def deliver(self, message, worker):
        (key, attempt), token = message[:2], f"token{len(self.claims)}"
        self.broker.hand_to(worker, message)
        by = claims.Claimant(token, worker, False)
        claimed = self.claimed[token] = self.run(lambda tx: claims.claim(tx, self.ids[key], attempt, by))
        assert (claimed is not None) == self.model.claim(key, attempt, token, worker)
        for earlier in self.claims if claimed else ():  # the worst moment for the dead to speak
            if earlier[0] == key:
                self.report(earlier, "succeeded")
        self.claims.append((key, attempt, token))
        self.reached["claim" if claimed else "duplicate"] += 1

    @rule(which=picks, worker=workers)
    @when(waiting)
    def claim(self, which, worker):
        self.deliver(pick(self.waiting(), which), worker)

    @rule(which=picks, worker=workers)
    @when(lambda self: self.messages)
    def deliver_any_message_again(self, which, worker):
        self.deliver(pick(self.messages, which), worker)

    def report(self, claim, outcome, delay=0):
        key, attempt, token = claim
        kind, ending = {"retry": (ReportKind.RETRY, Outcome.CANCELLED), "died": (ReportKind.DIED, Outcome.LOST)}.get(
            outcome
        ) or (ReportKind.ENDED, Outcome(outcome))
        delay *= outcome == "retry"
        report = completions.Report(kind, self.ids[key], token, attempt, Ending(ending, "why"), delay=delay * SECOND)
        claimed, dialect = self.claimed[token], self.database.config.dialect
        may_serve = claimed and childless.may_serve(dialect, claimed, report)
        served = may_serve and self.run(lambda tx: childless.complete(tx, claimed, report))
        self.reached["one statement"] += bool(served)
        counted = served or self.run(lambda tx: completions.record(tx, report))
        assert counted == self.model.report(token, outcome, delay)
        self.reached[outcome if counted else "fenced out"] += 1

    def held(self):
        tokens = {firing.token for firing in self.model.firings.values()}
        return [claim for claim in self.claims if claim[2] in tokens]

    @rule(which=picks, outcome=outcomes, delay=st.sampled_from([0, 20]))
    @when(held)
    def finish_or_retry(self, which, outcome, delay):
        self.report(pick(self.held(), which), outcome, delay)

    @rule(which=picks, worker=workers, ends=st.lists(outcomes, min_size=1, max_size=5))
    @when(waiting)
    def run_several(self, which, worker, ends):
        for outcome in ends:
            if self.waiting():
                self.claim(which, worker)
                self.report(self.claims[-1], outcome)

    @rule(seconds=st.sampled_from([10, 35]), which=picks, worker=workers, outcome=outcomes)
    def go_round(self, seconds, which, worker, outcome):
        """Fire, start two attempts and end one, so that work piles up for the other rules."""
        self.pass_time(seconds, True)
        for _ in self.waiting()[:2]:
            self.claim(which, worker)
        if self.held():
            self.finish_or_retry(which, outcome, 0)

    @rule(which=picks, outcome=outcomes)
    @when(lambda self: self.claims)
    def report_with_any_token(self, which, outcome):
        self.report(pick(self.claims, which), outcome)

    @rule(worker=workers)
    def lose_a_node(self, worker):
        [witness] = [node for name, node in self.nodes.items() if name != worker]
        for silence in (12, 24, 36, 48):
            self.model.now += 12
            self.run(lambda tx: nodes.heartbeat(tx, witness))
            dead = self.run(lambda tx: recovery.dead_nodes(tx, LOST_AFTER * SECOND))
            assert dead == ([worker] if silence > LOST_AFTER else [])
        self.run(lambda tx: resending.recheck_queues(tx, [worker]))
        self.model.suspect(json.loads(self.nodes[worker].queues))
        self.broker.forget(worker)
        for death, _ in self.run(lambda tx: recovery.running_on(tx, worker, "")):
            self.run(lambda tx, id=death.id: recovery.mark_dead(tx, worker, LOST_AFTER * SECOND, [id]))
            assert self.model.report(death.token, "died")
            self.reached["buried"] += 1
        self.run(lambda tx: recovery.mark_dead(tx, worker, LOST_AFTER * SECOND, []))
        assert not self.run(lambda tx: nodes.heartbeat(tx, self.nodes[worker]))
        self.run(lambda tx: nodes.register(tx, self.nodes[worker]))

    def mark(self, messages):
        if not messages:
            return
        self.run(lambda tx: outbox.mark_sent(tx, [message.receipt for message in messages], RESEND_AFTER * SECOND))
        for message in messages:
            counted, late = self.model.mark(message.key, message.copy), message.sent < self.model.now
            self.reached["stale mark" if not counted else "marked late" if late else "marked"] += 1
        self.unmarked = [message for message in self.unmarked if message not in messages]

    def see_strangers(self, queues):
        gone = {queue: min(at, self.model.now) for queue, at in self.model.queues.stranger_gone.items()}
        self.model.queues.stranger_gone = gone | dict.fromkeys(queues, float("inf"))

    @rule(which=picks)
    def cancel(self, which):
        jobs = [(name, None) for name, trigger in self.model.triggers.items() if not trigger.interval]
        key = pick([*self.ids, *jobs], which)
        id = self.ids.get(key) or self.stored_name(key[0])
        assert self.run(lambda tx: stopping.cancel(tx, id, False)) == self.model.cancel(key)

    @rule(which=picks)
    @when(lambda self: self.model.triggers)
    def remove(self, which):
        name = pick(self.model.triggers, which)
        self.run(lambda tx: stopping.remove(tx, [lookup.require(tx, Key(self.stored_name(name)))]))
        self.model.remove(name)

    @rule(which=picks, a_blocked_one=st.booleans())
    @when(lambda self: self.model.triggers)
    def pause(self, which, a_blocked_one):
        name = pick(self.preferably("blocked") if a_blocked_one else self.model.triggers, which)
        assert self.run(lambda tx: pausing.pause(tx, Key(self.stored_name(name)))) == self.model.pause(name)

    def preferably(self, state):
        return [name for name, t in self.model.triggers.items() if t.state == state] or self.model.triggers

    @rule(which=picks)
    @when(lambda self: self.model.triggers)
    def resume(self, which):
        name = pick(self.preferably("paused"), which)
        assert self.run(lambda tx: pausing.resume(tx, Key(self.stored_name(name)))) == self.model.resume(name)

    @rule(which=picks)
    @when(lambda self: self.model.triggers)
    def reset(self, which):
        name = pick(self.preferably("error"), which)
        assert self.run(lambda tx: starting.reset(tx, Key(self.stored_name(name)))) == self.model.reset(name)

    def rows(self, query):
        return [tuple(row) for row in self.database.read(lambda tx: tx.rows(query))]

    @invariant()
    def they_agree(self):
        model, rows = self.model, self.rows
        states = {self.aliases.get(name, name): state for name, state in rows("SELECT name, state FROM {triggers}")}
        assert states == {name: trigger.state for name, trigger in model.triggers.items()}
        firings = rows(
            "SELECT trigger_id, scheduled_at, attempt, token, node, cancel, send_at, overdue_at, copy_of FROM {firings}"
        )
        assert Counter(
            (self.key(*row[:2]), *row[2:5], bool(row[5]), *map(seconds_of, row[6:])) for row in firings
        ) == Counter(
            (key, f.attempt, f.token, f.node, f.cancelled, f.due, f.overdue, f.first_sent)
            for key, f in model.firings.items()
        )
        assert Counter(message[:2] for message in self.messages) == model.sent
        assert {id for (id,) in rows("SELECT id FROM {links}")} == model.links.by_id.keys()
        assert model.stored_parents == model.parents
        history = rows("SELECT COALESCE(name, id), scheduled_at, outcome FROM {history}")
        assert Counter((*self.key(*row[:2]), row[2]) for row in history) == model.history
        batches = rows("SELECT id, succeeded, failed FROM {batches}")
        assert {id: (good, good + bad) for id, good, bad in batches} == {
            name: (ended.count("succeeded"), len(ended)) for name, (ended, _) in model.batches.items()
        }
        self.reached.update({"steps", *states.values(), *(row[2] for row in history)})
