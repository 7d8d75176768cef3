"""Which unfinished units were submitted by which other units. It follows from `Unit.spawners`."""

from collections.abc import Iterable

from pilot.model.messages import SubmitUnits
from pilot.model.records import Need, Unit
from pilot.model.states import State

from .dispatch import STAGING_OUT
from .graph import Graph
from .working_set import WorkingSet


def is_orphaned(unit: Unit) -> bool:
    """Whether the unit is being stopped because the try that submitted it is over."""
    return unit.assignment is not None and unit.assignment.orphaned


def comes_too_late(request: SubmitUnits, spawner: Unit) -> bool:
    """Whether the try that sent the request has failed, been cancelled or been lost since."""
    if (assignment := spawner.assignment) is not None:
        present = spawner.tries + (assignment.started is None)
    elif spawner.state is State.DONE or spawner.state in STAGING_OUT:
        present = spawner.tries
    else:
        return True
    # The pilot counts too, since a try that was lost before it reported its start leaves its number to the next.
    sender = request.spawner_try
    if sender is None or not sender.number or not sender.pilot:  # The client is a released one, or lacks the variables.
        return False
    return (sender.number, sender.pilot) != (present, spawner.pilot)


class Nesting:
    def __init__(self, working_set: WorkingSet, graph: Graph) -> None:
        self._working_set, self._graph = working_set, graph
        self.spawned: dict[str, dict[str, Unit]] = {}  # by spawner
        self.left_behind: list[Unit] = []  # units of paused managers that are nested no more, for Steering to collect

    def add(self, unit: Unit) -> None:
        for uid in unit.spawners:
            self.spawned.setdefault(uid, {})[unit.uid] = unit

    def remove(self, unit: Unit) -> None:
        for uid in unit.spawners:
            del self.spawned[uid][unit.uid]
            if not self.spawned[uid]:
                del self.spawned[uid]

    def set_spawners(self, unit: Unit, spawners: Iterable[str]) -> None:
        self.remove(unit)
        unit.spawners = tuple(dict.fromkeys(spawners))
        self.add(unit)
        self._working_set.touch_unit(unit)
        if not unit.spawners and self._working_set.managers[unit.manager].paused:
            self.left_behind.append(unit)

    def join(self, unit: Unit, spawner: Unit | None) -> None:
        """An unfinished unit was submitted again, so it lasts as long as this submitter needs it too."""
        own = () if spawner is None else (spawner.uid,)
        if unit.assignment is not None and unit.assignment.orphaned:
            # The agent still stops the try. Since no cancel is on record any more, another try follows.
            unit.assignment.cancel, unit.assignment.orphaned = None, False
            self.set_spawners(unit, own)
        elif unit.spawners and spawner is not unit:
            self.set_spawners(unit, own and (*unit.spawners, *own))

    def has_orphans(self, unit: Unit) -> bool:
        """Whether units that an earlier try submitted are still being stopped."""
        return unit.uid in self.spawned and any(map(is_orphaned, self.spawned[unit.uid].values()))

    def orphans_of(self, spawner: Unit, runs_again: bool) -> list[Unit]:
        """The units that must end with the spawner's try, latest first. Those with other spawners lose this one."""
        orphans = []
        awaited = self._awaited_from_outside(spawner) if runs_again else ()
        for unit in list(self.spawned.get(spawner.uid, {}).values()):
            if is_orphaned(unit) or unit.uid in awaited:
                continue
            if len(unit.spawners) > 1:
                self.set_spawners(unit, [uid for uid in unit.spawners if uid != spawner.uid])
            else:
                orphans.append(unit)
        return sorted(orphans, key=lambda unit: -unit.order)

    def _awaited_from_outside(self, spawner: Unit) -> set[str]:
        """The descendants that other units wait for, directly or not.

        Such a unit has a name that the next try submits again. Ending it would cancel those that wait for it.
        """
        family: dict[str, Unit] = {}
        pending = [spawner.uid]
        while pending:
            found = {uid: unit for uid, unit in self.spawned.get(pending.pop(), {}).items() if uid not in family}
            family |= found
            pending += found
        awaited = set()
        pending = [
            uid
            for uid in family
            if any(each.uid not in family and need is not Need.SAME_NAME for each, need in self._graph.waiting_for(uid))
        ]
        while pending:
            if (uid := pending.pop()) in family and uid not in awaited:
                awaited.add(uid)
                pending += [*family[uid].spawners, *(parent for parent, _ in family[uid].parents)]
        return awaited
