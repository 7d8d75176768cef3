"""Which unfinished units wait for which. All of it follows from the records, so none of it is stored."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from pilot.model.reasons import DependencyStatus, dependency_status
from pilot.model.records import Edge, Need, Unit
from pilot.model.states import FINAL


class Graph:
    def __init__(self, units: Mapping[str, Unit]) -> None:
        self._units = units
        self._children: dict[str, list[tuple[Unit, Need]]] = {}  # by parent, which need not exist yet
        self._unmet: dict[str, int] = {}
        self.dependents: Counter[str] = Counter()  # how many unfinished children each parent has
        self.blocked: defaultdict[tuple[str, bytes], dict[str, Unit]] = defaultdict(dict)  # by manager and kind
        self._newly_awaited: list[str] = []

    def retain(self, unit: Unit) -> None:
        """Count a unit as a dependent of its parents, which keeps those in memory."""
        self.dependents.update(uid for uid, _ in unit.parents)

    def link(self, unit: Unit) -> Unit | None:
        """Make a unit wait for its parents. Return a parent whose condition can never hold, if there is one."""
        return self._link(unit, unit.parents)

    def inherit_predecessors(self, unit: Unit, ended: Unit) -> bool:
        """A cancelled singleton may have left earlier ones running. Make `unit`, the next one, wait for those.

        Return whether there are any.
        """
        own = set(unit.parents)
        edges = [edge for edge in ended.parents if edge[1] is Need.SAME_NAME and edge not in own]
        if edges := [edge for edge in edges if edge[0] in self._units and self._units[edge[0]].state not in FINAL]:
            self.add_parents(unit, edges)
        return bool(edges)

    def add_parents(self, unit: Unit, edges: Sequence[Edge]) -> None:
        """Make a linked unit wait for these unfinished units too."""
        unit.parents = (*unit.parents, *edges)
        self.dependents.update(uid for uid, _ in edges)
        self._link(unit, edges)

    def _link(self, unit: Unit, edges: Iterable[Edge]) -> Unit | None:
        unmet = []
        for uid, need in edges:
            parent = self._units.get(uid)
            if (found := dependency_status(need, parent)) is DependencyStatus.NEVER:
                return parent
            if found is DependencyStatus.WAIT:
                unmet.append((uid, need))
        for uid, need in unmet:
            if uid not in self._children and uid in self._units and self._units[uid].assignment is not None:
                self._newly_awaited.append(uid)
            self._children.setdefault(uid, []).append((unit, need))
        if unmet:
            self._unmet[unit.uid] = self._unmet.get(unit.uid, 0) + len(unmet)
            self.blocked[unit.manager, unit.profile][unit.uid] = unit
        return None

    def unlink(self, unit: Unit) -> None:
        """Undo `link`."""
        for uid, _ in unit.parents:
            if others := [each for each in self._children.pop(uid, ()) if each[0] is not unit]:
                self._children[uid] = others
        self._unblock(unit)

    def take_newly_awaited(self) -> list[str]:
        """The ordered units that have got their first child since the last call."""
        found, self._newly_awaited = self._newly_awaited, []
        return found

    def first_child(self, uid: str) -> Unit | None:
        children = self._children.get(uid)
        return children[0][0] if children and children[0][0].state not in FINAL else None

    def unmet(self, unit: Unit) -> list[tuple[Unit | None, Need]]:
        parents = ((self._units.get(uid), need) for uid, need in unit.parents)
        return [(each, need) for each, need in parents if dependency_status(need, each) is not DependencyStatus.MET]

    def waiting_for(self, uid: str) -> Iterator[tuple[Unit, Need]]:
        return ((child, need) for child, need in self._children.get(uid, ()) if child.state not in FINAL)

    def edge_into(self, targets: Container[str], starts: Iterable[str]) -> tuple[Unit, Unit] | None:
        """A child and its parent among `targets`, if the unfinished `starts` depend on one through unfinished units."""
        pending = list(starts)
        seen = set(pending)
        for child in map(self._units.__getitem__, pending):
            for parent in filter(None, (self._units.get(uid) for uid, _ in child.parents)):
                if parent.uid in targets:
                    return child, parent
                if parent.state not in FINAL and parent.uid not in seen:
                    seen.add(parent.uid)
                    pending.append(parent.uid)
        return None

    def is_blocked(self, unit: Unit) -> bool:
        return unit.uid in self._unmet

    def resolve(self, parent: Unit) -> Iterator[tuple[Unit, Need, DependencyStatus]]:
        """Yield each child whose dependency on the parent is now met, or can never be."""
        waiting = []
        for child, need in self._children.pop(parent.uid, ()):
            if child.state in FINAL:  # This also drops the old edges of a reopened unit, which is a new object.
                continue
            if (found := dependency_status(need, parent)) is DependencyStatus.WAIT:
                waiting.append((child, need))
                continue
            if found is DependencyStatus.MET:
                self._unmet[child.uid] -= 1
                if not self._unmet[child.uid]:
                    self._unblock(child)
            yield child, need, found
        if waiting:
            self._children[parent.uid] = waiting

    def release(self, unit: Unit) -> list[Unit]:
        """Forget a unit that has ended, and return the parents that no unfinished unit needs now."""
        if unit.uid in self._unmet:
            self._unblock(unit)
        unneeded = []
        for uid, _ in unit.parents:
            self.dependents[uid] -= 1
            if not self.dependents[uid]:
                del self.dependents[uid]
                if uid in self._units:
                    unneeded.append(self._units[uid])
        return unneeded

    def reclassify(self, unit: Unit, former_profile: bytes) -> None:
        """Call this when a unit's profile has changed."""
        if unit.uid in self._unmet:
            self._leave_kind(unit.uid, (unit.manager, former_profile))
            self.blocked[unit.manager, unit.profile][unit.uid] = unit

    def _unblock(self, unit: Unit) -> None:
        del self._unmet[unit.uid]
        self._leave_kind(unit.uid, (unit.manager, unit.profile))

    def _leave_kind(self, uid: str, kind: tuple[str, bytes]) -> None:
        del self.blocked[kind][uid]
        if not self.blocked[kind]:
            del self.blocked[kind]
