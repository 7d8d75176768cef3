"""A slurminade user's script: `python slurminade_study.py RUNNER` prints the files that it leaves in its folder.

RUNNER is "SubprocessDispatcher", or a JSON object of the arguments of `pilot.start`.
"""

import json
import sys
from pathlib import Path

import slurminade

slurminade.update_default_configuration(partition="debug", mail_type="NONE")
SOLVER = {}


@slurminade.node_setup
def load_solver():
    SOLVER["base"] = 7


@slurminade.slurmify(time="0:30")
def prepare(sizes):
    Path("instances.json").write_text(json.dumps({"sizes": sizes, "as": type(sizes).__name__}))


@slurminade.slurmify(cpus_per_task=2, mem="50M")
def solve(index, *, power):
    size = json.loads(Path("instances.json").read_text())["sizes"][index]
    Path(f"solution-{index}.part").write_text(f"{SOLVER['base'] * size**power}\n")


@slurminade.slurmify
def total():
    Path("total.txt").write_text(str(sum(map(int, Path("all.txt").read_text().split()))))


@slurminade.slurmify
def crash():
    raise ValueError("no such instance")


def study():
    after = (lambda function, _: function) if slurminade.get_dispatcher().is_sequential() else type(solve).wait_for
    prepared = prepare.distribute((3, 1, 4, 1, 5))
    with slurminade.JobBundling(max_size=2) as bundle:
        for index in range(5):
            after(solve, prepared).distribute(index, power=2)
        solved = bundle.flush()
    after(slurminade.shell, solved).distribute("cat solution-*.part > all.txt")
    crash.distribute()
    slurminade.join()
    total.distribute_and_wait()
    slurminade.sbatch(["./stamp"])
    slurminade.join()
    slurminade.srun("./report")


def main(runner):
    for name, line in ("stamp", "cp total.txt stamp.txt"), ("report", "wc -c < stamp.txt > report.txt"):
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    ran = []
    if runner == "SubprocessDispatcher":
        slurminade.set_dispatcher(slurminade.SubprocessDispatcher())
        study()
    else:
        import pilot
        from pilot.integrations.slurminade import PilotDispatcher

        with pilot.start(**json.loads(runner)) as manager:
            slurminade.set_dispatcher(PilotDispatcher())
            study()
            ran = [(each.name, each.state, each.execution_locations[0].node) for each in manager.get_units()]
    files = {path.name: path.read_text() for path in Path().iterdir() if path.suffix in (".json", ".part", ".txt")}
    print(json.dumps({"files": files, "units": ran}))


if __name__ == "__main__":
    main(sys.argv[1])
