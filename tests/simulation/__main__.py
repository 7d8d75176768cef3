"""Replay a seed with a trace: `python -m tests.simulation 17`. Or try a range: `python -m tests.simulation 0 5000`."""

import sys

from .oracle import Violation
from .world import World


def main(first, end=None):
    if end is None:
        print("journal digest", World(first, verbose=True).run())
        return 0
    failed = 0
    for seed in range(first, end):
        try:
            World(seed).run()
        except (Violation, Exception) as error:
            failed += 1
            print(f"seed {seed}: {error!r:.200}", flush=True)
    print(f"{failed} of {end - first} seeds failed")
    return int(failed > 0)


sys.exit(main(*map(int, sys.argv[1:])))
