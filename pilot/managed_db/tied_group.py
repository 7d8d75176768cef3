"""A process group that the kernel kills when the process that started it ends.

A site's `mongod` may be a script that runs the real one as its child, and the parent-death signal reaches only the
script. So the group also inherits a pipe, and is sent SIGKILL when the other end closes.
"""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Sequence

from pilot.system import linux


class TiedGroup:
    def __init__(self, command: Sequence[bytes], output: int, pass_fds: Sequence[int]) -> None:
        """Start the command. The calling thread must live on, and `wait` for it."""
        inherited, self._kept = os.pipe()
        parent = os.getpid()

        def tie() -> None:
            fcntl.fcntl(inherited, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(inherited, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(inherited, fcntl.F_SETFL, os.O_ASYNC)
            tie_to(parent)

        try:
            self._first = subprocess.Popen(
                command, stdout=output, stderr=output, pass_fds=[*pass_fds, inherited], process_group=0, preexec_fn=tie
            )
        except BaseException:
            os.close(self._kept)
            raise
        finally:
            os.close(inherited)

    def send_signal(self, number: int) -> None:
        if self._first.returncode is None:  # Until the first process is reaped, no other group can get its id.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._first.pid, number)

    def wait(self) -> int:
        """Wait until every process that has the pipe has ended, and return the exit code of the first."""
        closed = select.poll()
        closed.register(self._kept, select.POLLERR)
        closed.poll()
        code = self._first.wait()
        os.close(self._kept)
        return code


def tie_to(parent: int) -> None:
    """Have the kernel kill this new process when the thread of `parent` that started it ends."""
    linux.die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
