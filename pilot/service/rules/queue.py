"""Waiting units by priority and age, kept by kind so that a scheduler can pass over a whole kind at once."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from heapq import heapify, heappop, heappush, heapreplace
from operator import attrgetter
from typing import Generic, TypeVar

from pilot.model.records import Unit, family_of, profile_of

_size, _floor = attrgetter("size"), attrgetter("floor")
_RUN = 64  # A family's kinds are kept in runs of up to twice this length.
_MAX_DEPTH = (1 << 20) - 1
_Floor = tuple[float, bytes]


def queue_key(unit: Unit) -> int:
    """Priority, then age, then deeper units first, so that one branch of a graph ends before many are opened.

    It is one integer because a million tuples would take a hundred megabytes more.
    """
    key = unit.rank << 60 | unit.order
    if unit.priority or unit.depth:
        key -= (unit.priority << 100) + (min(unit.depth, _MAX_DEPTH) << 40)
    return key


class _Line:
    """Units that a walk takes in the order of their keys."""

    __slots__ = ("head", "name")

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.head: int | None = None  # Its key in the heap of `_Lines` is no later than its first unit's.

    def next_key(self) -> int | None:
        """The key of the next unit that the present walk would take."""
        raise NotImplementedError


L = TypeVar("L", bound=_Line)


class _Lines(Generic[L]):
    """Finds the line whose next unit comes first."""

    __slots__ = ("by_name", "heap")

    def __init__(self) -> None:
        self.by_name: dict[bytes, L] = {}
        self.heap: list[tuple[int, bytes]] = []  # It may hold entries that are out of date.

    def push(self, line: L, key: int) -> None:
        if line.head is None or key < line.head:
            line.head = key
            heappush(self.heap, (key, line.name))
            if len(self.heap) > 2 * len(self.by_name) + 64:
                self.heap = sorted((each.head, name) for name, each in self.by_name.items() if each.head is not None)

    def next_line(self) -> L | None:
        heap = self.heap
        while heap:
            key, name = heap[0]
            if (line := self.by_name.get(name)) is None or line.head != key:
                heappop(heap)
            elif (first := line.next_key()) == key:
                return line
            elif first is None:
                line.head = None
                heappop(heap)
            else:
                line.head = first
                heapreplace(heap, (first, name))
        return None


class _Kind(_Line):
    """The waiting units that have one profile."""

    __slots__ = ("family", "floor", "heap", "passed", "run", "shelved", "shortest", "size", "skips", "units")

    def __init__(self, profile: bytes, family: "_Family") -> None:
        super().__init__(profile)
        self.family, self.size = family, (profile_of(profile).memory, profile)
        self.floor: _Floor = (math.inf, profile)  # a key that is no later than its first unit's, with its profile
        self.run: _Run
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

    def next_key(self) -> int | None:
        return self.first() if self.skips >= 0 else None

    def samples(self) -> Iterator[Unit]:
        yield (latest := next(reversed(self.units.values())))
        if latest.estimate:
            self.shortest = self.shortest or min(reversed(self.units.values()), key=_estimate)
            yield self.shortest


def _estimate(unit: Unit) -> float:
    return unit.estimate or 0.0


class _Run:
    """Kinds of one family that are next to each other in size. A walk can pass over them all at once."""

    __slots__ = ("floor", "kinds", "size")

    def __init__(self, kinds: list[_Kind], size: tuple[int, bytes]) -> None:
        self.kinds, self.size = kinds, size  # None of its kinds is smaller than `size`.
        self.floor = min(map(_floor, kinds), default=(math.inf, b""))
        for kind in kinds:
            kind.run = self


class _Family(_Line):
    """The kinds that differ only in memory."""

    __slots__ = ("kinds", "limit", "next_kind", "runs", "small_kinds", "small_runs")

    def __init__(self, name: bytes) -> None:
        super().__init__(name)
        self.kinds: _Lines[_Kind] = _Lines()
        self.runs = [_Run([], (0, b""))]
        self.next_kind: _Kind | None = None  # as `next_key` last found it
        self.limit = math.inf  # The present walk takes no kind with more memory. These heaps then have the others.
        self.small_runs: list[tuple[_Floor, int, _Run]] = []
        self.small_kinds: list[_Floor] = []

    def add(self, kind: _Kind) -> None:
        self.kinds.by_name[kind.name] = kind
        at = max(1, bisect_right(self.runs, kind.size, key=_size))
        run = kind.run = self.runs[at - 1]
        insort(run.kinds, kind, key=_size)
        run.size = min(run.size, kind.size)
        if len(run.kinds) > 2 * _RUN:
            self.runs.insert(at, _Run(run.kinds[_RUN:], run.kinds[_RUN].size))
            del run.kinds[_RUN:]

    def remove(self, kind: _Kind) -> None:
        del self.kinds.by_name[kind.name]
        kind.run.kinds.remove(kind)
        if not kind.run.kinds:
            del self.runs[bisect_left(self.runs, kind.run.size, key=_size)]

    def narrow(self, limit: float) -> None:
        self.limit, above = limit, (limit + 1,)
        runs = self.runs[: bisect_left(self.runs, above, key=_size)]
        last = runs.pop().kinds if runs else []
        self.small_kinds = list(map(_floor, last[: bisect_left(last, above, key=_size)]))
        self.small_runs = list(zip(map(_floor, runs), range(len(runs)), runs, strict=True))
        heapify(self.small_kinds)
        heapify(self.small_runs)

    def next_key(self) -> int | None:
        if self.limit == math.inf:
            kind = self.next_kind = self.kinds.next_line()
            return None if kind is None else kind.head
        runs, heap = self.small_runs, self.small_kinds
        while heap or runs:
            if runs and (not heap or runs[0][0] < heap[0]):
                run = heappop(runs)[2]
                run.floor = min(map(_floor, run.kinds), default=run.floor)
                heap += map(_floor, run.kinds)
                heapify(heap)
            elif (kind := self.kinds.by_name.get(heap[0][1])) is None or (first := kind.next_key()) is None:
                heappop(heap)
            elif first != heap[0][0]:
                heapreplace(heap, (first, kind.name))
            else:
                self.next_kind = kind
                return first
        return None


class UnitQueue:
    def __init__(self) -> None:
        self._kinds: dict[bytes, _Kind] = {}
        self._families: _Lines[_Family] = _Lines()
        self._walked: list[_Kind] = []
        self._just_shelved: set[int] = set()  # the keys that the present walk has shelved
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __contains__(self, unit: Unit) -> bool:
        return unit.profile in self._kinds and self._kinds[unit.profile].units.get(queue_key(unit)) is unit

    def add(self, unit: Unit) -> None:
        kind = self._kinds.get(unit.profile) or self._add_kind(unit.profile)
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
            self._remove_kind(kind)
        self._size -= 1
        return True

    def first_key(self) -> int:
        self._rewind()
        return 0 if (family := self._families.next_line()) is None else family.head or 0

    def walk(self) -> Iterator[Unit]:
        """Yield the units in order, at a cost in proportion to those visited. A new walk ends the one before it."""
        self._rewind()
        while (family := self._families.next_line()) is not None and (kind := family.next_kind) is not None:
            if not kind.passed:
                self._walked.append(kind)
            kind.passed.append(key := heappop(kind.heap))
            yield kind.units[key]

    def next_of_only_kind(self, unit: Unit) -> Unit | None:
        """The unit that the present walk would take next, provided that all which wait are of this one's kind."""
        kind = self._kinds.get(unit.profile) if len(self._kinds) == 1 else None
        return None if kind is None or (key := kind.next_key()) is None else kind.units[key]

    def skip_like(self, unit: Unit, after: int = 0) -> None:
        if (kind := self._kinds.get(unit.profile)) is not None and kind.passed and kind.skips >= 0:
            kind.skips = -1 if kind.skips >= after else kind.skips + 1

    def has_other_sizes(self, unit: Unit) -> bool:
        """Whether units wait that differ from this one only in memory."""
        return (kind := self._kinds.get(unit.profile)) is not None and len(kind.family.kinds.by_name) > 1

    def skip_above(self, unit: Unit, memory: float) -> None:
        """Leave the units of this one's family that need more memory out of the present walk."""
        if (kind := self._kinds.get(unit.profile)) is not None and kind.passed and memory < kind.family.limit:
            kind.family.narrow(memory)

    def shelve(self, unit: Unit) -> None:
        """Leave the unit that the walk has just given out of later walks. It still counts as waiting."""
        kind = self._kinds[unit.profile]
        kind.shelved.append(kind.passed[-1])
        self._just_shelved.add(kind.passed[-1])

    def unshelve(self) -> None:
        self._rewind()
        for kind in self._kinds.values():
            while kind.shelved:
                heappush(kind.heap, key := kind.shelved.pop())
                self._push_head(kind, key)

    def kinds(self) -> Iterator[tuple[int, Iterator[Unit]]]:
        """How many units of each kind wait, with samples: if any of the kind fits a pilot, one of those does."""
        return ((len(kind.units), kind.samples()) for kind in self._kinds.values())

    def smallest(self) -> Iterator[Unit]:
        """Samples of each family's kind with the least memory."""
        return (unit for family in self._families.by_name.values() for unit in family.runs[0].kinds[0].samples())

    @property
    def kind_count(self) -> int:
        return len(self._kinds)

    def firsts(self) -> Iterator[Unit]:
        """The next unit of each kind. This ends a walk."""
        self._rewind()
        return (kind.units[key] for kind in self._kinds.values() if (key := kind.first()) is not None)

    def _add_kind(self, profile: bytes) -> _Kind:
        families, name = self._families.by_name, family_of(profile)
        family = families.get(name) or families.setdefault(name, _Family(name))
        kind = self._kinds[profile] = _Kind(profile, family)
        family.add(kind)
        return kind

    def _remove_kind(self, kind: _Kind) -> None:
        family = kind.family
        del self._kinds[kind.name]
        family.remove(kind)
        if not family.runs:
            del self._families.by_name[family.name]

    def _push_head(self, kind: _Kind, key: int) -> None:
        family = kind.family
        if key < kind.floor[0]:
            kind.floor = key, kind.name
            kind.run.floor = min(kind.run.floor, kind.floor)
        if kind.head is None or key < kind.head:
            family.kinds.push(kind, key)
        if family.head is None or key < family.head:
            self._families.push(family, key)

    def _rewind(self) -> None:
        shelved = self._just_shelved
        for kind in self._walked:
            passed, kind.passed, kind.skips = kind.passed, [], 0
            for key in passed:
                if key in kind.units and key not in shelved:
                    heappush(kind.heap, key)
            if (first := kind.first()) is not None:
                kind.floor = math.inf, kind.name
                self._push_head(kind, first)
        for family in (kind.family for kind in self._walked):
            if family.limit < math.inf:
                family.limit, family.small_runs, family.small_kinds = math.inf, [], []
                if (first := family.next_key()) is not None:
                    self._families.push(family, first)
        self._walked = []
        shelved.clear()
