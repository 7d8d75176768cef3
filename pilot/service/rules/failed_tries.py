"""Ends or requeues a unit whose try has failed, at once or when it is known whether a node was at fault.

Until then the unit is *undecided*: it is Executing and has the try's outcome and reason, but holds no slots.
"""

from pilot.model.records import Unit
from pilot.model.states import State

from .dispatch import Dispatch
from .lifecycle import Lifecycle

MAX_LOSSES = 3


def is_undecided(unit: Unit) -> bool:
    return unit.state is State.EXECUTING and unit.assignment is None


def has_retries(unit: Unit) -> bool:
    return unit.failures <= unit.needs.retries


def lost_too_often(unit: Unit, why: str) -> str:
    return f"{why}. That makes {unit.losses} pilots lost under it"


class FailedTries:
    def __init__(self, dispatch: Dispatch, lifecycle: Lifecycle) -> None:
        self._dispatch, self._lifecycle = dispatch, lifecycle
        # A unit across nodes fails when one of them dies. So its failure counts once each has answered.
        self._unanswered: dict[str, tuple[Unit, set[int]]] = {}

    def settle(self, unit: Unit) -> None:
        """Treat an undecided unit's failure as its own."""
        if has_retries(unit):
            self.run_again(unit)
        else:
            self._lifecycle.finish(unit, State.FAILED, unit.reason, unit.attempts[-1].stopped)

    def run_again(self, unit: Unit) -> None:
        unit.outcome = unit.reason = None
        self._lifecycle.run_again(unit)

    def after_loss(self, unit: Unit, why: str) -> None:
        """Requeue or end a unit whose try was lost with its pilot or node."""
        if not unit.needs.restartable:
            self._lifecycle.finish(unit, State.FAILED, f"outcome unknown: {why}, and it is not restartable")
        elif unit.losses > MAX_LOSSES:
            self._lifecycle.finish(unit, State.FAILED, lost_too_often(unit, why))
        else:
            self._lifecycle.run_again(unit)

    def await_nodes(self, unit: Unit, nodes: set[int]) -> None:
        """Keep a unit undecided until these nodes of its pilot have given up its slots."""
        self._unanswered[unit.uid] = unit, nodes

    def node_answered(self, unit: Unit, node: int) -> None:
        if (entry := self._unanswered.get(unit.uid)) is not None and entry[0] is unit:
            entry[1].discard(node)
            if not entry[1]:
                del self._unanswered[unit.uid]
                if is_undecided(unit):
                    self.settle(unit)

    def nodes_gone(self, pilot: str, node: int | None, why: str, orderly: bool) -> None:
        """Count the failures that a node has not answered for as losses. None stands for all of the pilot's nodes."""
        for unit, nodes in list(self._unanswered.values()):
            if unit.pilot == pilot and (node is None or node in nodes):
                del self._unanswered[unit.uid]
                if is_undecided(unit):
                    unit.outcome = unit.reason = None
                    unit.failures, unit.losses = unit.failures - 1, unit.losses + (not orderly)
                    self.after_loss(unit, why)
