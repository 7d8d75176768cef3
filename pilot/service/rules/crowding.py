"""Keeps functions that wait for their children from multiplying.

Each lends its cores, on which another like it would start, and so on, with a process for each. So a node that has many
waiting units of one kind and depth takes no more of them while deeper units wait for resources. The deepest units are
never held back, so recursion goes on.
"""

from collections import Counter

from .dispatch import Dispatch
from .node_load import NodeLoad
from .working_set import WorkingSet

_STANDSTILL = 2.0  # If every running unit has waited this long, they may be waiting for one that is held back.


class Crowding:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch) -> None:
        self._working_set, self._dispatch = working_set, dispatch
        self._closed: list[NodeLoad] = []
        self._last_progress = working_set.now

    def update(self) -> None:
        """Set each node's `closed_to` for this step."""
        while self._closed:
            self._closed.pop().closed_to.clear()
        working_set = self._working_set
        crowds = self._crowds() if working_set.lending else []
        if not crowds or self._has_progress():
            self._last_progress = working_set.now
        if crowds and working_set.now - self._last_progress < _STANDSTILL:
            deepest = self._deepest_waiting()
            for node_load, profile, depth in crowds:
                if depth < deepest:
                    node_load.closed_to.add((profile, depth))
                    self._closed.append(node_load)

    def _crowds(self) -> list[tuple[NodeLoad, bytes, int]]:
        counts: Counter[tuple[NodeLoad, bytes, int]] = Counter()
        for pilot_load in self._dispatch.pilot_loads.values():
            for node_load in pilot_load.node_loads:
                for uid, booking in node_load.bookings.items():
                    if booking.indefinite and (unit := pilot_load.bound[uid]).assignment and unit.assignment.lending:
                        counts[node_load, unit.profile, unit.depth] += 1
        return [crowd for crowd, count in counts.items() if count >= 2 * crowd[0].node.cores + 4]

    def _has_progress(self) -> bool:
        """Whether a unit works, a file is staged or a pilot is on its way."""
        return bool(self._dispatch.transferring) or any(
            not pilot_load.node_loads
            or any(not booking.indefinite for each in pilot_load.node_loads for booking in each.bookings.values())
            for pilot_load in self._dispatch.pilot_loads.values()
        )

    def _deepest_waiting(self) -> int:
        """The greatest depth among the units that are next of their kind, and that some pilot could run."""
        pilot_loads, now = self._dispatch.pilot_loads.values(), self._working_set.now
        deepest = 0
        for queue in (*self._dispatch.ready.values(), *(each.queue for each in pilot_loads)):
            for unit in queue.firsts():
                if unit.depth > deepest and any(
                    unit.manager in each.pilot.serves and each.fits(unit, now) for each in pilot_loads
                ):
                    deepest = unit.depth
        return deepest
