"""Grid Engine, in its open and commercial forms."""

import contextlib
import math
import os
import re
import shlex
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from pilot.launchers.base import JobState, JobStatus, Launch
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec

from . import scripts
from .launcher import BatchLauncher
from .layout import JobNode, Layout
from .system import MEBIBYTE, BatchSystem, bytes_in, flags, gpu_count, output_of, own_options, seconds_in

# Each site names its own resources. Of these, the first that it counts is used.
_MEMORY = ("m_mem_free", "h_rss", "mem_free", "virtual_free", "h_vmem")
_GPUS = ("gpu", "gpus", "ngpus", "gpu_card")
_ONE_HOST = "$pe_slots"
_USUAL_RULES = {"smp": _ONE_HOST, "mpi": "$fill_up", "orte": "$fill_up"}


class GridEngine(BatchSystem):
    title = "Grid Engine"
    job_variable = "JOB_ID"
    of_a_job = (
        "SGE_(?!ROOT$|CELL$|QMASTER_PORT$|EXECD_PORT$|CLUSTER_NAME$)|QRSH_|JOB_(ID|NAME|SCRIPT)$"
        "|(NSLOTS|NHOSTS|NQUEUES|PE|PE_HOSTFILE|QUEUE|REQNAME|REQUEST|RESTARTED|ENVIRONMENT)$"
    )
    of_the_site = ("SGE_",)
    job_id = r"^(?:job_number: *)?(\d+)$"
    temporary_refusal = "jobs are allowed per|unable to (contact|send message to) qmaster|Connection refused"
    lost_reply = "failed receiving gdi request"

    def current_job(self, environment: Mapping[str, str]) -> str | None:
        return super().current_job(environment) if "SGE_JOB_SPOOL_DIR" in environment else None  # Others set JOB_ID.

    def survey(self, spec: PilotSpec) -> str:
        if max(spec.cores or 0, spec.nodes or 0) < 2 and not (spec.nodes or spec.memory or gpu_count(spec)):
            return ""
        queue = shlex.join(flags({"-q": spec.queue}))
        # Some versions answer qconf only on administration hosts. Elsewhere the usual names must serve.
        return f"""usable() {{ qselect -pe "$1" {queue} >/dev/null 2>&1; }}
            if qconf -sc 2>/dev/null; then
              for name in $(qconf -spl 2>/dev/null); do ! usable "$name" || qconf -sp "$name"; done
            else
              qstat -F -u "$(id -un)" || exit
              for name in {" ".join(_USUAL_RULES)}; do ! usable "$name" || echo "pe_name $name"; done
            fi
            for name in {" ".join(_MEMORY) if spec.memory else ""}; do
              ! qselect -l $name=1 >/dev/null 2>&1 || echo "has a capacity: $name"
            done"""

    def submit(self, launch: Launch, folder: str, script: str, site: str) -> str:
        spec, own = launch.spec, " ".join(own_options(launch.spec))
        words = [word for each in own_options(spec) for word in (each.split() if f"-pe {each}" in own else [each])]
        counted = _consumables(site)
        gpus = 0 if any(f"{name}=" in own for name in _GPUS) else gpu_count(spec)
        if gpus and not spec.nodes and spec.cores and (gpus % spec.cores or counted[_gpu_name(counted)] != "YES"):
            spec = replace(spec, nodes=1)  # Otherwise the hosts that Grid Engine chooses would not have that total.
        slots, parallel = (spec.cores or 1, []) if "-pe" in words else _parallel_environment(spec, site)
        if stated := re.search(r"-pe \S+ (\d+)", own):
            slots = int(stated[1])
        limits = [f"h_rt={math.ceil(spec.seconds)}"] if spec.seconds else []
        limits += [_gpu_request(gpus, counted, slots, spec.nodes or 1)] if gpus else []
        limits += [f"hostname=!({'|'.join(launch.avoid)})"] if launch.avoid else []
        measured: list[str] = []
        if spec.memory:
            name = next((name for name in _MEMORY if name in counted), "mem_free")
            each = math.ceil(spec.memory / MEBIBYTE / _times(counted.get(name), slots, spec.nodes or 1))
            (limits if f"has a capacity: {name}" in site else measured).append(f"{name}={each}M")

        def asking(resources: list[str]) -> list[str]:
            return [*flags({"-l": ",".join(resources), "-q": spec.queue, "-P": spec.project}), *parallel, *words]

        fixed = flags({"-hold_jid": spec.after_job, "-N": launch.pilot, "-r": "n", "-b": "n", "-S": "/bin/bash"})
        fixed += ["-j", "y", "-o", scripts.SYSTEM_LOG, "-terse", "-cwd", "-C", "", script]
        line = shlex.join(["qsub", *asking(limits + measured), *fixed])
        if {"-l", "-w"} & set(words):
            return line
        # A job that no queue can ever run would wait for ever. The check knows no measured values, such as free memory,
        # and would refuse every job that asks for one. The user's resources may be such.
        advice = f"No queue of Grid Engine can ever run a job with: {shlex.join(asking(limits))}"
        return f"""if {shlex.join(["qsub", "-w", "v", *asking(limits), *fixed])} 2>&1 | grep -q 'no suitable queues'
            then echo {shlex.quote(advice)}; false; else {line}; fi"""

    def find(self, name: str) -> str:
        asked = f"said=$(qstat -j {shlex.quote(name)} 2>&1)"
        return f"""{asked} || [[ $said = *'do not exist'* ]] || {{ echo "$said" >&2; exit 1; }}
            echo "$said" | grep ^job_number || true"""

    def listing(self, jobs: Collection[str]) -> str:
        return f"""said=$(qstat -s prs -u "$(id -un)") && {{
            echo "$said"
            for job in $(echo "$said" | awk '$5 ~ /E/ && $1 ~ /^({"|".join(jobs)})$/ {{print $1}}'); do
              qstat -j $job | sed -n "s/^error reason[^:]*: */error $job /p"
            done
        }}"""

    def states(self, output: str, failed: bool) -> dict[str, JobStatus] | None:
        errors = dict(re.findall(r"^error (\d+) (.*)", output, re.MULTILINE))
        rows = re.findall(r"^ *(\d+) +\S+ +\S+ +\S+ +([a-zA-Z]+) ", output, re.MULTILINE)
        return None if failed else {job: _status(state, errors.get(job, "")) for job, state in rows}

    def cancel(self, job: str) -> str:
        return shlex.join(["qdel", job])

    def layout(self, environment: Mapping[str, str], spec: PilotSpec) -> Layout:
        slots: dict[str, int] = {}
        if path := environment.get("PE_HOSTFILE"):
            for host, count, *_ in map(str.split, Path(path).read_text().splitlines()):
                slots[host] = slots.get(host, 0) + int(count)
        slots = slots or {os.uname().nodename: 1}
        asked = re.search(r"^hard.resource_list: *(\S+)", output_of("qstat", "-j", environment["JOB_ID"]), re.MULTILINE)
        requests = dict(re.findall(r"(\w+)=([^,]*)", asked[1] if asked else ""))
        counted = _consumables(output_of("qconf", "-sc")) if requests.keys() & {*_MEMORY, *_GPUS} else {}

        def amount(names: tuple[str, ...], index: int, count: int) -> int | None:
            name = next((name for name in names if name in requests), "")
            times = {"JOB": int(index == 0), "HOST": 1}.get(counted.get(name, ""), count)
            if names is _GPUS:
                return round(float(requests[name]) * times) if re.fullmatch(r"[\d.]+", requests.get(name, "")) else None
            return None if (each := bytes_in(requests.get(name, ""))) is None else each * times

        nodes = [
            JobNode(host, count, amount(_MEMORY, index, count) or None, amount(_GPUS, index, count))
            for index, (host, count) in enumerate(slots.items())
        ]
        for node in nodes:
            node.start = ["qrsh", "-inherit", "-nostdin", "-noshell", node.name]
        return Layout(self.title, nodes, _end(environment, nodes[0].name, requests))


