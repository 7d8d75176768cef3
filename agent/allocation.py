"""This node's part in its pilot."""

from typing import NamedTuple

from pilot.model.records import PilotSpec


class Allocation(NamedTuple):
    node: int = 0
    nodes: int = 1
    cores: int | None = None  # on this node; None for all that the machine allows
    memory: int | None = None
    gpus: int | tuple[str, ...] | None = None
    ends: float | None = None  # the end of the wall time, on the steady clock


def find_allocation(spec: PilotSpec, now: float) -> Allocation:
    return Allocation(0, 1, spec.cores, spec.memory, spec.gpus, now + spec.seconds if spec.seconds else None)
