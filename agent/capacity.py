"""How many units this node has processes and file descriptors for."""

import errno
import os
import resource
from collections.abc import Sequence

from pilot.system import linux

_DESCRIPTORS_PER_UNIT = 6  # A function takes four for its worker, and two for its output files.
_OWN_DESCRIPTORS = 64
_PROCESSES_PER_UNIT = 3  # This allows for a shell with a short pipeline, or for a worker with a few threads.
_OWN_THREADS = 32
_SHORTAGES = frozenset((errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM))


def most_units(cores: int) -> int:
    """How many units may run at once, by the hard limit on descriptors and the limits on processes."""
    most = (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _OWN_DESCRIPTORS) // _DESCRIPTORS_PER_UNIT
    if (free := linux.free_processes()) is not None:
        # Other programs' processes may end, so a shortage now must not leave cores unused for good.
        most = min(most, max(cores, (free - _OWN_THREADS) // _PROCESSES_PER_UNIT))
    return max(1, most)


def is_shortage(error: Exception | None) -> bool:
    """Whether the error says that the node is out of processes, descriptors or memory, which may pass."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


class DescriptorLimit:
    """Raises the agent's soft limit on descriptors for as long as it runs very many units.

    Units keep the original limit: `select` cannot handle high descriptors, and some programs close every possible one.
    A spawn cannot set a limit, so while it is raised, each unit starts through a shell that lowers it again.
    """

    def __init__(self) -> None:
        self._soft, self._hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._enough_for = (self._soft - _OWN_DESCRIPTORS) // _DESCRIPTORS_PER_UNIT
        self._raised = False

    def allow(self, units: int) -> None:
        if units > self._enough_for and not self._raised and self._soft < self._hard:
            self._raised = True
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._hard, self._hard))

    def restore(self) -> None:
        """Call this when no unit runs."""
        if self._raised and len(os.listdir("/proc/self/fd")) < self._soft // 2:
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._soft, self._hard))
            self._raised = False

    def applied_to(self, argv: Sequence[str]) -> Sequence[str]:
        if not self._raised:
            return argv
        return [
            "bash",
            "-p",
            "-c",
            f'ulimit -Sn {self._soft}; exec -- "$@"',
            "bash",
            *argv,
        ]  # -p reads no start-up file.
