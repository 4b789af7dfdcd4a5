"""When a message may be sent again, and when it must. It imports nothing of the product.

The store chooses among firings that are equally overdue, so this judges each choice and then asks what is still owed.
"""

from collections import defaultdict
from dataclasses import dataclass, field

LEASE = 5
RESEND_AFTER = 60
GRACE = 5  # for workers to say what they hold
LONGEST_WAIT = 64 * RESEND_AFTER
LANES = {"a": ("main", 0), "b": ("main", 0), "c": ("main", 5), "d": ("side", 0), "e": ("main", 0)}  # by task


def doubled(times):
    return min(RESEND_AFTER * 2 ** max(times, 0), LONGEST_WAIT)


@dataclass
class Lane:
    reached: float = float("-inf")  # when the newest message that a worker has told of was sent
    moved: float = float("-inf")
    probed: float = float("-inf")
    unanswered: int = 0

    def hear(self, sent, now):
        self.reached, self.moved = max(self.reached, sent), now
        if sent >= self.probed:
            self.unanswered = 0

    def may_be_probed(self, now):
        return now >= max(self.moved + RESEND_AFTER, self.probed + doubled(self.unanswered))


@dataclass
class Queues:
    """What the store has been told about the broker."""

    lanes: dict = field(default_factory=lambda: defaultdict(Lane))
    served: set = field(default_factory=set)
    stranger_gone: dict = field(default_factory=dict)  # by queue: when a worker that does not report was found gone

    def verdict(self, firing):
        """What becomes of a firing whose message is thought to be gone. None if it stays as it is."""
        queue, since = firing.lane[0], firing.marked if firing.first_sent is None else firing.first_sent
        if self.stranger_gone.get(queue, float("-inf")) >= since:
            return "lost"
        return "resent" if queue in self.served else None


class Review:
    """A node looks for evidence of loss, and acts on it once the workers have had time to speak."""

    def __init__(self, model, empty_queues):
        self.model, self.began = model, model.now
        self.gone_before, self.owed, self.owed_probes = {}, [], {}
        for name in {firing.lane for firing in model.overdue()}:
            lane, first = model.queues.lanes[name], self._first(name)
            before = self.gone_before[name] = model.now if name[0] in empty_queues else lane.reached
            if all(firing.marked < before for firing in first):
                self.owed += [(f, f.copies) for f in model.overdue() if f.lane == name and f.marked < before]
            elif all(firing.marked >= before for firing in first) and lane.may_be_probed(model.now):
                self.owed_probes[name] = first

    def _first(self, lane):
        overdue = [firing for firing in self.model.overdue() if firing.lane == lane]
        return [firing for firing in overdue if firing.overdue == min(other.overdue for other in overdue)]

    def judge(self, key, verdict, as_probe, held):
        """The store has resent this firing, or ended it as lost. Follow it, if it was right to."""
        model, firing = self.model, self.model.firings[key]
        lane = model.queues.lanes[firing.lane]
        assert firing in model.overdue(), f"{key} was not overdue"
        assert verdict == model.queues.verdict(firing), f"{key} should not be {verdict}"
        assert verdict == "lost" or not firing.ran_unreported, f"{key} has run already"
        if as_probe:
            assert firing in self._first(firing.lane), f"{key} is not the longest overdue of its lane"
            assert lane.may_be_probed(model.now), f"the probe {key} came too soon"
            lane.probed, lane.unanswered = model.now, lane.unanswered + 1
            self.owed_probes.pop(firing.lane, None)
        else:
            assert firing.marked < self.gone_before.get(firing.lane, float("-inf")), f"nothing shows that {key} is gone"
            assert model.now >= self.began + GRACE, f"no worker had time to say that it holds {key}"
            assert not held, f"a worker holds {key}"
        model.give_up(firing) if verdict == "lost" else model.resend(firing)

    def excuse(self, refilled):
        """The children of a lost firing can fill a queue before the node has seen it empty."""
        self.owed = [(firing, copies) for firing, copies in self.owed if firing.lane[0] not in refilled]

    def missing_probes(self):
        return [lane for lane, first in self.owed_probes.items() if all(map(self.model.queues.verdict, first))]

    def left_behind(self):
        """The firings that have been shown to be gone, and are still as they were."""
        waiting = [firing for firing, copies in self.owed if firing.copies == copies and firing in self.model.overdue()]
        return [firing.key for firing in waiting if self.model.queues.verdict(firing)]
