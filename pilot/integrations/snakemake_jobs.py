"""Turns Snakemake's jobs into unit fields."""

import shlex
import tempfile
from pathlib import Path
from types import FunctionType
from typing import Any

from snakemake.io import is_flagged
from snakemake.resources import Resources
from snakemake.shell import shell
from snakemake.utils import format as format_command

_UNKNOWN = "<TBD>"  # This is the text of a value that Snakemake cannot work out yet, or not on this host.
_LONGEST_LINE = 60_000  # Snakemake writes a longer command to a file, because Linux limits an argument.
_THREAD_VARIABLES = ("GOTO_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")  # Pilot sets the others that Snakemake does.


def needs_of(job: Any) -> dict[str, Any]:
    """The fields that a job's threads and resources stand for."""
    given = {name: value for name, value in job.resources.items() if str(value) != _UNKNOWN}
    needs = {"cores": job.threads, "gpus": given.get("gpu", given.get("gpus")), "gpu_slots": given.get("gpu_slots")}
    # Snakemake guesses at least 1,000 MB for a rule that names none, which would leave cores idle.
    if given.get("mem_mb") and not all(_is_default(each, "mem") for each in (job if job.is_group() else [job])):
        needs["memory"] = max(given["mem_mb"] * 10**6, 1 << 20)
    if given.get("runtime"):
        needs["timeout"] = needs["estimate"] = given["runtime"] * 60
    return {name: value for name, value in needs.items() if value is not None}


def labels_of(job: Any) -> dict[str, Any]:
    """The fields by which the dashboard shows and orders a job."""
    wildcards = {} if job.is_group() else {name: str(value) for name, value in job.wildcards.items()}
    return {"name": job.name, "metadata": wildcards, "priority": max(-(10**9), min(int(job.priority), 10**9))}


def direct_command(job: Any, on_this_host: bool) -> dict[str, Any] | None:
    """The fields that run a `shell` rule as Snakemake's local runner does. None if the job needs more than a shell."""
    if not _is_plain(job):
        return None
    if on_this_host and _is_default(job, "tmpdir"):
        vars(job.resources)["tmpdir"] = tempfile.gettempdir()
    program = job.resources.get("shell_exec") or shell.get_executable() or "/bin/sh"
    prefix, suffix = shell._get_process_prefix(program), shell._process_suffix  # noqa: SLF001
    line = " ".join((prefix, _formatted_command(job), suffix)).strip()
    environment, lines = dict.fromkeys(_THREAD_VARIABLES, str(job.threads)), [_clean_retry(job)]
    if (folder := str(job.resources.get("tmpdir") or _UNKNOWN)) != _UNKNOWN:
        lines.append(f'TMPDIR={shlex.quote(folder)}; [ -d "$TMPDIR" ] || mkdir -p -- "$TMPDIR"')
    elif _is_default(job, "tmpdir"):
        lines.append('[ -d "$TMPDIR" ] || TMPDIR=/tmp')
    else:
        return None
    lines.append('export TMPDIR TMP="$TMPDIR" TEMP="$TMPDIR" TEMPDIR="$TMPDIR"')
    if _UNKNOWN in line or len(line.encode(errors="replace")) + len(lines[0]) > _LONGEST_LINE:
        return None
    return {"executable": program, "arguments": ["-c", line], "environment": environment, "pre_exec": lines}


def prepare(job: Any) -> None:
    """Remove a job's old outputs and make their folders, as Snakemake does before it runs a command."""
    # The unit makes its temporary folder on its own node. Snakemake would make one called "<TBD>" here.
    attributes = vars(job.resources)
    folder = attributes.pop("tmpdir", None)
    try:
        job.dag.workflow.async_run(job.prepare())
    finally:
        attributes["tmpdir"] = folder


def wait_for_files(job: Any, seconds: int, is_prepared: bool) -> list[str]:
    """Shell lines that give a network file system time to show a job's inputs, and the folders of its outputs."""
    words = shlex.join(map(str, [*job.get_wait_for_files(), *(_folders(job) if is_prepared else ())]))
    if not words or len(words) > _LONGEST_LINE:
        return []
    return [f'n=0; for f in {words}; do until [ -e "$f" ] || [ $((n += 1)) -gt {seconds} ]; do sleep 1; done; done']


def _is_plain(job: Any) -> bool:
    if job.is_group() or not job.is_shell or job.is_shadow or job.benchmark is not None:
        return False
    workflow, rule = job.dag.workflow, job.rule
    has_software = rule.conda_env or rule.container_img or rule.env_modules
    return not (
        (workflow.deployment_settings.deployment_method and has_software)
        or (workflow.workflow_settings.cache is not None and rule.cache)
        or any(each.is_storage or is_flagged(each, "update") for each in (*job.input, *job.output, *job.log))
    )


def _formatted_command(job: Any) -> str:
    """Run the rule's function with a `shell` that only formats. `job.shellcmd` misses the variables of a module."""
    run, lines = job.rule.run_func, list[str]()

    def record(command: str, **variables: Any) -> None:
        lines.append(format_command(command, stepout=2, **variables))

    known = {name: getattr(job, name) for name in ("input", "output", "params", "wildcards", "threads", "resources")}
    known |= {"log": job.log, "jobid": job.jobid, "rule": job.rule.name, "basedir": job.rule.basedir}
    parameters = run.__code__.co_varnames[: run.__code__.co_argcount]
    FunctionType(run.__code__, run.__globals__ | {"shell": record}, closure=run.__closure__)(
        *map(known.get, parameters)
    )
    return lines[0]


def _clean_retry(job: Any) -> str:
    """A shell line for a unit that runs again after its pilot was lost, and must not find its half-written files."""
    folders = [str(each) for each in job.output if is_flagged(each, "directory")]
    files = [str(each) for each in (*job.output, *job.log) if each not in folders]
    steps = (["rm", "-rf", "--", *folders], ["rm", "-f", "--", *files], ["mkdir", "-p", "--", ".", *_folders(job)])
    return f'[ "$PILOT_ATTEMPT" = 1 ] || {{ {"; ".join(map(shlex.join, steps))}; }}'


def _folders(job: Any) -> list[str]:
    return sorted({str(Path(str(each)).parent) for each in (*job.output, *job.log)})


def _is_default(job: Any, name: str) -> bool:
    """Whether a resource of the job is the one that Snakemake gives to every rule."""
    built_in = Resources.DEFAULTS["full"][name]
    return any(key.startswith(name) and value.raw == built_in for key, value in job.rule.resources.items())
