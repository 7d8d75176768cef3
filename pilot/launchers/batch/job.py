"""`python -m pilot.launchers.batch.job SYSTEM AGENT... TICKET`: the first process of a job, which starts its agents.

It waits for all of them, so the job outlives any agent and any node but its own.
"""

import os
import pkgutil
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

from pilot.launchers.base import AgentTicket
from pilot.launchers.start_failure import CANNOT_START
from pilot.model.errors import PilotException
from pilot.system import linux
from pilot.system.state_folder import write_private

from . import scripts
from .system import BatchSystem


def run(system: BatchSystem, agent: list[str]) -> int:
    folder = Path(agent[-1]).absolute().parent
    spec = msgspec.msgpack.decode(Path(agent[-1]).read_bytes(), type=AgentTicket).spec
    layout = system.layout(os.environ, spec)
    layout.remote = str(folder / scripts.REMOTE)
    write_private(folder / "layout", msgspec.json.encode(layout))
    write_private(folder / scripts.NODE, os.fsencode(scripts.node_script(system, str(folder), os.environ, agent)))
    write_private(folder / scripts.REMOTE, os.fsencode(scripts.remote_script(system, str(folder), layout.nodes)))
    os.chmod(layout.remote, 0o700)

    steps: list[subprocess.Popen[bytes]] = []
    stopping = False

    def stop(_number: int = 0, _frame: object = None) -> None:
        nonlocal stopping
        stopping = True
        for step in steps:
            step.terminate()

    for number in (*linux.STOP_SIGNALS, signal.SIGUSR2):  # LSF and Grid Engine warn of the end with USR2.
        signal.signal(number, stop)
    environment = system.step_environment(os.environ)
    try:
        for command in system.steps(layout, ["/bin/bash", str(folder / scripts.NODE)]):
            steps.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment))
    except OSError as error:
        print(f"{CANNOT_START}it cannot reach its job's other nodes: {error}", file=sys.stderr)
        stopping = True
    if stopping:
        stop()
    codes = [step.wait() for step in steps] or [1]
    return max(code if code >= 0 else 128 - code for code in codes)


if __name__ == "__main__":
    try:
        sys.exit(run(pkgutil.resolve_name(sys.argv[1])(), sys.argv[2:]))
    except PilotException as error:
        sys.exit(f"{CANNOT_START}{error}")