class GridEngineLauncher(BatchLauncher):
    system = GridEngine()


def _parallel_environment(spec: PilotSpec, site: str) -> tuple[int, list[str]]:
    """The slots, and the flags for them. Only a parallel environment's allocation rule decides a job's nodes."""
    nodes, cores = spec.nodes, spec.cores
    if cores == 1 == (nodes or 1) or not (cores or nodes):
        return 1, []
    rules = {}
    for text in sorted(site.split("pe_name")[1:], key=lambda text: text.split()[0] not in _USUAL_RULES):
        rule = "".join(re.findall(r"^allocation_rule +(\S+)", text, re.MULTILINE)) or _USUAL_RULES[text.split()[0]]
        if rule == _ONE_HOST or not re.search(r"^control_slaves +FALSE", text, re.M):  # `qrsh -inherit` needs them.
            rules[text.split()[0]] = rule
    fixed = sorted({int(rule) for rule in rules.values() if rule.isdecimal()})
    if cores and not nodes:
        choices = [(rule, cores, "") for rule in ("$fill_up", _ONE_HOST, "$round_robin")]
        choices += [(str(size), cores, "") for size in reversed(fixed) if cores % size == 0]
    else:
        sizes = [math.ceil(cores / nodes)] if cores and nodes else fixed[-1:]
        choices = [(_ONE_HOST, cores, "")] if cores and nodes == 1 else []
        if nodes == 1 and not (cores or spec.memory or gpu_count(spec)):  # Those two are asked for by the slot.
            choices.append((_ONE_HOST, 1, "-"))  # `1-` takes all that is free.
        choices += [(str(size), size * (nodes or 1), "") for size in sizes]
    for wanted, slots, open_end in choices:
        if name := next((name for name, rule in rules.items() if rule == wanted), None):
            return slots, ["-pe", name, f"{slots}{open_end}"]
    known = ", ".join(f"{name} ({rule})" for name, rule in rules.items()) or "none"
    raise PilotException(
        f"No parallel environment of Grid Engine{f' in the queue {spec.queue!r}' if spec.queue else ''} gives "
        f"nodes={nodes} and cores={cores}. The usable ones, with their allocation rules, are: {known}. "
        "Check `queue`, change `cores`, leave `nodes` out, or put `-pe NAME SLOTS` in `batch_options`."
    )


