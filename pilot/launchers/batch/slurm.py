"""Slurm."""

import math
import re
import shlex
from collections.abc import Collection, Mapping

from pilot.launchers.base import JobState, JobStatus, Launch
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec

from . import released, scripts
from .launcher import BatchLauncher
from .layout import JobNode, Layout, RankStarter
from .system import MEBIBYTE, BatchSystem, gpu_count, output_of, own_options

_CRASHED = {"BOOT_FAIL", "NODE_FAIL"}  # FAILED and OUT_OF_MEMORY may come from one unit or one agent.
_STATES = {
    **dict.fromkeys(("CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY"), JobState.GONE),
    **dict.fromkeys(("PREEMPTED", "TIMEOUT", *_CRASHED), JobState.GONE),
    **dict.fromkeys(("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING"), JobState.RUNNING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), JobState.SUSPENDED),
}
_SETS_CORES = re.compile(r"-[nc]|--(ntasks|cpus-per|exclusive|oversubscribe)")
_SETS_MEMORY = re.compile(r"--mem(-per-[cg]pu)?(=|$)")
# A user's defaults for these commands would filter or reshape their answers.
_SQUEUE = "unset ${!SQUEUE_@}; squeue --noheader --states=all --user=$(id -u)"
# srun reads these as options, which would give the agents' step the shape of the user's tasks.
_SHAPES_A_STEP = re.compile(
    "SLURM_(NTASKS|STEP|CPU_BIND|NPROCS|DISTRIBUTION|CPUS_PER_|GPUS(_PER_|$)|GPU_BIND|GRES|TRES_|EXACT|EXCLUSIVE|LABEL)"
    "|SRUN_CPUS_PER_TASK|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
# With these, a unit's srun or MPI would take the shape of the agents' step.
_OF_THE_STEP = (
    "SLURM_(?!JOB|CONF|CLUSTER|SUBMIT|JWT|MEM_PER_|NODELIST|[CG]PUS_ON_NODE|TOPOLOGY)|PMI_(FD|RANK|SIZE)|PMIX_(?!MCA_)"
)
# Each step has all that the job has on its nodes. Without --overlap no other step could start.
_STEP = ["srun", "--overlap", "--whole", "--mem=0", "--cpu-bind=none", "--export=ALL"]
_DAEMONS = [
    *_STEP,
    "--ntasks-per-node=1",
    "--mpi=none",
    "--input=none",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
]
_RANKS = [*_STEP, "--kill-on-bad-exit", "--ntasks={ranks}", "--distribution=arbitrary", "--nodelist={hosts}"]


def sbatch_options(spec: PilotSpec) -> list[str]:
    """The flags that ask for the spec's totals, followed by the user's own, which win."""
    own, gpus, nodes = own_options(spec), gpu_count(spec), spec.nodes
    mebibytes = (spec.memory or 0) / MEBIBYTE
    amounts: dict[str, float | None] = {"nodes": nodes, "time": (spec.seconds or 0) / 60}
    if nodes:
        amounts |= {"ntasks-per-node": (spec.cores or 0) / nodes, "gpus-per-node": gpus / nodes}
        amounts["mem"] = mebibytes / nodes
    elif spec.cores:  # Slurm chooses how many nodes that takes.
        amounts |= {"ntasks": spec.cores, "gpus": gpus, "mem-per-cpu": mebibytes / spec.cores}
    else:
        amounts |= {"gpus": gpus, "mem": mebibytes}
    options = [f"--{name}={math.ceil(amount)}" for name, amount in amounts.items() if amount]
    options += [f"--{name}={text}" for name, text in (("partition", spec.queue), ("account", spec.project)) if text]
    if nodes and not spec.cores and not any(map(_SETS_CORES.match, own)):
        options.append("--exclusive")
        if not mebibytes and not any(map(_SETS_MEMORY.match, own)):
            options.append("--mem=0")  # --exclusive gives all the CPUs, but only the default memory.
    if spec.after_job:
        own.append(f"--dependency=afterany:{spec.after_job.partition(';')[0]}")
    return options + own


class Slurm(BatchSystem):
    title = released.SYSTEM
    job_variable = "SLURM_JOB_ID"
    node_variable = "SLURMD_NODENAME"
    of_a_job = "SLURM_(?!CONF|JWT)|SLURMD_|SRUN_|PMI_|PMIX_(?!MCA_)"
    of_the_site = ("SLURM_",)
    job_id = r"^(\d+(;\S+)?)$"  # A job that went to another cluster has that cluster's name.
    temporary_refusal = (
        r"(QOS|Assoc|Max)\w*SubmitJob|inactive or drain|down, drained or reserved|Unable to contact slurm controller"
        "|temporarily (unavailable|unable)|submissions disabled|in standby mode"
    )
    lost_reply = "timed out|Zero Bytes were transmitted|connection failure|(send|receive) failure"
    unlisted_timeout = 60.0  # Slurm lists ended jobs for minutes, so an absent one is suspect.
    manages_jobs = True

    def submit(self, launch: Launch, folder: str, script: str, site: str) -> str:
        # --export beats a site's SBATCH_EXPORT, and with --no-kill the job goes on when one of its nodes fails.
        usual = ["--export=ALL", "--no-kill", *([f"--exclude={','.join(launch.avoid)}"] if launch.avoid else [])]
        # The name is the tag by which the job is found again. A requeued job would come back to a pilot that has ended.
        fixed = [f"--job-name={launch.pilot}", "--no-requeue", "--parsable", "--open-mode=append"]
        fixed += [f"--chdir={folder}", f"--output={folder.replace('%', '%%')}/agent.log"]
        return shlex.join(["sbatch", *usual, *sbatch_options(launch.spec), *fixed, script])

    def find(self, name: str) -> str:
        return f"{_SQUEUE} --name={shlex.quote(name)} --format=%i"

    def listing(self, jobs: Collection[str]) -> str:
        clusters: dict[str, list[str]] = {}
        for job in jobs:
            number, mark, cluster = job.partition(";")
            clusters.setdefault(mark + cluster, []).append(number)
        lines = ["failed=0"]
        for suffix, numbers in clusters.items():
            options = [*_on_cluster(suffix), f"--jobs={','.join(numbers)}", f"--format=%A{suffix}|%T|%r"]
            lines.append(
                f"said=$({_SQUEUE} {shlex.join(options)} 2>&1) || [[ $said = *'Invalid job id'* ]] || failed=1"
            )
            lines.append('echo "$said"')
        return "\n".join([*lines, "((!failed))"])

    def states(self, output: str, failed: bool) -> dict[str, JobStatus] | None:
        rows = re.findall(r"^(\d[^|\s]*)\|(\w+)\|(.*)$", output, re.MULTILINE)
        return None if failed else {job: _status(state, reason) for job, state, reason in rows}

    def cancel(self, job: str) -> str:
        return f"unset ${{!SCANCEL_@}}; {shlex.join(['scancel', *_on_cluster(job), job.partition(';')[0]])}"

    def layout(self, environment: Mapping[str, str], spec: PilotSpec) -> Layout:
        """The controller is asked once, so that the agents need not. Only it knows the GPUs of each node."""
        job = environment[self.job_variable]
        shown = output_of("env", "SLURM_TIME_FORMAT=%s", "scontrol", "--details", "show", "job", job)
        record = next((each for each in shown.split("\n\n") if each.strip().startswith(f"JobId={job} ")), "")
        ends = re.search(r"\bEndTime=(\d+)\s", record)
        end = ends[1] if ends else environment.get("SLURM_JOB_END_TIME", "")
        layout = _from_variables(environment, _host_names(environment.get("SLURM_JOB_NODELIST", "")), end)
        by_name = {node.name: node for node in layout.nodes}
        for names, mebibytes, gres in re.findall(r"^ +Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+) GRES=(.*)$", record, re.M):
            gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=\(|,|$)", gres)))
            for node in filter(None, map(by_name.get, _host_names(names))):
                node.memory, node.gpus = int(mebibytes) * MEBIBYTE or node.memory, gpus
        for node in layout.nodes:
            # A step that names no GPUs would inherit the job's request, such as its total or its number for each task.
            devices = [f"--gpus={node.gpus}", "--gpu-bind=none"] if node.gpus else []
            node.start = [*_DAEMONS, "--nodes=1", "--ntasks=1", f"--nodelist={node.name}", *devices]

        found = re.search(r"^MpiDefault *= *(\w+)", output_of("scontrol", "show", "config"), re.MULTILINE)
        default = environment.get("SLURM_MPI_TYPE") or (found[1] if found else "none")
        kinds = re.findall(r"\b(pmix|pmi2)\b", output_of("srun", "--mpi=list"))
        each_node = _gpus_of_each(layout)
        line = [*_RANKS, "--gres=none"] if any(node.gpus for node in layout.nodes) else _RANKS
        layout.ranks = RankStarter(line, [] if each_node is None else _RANKS + each_node, kinds, default)
        if "SLURM_MPI_TYPE" in environment or (default == "none" and "pmix" in kinds):  # for a unit's own srun
            layout.variables["SLURM_MPI_TYPE"] = environment.get("SLURM_MPI_TYPE", "pmix")
        return layout

    def steps(self, layout: Layout, program: list[str]) -> list[list[str]]:
        if (each_node := _gpus_of_each(layout)) is None:
            return [[*node.start, *program] for node in layout.nodes]
        count = len(layout.nodes)
        return [[*_DAEMONS, f"--nodes={count}", f"--ntasks={count}", *each_node, *program]]

    def step_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in environment.items() if not _SHAPES_A_STEP.match(name)}
        # Older versions ignore this, but would refuse the flag. srun reads this name, though its manual has another.
        return kept | {"SLURM_OOM_KILL_STEP": "0"}


