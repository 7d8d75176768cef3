"""Why a pilot could not start. Its start script and its agent say so in its log, and the service reads it there."""

import re
import shlex
from collections.abc import Sequence

from pilot.store.address import Address

CANNOT_START = "The pilot cannot start: "
_LINE_FAILED = "pre_bootstrap failed: "
_MOST_CHARACTERS = 1500
_STATED = re.compile(rf"^(?:[-\d:, ]+ERROR )?{CANNOT_START}|^(?={_LINE_FAILED})", re.MULTILINE)
# Slurm adds such lines after any failure, whatever its cause.
_AFTERMATH = re.compile(r"(srun|slurmstepd\S*): .*(: tasks? [-\d,]+: |Terminating|CANCELLED|step aborted|Force Term)")
_SECRETS = re.compile(r"(://[^/\s:@]*:)[^\s@]+(?=@)|((?:passw(?:or)?d|token|secret)\w*=)('[^']*'|\"[^\"]*\"|\S+)", re.I)
# Any version of Python can run this.
_PROBE = """import sys
if sys.version_info < (3, 11): sys.exit('it is Python %d.%d' % sys.version_info[:2])
sys.path[:] = filter(None, sys.path)
from importlib.util import find_spec
if not (find_spec('pilot') and find_spec('pilot.agent')): sys.exit('Pilot is not installed for it')
print('has Pilot')"""


def run_pre_bootstrap(lines: Sequence[str]) -> list[str]:
    """Bash lines that stop at the first failure and name it. The trap also catches a line that calls `exit`."""
    script = []
    for line in lines:
        report = f'printf "%s (exit code %s)\\n" {shlex.quote(_LINE_FAILED + line)} $? >&2; exit 1'
        script += [f"trap {shlex.quote(report)} EXIT", f"eval {shlex.quote(line)} || exit", "trap - EXIT"]
    return script


def choose_python(candidates: Sequence[str], advice: str) -> str:
    """Bash lines that set `python` to the first candidate that has Pilot, or say what is wrong with the first."""
    problem = shlex.quote(f"{CANNOT_START}its python, {candidates[0]}, cannot run the agent: ")
    return f"""pilot_fault=
for python in {shlex.join(candidates)} ''; do
  [ -n "$python" ] || {{ echo {problem}"$pilot_fault. "{shlex.quote(advice)} >&2; exit 1; }}
  pilot_said=$("$python" -c {shlex.quote(_PROBE)} 2>&1) && [[ $pilot_said = *'has Pilot'* ]] && break
  pilot_said=${{pilot_said##*$'\\n'}}
  pilot_said=${{pilot_said#*: line [0-9]*: }}
  pilot_fault=${{pilot_fault:-${{pilot_said:-it is not Python}}}}
done"""


def start_failure(log: str, job_ending: str, store: Address) -> str:
    """The reason of a pilot that never became active. `job_ending` is what its launcher says of its job."""
    log = "\n".join(line for line in log.splitlines() if line.strip() and not _AFTERMATH.match(line))
    *earlier, last = _STATED.split(log)
    if not earlier:
        cause = f"{job_ending}; its last output was: {last.splitlines()[-1]}" if last else job_ending
        return conceal(cause, store)[:_MOST_CHARACTERS]
    if last.startswith(_LINE_FAILED) and (output := earlier[-1].splitlines()):
        last += f"; its last output was: {output[-1]}"
    job = "" if job_ending.startswith("its agent") else f"{job_ending}, since "  # An exit code adds nothing.
    return conceal(f"{job}it could not start: {last.removesuffix('.')}", store)[:_MOST_CHARACTERS]


def launch_failure(message: str, store: Address) -> str:
    """The reason of a pilot whose launcher raised this message. It may quote a check that failed on the host."""
    return conceal(_STATED.sub("it could not start: ", message), store)


def conceal(text: str, store: Address) -> str:
    """`text` without the store's password, a password in a URL, or a value such as that of `API_TOKEN=...`."""
    return _SECRETS.sub(r"\1\2***", store.conceal(text))
