"""Times many short steps of each tool, with Pilot and with that tool's own runners, and prints a Markdown table.

Each run is a script in a new process and folder, timed from its start to its exit. It takes the runner's name and the
number of steps, uses two cores, and prints as its last line the JSON list of what step n gave, which must be n * n.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from pilot.system.linux import adopt_orphans
from tests.support import end_processes_of, eventually, processes_of

SCRIPTS = Path(__file__).with_name("steps")
# Each tool has its script, and the runners to compare with Pilot.
TOOLS = {
    "nipype": ("nipype_steps.py", ["MultiProc", "MultiProc, polling every 10 ms"]),
    "slurminade": ("slurminade_steps.py", ["SubprocessDispatcher", "DirectCallDispatcher"]),
    "joblib": ("joblib_steps.py", ["loky"]),
    "Snakemake": ("snakemake_steps.py", ["Pilot, --jobs 2", "--cores 2"]),
}


def cpu_time_of_children() -> float:
    """Pilot's service and agent outlive their parents. This process adopts them, so their time counts too."""
    try:
        while True:
            os.wait()
    except ChildProcessError:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime


def time_run(script: str, runner: str, steps: int) -> tuple[float, float]:
    """The wall time and the CPU time of one run."""
    with tempfile.TemporaryDirectory() as folder:
        home = f"{folder}/state"
        environment = os.environ | {"PILOT_HOME": home, "PILOT_DB_URL": "", "NO_ET": "1", "NIPYPE_NO_ET": "1"}
        command = [sys.executable, str(SCRIPTS / script), runner, str(steps)]
        cpu_time, began = cpu_time_of_children(), time.perf_counter()
        try:
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            seconds = time.perf_counter() - began
            if done.returncode:
                sys.exit(f"{script} failed with {runner}:\n{done.stderr[-4000:]}")
            eventually(lambda: not processes_of(home), what="The end of the run's processes")
        finally:
            end_processes_of(home)
    if json.loads(done.stdout.splitlines()[-1]) != [n * n for n in range(steps)]:
        sys.exit(f"{script} gave wrong results with {runner}")
    return seconds, cpu_time_of_children() - cpu_time


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.integrations", description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"{', '.join(TOOLS)} (default: all)")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="the runners whose names have one of these")
    options = parser.parse_args()
    if unknown := set(options.tools) - set(TOOLS):
        parser.error(f"there is no tool {unknown.pop()!r}. Choose from {', '.join(TOOLS)}.")
    adopt_orphans()
    print("| Tool | Runner | Seconds | CPU seconds |\n|---|---|---|---|")
    for tool in options.tools or TOOLS:
        script, others = TOOLS[tool]
        runners = [runner for runner in ["Pilot", *others] if any(word in runner for word in options.only)]
        runs = defaultdict(list)
        for _ in range(options.rounds):  # The runners take turns, so that a noisy spell falls on all alike.
            for runner in runners:
                runs[runner].append(time_run(script, runner, options.steps))
        for runner, figures in runs.items():
            columns = zip(*figures, strict=True)
            cells = [f"{statistics.median(each):.1f} ({min(each):.1f}-{max(each):.1f})" for each in columns]
            print(f"| {tool} | {runner} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
