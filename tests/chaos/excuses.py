"""What no scheduler can prevent, each with its proof from the journal. README.md here lists them."""

from collections import defaultdict

_SIGHTING = 3  # seconds from a worker's last reply to remote control until the store has it


class Promotions:
    """A `promotion` is noted while the standby is still read-only. `since` is the time of the last commit it had."""

    def __init__(self, events):
        self._all = events["promotion"]

    def lacked_order(self, order, runs):
        """Its transaction reached into the missing stretch, the standby had none of its jobs, and none ran since."""
        names = {part["name"] for part in order["parts"]}
        return any(
            each["since"] < order["time"] and order["since"] < each["time"] and not names & set(each["jobs"])
            for each in self._all
            if all(run["time"] < each["time"] for run in runs)
        )

    def lacked_claim(self, run):
        """When the standby was promoted, if the run began in the missing stretch and its claim is not there."""
        for each in self._all:
            if each["since"] < run["time"] < each["time"] and [run["id"], run["attempt"]] not in each["claims"]:
                return each["time"]
        return None

    def lacked_sending(self, run):
        """Whether the run began in the missing stretch, and the standby does not know that its message was sent."""
        return any(each["since"] < run["time"] < each["time"] and run["id"] not in each["sent"] for each in self._all)

    def repeated(self, run, runs):
        """Whether its claim was lacking, and the promoted standby then gave out the same work again."""
        promoted = self.lacked_claim(run)
        return bool(promoted) and any(
            other["time"] > promoted
            and other.get("slot") == run.get("slot")
            and (other["id"] != run["id"] or other["attempt"] <= run["attempt"])
            for other in runs
        )


class Rollbacks:
    """The firings that ended as `lost` in the name of a worker without Chains, and were due while that served."""

    def __init__(self, events):
        left = {each["worker"]: each["time"] for each in events["rolled_forward"]}
        self.records = [
            record
            for record in events["record"]
            for each in events["rolled_back"]
            if record["outcome"] == "lost" and f" {each['worker']} " in record["reason"]
            if each["time"] < record["ended"] and record["slot"] < left.get(each["worker"], float("inf")) + _SIGHTING
        ]
        self.ids = {record["id"] for record in self.records}
        self._slots = {(record["trigger"], record["slot"]) for record in self.records}
        self._triggers = {record["trigger"] for record in self.records}
        self._leaders = {record["parent_id"] for record in self.records if record["task"] == "shop.follower"}

    def took_job(self, job):
        if job["kind"] == "step":
            return job["name"] in {record.get("step") for record in self.records}
        return job.get("leader_id") in self._leaders if job["kind"] == "link" else job.get("id") in self.ids

    def took_trigger(self, name):
        return name in self._triggers

    def took_slot(self, trigger, slot):
        return (trigger, slot) in self._slots


class Deaths:
    """What the run itself did to workers."""

    def __init__(self, events):
        self._freezes = events["given_up"]
        self._nodes, self._processes = defaultdict(list), defaultdict(list)
        for each in events["gone"] + [crash for crash in events["crash"] if crash["scope"] == "node"]:
            self._nodes[each["node"]].append(each["time"])
        for each in events["crash"]:
            self._processes[each["pid"]].append(each["time"])
        for each in events["killed"]:
            self._processes[each["process"]].append(each["time"])
        self._last_start = {start["pid"]: start["time"] for start in events["start"]}

    def frozen(self, run, until):
        # Its claim may have come just before the freeze, and its first line just after.
        return any(
            freeze["node"] == run["node"] and freeze["since"] < until and run["time"] < freeze["time"] + 1
            for freeze in self._freezes
        )

    def befell(self, run, until):
        """A pool process's death counts only against the last attempt that it began."""
        own = self._processes[run["pid"]] if self._last_start[run["pid"]] == run["time"] else []
        return any(time < until for time in self._nodes[run["node"]] + own) or self.frozen(run, until)
