"""Waits on many of a manager's units."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from pilot.client.connection import stalls, waits
from pilot.client.connection.connection import Connection
from pilot.client.connection.mirror import Tracked, record_of
from pilot.model.records import Pilot, PilotSpec, Profile, Unit, profile_of
from pilot.model.states import FINAL, UNFINISHED, State

from .handles import ComputeUnit

_SIZE_TIMEOUT = 15.0


def wait_for_all(
    connection: Connection,
    manager: str,
    deadline: waits.Deadline,
    progress: bool,
    unless: Callable[[], bool] = lambda: False,
) -> None:
    """Wait until the manager has no unfinished unit. This goes by its counts, so that no unit has to be loaded.

    The wait also ends once `unless` is true.
    """
    mirror = connection.mirror

    def done() -> bool:
        return not mirror.managers[manager].unfinished or unless()

    def stall() -> str | None:
        if (record := mirror.managers[manager]).unfinished > record.waiting:
            return None
        mirror.fold()
        left = connection.store.records.units(manager=manager, state=[str(state) for state in UNFINISHED])
        return stalls.stalled_records(connection, (unit for unit in left if not unit.needs.is_replica))

    def count() -> tuple[int, int]:
        total = sum((record := mirror.managers[manager]).counts.values()) - len(record.replicas)
        return total - record.unfinished, total

    connection.refresh()
    with _progress_bar(progress, count) as redraw:
        while waits.wait_until(connection, done, deadline.left, stall, redraw) and not unless():
            seen = mirror.managers[manager]
            waits.await_callbacks(connection, deadline.left)
            # The callbacks may have submitted more units. Those may have ended already, with callbacks still to run.
            chained = waits.has_callbacks(connection, manager)
            connection.settle()
            if not (chained or seen.unfinished or seen is not mirror.managers[manager]) or deadline.left == 0:
                return


def wait_for_these(
    connection: Connection,
    units: list[ComputeUnit],
    test: Callable[[Unit], bool],
    deadline: waits.Deadline,
    progress: bool,
) -> bool:
    """Wait until every unit passes `test`, and return whether that happened before the deadline."""
    with _progress_bar(progress, lambda: (sum(test(record_of(unit)) for unit in units), len(units))) as redraw:
        return waits.wait_for_each(
            connection, units, test, deadline.left, lambda left: stalls.stalled_units(connection, left), redraw
        )


def as_completed(connection: Connection, units: list[ComputeUnit]) -> Iterator[ComputeUnit]:
    pending = {unit.uid: unit for unit in units}
    ended: deque[ComputeUnit] = deque()
    total = len(pending)
    del units  # A unit that has been yielded can then be freed.

    def note(unit: ComputeUnit) -> None:
        if unit.state in FINAL and pending.pop(unit.uid, None) is not None:
            ended.append(unit)
            connection.mirror.unwatch(unit, note)

    def stall() -> str | None:
        return stalls.stalled_units(connection, [record_of(unit) for unit in list(pending.values())])

    try:
        for unit in sorted(pending.values(), key=lambda unit: record_of(unit).entry):
            connection.mirror.watch(unit, note)
        for _ in range(total):
            waits.wait_until(connection, lambda: bool(ended), None, stall)
            connection.mirror.flush_observer(record_of(ended[0]).entry)
            yield ended.popleft()
    finally:
        for unit in list(pending.values()):
            connection.mirror.unwatch(unit, note)


def wait_for_pilot_sizes(connection: Connection, manager: str, units: list[Unit]) -> None:
    """Let local pilots that are starting report their size, so that a unit too large for them is refused now."""
    if not connection.mirror.managers[manager].raise_insufficient:
        return
    needs = [profile_of(profile) for profile in {unit.profile for unit in units}]
    unsure = [
        pilot
        for pilot in list(connection.mirror.pilots.values())
        if manager in record_of(pilot).serves and any(_size_decides(record_of(pilot).spec, each) for each in needs)
    ]
    wait_for_sizes(connection, unsure)


def wait_for_sizes(connection: Connection, pilots: Sequence[Tracked[Pilot]]) -> None:
    """Wait a while for these pilots to report their size."""

    def known() -> bool:
        return all(pilot.state is State.ACTIVE or not pilot.live for pilot in map(record_of, pilots))

    if not known():
        waits.wait_until(connection, known, _SIZE_TIMEOUT)


def _size_decides(spec: PilotSpec, needs: Profile) -> bool:
    """Whether only a local pilot's agent can tell if such a unit fits."""
    return spec.local and bool(
        (needs.cores > 1 and spec.cores is None)
        or (needs.memory and spec.memory is None)
        or (needs.uses_gpus and spec.gpus is None)
        or (needs.gpu_memory and spec.gpu_memory is None)
    )


@contextlib.contextmanager
def _progress_bar(enabled: bool, count: Callable[[], tuple[int, int]]) -> Iterator[Callable[[], None] | None]:
    """Yield a function that redraws a bar on stderr. `count()` gives the finished units and the total."""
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
                due = now + max(0.1, 20 * (time.monotonic() - now))  # Counting a million handles is slow.

        redraw(True)
        yield redraw
        redraw(True)