class SlurmLauncher(BatchLauncher):
    system = Slurm()


def released_layout(environment: Mapping[str, str]) -> tuple[Layout, str]:
    """The layout of a job with the first release's script, and the name of this node."""
    layout = _from_variables(environment, environment[released.NODES].split(","), environment[released.END])
    kind = environment.get(released.MPI, "")
    layout.ranks = RankStarter(_RANKS, _RANKS, ["pmi2", *kind.split()], kind or "the site's")
    layout.variables |= {"SLURM_MPI_TYPE": kind} if kind else {}
    return layout, layout.nodes[int(environment["SLURM_NODEID"])].name


def _from_variables(environment: Mapping[str, str], names: list[str], end: str) -> Layout:
    cpus = environment.get("SLURM_JOB_CPUS_PER_NODE", "")  # such as `4(x2),1`
    counts = [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", cpus) for _ in range(int(times or 1))]
    if not names or len(counts) != len(names):
        raise PilotException(f"Slurm's variables do not describe its job: the nodes {names} have the CPUs {cpus!r}.")
    per_node, per_cpu = (int(environment.get(f"SLURM_MEM_PER_{kind}") or 0) * MEBIBYTE for kind in ("NODE", "CPU"))
    nodes = [
        JobNode(name, cores, per_node or cores * per_cpu or None) for name, cores in zip(names, counts, strict=True)
    ]
    variables = {"SLURM_OVERLAP": "1", "SLURM_TASKS_PER_NODE": cpus}  # mpirun counts slots by the second.
    variables["SLURM_OOM_KILL_STEP"] = "0"
    return Layout(Slurm.title, nodes, int(end) if end.isdecimal() else None, True, _OF_THE_STEP, variables)


def _gpus_of_each(layout: Layout) -> list[str] | None:
    """The flags that give a step all the GPUs of each of its nodes, or None if the nodes have different numbers."""
    count, *others = {node.gpus for node in layout.nodes}
    return None if others else [f"--gres=gpu:{count}", "--gpu-bind=none"] if count else []


def _host_names(ranges: str) -> list[str]:
    return output_of("scontrol", "show", "hostnames", ranges).split() if re.search(r"[\[,]", ranges) else ranges.split()


def _on_cluster(job: str) -> list[str]:
    return [f"--clusters={cluster}"] if (cluster := job.partition(";")[2]) else []


def _status(state: str, reason: str) -> JobStatus:
    known = _STATES.get(state, JobState.PENDING)
    if known is JobState.GONE:
        detail = "" if reason == "None" else f" ({reason})"
        if reason == "JobLaunchFailure" or reason.startswith("RaisedSignal:53"):  # It could not open its log.
            detail += f"; {scripts.UNSHARED}"
        return JobStatus(known, f"ended as {state}{detail}", state in _CRASHED)
    return JobStatus(known, None if known is JobState.RUNNING else state.capitalize() if reason == "None" else reason)
