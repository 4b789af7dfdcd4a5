"""What went wrong, by the journal alone: what was asked for, set against what the tasks say that they did.

The store's word is taken for its leftovers and its verdicts. Those excuse nothing, but as `excuses` says.
"""

import itertools
from collections import Counter, defaultdict

from tests.chaos.excuses import Deaths, Promotions, Rollbacks
from tests.chaos.workload import LIMITS

LOST = "lost"
SLOTS_TWICE = "slots fired twice"
ATTEMPTS_TWICE = "attempts run twice"
TWICE_OR_NEVER = "continuations settled twice or never"
WRONGLY = "continuations settled wrongly"
STUCK = "triggers stuck"
OVERLAPS = "overlaps"
OVER_LIMIT = "starts past a limit"
UNMOVED = "firings that did not move on in time"
CALLED_LOST = "finished attempts called lost"
UNREPORTED_TWICE = "attempts run twice, once unreported"
NOT_REFUSED = "refused jobs that did not end with the reason"
FIGURES = (
    *(LOST, SLOTS_TWICE, ATTEMPTS_TWICE, TWICE_OR_NEVER, WRONGLY, STUCK, OVERLAPS, OVER_LIMIT),
    *(UNMOVED, CALLED_LOST, UNREPORTED_TWICE, NOT_REFUSED),
)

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
        self._promotions, self._rollbacks = Promotions(self._events), Rollbacks(self._events)
        self._deaths = Deaths(self._events)
        self._runs = self._read_runs()
        self._attempts = {(run["id"], run["attempt"]): run for runs in self._runs.values() for run in runs}
        self._parked = set()
        for order in self._events["order"]:
            self._check_order(order)
        self._check_recurring(until)
        self._check_limits()
        self._check_unmoved()
        if self._events["noting_deaths"]:  # no other journal can show that a worker stayed alive
            self._check_called_lost()
        self._check_unreported()
        self._check_refused()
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
        for name, all_runs in runs.items():
            runs[name] = [run for run in all_runs if not self._promotions.repeated(run, all_runs)]
            if repeats := len(all_runs) - len(runs[name]):
                self.seen["runs repeated, as a promoted standby lacked their claim"] += repeats
            attempts.update((name, run["id"], run["attempt"]) for run in runs[name])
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
        if self._promotions.lacked_order(order, [run for job in jobs for run in self._runs[job["name"]]]):
            self.seen["orders that a promoted standby lacked"] += 1
            return
        endings = {}  # by name: the outcome (None if there is none), and the runs that decided it
        for part in order["parts"]:
            if part["kind"] == "batch":
                members = [self._check_job(member, LOST, SLOTS_TWICE) for member in part["members"]]
                outcomes = {outcome for outcome, _ in members}
                outcome = None if None in outcomes else "failed" if outcomes & {"failed", "lost"} else "succeeded"
                endings[part["name"]] = outcome, [run for _, runs in members for run in runs]
            elif part["kind"] == "canvas":
                self.seen["canvases"] += 1
                for step in part["members"]:
                    endings[step["name"]] = self._check_step(step, *_together(endings[each] for each in step["after"]))
                endings[part["name"]] = _together(endings[step["name"]] for step in part["members"])
            elif isinstance(part["after"], list):
                self.seen["joins"] += 1
                endings[part["name"]] = self._check_continuation(part, *_together(map(endings.get, part["after"])))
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
        if self._rollbacks.took_job(job):
            return "lost", []
        handler = f"{name}.failure"
        handled = any(run["parent"]["outcome"] == "lost" for run in self._runs[handler])
        if self._rollbacks.took_trigger(handler):  # then it was told nothing, and the store's word has to do
            handled = any(record["id"] == job.get("id") for record in self._records("lost"))
        if handled and job.get("recover") is False:
            self.seen["deaths of jobs without recover, told to their handlers"] += 1
            return "lost", []
        if not (last := _finished(runs)):
            self.damage[never].append(f"{name} never ran to its end: {_attempts(runs)}")
            return None, []
        return "failed" if job.get("behaviour", {}).get("fails") else "succeeded", [last]

    def _check_continuation(self, job, outcome, deciding):
        name = job["name"]
        runs = [run for run in self._runs[name] if not self._had_another_parent(run, outcome, deciding)]
        if outcome not in RELEASED_BY[job["on"]]:
            if runs:
                self.damage[WRONGLY].append(f"{name} runs on {job['on']}, but its parent's outcome is {outcome}")
            if outcome == "lost":
                self._parked.add((name, "error"))
                return "parked", []
            if outcome == "parked":
                self._parked.add((name, "awaiting"))
            return outcome if outcome in (None, "parked") else "discarded", []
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

    def _check_step(self, step, outcome, deciding):
        """A step of a canvas runs, with their results, if all that it follows have succeeded."""
        name = step["name"]
        runs = [
            run
            for run in self._runs[name]
            if not self._had_another_parent(run, "lost" if outcome == "failed" else outcome, deciding)
        ]
        if outcome != "succeeded":
            if runs:
                self.damage[WRONGLY].append(f"{name} ran after steps that {outcome}")
            return outcome and "discarded", []
        for run in runs:
            if run["given"] != step["given"]:
                self.damage[WRONGLY].append(f"{name} was given {run['given']}")
            elif any(run["time"] < parent["end"] for parent in deciding):
                self.damage[WRONGLY].append(f"{name} started before the steps above it had ended")
        return self._check_job(step, TWICE_OR_NEVER, TWICE_OR_NEVER)

    def _had_another_parent(self, run, outcome, deciding):
        """Whether a standby lacked its claim, and its parent then ran again or was lost."""
        promoted = self._promotions.lacked_claim(run)
        if promoted and (outcome in ("lost", "parked") or any(parent["time"] > promoted for parent in deciding)):
            self.seen["continuations released by an ending that a promoted standby lacked"] += 1
            return True
        return False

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
                    if not _finished(slots[slot]) and not self._rollbacks.took_slot(name, slot):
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
            if self._deaths.frozen(run, run["end"] or run["time"]):
                self.seen["serial runs left out, as their worker was frozen until dead"] += 1
                continue
            self.seen["serial runs checked for overlap"] += 1
            overlaps = longest and run["time"] < longest["end"]
            if overlaps and (self._promotions.lacked_claim(longest) or run["time"]) < run["time"]:
                self.seen["overlaps with a run whose claim a promoted standby lacked"] += 1
            elif overlaps:
                self.damage[OVERLAPS].append(
                    f"{run['name']} [{run['id']}] began in {longest['name']} [{longest['id']}]"
                )
            if run["end"] and not (longest and longest["end"] > run["end"]):
                longest = run

    def _check_limits(self):
        by_limit = defaultdict(list)
        for run in sorted(self._events["start"], key=lambda run: run["time"]):
            for limit in LIMITS.get(run.get("key"), ()):
                by_limit[limit].append(self._attempts.get((run["id"], run["attempt"])))
        for limit, runs in by_limit.items():
            runs = sorted({id(run): run for run in runs if run}.values(), key=lambda run: run["time"])
            self.seen["starts checked against a limit"] += len(runs)
            if limit.concurrent:
                self._check_concurrent(limit, runs)
            else:
                self._check_rate(limit, runs)

    def _check_concurrent(self, limit, runs):
        """As for overlaps, a run that was killed counts only at its start."""
        running = []
        for run in runs:
            if self._deaths.frozen(run, run["end"] or run["time"]):
                self.seen["limited runs left out, as their worker was frozen until dead"] += 1
                continue
            running = [other for other in running if (other["end"] or 0) > run["time"]]
            known = [other for other in running if (self._promotions.lacked_claim(other) or run["time"]) >= run["time"]]
            if len(known) >= limit.concurrent:
                self.damage[OVER_LIMIT].append(f"{run['name']} began beside {[other['name'] for other in known]}")
            elif len(running) >= limit.concurrent:
                self.seen["overlaps with a run whose claim a promoted standby lacked"] += 1
            running.append(run)

    def _check_rate(self, limit, runs):
        """A process that is stalled between its turn and its first line starts late, once."""
        count, period = limit.rate
        for place, first in enumerate(runs[: -count - 1]):
            if runs[place + count + 1]["time"] < first["time"] + period:
                window = [run for run in runs[place : place + 4 * count] if run["time"] < first["time"] + period]
                stalled = {
                    run["pid"]
                    for run in window
                    if any(each["since"] < run["time"] < each["time"] + 1 for each in self._events["fault"])
                }
                if len(window) - len(stalled) > count + 1:
                    self.damage[OVER_LIMIT].append(f"{len(window)} starts in {period} s from {first['name']}")
                else:
                    self.seen["periods over a rate by one start for each process that a fault may have stalled"] += 1

    def _records(self, outcome):
        return [record for record in self._events["record"] if record["outcome"] == outcome]

    def _check_unmoved(self):
        """It may stand still only if its task was running just then, or it waited in a line that was moving."""
        limited = [start for start in self._events["start"] if start.get("key")]
        for firing in self._events["unmoved"]:
            run = self._attempts.get((firing["id"], firing["attempt"]))
            if run and not firing["claimed"] and _line_moved(run, firing, limited):
                self.seen["firings that stood in a moving line for a limit"] += 1
            elif not (firing["claimed"] and run and run["time"] < firing["time"] < (run["end"] or 0)):
                state = "claimed" if firing["claimed"] else "queued"
                self.damage[UNMOVED].append(f"{firing['id']} was still {state} after {firing['seconds']} s")

    def _check_called_lost(self):
        """An attempt was called lost if its record says so, or if another followed that it had not asked for."""
        self.seen["attempts checked for being called lost"] = len(self._attempts)
        verdicts = {(record["id"], record["attempt"]): record["ended"] for record in self._records("lost")}
        for (id, attempt), run in self._attempts.items():
            following = None if run.get("retries") else self._attempts.get((id, attempt + 1))
            when = verdicts.get((id, attempt)) or (following and following["time"])
            if not when or not run["end"] or self._deaths.befell(run, when):
                continue
            if run.get("retries") and id in self._rollbacks.ids:
                continue  # what was lost is the retry, which a record does not count as it was never claimed
            self.damage[CALLED_LOST].append(f"attempt {attempt} of {run['name']} [{id}] ended on a live worker")

    def _check_unreported(self):
        if self._events["rolled_back"]:
            self.seen["runs on a worker without Chains"] = len(self._events["unreported"])
            self.seen["firings lost in the name of such a worker"] = len(self._rollbacks.ids)
        earlier = set()
        for run in self._events["unreported"]:
            key = run["id"], run["attempt"]
            other = self._attempts.get(key)
            if other and self._promotions.lacked_claim(other):
                self.seen["runs repeated, as a promoted standby lacked their claim"] += 1
            elif other and self._promotions.lacked_sending(run):
                self.seen["unreported runs repeated, as a promoted standby lacked their sending"] += 1
            elif other or key in earlier:
                when = f"{other['time'] - run['time']:+.1f} s from then" if other else "before"
                self.damage[UNREPORTED_TWICE].append(f"attempt {key[1]} of {key[0]} ran on {run['worker']}, and {when}")
            earlier.add(key)

    def _check_refused(self):
        told = {record["id"] for record in self._records("not_executed") if "x-max-priority" in record["reason"]}
        for refused in self._events["refused"]:
            self.seen["jobs sent to a refused queue"] += len(refused["ids"])
            self.damage[NOT_REFUSED] += [id for id in refused["ids"] if id not in told]
            self._parked |= {(id, "error") for id in refused["ids"]}  # for an operator to mend and reset


def _together(endings):
    endings = list(endings)
    outcomes = {outcome for outcome, _ in endings}
    worst = next((each for each in (None, "failed", "lost", "discarded") if each in outcomes), "succeeded")
    return "failed" if worst == "lost" else worst, [run for _, runs in endings for run in runs]


def _line_moved(run, unmoved, limited):
    """Whether others under the same limits started while it stood still."""
    return any(
        other["key"] == run.get("key") and unmoved["time"] - unmoved["seconds"] < other["time"] < unmoved["time"]
        for other in limited
    )


def _finished(runs):
    """The last attempt, if it reached the end of the task and asked for no retry."""
    last = max(runs, key=lambda run: run["attempt"], default=None)
    return last if last and last["end"] and not last.get("retries") else None


def _attempts(runs):
    return ", ".join(f"attempt {run['attempt']} of {run['id']}" for run in runs) or "it never started"
