"""Sizes a batch job so that the largest of its units fits."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from pilot.client.describe import lazy
from pilot.model.errors import BadParameter
from pilot.model.states import SIZE_FIELDS

from .session import Session

_NO_JOB = ("localhost", "local.localhost", "allocation", "ssh")
_SET_BY_HAND = {"cores": r"(^| )-[ncN]|task|cpus|node|exclusive|select=|-pe", "gpus": "gpu|gres|-G", "memory": "mem"}


def sized(session: Session, fields: dict[str, Any], units: Iterable[dict[str, Any]], grow: bool) -> dict[str, Any]:
    """The pilot's fields, with the sizes that they leave open set for the units.

    A size that is too small is raised with `grow`, and refused without.
    """
    label = fields.get("resource", "localhost")
    try:
        config = session.get_resource_config(label)
    except BadParameter:  # It is a URL, or an unknown label that the submission will refuse.
        config = {}
    if config.get("resource", label).partition("://")[0] in _NO_JOB:
        return fields
    known = lazy.ComputePilotDescription().as_dict()
    job = lazy.ComputePilotDescription({name: config[name] for name in config.keys() & known} | fields)
    own_options, nodes = " ".join(job.batch_options or ()), job.nodes or 1
    changes: dict[str, Any] = {}
    counted = Counter(tuple((name, unit[name]) for name in SIZE_FIELDS if unit.get(name) is not None) for unit in units)
    kinds = [lazy.ComputeUnitDescription(dict(kind)) for kind in sorted(counted, key=repr)]
    for name, needed, spans in _needs(kinds):
        present = changes.get(name, job[name])
        whole_nodes = name != "gpus" and job.nodes and not job.cores
        if isinstance(present, list | tuple) or re.search(_SET_BY_HAND[name], own_options):
            continue
        if present is None and (whole_nodes or (name, needed) == ("cores", 1)):
            continue
        if present is None or (present if spans else math.ceil(present / nodes)) < needed:
            if job[name] is not None and not grow:
                where = "" if spans or nodes == 1 else f" on one of {nodes} nodes"
                raise BadParameter(
                    f"A unit needs {name}={needed}{where}, and the job would have {name}={job[name]} in all. "
                    f"No job was queued. Raise --pilot-{name}, or leave it out."
                )
            changes[name] = needed if spans else needed * nodes
            if name == "cores" and not spans:  # Otherwise the cores could be spread over several nodes.
                changes["nodes"] = nodes
    if "memory" in changes and job.memory is None and job.cores and not (job.nodes or "nodes" in changes):
        # The memory of one unit would leave the job's other cores idle.
        filling = (min(counted.total(), job.cores // (each.cores or 1)) * (each.memory or 0) for each in kinds)
        changes["memory"] = max(changes["memory"], math.ceil(min(filling)))
    return lazy.ComputePilotDescription(fields | changes).chosen() if changes else fields


def _needs(kinds: Iterable["lazy.ComputeUnitDescription"]) -> Iterable[tuple[str, int, bool]]:
    """Each amount that some unit needs, and whether it may be spread over nodes."""
    for unit in kinds:
        gpus = 0 if unit.gpu_optional else unit.gpus or bool(unit.gpu_slots or unit.gpu_memory)
        for name, amount in (("cores", unit.cores), ("gpus", gpus), ("memory", unit.memory)):
            if amount:
                yield name, math.ceil(amount), bool(unit.mpi)
