"""What the store should do, in plain objects. It imports nothing of the product, and counts in whole seconds."""

from collections import Counter
from dataclasses import dataclass, field

from tests.faults.link_model import ANY_OUTCOME, CONDITIONS, Links, child_name, is_met
from tests.faults.resend_model import GRACE, LANES, LEASE, RESEND_AFTER, Queues

MISFIRE_THRESHOLD = 60
MAX_RECOVERIES = 3


@dataclass
class Trigger:
    """A job unless it has an interval. Only jobs are exclusive here, and they all share one name."""

    name: str
    slot: int | None = None
    interval: int | None = None
    overlap: str = "allow_all"
    recover: bool = False
    exclusive: bool = False
    parent: str | None = None
    on: str = "success"
    batch: str | None = None
    task: str = "a"
    stage: str = "active"
    paused: bool = False
    blocked: bool = False
    kept: list = field(default_factory=list)  # slots that were buffered when it was paused

    @property
    def state(self):
        if self.stage != "active":
            return self.stage
        return "paused" if self.paused else "blocked" if self.blocked else "normal"


@dataclass(eq=False)
class Firing:
    trigger: Trigger
    slot: int | None  # None for a job
    due: int | None = None  # when any node may send it, unless it is marked as sent or claimed first
    attempt: int = 1
    recoveries: int = 0
    started: bool = False
    token: str | None = None
    node: str | None = None
    cancelled: bool = False
    copies: int = 0  # how many messages it has had
    unmarked: int | None = None  # the copy whose mark would count
    marked: int | None = None  # or when it was taken for sending, until then
    first_sent: int | None = None  # of this attempt's messages, once a copy has followed it
    overdue: int | None = None
    ran_unreported: bool = False  # which the store cannot know

    @property
    def lane(self):
        return LANES[self.trigger.task]

    @property
    def key(self):
        return self.trigger.name, self.slot