def _consumables(complexes: str) -> dict[str, str]:
    """How each resource in the output of `qconf -sc` or `qstat -F` is counted: for each slot (YES), HOST or JOB."""
    counted = dict.fromkeys(re.findall(r"^\s+[ghq]c:(\w+)=", complexes, re.MULTILINE), "YES")
    return counted | dict(re.findall(r"^(\w+)(?: +\S+){4} +(YES|JOB|HOST) ", complexes, re.MULTILINE))


def _times(counted: str | None, slots: int, nodes: int) -> int:
    """How many times over a job gets what it asks for."""
    return {"JOB": 1, "HOST": nodes}.get(counted or "", slots)


def _gpu_name(counted: Mapping[str, str]) -> str:
    if (name := next((name for name in _GPUS if name in counted), None)) is None:
        raise PilotException(
            f"This Grid Engine counts none of {', '.join(_GPUS)}. Leave `gpus` out, and ask for them by the site's "
            "name in `batch_options`."
        )
    return name


def _gpu_request(gpus: int, counted: Mapping[str, str], slots: int, nodes: int) -> str:
    """Where GPUs are counted for each slot, four slots share one by asking for 0.25 each."""
    name = _gpu_name(counted)
    each = math.ceil(gpus / nodes) * nodes / _times(counted[name], slots, nodes)
    return f"{name}={math.floor(each * 10_000) / 10_000:g}"


def _end(environment: Mapping[str, str], host: str, requests: Mapping[str, str]) -> float | None:
    """The job's limits hold, and so do its queue's. Its folder on the first node was written when it began."""
    of_queue = output_of("qstat", "-F", "h_rt,s_rt", "-q", f"{environment.get('QUEUE')}@{host}")
    limits = [requests.get(name, "") for name in ("h_rt", "s_rt")] + re.findall(r":[hs]_rt=(\S+)", of_queue)
    began = time.time()
    with contextlib.suppress(OSError):
        began = os.path.getmtime(f"{environment['SGE_JOB_SPOOL_DIR']}/config")
    return min((began + seconds for seconds in map(seconds_in, limits) if seconds), default=None)


def _status(state: str, error: str) -> JobStatus:
    if "E" in state:
        advice = f"; {scripts.UNSHARED}" if re.search("can't (chdir|open output|stat)", error) else ""
        return JobStatus(JobState.GONE, f"could not start ({error or state}){advice}", True)
    if "q" in state:
        return JobStatus(JobState.PENDING, "held" if "h" in state else "queued")
    if re.search("[sST]", state) and "d" not in state:
        return JobStatus(JobState.SUSPENDED, "Suspended")
    return JobStatus(JobState.RUNNING)
