"""Waits on many of a manager's units."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pilot.client.connection import stalls, waits
from pilot.client.connection.connection import Connection
from pilot.model.states import FINAL, UNFINISHED

from .handles import ComputeUnit


def wait_for_all(connection: Connection, manager: str, deadline: waits.Deadline, progress: bool) -> None:
    """Until no unit is unfinished. It goes by the manager's counts, so that no unit has to be loaded."""
    mirror = connection.mirror

    def done() -> bool:
        return not mirror.managers[manager].unfinished

    def stall() -> str | None:
        if (record := mirror.managers[manager]).unfinished > record.waiting:
            return None
        mirror.fold()
        left = connection.store.records.units(manager=manager, state=[str(state) for state in UNFINISHED])
        return stalls.stalled_records(connection, left)

    def count() -> tuple[int, int]:
        total = sum((record := mirror.managers[manager]).counts.values())
        return total - record.unfinished, total

    connection.refresh()
    with _progress_bar(progress, count) as redraw:
        while waits.wait_until(connection, done, deadline.left, stall, redraw):
            seen = mirror.managers[manager]
            waits.await_callbacks(connection, deadline.left)
            connection.settle()  # callbacks may have submitted more, which may even have ended, with callbacks to come
            if (not seen.unfinished and seen is mirror.managers[manager]) or deadline.left == 0:
                return


def wait_for_these(
    connection: Connection,
    units: list[ComputeUnit],
    test: Callable[[Any], bool],
    deadline: waits.Deadline,
    progress: bool,
) -> bool:
    """Say whether all came to pass `test` in time."""
    with _progress_bar(progress, lambda: (sum(test(unit._record) for unit in units), len(units))) as redraw:
        return waits.wait_for_handles(
            connection, units, test, deadline.left, lambda left: stalls.stalled_units(connection, left), redraw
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
        return stalls.stalled_units(connection, [unit._record for unit in list(pending.values())])

    try:
        for unit in sorted(pending.values(), key=lambda unit: unit._record.entry):
            unit._watch(note)
        for _ in range(total):
            waits.wait_until(connection, lambda: bool(ended), None, stall)
            yield ended.popleft()
    finally:
        for unit in list(pending.values()):
            unit._unwatch(note)


@contextlib.contextmanager
def _progress_bar(enabled: bool, count: Callable[[], tuple[int, int]]) -> Iterator[Callable[[], None] | None]:
    """Gives a function that redraws a bar on stderr from `count()`, which is (finished, total)."""
    if not enabled:
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    columns = ("units", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task, due = bar.add_task("units"), 0.0

        def redraw(always: bool = False) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due or always:
                finished, total = count()
                bar.update(task, completed=finished, total=total)
                due = now + max(0.1, 20 * (time.monotonic() - now))  # counting a million handles is slow

        redraw(True)
        yield redraw
        redraw(True)
