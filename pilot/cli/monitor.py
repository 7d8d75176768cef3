"""Waits for units, and prints their output, the progress and a summary."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import pilot as library
from pilot import FINAL, DoesNotExist, State

from .exit_status import Exit
from .output.failures import failure_summary
from .output.formats import duration, tally
from .output.rows import unfinished
from .output.terminal import print_json, say
from .pilots import live_pilots, pilot_warnings
from .store import Store

if TYPE_CHECKING:
    from pilot import ComputeUnit, Session, UnitManager

    from .output.progress import Progress

_WINDOW = 20_000  # Of all of a manager's units, this many are followed at a time.
_MOST_IDS = 10  # A hint names at most this many units.


class Selection(NamedTuple):
    """The units that a command is about. None means all of the manager's, without loading them."""

    manager: "UnitManager"
    units: list["ComputeUnit"] | None = None


class Monitor:
    """Follows the selected units of a Session for `run`, `retry` and `wait`."""

    def __init__(self, store: Store, session: "Session", selections: list[Selection], quiet: bool = False) -> None:
        self._store, self._session, self._selections, self._quiet = store, session, selections, quiet
        self._began, self._said_why = time.monotonic(), False

    def follow(self, output: bool, in_order: bool = False, skip: frozenset[str] = frozenset()) -> None:
        """Wait for the units. With `output`, print all that each one wrote when it ends."""
        with self._progress() as progress:
            for manager, units in self._selections:
                if units is None:
                    ending = _in_windows(manager, [uid for uid in manager.list_units() if uid not in skip], in_order)
                else:
                    chosen = [unit for unit in units if unit.uid not in skip]
                    ending = iter(chosen) if in_order else manager.as_completed(chosen)
                for unit in ending:
                    if unit.state not in FINAL:
                        unit.wait()
                    if output:
                        progress.write(sys.stdout, whole_output(unit, "stdout"))
                        progress.write(sys.stderr, whole_output(unit, "stderr"))

    def wait(self, timeout: float | None) -> None:
        with self._progress():
            for manager, units in self._selections:
                left = None if timeout is None else max(0.0, self._began + timeout - time.monotonic())
                manager.wait_units(units, timeout=left)

    def summarise(self, as_json: bool = False, timed: bool = True) -> Exit:
        """Print the summary, and return the exit status."""
        counts, name, hint = self._counts(), self._session.uid, self._store.hint
        failed = [
            library.Failure(unit.uid, unit.name, unit.reason)
            for manager, units in (self._selections if counts[State.FAILED] else ())
            for unit in (manager.get_units(state=State.FAILED) if units is None else units)
            if unit.state == State.FAILED
        ]
        groups = library.group_failures(failed)
        if as_json:
            causes = [{"reason": group[0].reason, "units": [each.uid for each in group]} for group in groups]
            print_json({"uid": name, "units": +counts, "failures": causes})
        elif not self._quiet or counts[State.DONE] != counts.total():
            warnings = [f"  {text}" for text in pilot_warnings(self._session)]
            took = f" in {duration(time.monotonic() - self._began)}" if timed else ""
            say("\n".join([f"{name}: {tally(counts)}{took}", *failure_summary(groups), *warnings]))
            if groups:
                first = groups[0][0]
                nameable = first.name and len(first.name) < 40 and first.name.isprintable() and first.name[0] != "-"
                unique = (
                    nameable and not first.uid.isdecimal() and len(self._store.find_rows(name, [first.name or ""])) == 1
                )
                say(f"Look closer:  {hint('show', name, (unique and first.name) or first.uid)}")
                # A standing queue may hold old failures that the user does not want again.
                ids = [each.uid for each in failed if each.uid.isdecimal()]
                say(f"Try again:    {hint('retry', name, *(ids if len(ids) <= _MOST_IDS else ()))}")
        if left := unfinished(counts):
            is_whole = all(units is None for _, units in self._selections)
            if not is_whole or left > self._session.status()["replicas"]:  # An idle actor holds up no wait.
                return Exit.TIMEOUT
        return Exit.FAILED if counts[State.FAILED] or counts[State.CANCELED] else Exit.OK

    def _counts(self) -> Counter[State]:
        counts: Counter[State] = Counter()
        for manager, units in self._selections:
            own = manager.counts()
            counts.update(own if units is None or len(units) == sum(own.values()) else (unit.state for unit in units))
        return counts

    def _progress(self) -> "Progress":
        from .output.progress import Progress  # Rich's console is slow to import.

        return Progress(self._counts, self._awaited_pilot, self._quiet)

    def _awaited_pilot(self) -> str:
        live = live_pilots(self._session)
        if not live:
            return ""
        if active := [pilot for pilot in live if pilot.state == State.ACTIVE]:
            why = next(filter(None, (pilot.reason for pilot in active)), "")
            if why and not self._said_why:  # The progress line may be too short for it, or not be shown.
                self._said_why = True
                say(f"{self._session.uid}: waiting, as {why}")
            return why
        return f"the {live[0].resource} pilot is starting" + (f" ({live[0].reason})" if live[0].reason else "")


def _in_windows(manager: "UnitManager", uids: list[str], in_order: bool) -> Iterator["ComputeUnit"]:
    """Yield the units in order, or as they end, with handles for only the oldest of those that are left."""
    window: dict[str, ComputeUnit] = {}
    for start in range(0, len(uids), step := _WINDOW // 2):
        window |= {unit.uid: unit for unit in manager.get_units(uids[start : start + step])}
        units = list(window.values())
        kept = 0 if start + step >= len(uids) else step
        for unit in islice(units if in_order else manager.as_completed(units), max(0, len(units) - kept)):
            yield window.pop(unit.uid)


def whole_output(unit: "ComputeUnit", stream: str) -> bytes:
    try:
        return unit.output(stream)
    except DoesNotExist:
        return str(getattr(unit, stream)).encode()  # The file is gone, so only the stored end is left.


def announce_detached(store: Store, session: "Session", news: str, as_json: bool) -> None:
    if as_json:
        print_json(session.status())
    else:
        print(session.uid, flush=True)
        say(f"{news}. Later: {store.hint('status', session.uid)}")


def is_finished(session: "Session", but_for_actors: bool = False) -> bool:
    status = session.status()
    return not unfinished(status["units"]) - (status["replicas"] if but_for_actors else 0)
