"""Runs commands, function graphs, nested units and staging under faults, and audits them.

By default it runs on this host, on both stores side by side, and then on the tests' Slurm.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.chaos.cluster import ClusterTrial
from tests.chaos.plan import Plan
from tests.chaos.trial import LocalTrial
from tests.servers import slurm

STORES = ("sqlite", "mongo")
# The defaults, by whether the run is on the cluster and whether it is short
SIZES = {
    (False, False): {"units": 20_000, "wave": 500, "faults": 100, "every": 2.0},
    (False, True): {"units": 1000, "wave": 125, "faults": 12, "every": 2.0},
    (True, False): {"units": 1000, "wave": 100, "faults": 56, "every": 6.0},
    (True, True): {"units": 200, "wave": 50, "faults": 14, "every": 6.0},
}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--store", choices=STORES, help="run only on this host, with this store")
    where.add_argument("--cluster", action="store_true", help="run only on Slurm, with the managed store; needs root")
    parser.add_argument("--short", action="store_true", help="take smaller defaults, for a few minutes in all")
    parser.add_argument("--units", type=int, help="the number of plain commands")
    parser.add_argument("--wave", type=int, help="the other kinds of work come once for so many commands")
    parser.add_argument("--faults", type=int, help="at least so many faults in each run; 0: none")
    parser.add_argument("--every", type=float, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=1, help="of the work and the faults; timing still varies")
    chosen = parser.parse_args()
    parser.set_defaults(**SIZES[chosen.cluster, chosen.short])
    return parser.parse_args()


def run_all():
    command = [sys.executable, "-m", "tests.chaos", *sys.argv[1:]]
    codes = [run.wait() for run in [subprocess.Popen([*command, "--store", store]) for store in STORES]]
    if problem := slurm.missing():
        print(f"slurm: skipped. {problem}")
    else:
        codes.append(subprocess.call([*command, "--cluster"]))
    return max(map(abs, codes))


def main():
    options = parse()
    if (name := "slurm" if options.cluster else options.store) is None:
        return run_all()
    if options.cluster and (problem := slurm.missing()):
        return problem
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The run then cleans up, as after Ctrl-C.
    folder = Path(tempfile.mkdtemp(prefix=f"pilot-chaos-{name}-"))
    print(f"{name}: seed {options.seed}, in {folder}", flush=True)
    plan = Plan(folder, options.seed, options.units, options.wave, options.faults, options.every, options.cluster)
    trial = ClusterTrial(plan) if options.cluster else LocalTrial(plan, name)
    problems = trial.run()
    if trial.evidence:
        print(trial.summary())
    if problems:
        print(f"{name}: {len(problems)} problems; the folder is kept", *problems[:20], sep="\n  ")
        return 1
    print(f"{name}: passed")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
