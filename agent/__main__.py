"""`python -m pilot.agent TICKET`: the keeper, which forks the agent and ends every process that it leaves behind."""

import contextlib
import os
import signal
import sys
import time

from pilot.system import linux
from pilot.system.forks import run_and_exit

_STOP_GRACE = 8  # for an agent that was told to stop: enough to end its units and report


def keep(ticket: str) -> int:
    linux.adopt_orphans()
    keeper_gone, keeper_alive = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, linux.STOP_SIGNALS)  # until both sides have their handlers
    if (agent := os.fork()) == 0:
        os.close(keeper_alive)
        run_and_exit(lambda: _be_agent(ticket, keeper_gone))
    told = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal told
        with contextlib.suppress(ProcessLookupError):
            os.kill(agent, signal.SIGKILL if number == signal.SIGALRM else number)
            os.kill(agent, signal.SIGCONT)
        if not told:
            told = True
            signal.alarm(_STOP_GRACE)

    for number in (*linux.STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, linux.STOP_SIGNALS)
    while (ended := os.wait())[0] != agent:
        pass
    signal.pthread_sigmask(signal.SIG_BLOCK, (*linux.STOP_SIGNALS, signal.SIGALRM))
    _end_descendants()
    if (code := os.waitstatus_to_exitcode(ended[1])) < 0:
        print(f"The agent {linux.describe_exit(code)}.", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _be_agent(ticket: str, keeper_gone: int) -> int:
    from .startup import run

    return run(ticket, keeper_gone)


def _end_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                everyone = linux.processes()
                children = [each for each in everyone if each.parent == os.getpid()]
                linux.send_signal(linux.with_descendants(children, everyone), signal.SIGKILL)
                time.sleep(0.005)


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1]))
