"""A pilot that is a Slurm job, submitted from this host or over ssh."""

import contextlib
import math
import re
import shlex
import time
from collections.abc import Mapping

from pilot.launchers.base import JobState, JobStatus
from pilot.launchers.ssh.shell import NoAnswer, Refused
from pilot.launchers.ssh.shell_launcher import ShellLauncher
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec

# The job script asks Slurm's controller once, so that the agents need not. See agent/node/allocation.py.
PROLOGUE = r"""export PILOT_SLURM_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,)
export PILOT_SLURM_END=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s timeout 30 squeue -h -j "$SLURM_JOB_ID" -o %e)}
export PILOT_SLURM_MPI=$SLURM_MPI_TYPE
if [ -z "$PILOT_SLURM_MPI" ] && timeout 30 scontrol show config | grep -Eq '^MpiDefault *= *(none|\(null\))'; then
  srun --mpi=list 2>&1 | grep -qw pmix && PILOT_SLURM_MPI=pmix
fi
unset ${!SLURM_NTASKS@} ${!SLURM_STEP@} ${!SLURM_CPU_BIND@} SLURM_NPROCS SLURM_DISTRIBUTION
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK
unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | wc -l)"""
# One agent on each node, with all that the job has there. Without --overlap no other step could start.
AGENT_STEP = (
    'srun --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --overlap --whole --cpu-bind=none --mpi=none '
    "--kill-on-bad-exit --wait=0 --export=ALL --input=none"
)

_OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_JWT", "PMIX_MCA_")
_CRASHED = {"BOOT_FAIL", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_ENDED = {*_CRASHED, "CANCELLED", "COMPLETED", "DEADLINE", "PREEMPTED", "TIMEOUT"}
_RUNNING = {"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING"}
_LOST_REPLY = re.compile("timed out|Zero Bytes were transmitted|connection failure|receive failure", re.IGNORECASE)
_SETS_CORES = re.compile(r"-[nc]|--(ntasks|cpus-per|exclusive|oversubscribe)")
# A user's defaults for these commands would filter or reshape their answers.
_PLAIN = "unset ${!SQUEUE_@} ${!SCANCEL_@}; "


def sbatch_options(spec: PilotSpec) -> list[str]:
    """The flags that ask for the spec's totals, followed by the user's own, which win."""
    own = [word for each in spec.batch_options for word in _words(each)]
    gpus, nodes = spec.gpus if isinstance(spec.gpus, int) else None, spec.nodes
    mebibytes = (spec.memory or 0) / (1 << 20)
    amounts: dict[str, float | None] = {"nodes": nodes, "time": (spec.seconds or 0) / 60}
    if nodes:
        amounts |= {"ntasks-per-node": (spec.cores or 0) / nodes, "gpus-per-node": (gpus or 0) / nodes}
        amounts["mem"] = mebibytes / nodes
    elif spec.cores:  # Slurm chooses how many nodes that takes
        amounts |= {"ntasks": spec.cores, "gpus": gpus, "mem-per-cpu": mebibytes / spec.cores}
    else:
        amounts |= {"gpus": gpus, "mem": mebibytes}
    options = [f"--{name}={math.ceil(amount)}" for name, amount in amounts.items() if amount]
    options += [f"--{name}={text}" for name, text in (("partition", spec.queue), ("account", spec.project)) if text]
    if nodes and not spec.cores and not any(map(_SETS_CORES.match, own)):
        options.append("--exclusive")
    if spec.after_job:
        own.append(f"--dependency=afterany:{spec.after_job.partition(';')[0]}")
    return options + own


def _words(option: str) -> list[str]:
    """`--name=any text` is one word; `-C gpu` and `--qos high` are two; `-C gpu --exclusive` is three."""
    if re.match(r"--[\w-]+=|[^-]", option):
        return [option]
    flags = re.split(r"\s+(?=--?[a-zA-Z])", option)
    return [word for flag in flags for word in (_words(flag) if len(flags) > 1 else flag.split(None, 1))]


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """A job that is submitted from within another must not inherit that job's Slurm variables."""
    if "SLURM_JOB_ID" not in environment:
        return dict(environment)
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(_OF_A_JOB) or name.startswith(_OF_THE_CLUSTER)
    }


