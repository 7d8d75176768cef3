"""The shell scripts in a batch pilot's folder.

The system runs `job.sh`, which runs `start`, which becomes the process of `job.py`. That runs `node.sh` on each node,
which becomes the agent's supervisor. A system that manages its jobs runs `start` itself.
"""

import re
import shlex
from collections.abc import Mapping, Sequence

from pilot.launchers.start_failure import CANNOT_START

from . import released
from .layout import LAYOUT_VARIABLE, NODE_VARIABLE, TAG_VARIABLE, JobNode
from .system import BatchSystem

JOB, NODE, REMOTE, SYSTEM_LOG = "job.sh", "node.sh", "mpi/pilot-remote", "batch.log"
RUNNING = "running"
UNSHARED = "the nodes must be able to write {folder}, so put PILOT_HOME on a shared file system"

_HEAD = "pilot.launchers.batch.job"
_OF_A_PILOT = (LAYOUT_VARIABLE, NODE_VARIABLE, TAG_VARIABLE)
_GPU_MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_OF_A_HOST = ("HOSTNAME", "HOST", "TMPDIR", "TMP", *_GPU_MASKS)
_OF_A_SHELL = ("PWD", "OLDPWD", "SHLVL", "_", "SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID")
# Some systems kill only the job's process group, which units are not in. This outlives that, and then kills them.
_KILL_LEFTOVERS = """while kill -0 "$0"; do sleep 0.5; done
for _ in 1 2 3; do kill -KILL $(grep -lsxzF "$1" /proc/[0-9]*/environ | cut -d/ -f3) || break; done"""


def for_another_node(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment without the variables that name the submitter's GPUs and its node in a pilot."""
    return {name: value for name, value in environment.items() if name not in (*_OF_A_PILOT, *_GPU_MASKS)}


def head_command(system: BatchSystem) -> str:
    """The words before the agent's command in `start`, where `$python` is set."""
    return f'"$python" -P -m {_HEAD} {type(system).__module__}:{type(system).__qualname__}'


def for_older_pilot(system: BatchSystem, ticket: str) -> str:
    """Lines of `start` for an interpreter whose Pilot lacks job.py."""
    if system.title == released.SYSTEM:
        then = f'{released.PROLOGUE}\nexec {released.AGENT_STEP} "$python" -P -m pilot.agent {shlex.quote(ticket)}'
    else:
        then = f'echo "{CANNOT_START}the Pilot of $python is too old for {system.title}. Upgrade it." >&2; exit 1'
    return f"""if ! "$python" -P -c 'import {_HEAD}' 2>/dev/null; then\n{then}\nfi"""


def job_script(system: BatchSystem, folder: str, environment: Mapping[str, str]) -> str:
    """The text of `job.sh`. It survives the signals that warn of the job's end, so that the agents can finish."""
    return f"""#!/bin/bash
cd {shlex.quote(folder)} && exec >>agent.log 2>&1 && echo {RUNNING} >exit || exit
{_exports(system, environment)}
trap : TERM INT HUP USR1 USR2
$(sed -n '1s/^#!//p' start) start
code=$?; echo $code >exit; exit $code
"""


def read_end(folder: str) -> str:
    """A shell line that prints what `job_script` recorded, and then the system's last message about a limit."""
    said = f"grep -sE 'PBS: job killed|^TERM_[A-Z_]+:' {SYSTEM_LOG} | tail -n 1"
    return f"cd {shlex.quote(folder)}; cat exit 2>/dev/null || echo none; {said}"


def node_script(system: BatchSystem, folder: str, environment: Mapping[str, str], agent: Sequence[str]) -> str:
    """The text of `node.sh`. Its argument is the node's name, unless the system's variable has that."""
    name = f"${{1:-${system.node_variable}}}" if system.node_variable else "$1"
    lines = [f"export {LAYOUT_VARIABLE}={shlex.quote(f'{folder}/layout')} {NODE_VARIABLE}={name}"]
    if not system.manages_jobs:
        tag = f"{TAG_VARIABLE}={shlex.quote(folder)}:$1"
        lines += [
            f"cd {shlex.quote(folder)} && exec >>agent.log 2>&1 || exit",
            _exports(system, for_another_node(environment)),
            f'(setsid bash -c {shlex.quote(_KILL_LEFTOVERS)} $$ "$(echo {tag})" </dev/null >/dev/null 2>&1 &)',
            f"export {tag}",
        ]
    return "\n".join([*lines, f"exec {shlex.join(agent)}\n"])


def remote_script(system: BatchSystem, folder: str, nodes: Sequence[JobNode]) -> str:
    """The stand-in for `rsh` that starts `mpiexec`'s daemons. They get the caller's folder and environment."""
    cases = "\n".join(f"  {shlex.quote(node.name)}) start=({shlex.join(node.start)});;" for node in nodes)
    task = '$(printf %q "$task")' if system.joins_words else "$task"
    return f"""#!/bin/bash
while [[ $1 = -* ]]; do shift; done
case $1 in
{cases}
  *) echo "$1 is not a node of this job" >&2; exit 1;;
esac
shift
task=$(mktemp {shlex.quote(folder)}/mpi/task.XXXXXXXX) || exit
{{
  printf 'rm -f -- "$0"; cd %q\\n' "$PWD"
  (unset {" ".join(_OF_A_HOST)}; export -p; declare -fx)
  echo "$*"
}} >"$task"
for name in ${{!PILOT_HIDDEN_@}}; do export "${{name#PILOT_HIDDEN_}}=${{!name}}"; done
exec "${{start[@]}}" /bin/bash "{task}"
"""


def _exports(system: BatchSystem, environment: Mapping[str, str]) -> str:
    """Bash lines that set the variables and functions which are the same on every host. The systems garble some."""
    lines = []
    for name, value in environment.items():
        if function := re.fullmatch(r"BASH_FUNC_([\w.:-]+)(%%|\(\))", name):
            lines.append(f"eval {shlex.quote(f'{function[1]} {value}')} && export -f {function[1]}")
        elif name.isascii() and name.isidentifier() and name not in (*_OF_A_HOST, *_OF_A_SHELL):
            unless_set = f'[ -n "${{{name}+set}}" ] || ' if re.match(system.of_a_job, name) else ""
            lines.append(f"{unless_set}export {name}={shlex.quote(value)}")
    return "\n".join(lines)
