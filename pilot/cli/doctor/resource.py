"""Starts one small pilot on a resource, and checks with real units what work there will need."""

import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pilot as library
from pilot import FINAL, State
from pilot.cli.output.formats import counted, duration, size
from pilot.cli.output.terminal import say
from pilot.cli.output.wording import for_command_line
from pilot.cli.store import Store
from pilot.frontend import state_folder

from . import mpi
from .findings import Finding

if TYPE_CHECKING:
    from pilot import ComputePilot, ComputeUnit, UnitManager

_START_TIMEOUT = 45  # The pilot runs nothing else, so a unit that waits this long would wait for good.
_UNIT_TIMEOUT = 120
_SHARE = "Put PILOT_HOME, or `sandbox`, on a file system that all nodes share."
# Each unit leaves a file in the folder $1, and waits until it sees those of all $2 units.
_SEE_EACH_OTHER = """mkdir -p "$1" && : >"$1/$PILOT_UNIT_ID" || exit
for _ in {1..300}; do files=("$1"/*); [ ${#files[@]} -ge $2 ] && exec uname -n; sleep 0.2; done
echo "$(uname -n) sees the files of only ${#files[@]} of $2 nodes in $1" >&2; exit 1"""
_LOOK_AT_GPUS = """echo "${CUDA_VISIBLE_DEVICES:-$ROCR_VISIBLE_DEVICES}"
if command -v nvidia-smi >/dev/null; then nvidia-smi -L >&2 && echo "nvidia-smi works"; fi"""


