"""PBS Professional and OpenPBS."""

import contextlib
import math
import os
import re
import shlex
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from pilot.launchers.base import JobState, JobStatus, Launch
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec

from . import scripts
from .launcher import BatchLauncher
from .layout import JobNode, Layout
from .system import MEBIBYTE, BatchSystem, bytes_in, flags, gpu_count, output_of, own_options, seconds_in

_STATES = {
    **dict.fromkeys("REB", JobState.RUNNING),
    **dict.fromkeys("SU", JobState.SUSPENDED),
    **dict.fromkeys("FX", JobState.GONE),
}


class Pbs(BatchSystem):
    title = "PBS"
    job_variable = "PBS_JOBID"
    of_a_job = "PBS_(?!CONF_FILE$|DEFAULT$|SERVER$|EXEC$|HOME$)|(NCPUS|ENVIRONMENT)$"
    of_the_site = ("PBS_",)
    job_id = r"^(\d+(\.\S+)?)$"
    temporary_refusal = (
        "would exceed|Maximum number of jobs|Queue is not enabled|cannot connect to server|Connection refused"
    )
    lost_reply = "End of File|Premature end of message|timed out"

    def submit(self, launch: Launch, folder: str, script: str, site: str) -> str:
        spec, own = launch.spec, own_options(launch.spec)
        gpus = gpu_count(spec)
        # Without `nodes`, small chunks let PBS choose how many nodes the job takes.
        chunks = spec.nodes or (math.gcd(spec.cores, gpus) if spec.cores else 1)
        amounts = {"ncpus": spec.cores or 0, "ngpus": gpus, "mem": (spec.memory or 0) / MEBIBYTE}
        chunk = [
            f"{name}={math.ceil(total / chunks)}{'mb' * (name == 'mem')}" for name, total in amounts.items() if total
        ]
        minutes, seconds = divmod(math.ceil(spec.seconds or 0), 60)
        resources = {
            "select": ":".join([str(chunks), *chunk]),
            "place": spec.nodes and ("scatter" if spec.cores else "scatter:excl"),
            "walltime": spec.seconds and f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}",
        }
        stated = set(re.findall(r"(?:^|[ ,]|-l)(\w+)=", " ".join(own)))
        if stated & {"nodes", "ncpus"}:  # PBS refuses these older forms beside `select` and `place`.
            stated |= {"select", "place"}
        usual = [f"-l{name}={value}" for name, value in resources.items() if value and name not in stated]
        usual += flags({"-q": spec.queue, "-A": spec.project}, own)
        usual += flags({"-W": spec.after_job and f"depend=afterany:{spec.after_job}"})
        fixed = flags({"-N": launch.pilot, "-r": "n", "-S": "/bin/bash", "-j": "oe", "-o": scripts.SYSTEM_LOG})
        return shlex.join(["qsub", *usual, *own, *fixed, "-f", "-C", "", script])

    def find(self, name: str) -> str:
        return f'qselect -u "$(id -un)" -N {shlex.quote(name)}'

    def listing(self, jobs: Collection[str]) -> str:
        return shlex.join(["qstat", "-f", *jobs])

    def states(self, output: str, failed: bool) -> dict[str, JobStatus] | None:
        complaints = re.findall(r"^qstat: (.*)", output, re.MULTILINE)
        if failed and not (complaints and all(re.search("Unknown Job Id|has finished", each) for each in complaints)):
            return None
        found = dict.fromkeys(re.findall(r"^qstat: (\S+) Job has finished", output, re.M), JobStatus(JobState.GONE))
        for job, attributes in _jobs(output).items():
            state = _STATES.get(letter := attributes.get("job_state", ""), JobState.PENDING)
            waits = attributes.get("comment") or ("held" if letter == "H" else "queued")
            found[job] = JobStatus(state, {JobState.PENDING: waits, JobState.SUSPENDED: "Suspended"}.get(state))
        return found

    def cancel(self, job: str) -> str:
        return shlex.join(["qdel", job])

    def layout(self, environment: Mapping[str, str], spec: PilotSpec) -> Layout:
        try:
            lines = Path(node_file := environment["PBS_NODEFILE"]).read_text().split()
        except (KeyError, OSError) as error:
            raise PilotException(f"PBS does not list the job's nodes in $PBS_NODEFILE ({error}).") from None
        nodes = {
            host.partition(".")[0]: JobNode(host, start=["pbsdsh", "-n", str(lines.index(host)), "--"])
            for host in dict.fromkeys(lines)
        }
        job = next(iter(_jobs(output_of("qstat", "-f", environment["PBS_JOBID"])).values()), {})
        # Both lists have one entry for each chunk, such as `n1/0*4` and `(n1[0]:ncpus=2+n1[1]:ncpus=2:mem=8gb)`.
        hosts, chunks = job.get("exec_host", "").split("+"), re.findall(r"\((.*?)\)", job.get("exec_vnode", ""))
        for host, chunk in zip(hosts, chunks, strict=False):
            if node := nodes.get(re.split("[./:]", host)[0]):
                for name, field in (("ncpus", "cores"), ("mem", "memory"), ("ngpus", "gpus")):
                    for amount in re.findall(f":{name}=(\\w+)", chunk):
                        setattr(node, field, (getattr(node, field) or 0) + (bytes_in(amount) or 0))
        for node in nodes.values():
            if "excl" in job.get("Resource_List.place", "") and not spec.cores:  # The whole node is the job's.
                node.cores = None
            elif not chunks:
                node.cores = max(lines.count(node.name), int(environment.get("NCPUS") or 0))
        began = os.path.getmtime(node_file)
        with contextlib.suppress(ValueError):
            began = min(began, time.mktime(time.strptime(job.get("stime", ""))))
        limit = seconds_in(job.get("Resource_List.walltime", ""))
        return Layout(self.title, list(nodes.values()), limit and began + limit)


class PbsLauncher(BatchLauncher):
    system = Pbs()


def _jobs(output: str) -> dict[str, dict[str, str]]:
    """The attributes of each job in the output of `qstat -f`, which goes on with a long value after a tab."""
    records = re.split(r"^Job Id: *", output.replace("\n\t", ""), flags=re.MULTILINE)[1:]
    return {each.split()[0]: dict(re.findall(r"^ +(\S+) = (.*)", each, re.MULTILINE)) for each in records}
