"""`pilot logs`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pilot import FINAL, State
from pilot.cli.interruptions import explain_stalls
from pilot.cli.monitor import whole_output
from pilot.cli.options import Json, SessionName, States, parse_states
from pilot.cli.output.terminal import plain, print_json, styled, write_output
from pilot.cli.pilots import pilots_of
from pilot.cli.store import Store

if TYPE_CHECKING:
    from pilot import ComputePilot, ComputeUnit, Session


_POLL = 0.2


def logs(
    name: SessionName,
    store: Store,
    unit: Annotated[
        str | None,
        Argument(
            metavar="UNIT", help="A unit's name or uid, or a pilot's uid. Default: all units.", show_default=False
        ),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the end.")] = False,
    states: States = None,
    as_json: Json = False,
) -> None:
    """Print what units wrote: stdout to stdout, and stderr to stderr."""
    wanted = parse_states(states)
    with store.open(name) as session, explain_stalls(store, session):
        if pilot := next((each for each in pilots_of(session) if each.uid == unit), None):
            _pilot_log(pilot, follow, as_json)
            return
        chosen = [store.find_unit(session, unit)] if unit is not None else None
        if chosen and not as_json and chosen[0].state not in FINAL:
            _stream(chosen[0], follow)
            return
        found = []
        for each in _units_to_print(session, chosen, follow, wanted):
            outputs = {stream: _output_from(each, stream, 0) for stream in ("stdout", "stderr")}
            if as_json:
                texts = {stream: data.decode(errors="replace") for stream, data in outputs.items()}
                found.append({"uid": each.uid, "name": each.name, "state": each.state} | texts)
                continue
            for stream, data in outputs.items():
                if chosen is None and data and getattr(sys, stream).isatty():
                    title = styled(plain(f"── {each.name or each.uid} ({each.state}, {stream})"), bold=True)
                    data = f"{title}\n".encode() + data + b"\n" * (not data.endswith(b"\n"))
                write_output(getattr(sys, stream), data)
        if as_json:
            print_json(found)


def _units_to_print(
    session: "Session", chosen: list["ComputeUnit"] | None, follow: bool, states: list[str] | None
) -> Iterator["ComputeUnit"]:
    if chosen is not None:
        if follow:
            chosen[0].wait()
        yield from chosen
        return
    for manager in session.get_unit_managers():
        if follow:
            yield from (unit for unit in manager.as_completed() if states is None or unit.state in states)
        else:
            yield from manager.get_units(state=states)


def _stream(unit: "ComputeUnit", follow: bool) -> None:
    """Print a running unit's output as it grows. Output on another host comes when the unit ends."""
    printed, tries = {"stdout": 0, "stderr": 0}, len(unit.attempts)
    while True:
        ended = unit.state in FINAL
        if (now := len(unit.attempts)) != tries:  # A new try writes new files.
            printed, tries = dict.fromkeys(printed, 0), now
        for stream, offset in printed.items():
            data = _output_from(unit, stream, offset)
            write_output(getattr(sys, stream), data)
            printed[stream] += len(data)
        if ended or not follow:
            return
        if tries:
            unit.wait(timeout=_POLL)
        else:
            unit.wait(State.EXECUTING)  # This raises Stalled if the unit can never start.


def _output_from(unit: "ComputeUnit", stream: str, offset: int) -> bytes:
    if unit.state in FINAL:
        return whole_output(unit, stream)[offset:]
    with contextlib.suppress(OSError), open(unit.output_path(stream) or "", "rb") as file:
        file.seek(offset)
        return file.read() if unit.state is State.EXECUTING else b""
    return b""


def _pilot_log(pilot: "ComputePilot", follow: bool, as_json: bool) -> None:
    printed = ""
    while not as_json:
        ended, text = pilot.state in FINAL, pilot.stderr
        write_output(sys.stdout, text.removeprefix(printed).encode(errors="backslashreplace"))
        if ended or not follow:
            return
        printed = text
        pilot.wait(timeout=1)
    print_json({"uid": pilot.uid, "state": pilot.wait() if follow else pilot.state, "log": pilot.log})