def examine(store: Store, given: dict[str, Any], timeout: float | None) -> Generator[Finding, None, None]:
    """`given` are the pilot's fields that the user chose. `timeout` limits the wait in the queue."""
    from pilot import hosts  # It loads the whole client.

    kind = hosts.kind_of(given)
    # A resource config may describe a large job. Two nodes are the fewest that show what fails between nodes.
    small: dict[str, Any] = {"runtime": 15} if kind == "local" else {"runtime": 15, "cores": 2}
    if kind == "job":
        nodes = given.get("nodes", 2)
        small |= {"nodes": nodes, "cores": 2 * nodes}
    elif kind == "allocation":
        del small["cores"]
    fields = library.ComputePilotDescription(small | given)
    url = store.db or os.environ.get("PILOT_DB_URL") or (None if kind == "local" else "managed")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup` it stays ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    session = library.Session(url, store.db_name, name=f"doctor-{secrets.token_hex(3)}")
    try:
        manager, began = library.UnitManager(session), time.monotonic()
        try:
            manager.add_pilots(pilot := library.PilotManager(session).submit_pilots(fields))
        except library.BadParameter as error:
            yield Finding("pilot", "problem", for_command_line(error), "Mend what it names, and run this again.")
            return
        if problem := _await_start(pilot, timeout):
            yield problem
            return
        detail = pilot.resource_detail
        where = ", ".join(node["host"] for node in detail["nodes"])
        has = f"{counted(detail['cores'], 'core')} and {size(detail['memory'])} on {where}"
        yield Finding("pilot", "ok", f"{has}, after {duration(time.monotonic() - began)}")
        yield Finding("store", "ok", f"every node reaches {session.as_dict()['database_url']}")
        yield from _Trial(manager, pilot).findings(given.get("gpus"))
    finally:
        session.close(cleanup=True)


def _await_start(pilot: "ComputePilot", timeout: float | None) -> Finding | None:
    began, said = time.monotonic(), None
    while (state := pilot.wait(State.ACTIVE, timeout=1)) is not State.ACTIVE:
        if state in FINAL:
            detail = f"it is {state}: {for_command_line(pilot.reason or '')}"
            return Finding("pilot", "problem", detail, "Mend what it names, and run this again.")
        if timeout is not None and time.monotonic() - began > timeout:
            detail = f"it has not started after {duration(timeout)}: {pilot.reason or state}"
            return Finding("pilot", "problem", detail, "Try another --queue, --nodes 1, or a longer --timeout.")
        if pilot.reason and pilot.reason != said:
            say(f"The job waits: {(said := pilot.reason)}")
    return None


class _Trial:
    def __init__(self, manager: "UnitManager", pilot: "ComputePilot") -> None:
        self._manager, self._root = manager, pilot.sandbox
        self._detail = pilot.resource_detail
        self._nodes = self._detail["nodes"]
        self._python = "python3"
        self._never_started: dict[str, str] = {}  # why, by the unit's uid

    def findings(self, gpus_asked: object) -> Iterator[Finding]:
        try:
            yield self._folder()
            yield self._staging()
            yield self._interpreter()
            yield self._gpus(gpus_asked)
            yield from self._mpi()
        except library.Stalled as stalled:
            yield Finding("pilot", "problem", f"it ended during the checks: {for_command_line(stalled)}")

    def _run(self, *descriptions: dict[str, Any]) -> list["ComputeUnit"]:
        units = self._manager.submit_units(
            [library.ComputeUnitDescription(timeout=_UNIT_TIMEOUT, **each) for each in descriptions]
        )
        self._manager.wait_units(units, timeout=_START_TIMEOUT)
        for unit in units:
            if unit.state not in FINAL and unit.start_time is None:
                self._never_started[unit.uid] = f"it did not start: {for_command_line(unit.reason or unit.state)}"
                unit.cancel()
        self._manager.wait_units(units)
        return units

    def _folder(self) -> Finding:
        arguments = ["-c", _SEE_EACH_OTHER, "doctor", f"{self._root}/doctor", len(self._nodes)]
        # Each takes a whole node, and the largest goes first, so no two share one.
        sizes = sorted((node["cores"] for node in self._nodes), reverse=True)
        units = self._run(*({"executable": "bash", "arguments": arguments, "cores": each} for each in sizes))
        if failure := self._failure(*units):
            return Finding("folder", "problem", failure, _SHARE)
        hosts = ", ".join(sorted({unit.stdout.strip() for unit in units}))
        return Finding("folder", "ok", f"{self._root} is {'shared by' if len(units) > 1 else 'writable on'} {hosts}")

    def _staging(self) -> Finding:
        with tempfile.TemporaryDirectory(dir=state_folder()) as folder:
            Path(folder, "there").write_text(token := secrets.token_hex())
            back = {"source": "back", "target": f"{folder}/back"}
            files = {"input_staging": [f"{folder}/there"], "output_staging": [back]}
            failure = self._failure(*self._run({"executable": "cp", "arguments": ["there", "back"], **files}))
            if failure or Path(folder, "back").read_text() != token:
                return Finding("files", "problem", failure or "a staged file came back changed", _SHARE)
        return Finding("files", "ok", "a file was staged there and back")

    def _interpreter(self) -> Finding:
        # A lambda travels by value, so this also works where another version of Pilot is installed.
        (unit,) = self._run({"function": lambda: (sys.executable, sys.version.split()[0], library.__version__)})
        mend = "Run `pilot install` for that host, or set `python` to an environment like this one."
        if failure := self._failure(unit):
            return Finding("Python", "problem", f"a function cannot run there: {failure}", mend)
        self._python, version, own = unit.result()
        detail = f"{self._python} is Python {version} with Pilot {own}"
        if own != library.__version__:
            return Finding("Python", "problem", f"{detail}, and this is Pilot {library.__version__}", mend)
        return Finding("Python", "ok", f"{detail}, and ran a function")

    def _gpus(self, asked: object) -> Finding:
        found = self._detail["gpus"]
        mend = "Check the job's GPU options, and that the driver works on the node."
        if isinstance(asked, int) and found < asked:
            return Finding("GPUs", "problem", f"the pilot asked for {asked}, and found {found}", mend)
        if not found:
            return Finding("GPUs", "absent", "the pilot has none; --pilot-gpus asks for some")
        (unit,) = self._run({"executable": "bash", "arguments": ["-c", _LOOK_AT_GPUS], "gpus": 1})
        device, *driver = unit.stdout.splitlines() or [""]
        if (failure := self._failure(unit)) or not device:
            return Finding("GPUs", "problem", f"a unit with one GPU: {failure or 'it was given none'}", mend)
        each = "; ".join(f"{node['host']} has {', '.join(node['gpus']) or 'none'}" for node in self._nodes)
        asked_driver = driver[0] if driver else "there is no nvidia-smi to check the driver with"
        return Finding("GPUs", "ok", f"{each}. A unit was given {device}, and {asked_driver}")

    def _mpi(self) -> Iterator[Finding]:
        (search,) = self._run(mpi.search_command(self._python))
        programs = mpi.programs(self._python, search.sandbox or "")
        if not (ways := [way for way in search.stdout.split() if way in programs]):
            yield Finding("MPI", "absent", "not checked: there is neither a working mpicc nor mpi4py")
        # Ranks on one node and across nodes are started in different ways. All the cores span all the nodes.
        for ranks in sorted({min(2, self._detail["cores_per_node"]), self._detail["cores"]} - {1}):
            for way in ways:
                (unit,) = self._run({"mpi": True, "cores": ranks} | programs[way])
                yield mpi.judge(way, ranks, unit.stdout, self._failure(unit))
        if ways and self._detail["cores"] == 1:
            yield Finding("MPI", "absent", "not checked: the pilot has one core")

    def _failure(self, *units: "ComputeUnit") -> str | None:
        """Why the first unit that is not Done failed or did not start."""
        for unit in units:
            if unit.uid in self._never_started:
                return self._never_started[unit.uid]
            if unit.state is not State.DONE:
                last = [line.strip() for line in unit.stderr.splitlines() if line.strip(" -")][-1:]
                reason = unit.reason or unit.state
                return ": ".join([reason, *(line for line in last if line not in reason)])
        return None
