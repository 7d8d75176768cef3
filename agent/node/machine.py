"""What this node has to offer."""

import logging
import os
import socket
import time
from typing import NamedTuple

from pilot.launchers.batch.layout import Layout
from pilot.model.errors import PilotException
from pilot.model.features import SUPPORTED
from pilot.model.records import Node, PilotSpec
from pilot.system import linux, spool_folder
from pilot.values.packed import python_version

from ..capacity import most_units
from .allocation import Allocation
from .gpus import Gpus, find_gpus

log = logging.getLogger(__name__)


class Machine(NamedTuple):
    node: Node
    cores: list[int]  # The ids that units may be pinned to. The list is empty if units run unpinned.
    gpus: Gpus
    job: Layout | None = None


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
        supervisor=spool_folder.supervisor_name(os.getppid()),
    )
    _check_gpus(spec, allocation, gpus)
    log.info("On %s: %s", node.host, _sources(spec, allocation, gpus))
    return Machine(node, linux.affinity() if cores <= usable_cores else [], gpus, allocation.job)


def _check_gpus(spec: PilotSpec, allocation: Allocation, gpus: Gpus) -> None:
    """Compare what the agent has found with what the job was given on this node."""
    if (job := allocation.job) is None or not (given := job.nodes[allocation.node].gpus):
        return
    host, found = socket.gethostname(), len(gpus.ids)
    if gpus.numbered_by_nvml and allocation.cores is not None and allocation.gpus is None and found > given:
        raise PilotException(
            f"{job.system} gave its job {given} of the {found} GPUs of {host}, and did not say which. Set "
            "CUDA_VISIBLE_DEVICES in the way that your site describes, or ask for all of a node's GPUs."
        )
    is_chosen = spec.gpus == 0 or isinstance(spec.gpus, tuple) or bool(allocation.gpus)
    if found < given and not is_chosen:
        log.warning("%s gave the job %d GPUs on %s, but its agent finds only %d.", job.system, given, host, found)


def _sources(spec: PilotSpec, allocation: Allocation, gpus: Gpus) -> str:
    """Where each figure of the node's capacity came from."""
    job = allocation.job

    def source(field: str) -> str:
        if (amount := getattr(allocation, field)) is None:
            return "the machine, within the affinity mask and cgroups"
        is_given = job is not None and getattr(job.nodes[allocation.node], field) == amount
        return f"the {job.system} job" if job and is_given else f"the pilot's `{field}`"

    devices = "NVML" if gpus.numbered_by_nvml or (allocation.gpus != 0 and not gpus.ids) else f"${gpus.variable}"
    if isinstance(spec.gpus, tuple) or allocation.gpus == 0:
        devices = f"the {job.system} job" if job and spec.gpus is None else "the pilot's `gpus`"
    return (
        f"a core is one CPU as Linux counts them, so a hardware thread. The cores are from {source('cores')}; "
        f"the memory is from {source('memory')}; the GPUs are from {devices}."
    )
