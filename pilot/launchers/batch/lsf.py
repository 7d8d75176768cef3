"""IBM Spectrum LSF 10.1."""

import math
import re
import shlex
import time
from collections.abc import Collection, Mapping

from pilot.launchers.base import JobState, JobStatus, Launch
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec

from . import scripts
from .launcher import BatchLauncher
from .layout import JobNode, Layout
from .system import MEBIBYTE, BatchSystem, flags, gpu_count, output_of, own_options, seconds_in

_STATES = {
    "RUN": JobState.RUNNING,
    **dict.fromkeys(("USUSP", "SSUSP"), JobState.SUSPENDED),
    **dict.fromkeys(("DONE", "EXIT"), JobState.GONE),
    **dict.fromkeys(("UNKWN", "ZOMBI"), JobState.UNKNOWN),  # LSF cannot reach the job's first host.
}
_ONE_TRY = "LSB_NTRIES=1"  # Otherwise a command waits for ever while LSF is down or the user is at a limit.
_ABSENT = r"Job <.*> is not found|No (\w+ )*job found"


class Lsf(BatchSystem):
    title = "LSF"
    job_variable = "LSB_JOBID"
    of_a_job = "LSB_(?!DEFAULT)|LSF_PM_|LS_(JOBPID|SUBCWD|EXEC_T)$"
    of_the_site = ("LSF_",)
    job_id = r"^(?:Job <(?=\d+> is submitted))?(\d+)(?:>|$)"
    joins_words = True
    temporary_refusal = (
        "threshold reached|has been closed|LSF is down|daemon (\\(LIM\\) )?not responding|Cannot connect to LSF"
    )
    lost_reply = "Failed in an LSF library call|timed? ?out"

    def current_job(self, environment: Mapping[str, str]) -> str | None:
        job, index = super().current_job(environment), environment.get("LSB_JOBINDEX") or "0"
        return job if job is None or index == "0" else f"{job}[{index}]"

    def submit(self, launch: Launch, folder: str, script: str, site: str) -> str:
        spec, own = launch.spec, own_options(launch.spec)
        gpus, nodes = gpu_count(spec), spec.nodes or 1
        each = math.ceil((spec.cores or 1) / nodes)
        sections = {
            "select": " && ".join(f"hname!='{host}'" for host in launch.avoid),
            "rusage": spec.memory and f"mem={math.ceil(spec.memory / MEBIBYTE / (each * nodes))}MB/task",
            # LSF counts GPUs for each host, so their total is known only if the hosts are.
            "span": f"ptile={each}" if spec.nodes else gpus and "hosts=1",
        }
        stated = " ".join(own)
        needs = [f"{name}[{text}]" for name, text in sections.items() if text and f"{name}[" not in stated]
        minutes = spec.seconds and math.ceil(spec.seconds / 60)
        usual = {"-n": each * nodes, "-W": minutes, "-q": spec.queue, "-P": spec.project}
        usual["-w"] = spec.after_job and f"ended({spec.after_job})"
        words = flags({**usual, "-gpu": gpus and f"num={math.ceil(gpus / nodes)}"}, own)
        words += [word for each in needs for word in ("-R", each)] + ["-x"] * _is_whole(spec)
        fixed = ["-J", launch.pilot, "-rn", "-o", scripts.SYSTEM_LOG]
        # A script on stdin would be copied into LSF's report, with the environment that it holds.
        return f"{_ONE_TRY} {shlex.join(['bsub', *words, *own, *fixed, '/bin/bash', script])}"

    def find(self, name: str) -> str:
        asked = f"said=$({_ONE_TRY} bjobs -a -noheader -o jobid -J {shlex.quote(name)} 2>&1)"
        return f"""{asked} || [[ $said = *found* && $said != *command* ]] || {{ echo "$said" >&2; exit 1; }}
            echo "$said\""""

    def listing(self, jobs: Collection[str]) -> str:
        fields = "jobid jobindex stat pend_reason delimiter='|'"
        return f"{_ONE_TRY} {shlex.join(['bjobs', '-noheader', '-o', fields, *jobs])}"

    def states(self, output: str, failed: bool) -> dict[str, JobStatus] | None:
        rows = re.findall(r"^(\d+)\|([\d-]+)\|(\w+)\|(.*)", output, re.MULTILINE)
        if failed and not re.search(_ABSENT, output):
            return None
        found = {}
        for job, index, name, reason in rows:
            state = _STATES.get(name, JobState.PENDING)
            waits = reason.strip(" ;-") or ("held" if name == "PSUSP" else "queued")
            status = JobStatus(state, {JobState.PENDING: waits, JobState.SUSPENDED: "Suspended"}.get(state))
            found[job if index in "0-" else f"{job}[{index}]"] = status
        return found

    def cancel(self, job: str) -> str:
        return f"{_ONE_TRY} {shlex.join(['bkill', job])}"

    def layout(self, environment: Mapping[str, str], spec: PilotSpec) -> Layout:
        slots: dict[str, int] = {}
        for host, count in re.findall(r"(\S+) +(\d+)", environment.get("LSB_MCPU_HOSTS", "")):
            slots[host] = slots.get(host, 0) + int(count)
        if not slots:
            raise PilotException("LSF does not list the job's hosts in $LSB_MCPU_HOSTS.")
        nodes = [JobNode(host, count, start=["blaunch", "-n", host]) for host, count in slots.items()]
        for node in nodes if spec.resource != "allocation" else ():  # LSF does not say how it has counted these.
            node.memory = spec.memory and spec.memory * slots[node.name] // sum(slots.values())
            node.gpus = math.ceil(gpu_count(spec) / len(nodes)) or None
            node.cores = None if _is_whole(spec) else node.cores
        job = self.current_job(environment) or ""
        times = output_of("env", _ONE_TRY, "bjobs", "-noheader", "-hms", "-o", "runtimelimit run_time", job)
        limit, used, *_ = (seconds_in(each.partition("/")[0]) for each in [*times.split(), "", ""])
        return Layout(self.title, nodes, limit and time.time() + limit - (used or 0), masks_gpus=True)


class LsfLauncher(BatchLauncher):
    system = Lsf()


def _is_whole(spec: PilotSpec) -> bool:
    return bool(spec.nodes) and not spec.cores and "-n" not in own_options(spec)
