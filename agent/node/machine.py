"""What this node has to offer."""

import logging
import os
import socket
import time
from typing import NamedTuple

from pilot.model.features import SUPPORTED
from pilot.model.records import Node, PilotSpec
from pilot.system import linux
from pilot.values.packed import python_version

from ..capacity import most_units
from .allocation import Allocation
from .gpus import Gpus, find_gpus

log = logging.getLogger(__name__)
_claims: list[socket.socket] = []


class Machine(NamedTuple):
    node: Node
    cores: list[int]  # The ids to pin to. The list is empty if units run unpinned.
    gpus: Gpus


def survey(spec: PilotSpec, allocation: Allocation) -> Machine:
    gpus = find_gpus(allocation.gpus, spec.gpu_memory, os.environ)
    usable_cores, usable_memory = linux.capacity()
    cores = allocation.cores or usable_cores
    if cores > usable_cores:
        log.warning("%d cores were asked for and %d are usable, so units are not pinned.", cores, usable_cores)
    node = Node(
        allocation.node,
        socket.gethostname(),
        os.getpid(),
        cores,
        allocation.memory or usable_memory,
        gpus.ids,
        gpus.memory,
        python_version(),
        epoch=time.time() - linux.steady_time(),
        features=SUPPORTED,
        most_units=most_units(cores),
    )
    return Machine(node, _choose_cores(cores) if cores <= usable_cores else [], gpus)


def _choose_cores(count: int) -> list[int]:
    """Prefer cores that no other pilot on this machine has claimed, or all would crowd onto the first ones."""
    mask, chosen = linux.affinity(), []
    for core in mask:
        claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            claim.bind(linux.socket_name(f"core.{core}"))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        chosen.append(core)
        if len(chosen) == count:
            break
    return sorted(chosen + [core for core in mask if core not in chosen][: count - len(chosen)])
