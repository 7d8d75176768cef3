"""This node's part in its pilot."""

import math
import os
import re
import time
from collections.abc import MutableMapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from pilot.launchers.batch import released
from pilot.launchers.batch.layout import LAYOUT_VARIABLE, NODE_VARIABLE, Layout
from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec

from .gpus import MASKS


class Allocation(NamedTuple):
    node: int = 0
    nodes: int = 1
    cores: int | None = None  # The cores on this node, or None for all that the machine allows.
    memory: int | None = None
    gpus: int | tuple[str, ...] | None = None
    ends: float | None = None  # The end of the wall time, on the steady clock.
    job: Layout | None = None


def find_allocation(spec: PilotSpec, now: float) -> Allocation:
    """In a batch job this also readies the agent's environment for units."""
    ends, environment = now + spec.seconds if spec.seconds else None, os.environ
    if (found := _take_layout(environment)) is None:
        return Allocation(0, 1, spec.cores, spec.memory, spec.gpus, ends)
    job, name = found
    if job.ends is not None:
        ends = min(ends or math.inf, now + job.ends - time.time())
    for variable in [variable for variable in environment if re.match(job.dropped, variable)]:
        del environment[variable]
    environment.update(job.variables)

    index, count = [each.name for each in job.nodes].index(name), len(job.nodes)
    cores, memory, gpus = job.nodes[index].cores, job.nodes[index].memory, spec.gpus
    if not isinstance(gpus, tuple) and gpus != 0:
        # Without a mask the job has no GPUs, whatever the node has, unless the system gives them without one.
        has_some = any(each in environment for each in MASKS) or (job.nodes[index].gpus and not job.masks_gpus)
        gpus = None if has_some else 0
    if spec.resource == "allocation":  # The job existed before, so the spec's totals choose a part of it.

        def share(total: int) -> int:
            return (total + count - 1 - index) // count

        cores = max(1, min(cores or spec.cores, share(spec.cores))) if spec.cores else cores
        memory = min(memory or spec.memory, share(spec.memory)) if spec.memory else memory
        if isinstance(spec.gpus, int) and spec.gpus != sum(each.gpus or 0 for each in job.nodes):
            gpus = share(spec.gpus)
    return Allocation(index, count, cores, memory, gpus, ends, job)


def _take_layout(environment: MutableMapping[str, str]) -> tuple[Layout, str] | None:
    """The job and this node's name. Their variables are removed, so that a pilot which a unit starts has none."""
    try:
        if NODE_VARIABLE in environment:
            text = Path(environment[LAYOUT_VARIABLE]).read_bytes()
            return msgspec.json.decode(text, type=Layout), environment[NODE_VARIABLE]
        if released.END in environment:
            from pilot.launchers.batch.slurm import released_layout  # It loads all that a launcher needs.

            return released_layout(environment)
    except (LookupError, ValueError, OSError) as error:
        raise PilotException(f"its job does not describe this node ({error!r}).") from None
    finally:
        for name in (NODE_VARIABLE, LAYOUT_VARIABLE, released.NODES, released.END, released.MPI):
            environment.pop(name, None)
    return None
