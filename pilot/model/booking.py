"""The arithmetic of booking a node, shared by the service and the agent so that they agree on what fits."""

import math
from functools import lru_cache
from typing import NamedTuple

from .records import Node, Profile, TakenGpu

# Cores and devices are counted in whole parts, rounded down, so that 1/n fits exactly n times.
PARTS = 1 << 30
# A device has a few spare parts. A unit that books only GPU memory takes one, which keeps whole-device units off it.
DEVICE = PARTS + 1024


class Demand(NamedTuple):
    """What a unit needs on one node."""

    cores: int  # in parts
    memory: int = 0
    devices: int = 0
    share: int = 0  # parts of each device
    device_memory: int = 0  # on each device

    def without_gpu(self) -> "Demand":
        """The same cores and memory, for a unit that runs without its optional GPU."""
        return Demand(self.cores, self.memory)


def ranks_of(profile: Profile) -> int:
    """How many MPI ranks the unit has. The default is one for each core."""
    return profile.ranks or max(1, int(profile.cores))


@lru_cache(maxsize=1 << 16)
def demand_of(profile: Profile, slots_per_gpu: int, ranks: int = 0) -> Demand:
    """What a unit needs on one node: all of it, or the part for `ranks` of its ranks."""
    mine, total = (ranks, ranks_of(profile)) if ranks else (1, 1)
    cores, memory = int(profile.cores * PARTS) * mine // total, profile.memory * mine // total
    gpus = profile.gpu_slots / slots_per_gpu if profile.gpu_slots else profile.gpus * mine / total
    if gpus >= 1:
        return Demand(cores, memory, math.ceil(gpus), DEVICE, profile.gpu_memory)
    if gpus or profile.gpu_memory:
        return Demand(cores, memory, 1, max(1, int(gpus * PARTS)), profile.gpu_memory)
    return Demand(cores, memory)


def unit_limit(node: Node, depth: int) -> float:
    """With this many units, the node takes no more of this depth. Each depth leaves some room for its children."""
    return node.most_units - (node.most_units >> 2 * (depth + 1)) if node.most_units else math.inf


class FreeResources:
    """What is free on one node."""

    __slots__ = ("cores", "device_memory", "memory", "shares")

    def __init__(self, cores: int, memory: int, shares: list[int], device_memory: list[int]) -> None:
        self.cores, self.memory, self.shares, self.device_memory = cores, memory, shares, device_memory

    @classmethod
    def empty(cls, node: Node) -> "FreeResources":
        """The resources of a node on which nothing is booked."""
        return cls(node.cores * PARTS, node.memory, [DEVICE] * len(node.gpus), list(node.gpu_memory))

    def copy(self) -> "FreeResources":
        """A copy that can be changed without changing this one."""
        return FreeResources(self.cores, self.memory, self.shares.copy(), self.device_memory.copy())

    def common(self, other: "FreeResources") -> "FreeResources":
        """What is free in both."""
        return FreeResources(
            min(self.cores, other.cores),
            min(self.memory, other.memory),
            list(map(min, self.shares, other.shares)),
            list(map(min, self.device_memory, other.device_memory)),
        )

    def find(self, demand: Demand) -> tuple[int, ...] | None:
        """The devices to give `demand`, or None if it does not fit now. The fullest go first, to keep others whole."""
        if demand.cores > max(self.cores, 0) or demand.memory > max(self.memory, 0):
            return None
        if not demand.devices:
            return ()
        usable = sorted(
            (share, device)
            for device, share in enumerate(self.shares)
            if share >= demand.share and self.device_memory[device] >= demand.device_memory
        )
        if len(usable) < demand.devices:
            return None
        return tuple(sorted(device for _, device in usable[: demand.devices]))

    def fits_on(self, demand: Demand, devices: tuple[int, ...]) -> bool:
        """Whether each of these devices has room for `demand`."""
        return all(self.shares[at] >= demand.share and self.device_memory[at] >= demand.device_memory for at in devices)

    def take_for_others(self, taken: tuple[TakenGpu, ...], sign: int = 1) -> None:
        """Book what other pilots hold."""
        for each in taken:
            self.take(Demand(0, 0, 1, each.share, each.memory), (each.device,), sign)

    def take(self, demand: Demand, devices: tuple[int, ...], sign: int = 1) -> None:
        """Book `demand` on these devices, without checking that it fits."""
        self.cores -= sign * demand.cores
        self.memory -= sign * demand.memory
        for device in devices:
            self.shares[device] -= sign * demand.share
            self.device_memory[device] -= sign * demand.device_memory

    def give(self, demand: Demand, devices: tuple[int, ...]) -> None:
        """Release what `take` has booked."""
        self.take(demand, devices, -1)
