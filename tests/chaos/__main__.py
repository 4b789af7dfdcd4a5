"""Runs a round of faults on each broker, on servers that it starts itself, and prints the audit.

It exits with 1 if there is any damage. tests/chaos/README.md says what each figure counts.
"""

import argparse
import random
import signal
import sys
from pathlib import Path

from tests.chaos import rounds
from tests.chaos.faults import DECK

_FINDINGS_SHOWN = 10


def _count(text):
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one, which is shown")
    parser.add_argument("--broker", choices=["redis", "rabbitmq"], action="append", help="default: one after the other")
    parser.add_argument("--database", choices=["postgres", "mariadb"], default="postgres")
    parser.add_argument("--firings", type=_count, default=3000, help="at least, on each broker (default: %(default)s)")
    parser.add_argument("--faults", type=_count, default=20, help="on each broker (default: %(default)s)")
    parser.add_argument("--only", choices=DECK, action="append", help="inject only these kinds of fault")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the journal and the logs here")
    return parser.parse_args()


def _show(result):
    audit = result.audit
    print(f"  took {result.seconds:.0f} s" + ("" if result.finished else ", and GAVE UP before the end of the load"))
    print(
        f"  {result.faults.total():>8,} faults: "
        + ", ".join(f"{n} {kind}" for kind, n in sorted(result.faults.items()))
    )
    for what, count in audit.seen.items():
        print(f"  {count:>8,} {what}")
    print("  damage:")
    for figure, findings in {**audit.damage, "nodes that crashed or would not stop": result.exits}.items():
        print(f"  {len(findings):>8,} {figure}")
        for finding in findings[:_FINDINGS_SHOWN]:
            print(f"             {finding}")


def main():
    options, damaged = _options(), False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    for broker in options.broker or ("redis", "rabbitmq"):
        print(f"{broker} with {options.database}, seed {options.seed}")
        result = rounds.run(
            broker,
            options.seed,
            options.firings,
            options.faults,
            database=options.database,
            kinds=set(options.only or DECK),
            keep=options.keep and options.keep / broker,
            say=lambda text: print(f"  {text}", file=sys.stderr),
        )
        _show(result)
        damaged |= bool(result.audit.found or result.exits or not result.finished)
    return int(damaged)


if __name__ == "__main__":
    sys.exit(main())
