"""Queues a unit once its dependencies are met, ends it, and releases or cancels its children."""

from msgspec.structs import replace

from pilot.model.messages import Cancel
from pilot.model.reasons import DependencyStatus, label
from pilot.model.records import CLOSED, Need, Unit
from pilot.model.states import FINAL, State

from .dispatch import Dispatch
from .graph import Graph
from .working_set import WorkingSet

CLOSE_REASON = "its Session was closed"


def reusable(unit: Unit) -> bool:
    return unit.state is State.DONE and unit.outcome is not None


class Lifecycle:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch) -> None:
        self._working_set, self._dispatch = working_set, dispatch
        self.graph = Graph(working_set.units)
        self.by_cache_key: dict[str, Unit] = {}  # among the units in the working set
        self.reservations: dict[str, Unit] = {}

    def register(self, unit: Unit) -> None:
        """Index an unfinished unit that is in the working set."""
        if unit.parents:
            self.graph.retain(unit)
        if unit.cache_key is not None:
            self.by_cache_key[unit.cache_key] = unit
        if unit.needs.held_by is not None:
            self.reservations[unit.uid] = unit

    def queue(self, unit: Unit) -> None:
        """Have an unbound unit wait for its parents, or for a pilot."""
        if unit.parents and (parent := self.graph.link(unit)) is not None:
            self._cancel_for_parent(unit, parent)
            self.wake_children(unit)
        elif not self.graph.is_blocked(unit):
            self._dispatch.ready[unit.manager].add(unit)

    def finish(self, unit: Unit, state: State, reason: str | None = None, time: float | None = None) -> None:
        self._close(unit, state, reason, time)
        self.wake_children(unit)

    def cancel(self, unit: Unit, reason: str) -> None:
        """Cancel a unit at once, unless an agent may have started it. In that case the agent's report ends it."""
        if unit.state in FINAL:
            return
        assignment = unit.assignment
        if assignment is None or assignment.unbooked:
            self.finish(unit, State.CANCELED, reason)
        elif assignment.cancel is None:
            assignment.cancel = reason
            self._working_set.touch_unit(unit)
            self._dispatch.send_order(unit, Cancel(unit.uid, unit.attempt))

    def reuse_outcome(self, unit: Unit, original: Unit) -> None:
        """End a unit with the outcome of one that did the same work. The caller must call `wake_children`."""
        self._close(unit, State.DONE)
        unit.outcome, unit.cached, unit.sandbox = original.outcome, True, self._working_set.sandbox(original) or None

    def wake_children(self, unit: Unit) -> None:
        """Release or cancel the children of a unit that has started or ended, and then their children in turn."""
        changed = [unit] if unit.uid in self.graph.dependents else []
        while changed:
            parent = changed.pop()
            for child, need, found in self.graph.resolve(parent):
                if found is DependencyStatus.NEVER:
                    self._cancel_for_parent(child, parent)
                    changed.append(child)
                elif need is Need.SAME_WORK and reusable(parent):
                    self.reuse_outcome(child, parent)
                    changed.append(child)
                elif need is Need.SAME_NAME and self.graph.inherit_predecessors(child, parent):
                    self._working_set.touch_unit(child)
                elif not self.graph.is_blocked(child):
                    self._dispatch.ready[child.manager].add(child)

    def forget(self, mark: int) -> None:
        """Drop from memory the final units that are folded, up to the entry `mark`, and that no child needs."""
        units, finished = self._working_set.units, self._working_set.finished
        while finished and finished[0][0] <= mark:
            unit = units.get(uid := finished.popleft()[1])
            if unit is None or unit.state not in FINAL or uid in self.graph.dependents:
                continue
            if unit.entry > mark:
                finished.append((unit.entry, uid))
                continue
            del units[uid]
            if unit.cache_key is not None and self.by_cache_key.get(unit.cache_key) is unit:
                del self.by_cache_key[unit.cache_key]

    def _cancel_for_parent(self, unit: Unit, parent: Unit) -> None:
        if parent.cause is not None:  # The parent was itself cancelled by a cascade, and names its root.
            reason, cause = parent.reason, parent.cause
        else:
            how = f": {parent.reason.splitlines()[0][:200]}" if parent.reason else ""
            reason, cause = f"its dependency {label(parent)} ended {parent.state}{how}", parent.uid
        self._close(unit, State.CANCELED, reason)
        unit.cause = cause

    def _close(self, unit: Unit, state: State, reason: str | None = None, time: float | None = None) -> None:
        self._dispatch.withdraw(unit)
        self._working_set.move(unit, state, time)
        unit.reason = reason
        if reason == CLOSE_REASON:
            unit.cause = CLOSED
        self.reservations.pop(unit.uid, None)
        for parent in self.graph.release(unit) if unit.parents else ():
            self._working_set.finished.append((self._working_set.number, parent.uid))
            if not parent.needs.keep_result and parent.cache_key is None:
                self._drop_result(parent)

    def _drop_result(self, unit: Unit) -> None:
        if unit.outcome is not None and unit.outcome.result is not None:
            self._working_set.discard(unit.outcome.result)
            unit.outcome = replace(unit.outcome, result=None, dropped=True)
            self._working_set.touch_unit(unit)
