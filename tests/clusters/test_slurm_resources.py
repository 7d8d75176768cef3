"""A Slurm pilot takes all that its job was given, and its MPI units are right or fail. The user is not root."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.clusters.looking import MPI_LIBRARIES, missing_mpi
from tests.servers import lacking, require
from tests.support import eventually

_WORLD = r"""#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
  int rank, size;
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Allreduce(&(int){1}, &size, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  printf("%d/%d %s %s\n", rank, size, getenv("PILOT_RANK"), getenv("CUDA_VISIBLE_DEVICES"));
  return MPI_Finalize();
}
"""
_ALL_SIX_GPUS = """
    (pilot,) = manager.get_pilots()
    assert pilot.wait(ACTIVE) == ACTIVE, pilot.reason
    assert [(node["cores"], node["gpus"]) for node in pilot.resource_detail["nodes"]] == [(4, ["0", "1"])] * 3
    for ranks in (6, 4):  # The second is a step on fewer nodes than the job has.
        unit = {"command": "echo $(hostname):$CUDA_VISIBLE_DEVICES", "mpi": True, "cores": ranks, "gpus": ranks}
        assert len(set(manager.submit_units(unit).result().split())) == ranks
"""


def test_mpi_programs_of_each_library_form_one_world_or_fail(as_user, user_folder):
    require(missing_mpi() or lacking(["gcc"], "gcc libc6-dev"))
    for program, name in (("open", "Open MPI 5"), ("mpich", "MPICH")):
        prefix = Path(MPI_LIBRARIES[name]["MPI4PY_LIBMPI"]).parents[1]
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
        subprocess.run(["gcc", "-xc", "-", *flags, "-o", user_folder / program], input=_WORLD.encode(), check=True)
    (user_folder / "no-mpiexec").mkdir()
    for name in ("bash", "srun", "grep", "ldd", "taskset", "uname", "mkdir", "tee"):
        (user_folder / "no-mpiexec" / name).symlink_to(shutil.which(name, path=os.defpath))
    as_user("""
        def world(manager, ranks, environment={}, **fields):
            unit = {"mpi": True, "cores": ranks, "gpus": ranks, "cwd": ".", "environment": environment, "timeout": 60}
            return manager.submit_units(unit | fields)

        def is_right(unit, ranks):
            assert sorted(unit.result().splitlines()) == [f"{n}/{ranks} {n} {n % 2}" for n in range(ranks)]

        def is_stopped(unit, library):
            assert unit.wait() == FAILED and f"uses {library}" in unit.reason, (unit.reason, unit.stdout)

        with Session("managed") as session:
            manager = manager_with(session, {"resource": "slurm", "nodes": 2, "gpus": 4})
            for program in ("./open", "./mpich"):  # The mpiexec on PATH is that of neither.
                for ranks in (4, 2):
                    is_right(world(manager, ranks, executable=program), ranks)
            of_slurm_24 = {"HYDRA_BOOTSTRAP": "slurm", "HYDRA_LAUNCHER_EXTRA_ARGS": "--external-launcher"}
            is_right(world(manager, 2, MPI_LIBRARIES["MPICH"] | of_slurm_24, command="./mpich; true"), 2)

            # A shell hides the program from Pilot.
            bare = {"PATH": os.path.abspath("no-mpiexec")}
            unknown = [world(manager, 2, bare, command="true; ./open") for _ in range(2)]
            for unit in unknown:
                is_right(unit, 2)
            assert sum("cannot tell which MPI library" in unit.stderr for unit in unknown) == 1
            is_stopped(world(manager, 4, bare | {"SLURM_MPI_TYPE": "pmi2"}, command="true; ./open"), "Open MPI")
            is_stopped(world(manager, 4, bare | {"SLURM_MPI_TYPE": "none"}, command="true; ./mpich"), "MPICH")
            is_stopped(world(manager, 2, command="true; ./mpich"), "MPICH")
    """)


def test_a_pilot_has_all_that_its_job_was_given_in_every_way_of_asking(as_user):
    as_user(
        """
session = Session("managed")
manager = manager_with(session, {"resource": "slurm", "cores": 12, "gpus": 6})
if True:"""
        + _ALL_SIX_GPUS
        + """
    pilot.cancel()
    by_task, whole, by_gpu = PilotManager(session).submit_pilots([
        {"resource": "slurm", "batch_options": ["--nodes=1", "--ntasks=2", "--gpus-per-task=1"]},
        {"resource": "slurm", "nodes": 1},
        {"resource": "slurm", "nodes": 1, "cores": 2, "gpus": 2, "batch_options": ["--mem-per-gpu=300M"]},
    ])
    for pilot, cores, mebibytes, gpus in ((by_task, 2, 200, 2), (whole, 4, 2000, None), (by_gpu, 2, 600, 2)):
        assert pilot.wait(ACTIVE) == ACTIVE, pilot.reason
        (node,) = pilot.resource_detail["nodes"]
        assert (node["cores"], node["memory"] >> 20) == (cores, mebibytes) and gpus in (None, len(node["gpus"])), node
    said = "a hardware thread. The cores are from the Slurm job; the memory is from the Slurm job; the GPUs are from $"
    assert said in by_gpu.stderr
    session.close()
"""
    )


def test_an_allocation_has_all_the_gpus_of_a_job_that_asked_for_a_total(cluster, script, user_folder):
    opening = 'with Session("managed") as session:\n    manager = manager_with(session, {"resource": "allocation"})'
    inside = script(f'{opening}{_ALL_SIX_GPUS}print("all is well")', user_folder)
    line = shlex.join(["env", f"PILOT_HOME={user_folder}/state", *inside])
    shape = ["-N3", "-n12", "--gpus=6", "--output=job.log"]
    cluster.run("login", "sbatch", *shape, "--wrap", line, user=True, cwd=user_folder)
    eventually(lambda: not cluster.jobs(), 150)
    assert "all is well" in (said := (user_folder / "job.log").read_text()), said


def test_a_unit_that_the_jobs_memory_limit_kills_fails_alone(as_user, user_folder):
    """The fixture has no cgroups. So the unit gets the kernel's KILL, and srun and squeue say what they then would."""
    (user_folder / "bin").mkdir()
    shims = {
        "srun": '[ "$1" = --mpi=list ] || echo $SLURM_OOM_KILL_STEP >~/kills-step\n"$real" "$@"; exit 1',
        "squeue": 'set -o pipefail; "$real" "$@" | sed "s/|FAILED|.*/|OUT_OF_MEMORY|None/"',
    }
    for name, text in shims.items():
        (user_folder / "bin" / name).write_text(f"#!/bin/bash\nreal={shutil.which(name)}\n{text}\n")
        (user_folder / "bin" / name).chmod(0o755)
    as_user("""
        os.environ["PATH"] = os.path.abspath("bin") + ":" + os.environ["PATH"]
        with Session("managed") as session:
            manager = manager_with(session, {"resource": "slurm", "cores": 1, "idle_timeout": 2})
            killed, after = manager.submit_units([{"command": "kill -KILL $$"}, {"executable": "true"}])
            assert manager.wait_units() == [FAILED, DONE]
            assert killed.attempts[-1].out_of_memory and "out of memory" in killed.reason, killed.reason
            (pilot,) = manager.get_pilots()
            assert pilot.wait() == DONE, pilot.reason
            assert sh("cat ~/kills-step") == "0"
            eventually(lambda: "FAILED" in sh(f"scontrol show job {pilot.resource_detail['job']}"))
    """)
