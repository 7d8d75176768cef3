"""`python -m pilot.agent TICKET`: supervises one agent, and kills every process that the agent leaves behind."""

import contextlib
import gc
import math
import os
import signal
import sys
from functools import partial

from pilot.system import linux, spool_folder
from pilot.system.standby_folder import StandbyFolder
from pilot.system.supervisor import run_child

from . import temporary

_STOP_GRACE = 8  # seconds for an agent that was told to stop to end its units and report
_STOP_CHECK_INTERVAL = 3  # seconds


def run(ticket: str) -> int:
    """On a job's first nodes a standby runs beside the supervisor, where the agent's end does not kill it."""
    files = StandbyFolder(os.path.dirname(os.path.abspath(ticket)))

    def supervise_on_record() -> int:
        with files.agent_running():
            return supervise(ticket)

    def supervise_as_child(_parent_gone: int) -> int:
        # A batch system may lose track of an orphan, and then could not stop it. At SIGALRM the agent is killed.
        linux.die_with_parent(signal.SIGALRM)
        return supervise_on_record()

    if not files.claim():
        return supervise_on_record()
    linux.adopt_orphans()
    agent_gone, agent_alive = os.pipe()
    command = [sys.executable, "-P", "-m", "pilot.service.standby", ticket]
    standby = os.posix_spawn(command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, agent_gone, 0)])
    code = run_child(supervise_as_child, forward=linux.STOP_SIGNALS)
    os.write(agent_alive, b"!")
    with contextlib.suppress(ChildProcessError):  # `run_child` has reaped a standby that ended early.
        os.waitpid(standby, 0)
    linux.kill_descendants()
    return code if code >= 0 else 128 - code


def supervise(ticket: str) -> int:
    """Run the agent once, and return its exit code. A signal is given as a shell gives it, as 128 plus its number."""
    linux.adopt_orphans()
    temporary.open_list()
    files = os.path.join(spool_folder.beside(ticket), spool_folder.supervisor_name(os.getpid()))
    code = run_child(
        partial(_run_agent, ticket),
        forward=linux.STOP_SIGNALS,
        grace=_STOP_GRACE,
        kill_paused_after=math.inf,
        every_second=partial(_stop_if_asked, files + spool_folder.STOP),
    )
    linux.kill_descendants()
    with contextlib.suppress(OSError):
        spool_folder.write(files + spool_folder.ENDED, str(code).encode())
    temporary.remove_all()
    if code < 0:
        print(f"The agent {linux.describe_exit(code)}.", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _stop_if_asked(path: str, age: int) -> None:
    """A batch system ends only whole jobs, so the service has one node's agent stopped through a file."""
    if age % _STOP_CHECK_INTERVAL == 0 and os.path.exists(path):
        signal.raise_signal(signal.SIGTERM)


def _run_agent(ticket: str, supervisor_gone: int) -> int:
    gc.disable()  # Imports leave little garbage. `startup.run` enables it again.
    from . import startup  # heavy, so only the child loads it

    return startup.run(ticket, supervisor_gone)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1]))
