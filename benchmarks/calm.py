"""Measuring again when a virtual machine's host has taken the processors away meanwhile."""

from pathlib import Path

from benchmarks.results import Result
from benchmarks.rig import progress

MOST_STOLEN = 0.02  # of the processors' time
TRIES = 6


def _ticks():
    counts = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return counts[7], sum(counts)


def calmly(result, turn):
    """Add to `result` the figures that `turn` adds to its argument, from the first calm try or else the calmest.

    The choice goes by the kernel's count of stolen time, and never by the figures.
    """
    tried = []
    while len(tried) < TRIES and (not tried or tried[-1][0] > MOST_STOLEN):
        before = _ticks()
        turn(own := Result(result.size))
        stolen, passed = (now - then for now, then in zip(_ticks(), before, strict=True))
        tried.append((share := stolen / max(passed, 1), own))
        if share > MOST_STOLEN:
            progress(f"    the host took {share:.0%} of the time")
    share, own = min(tried, key=lambda each: each[0])
    for figure in own.figures:
        for value in figure["values"]:
            result.add(figure["what"], figure["side"], figure["unit"], value, figure["note"])
    result.stolen.append(round(share, 4))
