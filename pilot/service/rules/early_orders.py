"""Orders a child along with its parents, so that their agent starts it without a round trip through the store.

Such a unit has left the graph, and keeps its state until it starts. Its try counts only if the parents' tries that it
was ordered for have been recorded as Done. Otherwise it returns to the graph, as it does when it is handed back.
"""

from collections.abc import Mapping

from pilot.model.features import Feature
from pilot.model.messages import Run
from pilot.model.records import Assignment, Need, Unit, family_of
from pilot.model.states import State

from .dispatch import Dispatch
from .lifecycle import Lifecycle
from .node_load import NodeLoad
from .scheduling import Scheduling, SteppedScheduler
from .working_set import WorkingSet

_MOST_PARENTS, _MOST_CHILDREN = 8, 32  # Leaving the graph costs a step for each child of each parent.


def had_right_inputs(assignment: Assignment, units: Mapping[str, Unit]) -> bool:
    """Whether the results that its agent gave to an early order are those that the parents have on record."""
    parents = ((units[uid], attempt) for uid, attempt in assignment.awaits)
    return all(each.state is State.DONE and each.attempt == attempt and not each.cached for each, attempt in parents)


class EarlyOrders:
    def __init__(
        self, working_set: WorkingSet, dispatch: Dispatch, lifecycle: Lifecycle, scheduling: Scheduling
    ) -> None:
        self._working_set, self._dispatch, self._scheduling = working_set, dispatch, scheduling
        self._graph, self._nesting = lifecycle.graph, lifecycle.nesting
        self._waiting_for_room: list[str] = []  # These are early orders whose own children could follow.

    def run(self) -> None:
        """Call this after the schedulers, so that units which are ready get the room in agents' queues first."""
        graph, units = self._graph, self._working_set.units
        parents, self._waiting_for_room = [*self._waiting_for_room, *graph.take_newly_awaited()], []
        if graph.blocked:
            sent = self._working_set.step.orders.values()
            parents += (order.uid for orders in sent for order in orders if type(order) is Run)
        for uid in dict.fromkeys(parents):
            while (child := graph.first_child(uid)) is not None and self._order(child, units[uid]):
                uid = child.uid

    def _order(self, child: Unit, parent: Unit) -> bool:
        if parent.assignment is None or not self._may_go_early(child, parent):
            return False
        pilot_load, now = self._dispatch.pilot_loads[parent.pilot or ""], self._working_set.now
        node_load = pilot_load.node_loads[parent.assignment.places[0].node]
        if not self._has_room(node_load, child):
            if parent.assignment.awaits:
                self._waiting_for_room.append(parent.uid)
            return False
        node, pilot = node_load.node, pilot_load.pilot
        serves = pilot.live and child.manager in pilot.serves and node.usable and Feature.EARLY_ORDERS in node.features
        unmet = self._graph.unmet(child)
        parents = [each for each, need in unmet if each is not None and need is Need.RESULT]
        if len(parents) < len(unmet) or not (serves and node_load.admits(child) and pilot_load.fits(child, now)):
            return False
        for each in parents:
            if self._graph.dependents[each.uid] > _MOST_CHILDREN or not _ends_on(each, pilot.uid, node.index):
                return False
        self._graph.unlink(child)
        self._dispatch.order_early(child, node_load, pilot_load, parents)
        return True

    def _may_go_early(self, child: Unit, parent: Unit) -> bool:
        """A child of its parent's kind is known to fit the node. A plug-in scheduler must see every unit."""
        needs, manager = child.needs, self._working_set.managers[child.manager]
        if child.profile != parent.profile or len(child.parents) > _MOST_PARENTS or manager.paused:
            return False
        if not needs.restartable or needs.actor or needs.stages_in or needs.avoid or child.suspect:
            return False
        if child.files is not None or child.joins is not None or child.uid in self._nesting.spawned:
            return False
        scheduler = self._scheduling.scheduler_of(manager)
        return scheduler is not None and scheduler.late_binding and not isinstance(scheduler, SteppedScheduler)

    def _has_room(self, node_load: NodeLoad, child: Unit) -> bool:
        """Brief units go early, and those whose parents' large results take long to sync, unless others wait."""
        now = self._working_set.now
        if node_load.held is not None or (node_load.reserved and child.needs.memory):  # The agent knows of neither.
            return False
        if node_load.places_in_line(family_of(child.profile), now):
            return True
        return node_load.can_queue_behind_sync(child.profile, now) and not self._dispatch.ready[child.manager]


def _ends_on(parent: Unit, pilot: str, node: int) -> bool:
    """Whether the parent is ordered on that node, and will be Done as soon as its agent reports a success."""
    if (assignment := parent.assignment) is None or assignment.cancel is not None or assignment.recalled:
        return False
    is_plain = parent.files is None and not parent.needs.stages_out and parent.needs.actor is None
    return is_plain and parent.pilot == pilot and [place.node for place in assignment.places] == [node]
