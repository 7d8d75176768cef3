"""What the core needs to know of the other pilots on its machine."""

from collections.abc import Collection

from pilot.model.booking import Demand, FreeResources
from pilot.model.records import TakenGpu


class Neighbours:
    """This base class stands for a machine with no other pilot. No method may block."""

    taken: tuple[TakenGpu, ...] = ()  # What the others had booked at the last look.

    def __init__(self, cores: list[int]) -> None:
        """`cores` are the ids that units may be pinned to, if any."""
        self.cores = cores

    def claim_core(self, claimed: Collection[int]) -> int | None:
        """Claim one more core that no other pilot is using, or return None if there is none."""
        return next((core for core in self.cores if core not in claimed), None)

    def release_core(self, core: int) -> None:
        pass

    def book_gpus(self, demand: Demand, free: FreeResources) -> tuple[int, ...] | None:
        """Book devices that are free both in this pilot and on the machine, all or none."""
        return free.find(demand)

    def release_gpus(self, demand: Demand, devices: tuple[int, ...]) -> None:
        pass

    def look(self) -> None:
        """Bring `taken` up to date."""

    def wait_for(self, taken: tuple[TakenGpu, ...]) -> None:
        """Let the others know that units wait here for these devices, in place of those that were last named."""
