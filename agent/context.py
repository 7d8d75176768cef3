"""What the handlers of all executions share."""

import os
import sys
from collections.abc import Callable
from functools import lru_cache

from pilot.launchers.base import AgentTicket
from pilot.launchers.environment import SubmitEnvironment

from .core.events import Event
from .link.link import Link
from .node.gpus import HOLDER_VARIABLE, MASKS
from .node.machine import Machine
from .operations import Operations
from .processes import Processes
from .reactor import Reactor
from .sandbox import SandboxPool
from .scratch import ScratchDisk

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)
_OF_THE_PILOT = ("PILOT_SESSION_ID", "PILOT_ID", HOLDER_VARIABLE, "CUDA_DEVICE_ORDER", "SLURM", "PBS_", "LSB_", "SGE_")
_CODEC = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # Using these costs half of os.fsencode.


class AgentContext:
    """An operation may read the settings here. All else is for the loop's thread."""

    def __init__(
        self,
        ticket: AgentTicket,
        ticket_path: str,
        machine: Machine,
        reactor: Reactor,
        link: Link,
        tell: Callable[[Event], None],
    ) -> None:
        """`tell` gives an event to the core, which has handled it when the call returns."""
        self.ticket, self.ticket_path, self.machine = ticket, ticket_path, machine
        self.reactor, self.link, self.tell = reactor, link, tell
        self.operations, self.processes = Operations(reactor), Processes(reactor)
        self.on_shortage: Callable[[], None] = lambda: None  # Frees the processes and descriptors that are idle.
        self.sandboxes = SandboxPool(f"{ticket.root}/.spare.{link.uid}")
        self.scratch = ScratchDisk(ticket.spec.scratch)
        self.hosts: tuple[str, ...] = ()  # The host names of all the pilot's nodes.
        # Another vendor's variable would renumber or hide the devices that a unit is given.
        self.environment = {name: value for name, value in os.environ.items() if name not in MASKS}
        self.environment |= {"PILOT_SESSION_ID": ticket.session, "PILOT_ID": ticket.pilot}
        if machine.gpus.numbered_by_nvml:
            self.environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # By default, CUDA numbers the devices by speed.
        self.encoded_environment = encoded(self.environment)
        self.slot_environment = lru_cache(64)(self._slot_environment)

    def slot_variables(self, threads: float, devices: tuple[int, ...]) -> dict[str, str]:
        """The variables that tell a unit's libraries how many threads and which GPUs to use."""
        gpus = self.machine.gpus
        variables = dict.fromkeys(THREAD_VARIABLES, str(max(1, int(threads))))
        variables[gpus.variable] = ",".join(gpus.ids[device] for device in devices)
        if devices:
            variables[HOLDER_VARIABLE] = self.ticket.pilot
        return variables

    def submitted_environment(self, path: str) -> dict[str, str]:
        """A submitter's saved environment, with the pilot's variables for its job and GPUs. Raises OSError."""
        saved = SubmitEnvironment.read(path).environment
        theirs = {name: value for name, value in saved.items() if not name.startswith((*_OF_THE_PILOT, *MASKS))}
        return theirs | {name: value for name, value in self.environment.items() if name.startswith(_OF_THE_PILOT)}

    def _slot_environment(self, threads: float, devices: tuple[int, ...]) -> dict[bytes, bytes]:
        return self.encoded_environment | encoded(self.slot_variables(threads, devices))


def encoded(environment: dict[str, str]) -> dict[bytes, bytes]:
    return {name.encode(*_CODEC): value.encode(*_CODEC) for name, value in environment.items()}