class SlurmLauncher(ShellLauncher):
    batch = True
    command_timeout = 60.0
    unlisted_timeout = 60.0  # a job that Slurm has not listed for this many seconds counts as gone
    _unlisted_since: float | None = None

    def environment(self) -> dict[str, str]:
        return outside_any_job(super().environment())

    def launch(self) -> str:
        self.prepare(AGENT_STEP, PROLOGUE, on_nodes=True)
        output = f"{self.folder.replace('%', '%%')}/agent.log"
        # The name is the tag by which the job is found again. A requeued job would come back to a pilot that has ended.
        fixed = [f"--job-name={self.request.pilot}", "--no-requeue", "--parsable", "--open-mode=append"]
        fixed += [f"--chdir={self.folder}", f"--output={output}"]
        command = shlex.join(["sbatch", *sbatch_options(self.request.spec), *fixed])
        try:
            answer = self._slurm(f"{command} {self.file('start')} >{self.file('job')} && cat {self.file('job')}")
        except (NoAnswer, Refused) as error:
            if isinstance(error, NoAnswer) or _LOST_REPLY.search(str(error)):
                return self._await_listing(error)
            self.gone()
            raise
        return _job_in(answer) or self._await_listing(Refused(f"sbatch named no job: {answer}"))

    def find(self) -> str | None:
        listing = f"squeue --noheader --states=all --user=$(id -u) --name={shlex.quote(self.request.pilot)} --format=%i"
        return _job_in(self._slurm(f"cat {self.file('job')} 2>/dev/null; {listing}"))

    def status(self, job: str) -> JobStatus:
        try:
            answer = self._slurm(f"squeue --noheader --states=all --format='%T|%r' {_selecting(job, '--jobs=')}")
        except (NoAnswer, Refused) as error:
            if "Invalid job id" not in str(error):
                self._unlisted_since = None
                return JobStatus(JobState.UNKNOWN, str(error))
            answer = ""
        if "|" not in answer:
            self._unlisted_since = self._unlisted_since or time.monotonic()
            if time.monotonic() - self._unlisted_since < self.unlisted_timeout:
                return JobStatus(JobState.UNKNOWN)
            return self.gone(f"Slurm no longer knows its job {job}")
        self._unlisted_since = None
        state, _, reason = answer.splitlines()[-1].partition("|")
        if state in _ENDED:
            detail = "" if reason == "None" else f" ({reason})"
            if reason == "JobLaunchFailure" or reason.startswith("RaisedSignal:53"):  # it could not open its log
                detail += f". The nodes must be able to write {self.folder}: put PILOT_HOME on a shared file system"
            return self.gone(f"its Slurm job {job} ended as {state}{detail}", state in _CRASHED)
        if state in _RUNNING:
            return JobStatus(JobState.RUNNING)
        return JobStatus(JobState.PENDING, state.capitalize() if reason == "None" else reason)

    def cancel(self, job: str) -> None:
        self._slurm(f"scancel {_selecting(job, '')}")

    def _slurm(self, script: str) -> str:
        return self.run(_PLAIN + script, self.command_timeout)

    def _await_listing(self, error: PilotException) -> str:
        """The controller may have taken the job without answering. It is never submitted again."""
        deadline = time.monotonic() + 2 * self.unlisted_timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(NoAnswer, Refused):
                if job := self.find():
                    return job
            time.sleep(self.poll_interval)
        raise PilotException(f"{error}\nNo job named {self.request.pilot} has appeared in the queue since.")


def _job_in(text: str) -> str | None:
    """The first line that is a job id, followed by `;cluster` if it went to another cluster."""
    found = re.search(r"^\d+(;\S+)?$", text, re.MULTILINE)
    return found[0] if found else None


def _selecting(job: str, flag: str) -> str:
    number, _, cluster = job.partition(";")
    return shlex.join([*([f"--clusters={cluster}"] if cluster else []), flag + number])
