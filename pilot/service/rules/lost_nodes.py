"""Lets the nodes of a pilot end one by one. Only a node's own units move, and the pilot goes on with the rest."""

from pilot.model.messages import Cancel, Stop
from pilot.model.records import Ending, Node
from pilot.model.states import State

from .dispatch import Dispatch
from .pilot_load import PilotLoad
from .reports import Reports
from .working_set import WorkingSet


def can_end_alone(pilot_load: PilotLoad, node: Node) -> bool:
    """Whether the pilot would go on without this node. An agent of an earlier release cannot be stopped alone."""
    pilot = pilot_load.pilot
    return bool(node.supervisor) and any(each is not node and each.ending is None for each in pilot.nodes)


class LostNodes:
    def __init__(self, working_set: WorkingSet, dispatch: Dispatch, reports: Reports) -> None:
        self._working_set, self._dispatch, self._reports = working_set, dispatch, reports

    def end(self, pilot_load: PilotLoad, node: Node, ending: Ending) -> None:
        """Order nothing more on the node, and have its agent stopped. Its units stay until it is gone."""
        if node.ending is not None:
            return
        node.ending, pilot_load.ending_nodes[node.index] = ending, self._working_set.now
        self._working_set.touch(pilot_load.pilot)
        self._working_set.send(node.agent, Stop(ending.reason))
        self._dispatch.drop_nodes(pilot_load)
        for unit in pilot_load.units_on(node):
            assert unit.assignment is not None
            if unit.assignment.unbooked:
                self._dispatch.unbind(unit)
            elif unit.assignment.places[0].node != node.index:  # It cannot go on without its ranks on this node.
                self._dispatch.send_order(unit, Cancel(unit.uid, unit.attempt))

    def finish(self, pilot_load: PilotLoad, node: Node, confirmed: bool) -> None:
        """Move the units of a node that is ending."""
        assert node.ending is not None
        if not confirmed:
            reason = f"{node.ending.reason}; Pilot could not confirm that it has stopped"
            node.ending = Ending(node.ending.state, reason, node.ending.orderly)
        node.gone = True
        del pilot_load.ending_nodes[node.index]
        self._working_set.touch(pilot_load.pilot)
        self._reports.lose_node(pilot_load, node)

    def fill_in(self, pilot_load: PilotLoad, failures: list[tuple[str, str]]) -> None:
        """Record the nodes whose agents have not reported as gone. `failures` has the known hosts and reasons."""
        pilot = pilot_load.pilot
        nodes = {node.index: node for node in pilot.nodes}
        for index in range(pilot.node_count):
            if index not in nodes:
                host, reason = failures.pop() if failures else ("", "its agent did not report")
                nodes[index] = Node(index, host, 0, 0, 0, ending=Ending(State.FAILED, reason, False), gone=True)
        pilot.nodes = tuple(nodes[index] for index in sorted(nodes))
