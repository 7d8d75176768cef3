"""This node's part in its pilot."""

import math
import os
import re
import time
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec

from .gpus import MASKS

NODES = "PILOT_SLURM_NODES"  # The launcher's script sets this variable and the next two.
_END = "PILOT_SLURM_END"
_MPI = "PILOT_SLURM_MPI"
_OF_THE_STEP = re.compile(
    "SLURM_(?!JOB|CONF|CLUSTER|SUBMIT|JWT|MEM_PER_|NODELIST|[CG]PUS_ON_NODE|TOPOLOGY)|PMI_(FD|RANK|SIZE)|PMIX_(?!MCA_)"
)


class Allocation(NamedTuple):
    node: int = 0
    nodes: int = 1
    cores: int | None = None  # The cores on this node, or None for all that the machine allows.
    memory: int | None = None
    gpus: int | tuple[str, ...] | None = None
    ends: float | None = None  # The end of the wall time, on the steady clock.


def find_allocation(spec: PilotSpec, now: float) -> Allocation:
    """Under Slurm this also readies the agent's environment for units."""
    ends = now + spec.seconds if spec.seconds else None
    if _END not in os.environ:
        os.environ.pop(NODES, None)  # It is inherited if a unit of another pilot started this one.
        return Allocation(0, 1, spec.cores, spec.memory, spec.gpus, ends)
    allocation = _in_slurm(spec, os.environ)
    if (end := os.environ.pop(_END)).isdigit():
        ends = min(ends or math.inf, now + int(end) - time.time())
    _leave_step(os.environ)
    return allocation._replace(ends=ends)


def _in_slurm(spec: PilotSpec, environment: Mapping[str, str]) -> Allocation:
    try:
        node, nodes = int(environment["SLURM_NODEID"]), len(environment[NODES].split(","))
        cores = per_node(environment["SLURM_JOB_CPUS_PER_NODE"])[node]
    except (LookupError, ValueError) as error:
        raise PilotException(f"Slurm's variables do not describe this node ({error!r}).") from None
    mebibytes = int(environment.get("SLURM_MEM_PER_NODE") or 0) or cores * int(
        environment.get("SLURM_MEM_PER_CPU") or 0
    )
    memory = mebibytes << 20 or None
    # Without a mask the job was given no GPUs, whatever the node has.
    gpus = spec.gpus if isinstance(spec.gpus, tuple) else None if any(each in environment for each in MASKS) else 0
    if spec.resource == "allocation":  # The job existed before, so the spec's totals choose a part of it.

        def share(total: int) -> int:
            return (total + nodes - 1 - node) // nodes

        cores = max(1, min(cores, share(spec.cores))) if spec.cores else cores
        memory = min(memory or spec.memory, share(spec.memory)) if spec.memory else memory
        gpus = share(spec.gpus) if isinstance(spec.gpus, int) else gpus
    return Allocation(node, nodes, cores, memory, gpus)


def per_node(text: str) -> list[int]:
    """Slurm's `4(x2),1` as [4, 4, 1]."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def _leave_step(environment: MutableMapping[str, str]) -> None:
    """Drop the variables of the agents' Slurm step. With them, a unit's srun or MPI would take that step's shape."""
    for name in [name for name in environment if _OF_THE_STEP.match(name)]:
        del environment[name]
    environment["SLURM_OVERLAP"] = "1"
    environment["SLURM_TASKS_PER_NODE"] = environment["SLURM_JOB_CPUS_PER_NODE"]  # mpirun counts slots by it.
    if kind := environment.pop(_MPI, None):
        environment["SLURM_MPI_TYPE"] = kind
