"""What a row measured and how that compares with its targets, as plain data that is kept in a JSON file."""

import json
import math
import statistics


class Result:
    def __init__(self, size):
        self.size, self.figures, self.targets, self.texts = size, [], [], {}
        #: For each turn, the share of the processors' time that the host took.
        self.stolen = []

    def add(self, what, side, unit, value, note=""):
        """One more repeat of a figure."""
        if (figure := self._find(what, side)) is None:
            self.figures.append(figure := {"what": what, "side": side, "unit": unit, "values": [], "note": ""})
        figure["values"].append(value)
        figure["note"] = note or figure["note"]

    def _find(self, what, side):
        return next((each for each in self.figures if (each["what"], each["side"]) == (what, side)), None)

    def add_memory(self, rig):
        for role in rig.running:
            self.add(f"peak memory, {role}", rig.side, "MB", rig.peak_memory(role))

    def limit(self, what, side, most=None, aim=None, *, least=None):
        figure = self._find(what, side)
        self._target(what, statistics.median(figure["values"]), figure["unit"], least or most, aim, least is not None)

    def compare(self, what, side, peer, *, least=None, most=None, aim=None, paired=False):
        """Nothing, if the peer was not run. Repeats that were `paired` in time are divided one by one."""
        if (theirs := self._find(what, peer)) is None:
            return
        ours, theirs = self._find(what, side)["values"], theirs["values"]
        if paired:
            ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
        else:
            ratio = statistics.median(ours) / statistics.median(theirs)
        self._target(what, ratio, f"x {peer}", least or most, aim, least is not None)

    def _target(self, what, value, unit, must, aim, higher):
        self.targets.append({"what": what, "value": value, "unit": unit, "must": must, "aim": aim, "higher": higher})


def reaches(target, level):
    return target["value"] >= target[level] if target["higher"] else target["value"] <= target[level]


def percentile(values, share):
    return sorted(values)[math.ceil(len(values) * share) - 1]


def load(path):
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def merge(path, name, row):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(load(path) | {name: row}, indent=1) + "\n", encoding="utf-8")
