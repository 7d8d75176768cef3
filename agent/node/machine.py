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


class Machine(NamedTuple):
    node: Node
    cores: list[int]  # The ids that units may be pinned to. The list is empty if units run unpinned.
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
    return Machine(node, linux.affinity() if cores <= usable_cores else [], gpus)
