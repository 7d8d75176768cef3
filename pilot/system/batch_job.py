"""The batch job that this process runs in, if it runs in one."""

import os
import subprocess
from typing import NamedTuple

from . import linux

# For Slurm, PBS, LSF and Grid Engine: the job's id and name, and its index in an array.
_VARIABLES = (
    ("SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_ARRAY_TASK_ID"),
    ("PBS_JOBID", "PBS_JOBNAME", "PBS_ARRAY_INDEX"),
    ("LSB_JOBID", "LSB_JOBNAME", "LSB_JOBINDEX"),
    ("JOB_ID", "JOB_NAME", "SGE_TASK_ID"),
)
_SLURM_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}


class Job(NamedTuple):
    id: str
    name: str
    element: str | None  # its index in an array
    variable: str  # that holds the id


def current_job() -> Job | None:
    for variable, name, index in _VARIABLES:
        # Other programs set JOB_ID too.
        if os.environ.get(variable) and (variable != "JOB_ID" or "SGE_JOB_SPOOL_DIR" in os.environ):
            number = os.environ.get(index, "")
            in_array = number.isdecimal() and (number != "0" or variable != "LSB_JOBID")
            return Job(os.environ[variable], os.environ.get(name, ""), number if in_array else None, variable)
    return None


def job_on_this_node() -> Job | None:
    """As `current_job`, but None in the shell of `salloc`, which has the job's variables on a login node."""
    job = current_job()
    return None if job and job.variable == "SLURM_JOB_ID" and "SLURMD_NODENAME" not in os.environ else job


def first_process(job: Job) -> linux.Process:
    """The oldest ancestor of this process within the job, which is usually the job's script, or else this process."""
    [found] = linux.processes([os.getpid()])
    while linux.environment_value(found.parent, job.variable) == job.id and (parent := linux.processes([found.parent])):
        found = parent[0]
    return found


def has_ended(job: str) -> bool:
    """Whether Slurm says that the job's processes are gone. It cannot know that of a failed node."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--states=all", "--format=%i %A %T", f"--jobs={job}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    # The last element of an array has the array's own id, so the other elements are listed with it.
    states = [words[2] for words in map(str.split, done.stdout.splitlines()) if words[1:2] == [job]]
    return "Invalid job id" in done.stderr or (bool(states) and _SLURM_ENDED.issuperset(states))
