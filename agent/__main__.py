"""`python -m pilot.agent TICKET`: supervises one agent, and kills every process that the agent leaves behind."""

import sys
from functools import partial

from pilot.system import linux
from pilot.system.supervisor import run_child

_STOP_GRACE = 8  # seconds for an agent that was told to stop to end its units and report


def supervise(ticket: str) -> int:
    """Run the agent once, and return its exit code. A signal is given as a shell gives it, as 128 plus its number."""
    linux.adopt_orphans()
    code = run_child(partial(_run_agent, ticket), forward=linux.STOP_SIGNALS, grace=_STOP_GRACE)
    linux.kill_descendants()
    if code < 0:
        print(f"The agent {linux.describe_exit(code)}.", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _run_agent(ticket: str, supervisor_gone: int) -> int:
    from .startup import run  # heavy, so only the child loads it

    return run(ticket, supervisor_gone)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1]))
