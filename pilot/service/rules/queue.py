"""Waiting units by priority and age, kept by kind so that a scheduler can pass over a whole kind at once."""

from collections.abc import Iterator
from heapq import heappop, heappush, heapreplace

from pilot.model.records import Unit

_MAX_DEPTH = (1 << 20) - 1


def queue_key(unit: Unit) -> int:
    """Priority, then age, then deeper units first, so that one branch of a graph ends before many are opened.

    It is one integer because a million tuples would take a hundred megabytes more.
    """
    key = unit.rank << 60 | unit.order
    if unit.priority or unit.depth:
        key -= (unit.priority << 100) + (min(unit.depth, _MAX_DEPTH) << 40)
    return key


class _Kind:
    """The waiting units that have one profile."""

    __slots__ = ("head", "heap", "passed", "profile", "shelved", "shortest", "skips", "units")

    def __init__(self, profile: bytes) -> None:
        self.profile = profile
        self.head: int | None = None  # Its key in the queue's `_heads` is no later than its first unit's.
        self.units: dict[int, Unit] = {}
        self.heap: list[int] = []  # The heap may hold duplicates, and keys that have left `units`.
        self.passed: list[int] = []  # taken off the heap by the present walk
        self.shelved: list[int] = []  # kept off the heap until `unshelve`
        self.skips = 0  # calls of `skip_like` in the present walk; -1 once the kind is skipped
        self.shortest: Unit | None = None  # None until it is asked for

    def first(self) -> int | None:
        heap = self.heap
        while heap and (heap[0] not in self.units or (self.passed and heap[0] == self.passed[-1])):
            heappop(heap)
        return heap[0] if heap else None

    def samples(self) -> Iterator[Unit]:
        yield (latest := next(reversed(self.units.values())))
        if latest.estimate:
            self.shortest = self.shortest or min(reversed(self.units.values()), key=_estimate)
            yield self.shortest


def _estimate(unit: Unit) -> float:
    return unit.estimate or 0.0


class UnitQueue:
    def __init__(self) -> None:
        self._kinds: dict[bytes, _Kind] = {}
        self._heads: list[tuple[int, bytes]] = []  # This heap of the kinds may hold entries that are out of date.
        self._walked: list[_Kind] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __contains__(self, unit: Unit) -> bool:
        return unit.profile in self._kinds and self._kinds[unit.profile].units.get(queue_key(unit)) is unit

    def add(self, unit: Unit) -> None:
        kind = self._kinds.get(unit.profile) or self._kinds.setdefault(unit.profile, _Kind(unit.profile))
        key = queue_key(unit)
        kind.units[key] = unit
        if kind.shortest is not None:
            kind.shortest = min(unit, kind.shortest, key=_estimate)
        heappush(kind.heap, key)
        self._push_head(kind, key)
        self._size += 1

    def remove(self, unit: Unit) -> bool:
        """Remove a unit, and say whether it was there. This is safe during a walk."""
        kind = self._kinds.get(unit.profile)
        if kind is None or kind.units.pop(queue_key(unit), None) is None:
            return False
        if kind.shortest is unit:
            kind.shortest = None
        if not kind.units:
            del self._kinds[unit.profile]
        self._size -= 1
        return True

    def first_key(self) -> int:
        self._rewind()
        return self._heads[0][0] if self._next_kind() else 0

    def walk(self) -> Iterator[Unit]:
        """Yield the units in order, at a cost in proportion to those visited. A new walk ends the one before it."""
        self._rewind()
        while (kind := self._next_kind()) is not None:
            if not kind.passed:
                self._walked.append(kind)
            kind.passed.append(key := heappop(kind.heap))
            yield kind.units[key]

    def skip_like(self, unit: Unit, after: int = 0) -> None:
        if (kind := self._kinds.get(unit.profile)) is not None and kind.passed and kind.skips >= 0:
            kind.skips = -1 if kind.skips >= after else kind.skips + 1

    def shelve(self, unit: Unit) -> None:
        """Leave the unit that the walk has just given out of later walks. It still counts as waiting."""
        kind = self._kinds[unit.profile]
        kind.shelved.append(kind.passed[-1])

    def unshelve(self) -> None:
        self._rewind()
        for kind in self._kinds.values():
            while kind.shelved:
                heappush(kind.heap, key := kind.shelved.pop())
                self._push_head(kind, key)

    def kinds(self) -> Iterator[tuple[int, Iterator[Unit]]]:
        """How many units of each kind wait, with samples: if any of the kind fits a pilot, one of those does."""
        return ((len(kind.units), kind.samples()) for kind in self._kinds.values())

    def firsts(self) -> Iterator[Unit]:
        """The next unit of each kind. This ends a walk."""
        self._rewind()
        return (kind.units[key] for kind in self._kinds.values() if (key := kind.first()) is not None)

    def _push_head(self, kind: _Kind, key: int) -> None:
        if kind.head is None or key < kind.head:
            kind.head = key
            heappush(self._heads, (key, kind.profile))

    def _next_kind(self) -> _Kind | None:
        heads = self._heads
        while heads:
            key, profile = heads[0]
            if (kind := self._kinds.get(profile)) is None or kind.head != key:
                heappop(heads)
                continue
            kind.head = first = kind.first() if kind.skips >= 0 else None
            if first is None:
                heappop(heads)
                continue
            heapreplace(heads, (first, profile))
            if heads[0][0] == first:
                return kind
        return None

    def _rewind(self) -> None:
        for kind in self._walked:
            passed, kind.passed, kind.skips = kind.passed, [], 0
            shelved = set(kind.shelved[-len(passed) :])
            for key in passed:
                if key in kind.units and key not in shelved:
                    heappush(kind.heap, key)
            if (first := kind.first()) is not None:
                self._push_head(kind, first)
        self._walked = []
        if len(self._heads) > 2 * len(self._kinds) + 64:
            self._heads = sorted((kind.head, kind.profile) for kind in self._kinds.values() if kind.head is not None)
