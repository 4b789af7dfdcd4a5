"""Random histories drive the real store and a model side by side. After each step the two must agree.

Every message and every token is kept, so a duplicate delivery or a report from the dead can come at any time.
For a longer run, set CHAINS_TEST_EXAMPLES, CHAINS_TEST_STEPS and CHAINS_TEST_SEED, and pass `--timeout 0`.
"""

import itertools
import os
import sys
from collections import Counter

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, run_state_machine_as_test

from beatstore.db.database import Database
from beatstore.model import Overlap
from tests.faults.link_steps import LinkSteps
from tests.faults.machine import WORKERS, conditions
from tests.faults.resend_model import LONGEST_WAIT, RESEND_AFTER
from tests.faults.resend_steps import ResendSteps

MUST_REACH = {
    *("duplicate", "fenced out", "buried", "retry", "discarded", "lost", "error", "blocked"),
    *("link added", "link removed", "cycle refused", "link discard"),
    *(f"child after {outcome}" for outcome in ("succeeded", "failed", "cancelled", "vetoed", "lost", "discarded")),
    *("marked", "marked late", "stale mark", "dropped", "spared as held", "unserved", "ran unreported"),
    *("resent as a probe", "resent from an empty queue", "resent as overtaken", "lost to a stranger"),
}


class Machine(LinkSteps, ResendSteps):
    @initialize(
        overlap=st.sampled_from(Overlap),
        recover=st.booleans(),
        on=conditions,
        chain=st.lists(conditions, min_size=2, max_size=2),
        counts=st.booleans(),
    )
    def begin_busy(self, overlap, recover, on, chain, counts):
        """Hypothesis leaves out some rules in each example, and most rules need something that is running."""
        self.broker.counts = counts
        self.serve_side_queue(True)
        self.add_chain(0, ["success", *chain])
        self.add_link("a", "d", "no_success", 0, None)
        self.add_link("d", "a", "success", 0, None)  # a cycle
        self.add_link("a", "e", "always", 0, None)
        self.remove_link(0, False)
        self.add_recurring(10, overlap, recover)
        for other in Overlap:
            if other not in (overlap, Overlap.ALLOW_ALL):
                self.add_recurring(35, other, not recover)
        for condition in (on, "success"):
            self.continue_after(next(iter(self.model.triggers)), condition)
        for recovers in (False, True):
            self.add_job(0, recovers, exclusive=recovers)
            self.add_continuation(0, "success", recover, True)
        self.pass_time(10, True)
        for message, worker in zip(self.waiting(), itertools.cycle(WORKERS)):
            self.deliver(message, worker)
        self.deliver_any_message_again(0, WORKERS[0])

    def teardown(self):
        """Nothing is stuck: the workers die, the broker loses all, an operator clears up, and all work ends.

        From here on a message is delivered once, so only the store's resending can replace one that was lost.
        """
        if sys.exception():
            return
        model = self.model
        self.serve_side_queue(False)
        for worker in WORKERS:
            self.lose_a_node(worker)
            self.they_agree()
        while recurring := [n for n, trigger in enumerate(reversed(model.triggers.values())) if trigger.interval]:
            self.remove(recurring[0])
        self.pass_time(RESEND_AFTER, False)
        self.look_for_lost_messages()
        self.serve_side_queue(True)
        ends = itertools.cycle(["succeeded", "failed", "succeeded", "cancelled", "vetoed"])
        self.broker.queued, self.marks_stall, wait = [], False, RESEND_AFTER
        for _ in range(100):
            if not (model.triggers or model.firings):
                break
            for state, verb in (("paused", self.resume), ("error", self.reset)):
                for _ in [trigger for trigger in model.triggers.values() if trigger.state == state]:
                    verb(0)
            self.pass_time(wait, True)
            self.look_for_lost_messages()
            wait = RESEND_AFTER if self.broker.queued else min(2 * wait, LONGEST_WAIT)
            while self.broker.queued:
                self.deliver(self.broker.queued[0], WORKERS[0])
                if self.held():
                    self.report(self.claims[-1], next(ends))
            self.they_agree()
        self.they_agree()
        assert not model.triggers and not model.firings


def test_the_store_follows_the_model(store):
    database, reached = Database(store.url, store.prefix), Counter()
    how = settings(
        max_examples=int(os.environ.get("CHAINS_TEST_EXAMPLES", 12)),
        stateful_step_count=int(os.environ.get("CHAINS_TEST_STEPS", 30)),
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking a failure takes longer than a test may
        suppress_health_check=list(HealthCheck),
    )
    try:
        machine = seed(int(os.environ.get("CHAINS_TEST_SEED", 1)))(lambda: Machine(database, reached))
        run_state_machine_as_test(machine, settings=how)
    finally:
        database.close()
    print(dict(reached))
    assert bool(reached["one statement"]) == (store.kind == "postgres")
    assert MUST_REACH - (+reached).keys() == set()
