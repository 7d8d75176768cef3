"""Runs units that are Python functions."""

from pilot.model.messages import Run
from pilot.model.records import Outcome

from .job import Host, Job
from .link import Payload
from .slots import Booking


class WorkerPool:
    def __init__(self, host: Host) -> None:
        self._host = host

    def close(self) -> None:
        """End the idle workers, and the others as they become idle."""


class FunctionJob(Job):
    def __init__(self, host: Host, order: Run, booking: Booking, payload: Payload, pool: WorkerPool) -> None:
        super().__init__(host, order, booking, payload)

    def start(self) -> None:
        self.finish(Outcome(), "this agent does not run functions")
