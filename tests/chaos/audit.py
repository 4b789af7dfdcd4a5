"""What went wrong, by the journal alone: what was asked for, set against what the tasks say that they did.

The store is asked for nothing but its leftovers, and those can only add to the damage.
"""

import itertools
from collections import Counter, defaultdict

LOST = "lost"
SLOTS_TWICE = "slots fired twice"
ATTEMPTS_TWICE = "attempts run twice"
TWICE_OR_NEVER = "continuations settled twice or never"
WRONGLY = "continuations settled wrongly"
STUCK = "triggers stuck"
OVERLAPS = "overlaps"
FIGURES = (LOST, SLOTS_TWICE, ATTEMPTS_TWICE, TWICE_OR_NEVER, WRONGLY, STUCK, OVERLAPS)

RELEASED_BY = {
    "success": {"succeeded"},
    "failure": {"failed", "lost"},
    "any_outcome": {"succeeded", "failed", "lost"},
    "no_success": {"failed", "lost", "discarded"},
    "always": {"succeeded", "failed", "lost", "discarded"},
}


class Audit:
    """`damage` has a list of findings for each of FIGURES. `seen` counts what happened and is no damage.

    Recurring triggers owe their slots up to `until`, and must each have run a later one.
    `leftovers` has the state of each job that is still in the store, by name.
    """

    def __init__(self, entries, until=None, leftovers=None):
        self.damage, self.seen = {figure: [] for figure in FIGURES}, Counter()
        self._events = defaultdict(list)
        for entry in entries:
            self._events[entry["event"]].append(entry)
        self._runs = self._read_runs()
        self._parked = set()
        for order in self._events["order"]:
            self._check_order(order)
        self._check_recurring(until)
        for name, state in (leftovers or {}).items():
            if (name, state) not in self._parked:
                self.damage[STUCK].append(f"{name} is still in the store, {state}")

    @property
    def found(self):
        return {figure: findings for figure, findings in self.damage.items() if findings}

    def _read_runs(self):
        ends = {(end["id"], end["attempt"], end["pid"]): end["time"] for end in self._events["end"]}
        runs, attempts = defaultdict(list), Counter()
        for start in self._events["start"]:
            runs[start["name"]].append({**start, "end": ends.get((start["id"], start["attempt"], start["pid"]))})
            attempts[start["name"], start["id"], start["attempt"]] += 1
        for (name, id, attempt), count in attempts.items():
            if count > 1:
                self.damage[ATTEMPTS_TWICE].append(f"attempt {attempt} of {name} [{id}] started {count} times")
        self.seen["firings"] = len({id for _, id, _ in attempts})
        self.seen["attempts"] = len(attempts)
        self.seen["attempts cut short"] = len(self._events["start"]) - len(self._events["end"])
        self.seen["messages"] = len(self._events["message"])
        return runs

    def _check_order(self, order):
        jobs = [job for part in order["parts"] for job in part.get("members", [part])]
        if not order["sure"] and not any(self._runs[job["name"]] for job in jobs):
            return
        endings = {}  # by name: the outcome (None if there is none), and the runs that decided it
        for part in order["parts"]:
            if part["kind"] == "batch":
                members = [self._check_job(member, LOST, SLOTS_TWICE) for member in part["members"]]
                outcomes = {outcome for outcome, _ in members}
                outcome = None if None in outcomes else "failed" if "failed" in outcomes else "succeeded"
                endings[part["name"]] = outcome, [run for _, runs in members for run in runs]
            elif part["after"]:
                endings[part["name"]] = self._check_continuation(part, *endings[part["after"]])
            else:
                endings[part["name"]] = self._check_job(part, LOST, SLOTS_TWICE)

    def _check_job(self, job, never, twice):
        """For a job that had to run."""
        name = job["name"]
        runs = self._runs[name]
        if len(ids := {run["id"] for run in runs}) > 1:
            self.damage[twice].append(f"{name} ran as {len(ids)} firings: {sorted(ids)}")
        handled = any(run["parent"]["outcome"] == "lost" for run in self._runs[f"{name}.failure"])
        if handled and job.get("recover") is False:
            self.seen["deaths of jobs without recover, told to their handlers"] += 1
            return "lost", []
        if not (last := _finished(runs)):
            self.damage[never].append(f"{name} never ran to its end: {_attempts(runs)}")
            return None, []
        return "failed" if job.get("behaviour", {}).get("fails") else "succeeded", [last]

    def _check_continuation(self, job, outcome, deciding):
        name = job["name"]
        runs = self._runs[name]
        if outcome not in RELEASED_BY[job["on"]]:
            if runs:
                self.damage[WRONGLY].append(f"{name} runs on {job['on']}, but its parent's outcome is {outcome}")
            if outcome == "lost":
                self._parked.add((name, "error"))
            return None if outcome in (None, "lost") else "discarded", []
        self.seen["continuations released"] += 1
        for run in runs:
            told = run["parent"]
            if told["outcome"] != outcome:
                self.damage[WRONGLY].append(f"{name} was told {told['outcome']} of a parent that {outcome}")
            elif any(run["time"] < parent["end"] for parent in deciding):
                self.damage[WRONGLY].append(f"{name} started before its parent's last attempt had ended")
            elif isinstance(told["result"], int) and told["result"] != deciding[0]["attempt"]:
                self.damage[WRONGLY].append(f"{name} was released by attempt {told['result']}, which was not the last")
        return self._check_job(job, TWICE_OR_NEVER, TWICE_OR_NEVER)

    def _check_recurring(self, until):
        serial = defaultdict(list)
        for trigger in self._events["trigger"]:
            name, slots = trigger["name"], defaultdict(list)
            for run in self._runs[name]:
                slots[run["slot"]].append(run)
            for slot, runs in slots.items():
                if len(ids := {run["id"] for run in runs}) > 1:
                    self.damage[SLOTS_TWICE].append(f"slot {slot} of {name} ran as {sorted(ids)}")
            if trigger.get("misfire") == "fire_all" and trigger.get("recover"):
                grid = (round(trigger["first"] + n * trigger["interval"], 3) for n in itertools.count())
                for slot in itertools.takewhile(lambda slot: slot <= until, grid):
                    if not _finished(slots[slot]):
                        self.damage[LOST].append(
                            f"slot {slot} of {name} never ran to its end: {_attempts(slots[slot])}"
                        )
            if not any(slot > until for slot in slots):
                self.damage[STUCK].append(f"{name} ran no slot after {until:.3f}")
            if trigger.get("exclusive") or trigger.get("overlap") in ("skip", "buffer_one", "buffer_all"):
                serial[trigger.get("exclusive", name)] += self._runs[name]
        for runs in serial.values():
            self._check_overlaps(runs)

    def _check_overlaps(self, runs):
        """A run that was killed has no end, so only its start is set against the others."""
        longest = None
        for run in sorted(runs, key=lambda run: run["time"]):
            if self._was_frozen(run):
                self.seen["serial runs left out, as their worker was frozen until dead"] += 1
                continue
            self.seen["serial runs checked for overlap"] += 1
            if longest and run["time"] < longest["end"]:
                self.damage[OVERLAPS].append(
                    f"{run['name']} [{run['id']}] began in {longest['name']} [{longest['id']}]"
                )
            if run["end"] and not (longest and longest["end"] > run["end"]):
                longest = run

    def _was_frozen(self, run):
        # Its claim may have come just before the freeze, and its first line just after.
        return any(
            freeze["node"] == run["node"] and freeze["since"] < (run["end"] or run["time"])
            for freeze in self._events["given_up"]
            if run["time"] < freeze["time"] + 1
        )


def _finished(runs):
    """The last attempt, if it reached the end of the task and asked for no retry."""
    last = max(runs, key=lambda run: run["attempt"], default=None)
    return last if last and last["end"] and not last.get("retries") else None


def _attempts(runs):
    return ", ".join(f"attempt {run['attempt']} of {run['id']}" for run in runs) or "it never started"
