"""Runs commands, function graphs, nested units and staging under kills, pauses and blocked pipes, and audits them."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.chaos.plan import Plan
from tests.chaos.trial import Trial

STORES = ("sqlite", "mongo")
SHORT = {"units": 1000, "wave": 125, "faults": 12}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--store", choices=STORES, help="default: both, side by side")
    parser.add_argument("--short", action="store_true", help=f"take these defaults, for about a minute: {SHORT}")
    parser.add_argument("--units", type=int, default=20_000, help="the number of plain commands")
    parser.add_argument("--wave", type=int, default=500, help="the other kinds of work come once for so many commands")
    parser.add_argument("--faults", type=int, default=100, help="at least so many kills and pauses per store; 0: none")
    parser.add_argument("--every", type=float, default=2.0, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=1, help="of the work and the faults; timing still varies")
    if parser.parse_args().short:
        parser.set_defaults(**SHORT)
    return parser.parse_args()


def main():
    options = parse()
    if (store := options.store) is None:
        runs = [subprocess.Popen([sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--store", s]) for s in STORES]
        return max(abs(run.wait()) for run in runs)
    folder = Path(tempfile.mkdtemp(prefix=f"pilot-chaos-{store}-"))
    print(f"{store}: seed {options.seed}, in {folder}", flush=True)
    trial = Trial(Plan(folder, options.seed, options.units, options.wave, options.faults, options.every), store)
    problems = trial.run()
    if trial.evidence:
        print(trial.summary())
    if problems:
        print(f"{store}: {len(problems)} problems; the folder is kept", *problems[:20], sep="\n  ")
        return 1
    print(f"{store}: passed")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
