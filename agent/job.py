"""One try of a unit on this node, from its booking to its report."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from pilot.launchers.base import AgentTicket
from pilot.model.messages import Cause, Run
from pilot.model.records import Blob, Outcome, profile_of
from pilot.model.work import Settings, sandbox_path, settings_of
from pilot.system.linux import steady_time

from .commands.command_line import THREAD_VARIABLES
from .commands.sandbox import Spares
from .core.slots import Booking
from .link.link import Link, Payload
from .node.gpus import MASKS
from .node.machine import Machine
from .processes import GRACE, Processes, Tree
from .reactor import Reactor

_CODEC = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # os.fsencode, at half the cost


@dataclass
class Host:
    """What the agent offers its jobs. All of it belongs to the loop's thread."""

    ticket: AgentTicket
    ticket_path: str
    machine: Machine
    reactor: Reactor
    processes: Processes
    link: Link
    finished: Callable[["Job", Cause, Outcome, str | None], None]
    began: Callable[["Job"], None]  # these two only report, for a job that keeps its slots for another order
    ended: Callable[["Job", Cause, Outcome, str | None, float], None]
    lend: Callable[["Job"], None]  # give up the job's cores while it waits for other units
    reclaim: Callable[["Job", Callable[[], None]], None]  # calls back once it has cores again
    hosts: tuple[str, ...] = ()  # of all the pilot's nodes
    spares: Spares = field(init=False)
    environment: dict[str, str] = field(init=False)  # what all units share
    encoded_environment: dict[bytes, bytes] = field(init=False)

    def __post_init__(self) -> None:
        self.spares = Spares(f"{self.ticket.root}/.spare.{self.link.uid}")
        gpus = self.machine.gpus
        # Another vendor's variable would renumber or hide the devices that a unit is given.
        self.environment = {name: value for name, value in os.environ.items() if name not in MASKS}
        self.environment |= {"PILOT_SESSION_ID": self.ticket.session, "PILOT_ID": self.ticket.pilot}
        if gpus.numbered_by_nvml:
            self.environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # CUDA's own order is by speed
        self.encoded_environment = encoded(self.environment)
        self.slot_environment = lru_cache(64)(self._slot_environment)

    def slot_variables(self, threads: float, devices: tuple[int, ...]) -> dict[str, str]:
        gpus = self.machine.gpus
        variables = dict.fromkeys(THREAD_VARIABLES, str(max(1, int(threads))))
        variables[gpus.variable] = ",".join(gpus.ids[device] for device in devices)
        return variables

    def _slot_environment(self, threads: float, devices: tuple[int, ...]) -> dict[bytes, bytes]:
        return self.encoded_environment | encoded(self.slot_variables(threads, devices))


def encoded(environment: dict[str, str]) -> dict[bytes, bytes]:
    return {name.encode(*_CODEC): value.encode(*_CODEC) for name, value in environment.items()}


class Job(ABC):
    """It calls `finish` exactly once, when none of its processes runs any more."""

    def __init__(self, host: Host, order: Run, booking: Booking, payload: Payload | None) -> None:
        self.host, self.order, self.booking, self.payload = host, order, booking, payload
        self.key = order.uid, order.attempt
        self.profile = profile_of(order.profile)
        self.settings = settings_of(payload.work.settings) if payload is not None else _NO_SETTINGS
        self.started = steady_time()
        self.tree: Tree | None = None
        self.verdict: tuple[Cause, str] | None = None  # set by the agent, it overrules how the processes ended
        self.peak_memory = 0  # as far as sampling has seen
        self.blobs: dict[Blob, bytes] = {}  # that its outcome names
        self.left_sandbox = False

    @property
    def sandbox_path(self) -> str:
        return sandbox_path(self.host.ticket.root, self.order.uid, self.order.order)

    @abstractmethod
    def start(self) -> None:
        """OSError and ValueError fail the unit."""

    @property
    def moving(self) -> bool:
        """It may pass to a queued order at any moment. It must `halt` before it is stopped or the queue is touched."""
        return False

    def halt(self) -> None:  # noqa: B027
        """Stay with the present order. It takes some milliseconds at most."""

    def stop(self, cause: Cause, reason: str, grace: float = GRACE) -> None:
        if self.tree is not None and self.tree.code is not None and self.verdict is None:
            return  # it has ended by itself, and only what it left behind is being cleared
        self.verdict = self.verdict or (cause, reason)
        if self.tree is not None:
            self.host.processes.end(self.tree, grace)

    def checkpoint(self, number: int) -> None:
        """Send the checkpoint signal. However the unit then ends, it will be run again."""
        if self.verdict is None and self.tree is not None and self.tree.code is None:
            self.verdict = Cause.CHECKPOINTED, "it was told to checkpoint"
            self.host.processes.send(self.tree, number, self.signals_group)

    @property
    def signals_group(self) -> bool:
        return False

    def finish(self, outcome: Outcome, failure: str | None) -> None:
        cause, reason = self.verdict or (Cause.SUCCEEDED if failure is None else Cause.FAILED, failure)
        self.host.finished(self, cause, outcome, reason)


class Placeholder(Job):
    """Holds slots and runs nothing: a reservation, or this node's part of a unit that another node starts."""

    def start(self) -> None:
        pass

    def stop(self, cause: Cause, reason: str, grace: float = GRACE) -> None:
        self.verdict = cause, reason
        self.finish(Outcome(), None)


_NO_SETTINGS = Settings()
