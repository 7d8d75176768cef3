"""Waiting units by priority and age, kept by kind so that a scheduler can pass over a whole kind at once."""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import islice

from pilot.model.records import Unit

_MOST_DEPTH = (1 << 20) - 1


def queue_key(unit: Unit) -> int:
    """Priority, then age, then deeper units first, so that one branch of a graph ends before many are opened.

    It is one integer because a million tuples would take a hundred megabytes more.
    """
    return (
        (((-unit.priority << 40) + unit.rank << 20) + _MOST_DEPTH - min(unit.depth, _MOST_DEPTH)) << 40
    ) + unit.order


class _Kind:
    __slots__ = ("heap", "passed", "skips", "units")

    def __init__(self) -> None:
        self.units: dict[int, Unit] = {}
        self.heap: list[int] = []  # may hold keys that have left `units`, and keys twice
        self.passed: list[int] = []  # taken off the heap by the present walk
        self.skips = 0

    def first(self) -> int | None:
        heap = self.heap
        while heap and (heap[0] not in self.units or (self.passed and heap[0] == self.passed[-1])):
            heappop(heap)
        return heap[0] if heap else None


class UnitQueue:
    def __init__(self) -> None:
        self._kinds: dict[bytes, _Kind] = {}
        self._walked: list[_Kind] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __contains__(self, unit: Unit) -> bool:
        return unit.profile in self._kinds and self._kinds[unit.profile].units.get(queue_key(unit)) is unit

    def add(self, unit: Unit) -> None:
        kind = self._kinds.get(unit.profile) or self._kinds.setdefault(unit.profile, _Kind())
        key = queue_key(unit)
        kind.units[key] = unit
        heappush(kind.heap, key)
        self._size += 1

    def remove(self, unit: Unit) -> bool:
        """Say whether it was there. Safe during a walk."""
        kind = self._kinds.get(unit.profile)
        if kind is None or kind.units.pop(queue_key(unit), None) is None:
            return False
        if not kind.units:
            del self._kinds[unit.profile]
        self._size -= 1
        return True

    def first_key(self) -> int:
        self._rewind()
        return min(key for kind in self._kinds.values() if (key := kind.first()) is not None)

    def walk(self) -> Iterator[Unit]:
        """The units in order, at a cost in proportion to the kinds and to the units visited. One walk at a time."""
        self._rewind()
        heads = [(key, kind) for kind in self._kinds.values() if (key := kind.first()) is not None]
        heapify(heads)
        while heads:
            key, kind = heads[0]
            if kind.skips >= 0 and kind.first() == key:
                if not kind.passed:
                    self._walked.append(kind)
                kind.passed.append(heappop(kind.heap))
                yield kind.units[key]
            if kind.skips < 0 or (following := kind.first()) is None:
                heappop(heads)
            else:
                heapreplace(heads, (following, kind))

    def skip_like(self, unit: Unit, after: int = 0) -> None:
        if (kind := self._kinds.get(unit.profile)) is not None and kind.passed and kind.skips >= 0:
            kind.skips = -1 if kind.skips >= after else kind.skips + 1

    def kinds(self, sample: int) -> Iterator[tuple[int, Iterable[Unit]]]:
        """How many units of each kind wait, with the latest few of them."""
        for kind in self._kinds.values():
            yield len(kind.units), islice(reversed(kind.units.values()), sample)

    def _rewind(self) -> None:
        for kind in self._walked:
            for key in kind.passed:
                if key in kind.units:
                    heappush(kind.heap, key)
            kind.passed, kind.skips = [], 0
        self._walked = []
