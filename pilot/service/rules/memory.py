"""Gives a unit more memory after a try that ran out of it."""

import math
from collections.abc import Iterator, Sequence

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.model.fit import misfit, spans_nodes
from pilot.model.records import Node, PilotSpec, Unit

from .working_set import WorkingSet

_Shape = tuple[str | None, PilotSpec, Sequence[Node]]


def grow_memory(unit: Unit, working_set: WorkingSet) -> None:
    """Apply `memory_growth` if the unit's last try ran out of the memory that the unit still asks for.

    This changes the unit's profile, so the unit must be in no queue or booking.
    """
    needs, last = unit.needs, unit.attempts[-1] if unit.attempts else None
    if needs.memory_growth <= 1 or last is None or not last.out_of_memory:
        return
    if (last.memory, last.memory_limit) != (needs.memory, needs.memory_limit):
        return
    pilot = working_set.pilots[last.pilot]
    shapes = [shape for shape in _shapes(unit, working_set) if misfit(needs, *shape) is None]
    memory = most = needs.memory
    # Without a live pilot, the next one will probably be like the last.
    for uid, spec, nodes in shapes or [(pilot.uid, pilot.spec, pilot.nodes)]:
        sizes = [node.memory for node in nodes]
        for size in (max(sizes), sum(sizes)) if spans_nodes(needs, spec) else (max(sizes),):
            wanted = min(math.ceil(needs.memory * needs.memory_growth), size)
            if misfit(replace(needs, memory=wanted), uid, spec, nodes) is None:
                memory, most = max(memory, wanted), max(most, size)
    limit = needs.memory_limit
    if limit is not None:
        limit = max(limit, min(math.ceil(limit * needs.memory_growth), most))
    unit.profile = encode(replace(needs, memory=memory, memory_limit=limit))


def _shapes(unit: Unit, working_set: WorkingSet) -> Iterator[_Shape]:
    """The pilots of known size that the unit's manager has or can launch."""
    for pilot in working_set.pilots.values():
        if pilot.live and unit.manager in pilot.serves and len(pilot.nodes) == pilot.node_count:
            yield pilot.uid, pilot.spec, [node for node in pilot.nodes if node.usable]
    for rule in working_set.managers[unit.manager].rules:
        if rule.can_launch and rule.nodes:
            yield None, rule.spec, rule.nodes
