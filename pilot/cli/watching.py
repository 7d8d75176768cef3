"""Staying with units until they end: their output, the progress, the summary and Ctrl-C."""

import contextlib
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pilot import ACTIVE, CANCELED, DONE, FAILED, FINAL, ComputeUnit, DoesNotExist, Session, Stalled, State, UnitManager

from . import failures
from .progress import Progress
from .store import Store, pilots_of
from .terminal import Exit, counted, duration, print_json, say, tally
from .wording import for_command_line

_STOP_TIMEOUT = 10.0
_LOCAL = ("localhost", "local.localhost", "allocation")


class Batch(NamedTuple):
    """The units that a command is about. None stands for all that the manager has, and loads none of them."""

    manager: UnitManager
    units: list[ComputeUnit] | None = None


class Watch:
    def __init__(self, store: Store, session: Session, batches: list[Batch], quiet: bool = False) -> None:
        self._store, self._session, self._batches, self._quiet = store, session, batches, quiet
        self._began = time.monotonic()

    def follow(self, output: bool, in_order: bool = False, skip: frozenset[str] = frozenset()) -> None:
        """Wait for the units. With `output`, print each one's whole when it ends."""
        with self._progress() as progress:
            for manager, units in self._batches:
                chosen = [unit for unit in (manager.get_units() if units is None else units) if unit.uid not in skip]
                for unit in chosen if in_order else manager.as_completed(chosen):
                    if unit.state not in FINAL:
                        unit.wait()
                    if output:
                        progress.write(sys.stdout, whole_output(unit, "stdout"))
                        progress.write(sys.stderr, whole_output(unit, "stderr"))

    def wait(self, timeout: float | None) -> None:
        with self._progress():
            for manager, units in self._batches:
                left = None if timeout is None else max(0.0, self._began + timeout - time.monotonic())
                manager.wait_units(units, timeout=left)

    def conclude(self, as_json: bool = False, timed: bool = True) -> Exit:
        """Sum up, and give the exit status."""
        counts, name, hint = self._counts(), self._session.uid, self._store.hint
        failed = [
            failures.Failure(unit.uid, unit.name, unit.reason)
            for manager, units in (self._batches if counts[FAILED] else ())
            for unit in (manager.get_units(state=FAILED) if units is None else units)
            if unit.state == FAILED
        ]
        groups = failures.by_cause(failed)
        if as_json:
            causes = [{"reason": group[0].reason, "units": [each.uid for each in group]} for group in groups]
            print_json({"uid": name, "units": +counts, "failures": causes})
        elif not self._quiet or counts[DONE] != counts.total():
            took = f" in {duration(time.monotonic() - self._began)}" if timed else ""
            say("\n".join([f"{name}: {tally(counts)}{took}", *failures.summary(groups)]))
            if groups:
                first = groups[0][0]
                nameable = first.name and len(first.name) < 40 and first.name.isprintable() and first.name[0] != "-"
                unique = nameable and len(self._store.find_rows(name, [first.name or ""])) == 1
                say(f"Look closer:  {hint('show', name, (unique and first.name) or first.uid)}")
                say(f"Try again:    {hint('retry', name)}")
        if any(count and state not in FINAL for state, count in counts.items()):
            return Exit.TIMEOUT
        return Exit.FAILED if counts[FAILED] or counts[CANCELED] else Exit.OK

    def _counts(self) -> Counter[State]:
        counts: Counter[State] = Counter()
        for manager, units in self._batches:
            own = manager.counts()
            counts.update(own if units is None or len(units) == sum(own.values()) else (unit.state for unit in units))
        return counts

    def _progress(self) -> Progress:
        return Progress(self._counts, self._awaited_pilot, self._quiet)

    def _awaited_pilot(self) -> str:
        live = [pilot for pilot in pilots_of(self._session) if pilot.state not in FINAL]
        if not live or any(pilot.state == ACTIVE for pilot in live):
            return ""
        return f"the {live[0].resource} pilot is starting" + (f" ({live[0].reason})" if live[0].reason else "")


def whole_output(unit: ComputeUnit, stream: str) -> bytes:
    try:
        return unit.output(stream)
    except DoesNotExist:
        return str(getattr(unit, stream)).encode()  # its end, which says that it is cut


@contextlib.contextmanager
def explaining_stalls(store: Store, session: Session) -> Iterator[None]:
    try:
        yield
    except Stalled as stalled:
        say(f"pilot: {for_command_line(str(stalled))}")
        say(f"The units are kept. To carry on: {store.hint('retry', session.uid)}")
        sys.exit(Exit.STUCK)


@contextlib.contextmanager
def stopping_on_interrupt(store: Store, session: Session) -> Iterator[None]:
    """On Ctrl-C, SIGTERM or a closed pipe, the pilots that were started here meanwhile stop. No unit is cancelled."""
    earlier = {pilot.uid for pilot in pilots_of(session)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with explaining_stalls(store, session):
            yield
    except (KeyboardInterrupt, BrokenPipeError) as error:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        local = _stop_local_pilots(session, earlier)
        status, hint = session.status(), store.hint
        going = sum(each["state"] not in FINAL and each["uid"] not in local for each in status["pilots"])
        say(f"{session.uid}: interrupted, with {tally(status['units'])}. Nothing is lost.")
        if going:
            say(f"Still at work:  {counted(going, 'pilot')}. To watch: {hint('wait', session.uid)}")
        else:
            say(f"Carry on:  {hint('retry', session.uid)}")
        say(f"Give up:   {hint('cancel', session.uid)}")
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(Exit.INTERRUPTED if isinstance(error, KeyboardInterrupt) else 128 + signal.SIGPIPE)


def _stop_local_pilots(session: Session, spared: set[str]) -> set[str]:
    def is_local(resource: str) -> bool:
        with contextlib.suppress(DoesNotExist):
            resource = session.get_resource_config(resource).get("resource", "localhost")
        return resource in _LOCAL

    for manager in session.get_unit_managers():
        if (rules := manager.scheduler_details["autoscale"]) and all(is_local(rule["resource"]) for rule in rules):
            manager.autoscale(None)
    live = [pilot for pilot in pilots_of(session) if pilot.state not in FINAL]
    local = [pilot for pilot in live if pilot.uid not in spared and is_local(pilot.resource)]
    for pilot in local:
        pilot.cancel()
    for pilot in local:
        pilot.wait(timeout=_STOP_TIMEOUT)
    return {pilot.uid for pilot in local}
