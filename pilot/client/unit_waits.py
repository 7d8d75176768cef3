"""Waits on many of a manager's units."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pilot.model.states import FINAL, UNFINISHED

from . import waiting
from .connection import Connection
from .handles import ComputeUnit


def wait_for_all(connection: Connection, manager: str, deadline: waiting.Deadline, progress: bool) -> None:
    """Until no unit is unfinished. It goes by the manager's counts, so that no unit has to be loaded."""
    mirror = connection.mirror

    def done() -> bool:
        return not mirror.managers[manager].unfinished

    def stall() -> str | None:
        if (record := mirror.managers[manager]).unfinished > record.waiting:
            return None
        mirror.fold()
        left = connection.store.records.units(manager=manager, state=[str(state) for state in UNFINISHED])
        return waiting.stalled_records(connection, left)

    def count() -> tuple[int, int]:
        total = sum((record := mirror.managers[manager]).counts.values())
        return total - record.unfinished, total

    connection.refresh()
    with waiting.progress_bar(progress, count) as redraw:
        while waiting.wait_until(connection, done, deadline.left, stall, redraw):
            seen = mirror.managers[manager]
            waiting.await_callbacks(connection, deadline.left)
            connection.settle()  # callbacks may have submitted more, which may even have ended, with callbacks to come
            if (not seen.unfinished and seen is mirror.managers[manager]) or deadline.left == 0:
                return


def wait_for_these(
    connection: Connection,
    units: list[ComputeUnit],
    test: Callable[[Any], bool],
    deadline: waiting.Deadline,
    progress: bool,
) -> bool:
    """Say whether all came to pass `test` in time."""
    with waiting.progress_bar(progress, lambda: (sum(test(unit._record) for unit in units), len(units))) as redraw:
        return waiting.wait_for_handles(
            connection, units, test, deadline.left, lambda left: waiting.stalled_units(connection, left), redraw
        )


def as_completed(connection: Connection, units: list[ComputeUnit]) -> Iterator[ComputeUnit]:
    pending = {unit.uid: unit for unit in units}
    ended: deque[ComputeUnit] = deque()
    total = len(pending)
    del units  # so that a unit which the caller has seen can be freed

    def note(unit: ComputeUnit) -> None:
        if unit.state in FINAL and pending.pop(unit.uid, None) is not None:
            ended.append(unit)
            unit._unwatch(note)

    def stall() -> str | None:
        return waiting.stalled_units(connection, [unit._record for unit in list(pending.values())])

    try:
        for unit in sorted(pending.values(), key=lambda unit: unit._record.entry):
            unit._watch(note)
        for _ in range(total):
            waiting.wait_until(connection, lambda: bool(ended), None, stall)
            yield ended.popleft()
    finally:
        for unit in list(pending.values()):
            unit._unwatch(note)