@dataclass
class Model:
    now: int = 0
    triggers: dict = field(default_factory=dict)
    firings: dict = field(default_factory=dict)
    batches: dict = field(default_factory=dict)  # for each, the outcomes of its members so far, and their number
    finished: dict = field(default_factory=dict)  # the outcome of each job and batch
    history: Counter = field(default_factory=Counter)
    links: Links = field(default_factory=Links)
    parents: dict = field(default_factory=dict)  # for each child of a link, the task and outcome that it follows
    stored_parents: dict = field(default_factory=dict)  # the same, as the store has it
    queues: Queues = field(default_factory=Queues)
    sent: Counter = field(default_factory=Counter)  # messages, by key and attempt
    _woken: list = field(default_factory=list)

    def add(self, trigger):
        self.triggers[trigger.name] = trigger
        if trigger.parent:
            trigger.stage = "awaiting"
            if trigger.parent in self.finished:
                self._settle(trigger, self.finished[trigger.parent])
        self._fire_woken()

    def add_batch(self, name, members):
        self.batches[name] = [], len(members)
        self.triggers |= {member.name: member for member in members}
        if not members:
            self.finished[name] = "succeeded"

    def poll(self):
        for firing in self.firings.values():
            if firing.due is not None and firing.due <= self.now:
                self.resend(firing) if firing.unmarked else self._send(firing)
        self._woken += [trigger for trigger in self.triggers.values() if trigger.state == "normal"]
        self._fire_woken()

    def mark(self, key, copy):
        firing = self.firings.get(key)
        if firing is None or firing.unmarked != copy:
            return False
        firing.due = firing.unmarked = None
        firing.marked, firing.overdue = self.now, self.now + RESEND_AFTER
        return True

    def overdue(self, within=0):
        return [f for f in self.firings.values() if f.overdue is not None and f.overdue <= self.now + within]

    def hold(self, keys):
        """A worker says that it has these messages. Those that would soon be overdue get a new wait."""
        spared = [firing for firing in self.overdue(GRACE) if firing.key in keys]
        for firing in spared:
            firing.overdue = self.now + RESEND_AFTER
        return spared

    def suspect(self, queues):
        """A worker of these queues has died, and may have held any of their messages."""
        for firing in self.firings.values():
            if firing.overdue is not None and firing.lane[0] in queues:
                firing.overdue = min(firing.overdue, self.now)

    def resend(self, firing):
        firing.first_sent = firing.marked if firing.first_sent is None else firing.first_sent
        self._send(firing)

    def give_up(self, firing):
        self._end(firing, "lost")

    def claim(self, key, attempt, token, node):
        firing = self.firings.get(key)
        if firing is None or firing.token or firing.attempt != attempt:
            return False
        firing.token, firing.node, firing.started = token, node, True
        firing.due = firing.unmarked = firing.overdue = firing.first_sent = None
        return True

    def report(self, token, outcome, delay=0):
        """`outcome` may also be "retry" or "died"."""
        firing = next((firing for firing in self.firings.values() if firing.token == token), None)
        if firing is None:
            return False
        recovers = outcome == "died" and firing.trigger.recover and firing.recoveries < MAX_RECOVERIES
        if outcome in ("retry", "died") and firing.cancelled:
            self._end(firing, "cancelled")
        elif outcome == "retry" or recovers:
            firing.attempt, firing.recoveries = firing.attempt + 1, firing.recoveries + recovers
            firing.token, firing.node, firing.due = None, None, self.now + delay
            firing.ran_unreported = False
            if not delay:
                self._send(firing)
        else:
            self._end(firing, "lost" if outcome == "died" else outcome)
        return True

    def cancel(self, key):
        if firing := self.firings.get(key):
            firing.cancelled = True
            if not firing.token:
                self._end(firing, "cancelled")
        elif key[1] is None and key[0] in self.triggers:
            self._follow_links(self.triggers[key[0]], None, "cancelled")
            self._conclude(self.triggers[key[0]], None, "cancelled")
            self._fire_woken()
        else:
            return False
        return True

    def remove(self, name):
        trigger = self.triggers.pop(name)
        if self.unfinished(trigger):
            return
        if not trigger.interval:
            self._record(trigger, None, "cancelled")
        for child in self._children(name):
            if CONDITIONS[child.on] >= ANY_OUTCOME:
                self._release(child)
            else:
                child.stage = "error"
        self._fire_woken()

    def pause(self, name):
        trigger = self.triggers[name]
        if trigger.stage != "active" or trigger.paused:
            return False
        if trigger.interval and trigger.blocked:
            trigger.kept = (trigger.kept + self._take_slots(trigger))[: 1 if trigger.overlap == "buffer_one" else None]
        trigger.paused, trigger.blocked = True, trigger.blocked and not trigger.exclusive
        return True

    def resume(self, name):
        trigger = self.triggers[name]
        was_paused, trigger.paused = trigger.paused, False
        if was_paused and trigger.interval:
            self._take_slots(trigger)
            self._fire_slots(trigger)
        return was_paused

    def reset(self, name):
        trigger = self.triggers[name]
        if trigger.stage != "error":
            return False
        trigger.stage, trigger.slot = "active", self.now
        return True

    def unfinished(self, trigger):
        return [firing for firing in self.firings.values() if firing.trigger is trigger]

    def _children(self, name):
        return [child for child in self.triggers.values() if child.parent == name and child.stage == "awaiting"]

    def _end(self, firing, outcome):
        del self.firings[firing.key]
        self._follow_links(firing.trigger, firing.slot, outcome)
        self._conclude(firing.trigger, firing.slot, outcome)
        if firing.trigger.interval and firing.trigger.blocked and firing.trigger.name in self.triggers:
            self._woken.append(firing.trigger)
        self._fire_woken()

    def _follow_links(self, trigger, slot, outcome):
        def preferred(task):
            return self.stored_parents.get(child_name((trigger.name, slot), task), [None])[0]

        runs, discards = self.links.follow(trigger.task, trigger.name, outcome, preferred)
        for task in discards:
            self.history[child_name((trigger.name, slot), task), None, "discarded"] += 1
        for link, parent_outcome in runs:
            child = Trigger(child_name((trigger.name, slot), link.child), self.now + link.delay, task=link.child)
            self.triggers[child.name], self.parents[child.name] = child, (link.parent, parent_outcome)
            self._woken.append(child)

    def _conclude(self, trigger, slot, outcome):
        self._record(trigger, slot, outcome)
        for child in self._children(trigger.name):
            self._settle(child, outcome)

    def _record(self, trigger, slot, outcome):
        self.history[trigger.name, slot, outcome] += 1
        if not trigger.interval:
            self.triggers.pop(trigger.name, None)
            self.finished[trigger.name] = outcome
        if trigger.batch:
            outcomes, total = self.batches[trigger.batch]
            outcomes.append(outcome)
            if len(outcomes) == total:
                self.finished[trigger.batch] = "succeeded" if set(outcomes) == {"succeeded"} else "failed"
                for child in self._children(trigger.batch):
                    self._settle(child, self.finished[trigger.batch])

    def _settle(self, child, outcome):
        if is_met(child.on, outcome):
            self._release(child)
        elif outcome != "lost":
            self._conclude(child, None, "discarded")
        elif child.parent not in {*self.triggers, *(name for name, _ in self.firings)}:  # or it will end again
            child.stage = "error"

    def _release(self, child):
        child.stage, child.slot = "active", self.now
        self._woken.append(child)

    def _fire_woken(self):
        in_line = [trigger for trigger in self.triggers.values() if trigger.exclusive and trigger.blocked]
        woken, self._woken = self._woken + in_line, []
        for trigger in sorted(woken, key=lambda trigger: (trigger.slot, trigger.name)):
            if trigger.interval:
                self._fire_slots(trigger)
            elif trigger.slot <= self.now:
                trigger.blocked = trigger.exclusive and any(f.trigger.exclusive for f in self.firings.values())
                if not trigger.blocked:
                    trigger.stage = "complete"
                    self._start(trigger, None)

    def _fire_slots(self, trigger):
        earlier, buffers = self.unfinished(trigger), trigger.overlap.startswith("buffer")
        if trigger.paused or (buffers and earlier):
            pass
        elif trigger.kept:
            self._start(trigger, trigger.kept.pop(0))
            if trigger.overlap == "buffer_one":
                self._take_slots(trigger)
        elif trigger.slot <= self.now:
            late = self.now - trigger.slot > MISFIRE_THRESHOLD
            if trigger.overlap == "buffer_all" and (trigger.blocked or not late):
                slots = [trigger.slot]
                trigger.slot += trigger.interval
            else:
                due = self._take_slots(trigger)
                slots = due[-1:] if late else due if trigger.overlap == "allow_all" else due[:1]
            if trigger.overlap == "skip" and earlier:
                slots = []
            elif trigger.overlap == "cancel_previous":
                if not all(firing.started for firing in earlier):
                    slots = []
                for firing in earlier if slots else ():
                    firing.cancelled |= firing.token is not None
            for slot in slots:
                self._start(trigger, slot)
        trigger.blocked = buffers and bool(self.unfinished(trigger))

    def _take_slots(self, trigger):
        due = list(range(trigger.slot, self.now + 1, trigger.interval))
        trigger.slot += len(due) * trigger.interval
        return due

    def _start(self, trigger, slot):
        self.firings[trigger.name, slot] = Firing(trigger, slot)
        self._send(self.firings[trigger.name, slot])

    def _send(self, firing):
        firing.copies, firing.marked = firing.copies + 1, self.now
        firing.due, firing.unmarked, firing.overdue = self.now + LEASE, firing.copies, None
        self.sent[firing.key, firing.attempt] += 1
