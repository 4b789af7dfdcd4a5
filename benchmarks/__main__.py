"""Measure celery-chains beside its peers. Exits with 1 if a target is missed, and with 2 if a row fails."""

import argparse
import compileall
import math
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import machine, rendering, results
from benchmarks.catalog import ROWS, SUITES
from benchmarks.rig import ROOT, SERVICES, Plan, progress

RESULTS = ROOT / "benchmarks" / "results.json"
TRIALS = ROOT / "build" / "bench-trials.json"


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"Rows: {', '.join(ROWS)}.")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="rows to run (default: the main suite)")
    add("--suite", action="append", default=[], choices=[*SUITES, "all"], help="may be given several times")
    add("--scale", type=float, default=1, metavar="X", help="multiply the size of the work")
    add("--only-us", action="store_true", help="leave the peers out")
    add("--repeats", type=int, metavar="N", help="at most so many repeats")
    add("--profile", choices=["py-spy", "cprofile"], help="profile our processes into build/profiles/")
    add("--profile-only", choices=["beat", "worker"], default="all", help="and only this one")
    add("--results", type=Path, metavar="FILE", help="default: benchmarks/results.json, or one in build/ for a trial")
    add("--render", action="store_true", help="run nothing, and fill the page and its chart from the results")
    add("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page that --render fills")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    if not 0 < options.scale < math.inf or (options.repeats is not None and options.repeats < 1):
        parser.error("--scale and --repeats take a number above 0.")
    if options.render and (options.rows or options.suite):
        parser.error("--render runs nothing. Run the rows first, then render.")
    trial = options.scale != 1 or options.only_us or options.repeats or options.profile
    options.results = options.results or (TRIALS if trial else RESULTS)
    if options.render and not options.results.exists():
        parser.error(f"{options.results} does not exist. Run some rows first.")
    return options


def plan_of(name, options):
    own = ROWS[name].plan
    asked = {
        "scale": options.scale * own.get("scale", 1),
        "only_us": options.only_us or own.get("only_us", False),
        "most_repeats": options.repeats or own.get("most_repeats"),
    }
    return Plan(name, **own | asked, profiler=options.profile, profiled=options.profile_only)


def main():
    options = parse()
    if options.render:
        rendering.render(results.load(options.results), options.page)
        return 0
    for variable, url in SERVICES.items():
        os.environ[variable] = os.environ.get(variable) or url
    for variable in list(os.environ):  # these would win over the private settings of the client
        if variable.startswith(("CELERY_", "CHAINS_")) and not variable.startswith("CHAINS_TEST_"):
            del os.environ[variable]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    for package in ("beatstore", "celery_chains", "benchmarks"):  # as pip has done for the peers
        compileall.compile_dir(ROOT / package, quiet=1)
    suites = SUITES if "all" in options.suite else options.suite or ([] if options.rows else ["main"])
    names = list(dict.fromkeys([*options.rows, *(name for name, row in ROWS.items() if row.suite in suites)]))
    hardware, measured = machine.describe(), {}
    for place, name in enumerate(names, 1):
        progress(f"{name} ({place} of {len(names)})")
        began = time.monotonic()
        try:
            result = ROWS[name].measure(plan_of(name, options))
        except Exception:
            traceback.print_exc()
            continue
        measured[name] = vars(result) | {"machine": hardware, "seconds": round(time.monotonic() - began)}
        results.merge(options.results, name, measured[name])
    rendering.show(measured)
    if measured:
        print(f"Merged into {options.results}")
    if failed := [name for name in names if name not in measured]:
        print(f"Failed, with no figures: {', '.join(failed)}")
        return 2
    return int(not all(results.reaches(target, "must") for row in measured.values() for target in row["targets"]))


if __name__ == "__main__":
    sys.exit(main())
