"""Names for units that can be used before the units exist.

Stored pickles hold this module's path and the names of its classes.
"""

import itertools
import operator
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, SupportsIndex, overload

from pilot.client.api.handles import ComputeUnit, SessionConnection
from pilot.client.connection import stalls, waits
from pilot.client.describe.hints import Duration
from pilot.client.describe.quantities import timeout_seconds
from pilot.model.errors import BadParameter
from pilot.system.uids import new_uid
from pilot.values import pickling, worker_state
from pilot.values.scope import scope

from .context import default_target

Index = tuple[int | str, ...]
_MOST_NAME_LENGTH = 100
_POLL_INTERVAL = 0.02


class TaskSpace:
    """Names for `spawn`, which other units can depend on before they are spawned.

    `T[i]` and `T[i, j]` each name one unit, and `T[0:n]` several. A slice without an end, or the space itself, gives
    the matching names that this process has spawned so far. Two spaces never share a unit, even if `name` is the same.
    """

    def __init__(self, name: str | None = "T", _token: str | None = None) -> None:
        name = "T" if name is None else name
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MOST_NAME_LENGTH):
            raise BadParameter(
                f"A TaskSpace's name must be 1 to {_MOST_NAME_LENGTH} printable characters, not {name!r}."
            )
        self.name, self._token = name, _token or new_uid()
        self._spawned: dict[Index, ComputeUnit] = {}

    def __repr__(self) -> str:
        return f"<TaskSpace {self.name}: {len(self._spawned)} spawned>"

    @overload
    def __getitem__(self, index: SupportsIndex | str | tuple[SupportsIndex | str, ...]) -> "TaskName": ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: slice | tuple[SupportsIndex | str | slice, ...]) -> "TaskNames": ...
    def __getitem__(self, index: Any) -> Any:
        parts = [_part(each) for each in (index if isinstance(index, tuple) else (index,))]
        if not any(isinstance(part, range | slice) for part in parts):
            return TaskName(self, tuple(parts))
        if any(isinstance(part, slice) for part in parts):
            found = (
                each for each in list(self._spawned) if len(each) == len(parts) and all(map(_matches, parts, each))
            )
            return TaskNames(TaskName(self, each) for each in found)
        axes = [part if isinstance(part, range) else (part,) for part in parts]
        return TaskNames(TaskName(self, each) for each in itertools.product(*axes))

    def __iter__(self) -> Iterator["TaskName"]:
        return (TaskName(self, index) for index in list(self._spawned))

    def __len__(self) -> int:
        return len(self._spawned)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return TaskNames(self).__await__()

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskSpace, (self.name, self._token)

    def __pilot_fingerprint__(self, key_of: Callable[[str], str]) -> object:
        return self.name


def spawned_units(space: TaskSpace) -> dict[Index, ComputeUnit]:
    """The units that this process has spawned in a space. `spawn` adds to this dict."""
    return space._spawned


def _part(given: Any) -> Any:
    """One checked part of an index: a number, text, a range, or a slice without an end."""
    try:
        if not isinstance(given, slice):
            # A name is made with `repr`, which differs for a subclass of str such as NumPy's.
            return str.__str__(given) if isinstance(given, str) else operator.index(given)
        start, step = operator.index(given.start or 0), operator.index(1 if given.step is None else given.step)
        span = range(start, 0 if given.stop is None else given.stop, step)
    except (TypeError, ValueError):
        raise BadParameter(f"A TaskSpace's index is made of whole numbers, slices and text, not {given!r}.") from None
    return span if given.stop is not None else given


def _matches(part: Any, value: int | str) -> bool:
    if isinstance(part, slice):
        if part.start is None and part.step is None:
            return True
        steps, rest = divmod(value - (part.start or 0), part.step or 1) if isinstance(value, int) else (-1, 0)
        return steps >= 0 and not rest
    return value in part if isinstance(part, range) else bool(part == value)


class TaskName:
    """One name from a TaskSpace. Like its unit, it can be a dependency or an argument, and can be awaited."""

    __slots__ = ("index", "name", "space", "uid")

    def __init__(self, space: TaskSpace, index: Index) -> None:
        self.space, self.index = space, index
        self.name = f"{space.name}[{','.join(map(repr, index))}]"
        self.uid = f"{self.name}.{space._token}"

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskName) and other.uid == self.uid

    def __hash__(self) -> int:
        return hash(self.uid)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce_input(self) or (TaskName, (self.space, self.index))

    def __await__(self) -> Generator[Any, None, Any]:
        return self._awaited().__await__()

    def unit(self, timeout: Duration | None = None) -> ComputeUnit:
        """Wait until any process has spawned this name, and return its unit. Raises TimeoutError or Stalled."""
        if (unit := self.space._spawned.get(self.index)) is not None:
            return unit
        connection = default_target()[0]
        if (unit := connection.units([self.uid]).get(self.uid)) is not None:
            return unit
        with worker_state.lending():
            return self._await_spawn(connection, timeout_seconds(timeout))

    def result(self, timeout: Duration | None = None) -> Any:
        """Wait until its unit has been spawned and has ended, and return the result. `timeout` covers both waits."""
        deadline = waits.Deadline(seconds := timeout_seconds(timeout))
        return self.unit(seconds).result(deadline.left)

    def _await_spawn(self, connection: SessionConnection, seconds: float | None) -> ComputeUnit:
        mirror, deadline = connection.mirror, waits.Deadline(seconds)

        def stall_reason() -> str | None:
            managers = [each for each in list(mirror.managers.values()) if not each.hidden]
            if any(each.unfinished - each.waiting > each.lending for each in managers):
                return None  # A running unit may still spawn this name.
            mirror.fold()
            queued = list(connection.store.records.units(state=["Scheduling", "Unscheduled"]))
            stalled = not queued or stalls.stalled_units(connection, queued)
            return f"{self.name} was never spawned" if stalled else None

        while True:
            seen = mirror.position
            if (unit := connection.units([self.uid]).get(self.uid)) is not None:
                return unit
            left = deadline.left
            if left == 0 or not waits.wait_until(connection, lambda: mirror.position > seen, left, stall_reason):  # noqa: B023
                raise TimeoutError(f"{self.name} has not been spawned after {seconds} s.")
            time.sleep(_POLL_INTERVAL)

    async def _awaited(self) -> Any:
        import asyncio

        return await (self.space._spawned.get(self.index) or await asyncio.to_thread(self.unit))

    def __pilot_fingerprint__(self, key_of: Callable[[str], str]) -> object:
        return key_of(self.uid)


class TaskNames(list[TaskName]):
    """The names in a slice of a TaskSpace. Awaiting it gives their results."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskNames if scope.inputs is None else list, (list(self),)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return self._awaited().__await__()

    def result(self) -> list[Any]:
        """Wait for all these units, and return their results in order."""
        with worker_state.lending():
            return [name.result() for name in self]

    async def _awaited(self) -> list[Any]:
        return [await name for name in self]
