"""The commands that only look: sessions, status, units and show."""

import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Argument

from pilot.model.states import FINAL, State

from . import failures
from .options import Json, SessionName, States, option, parse_states, session_argument
from .store import Store
from .terminal import (
    counted,
    duration,
    local_time,
    plain,
    print_fields,
    print_json,
    print_table,
    say,
    size,
    styled,
    tally,
    tamed,
)
from .wording import for_command_line

_SAMPLE = 500  # of failed units, to keep `status` quick
_PILOTS, _RUNNING, _OUTPUT_LINES, _SCREENFUL = 8, 5, 15, 100
Row = Mapping[str, Any]


def sessions(store: Store, as_json: Json = False) -> None:
    """List the Sessions, oldest first."""
    with store.overview() as overview:
        rows = overview.sessions()[::-1]
    if as_json:
        print_json([_dated(row) | {"state": _phase(row), "pilots": list(map(_dated, row["pilots"]))} for row in rows])
    elif rows:
        cells = [
            (row["uid"], _phase(row), tally(row["units"]), local_time(_dated(row)["created"])[:-3]) for row in rows
        ]
        print_table(("SESSION", "STATE", "UNITS", "CREATED"), cells)
    else:
        say("There are no Sessions yet. Try: pilot run --range 1-10 -- echo {}")


def status(
    store: Store,
    name: Annotated[str | None, session_argument("Default: the newest.")] = None,
    as_json: Json = False,
) -> None:
    """Show how far a Session is, what failed, and why units wait."""
    with store.open(name) as session:  # which also brings back a service that a reboot took
        name = session.uid
        if as_json:
            print_json(session.status())
            return
    with store.overview() as overview:
        whole = overview.session(name)
        failed = overview.units(name, State.FAILED, limit=_SAMPLE)
        running = overview.units(name, State.EXECUTING, limit=_RUNNING)
        waiting = overview.units(name, parse_states(["waiting"]), limit=1)
    counts, phase = whole["units"], _phase(whole)
    created = local_time(_dated(whole)["created"])
    print_fields({"Session": name, "State": phase, "Units": tally(counts), "Created": created})
    live = [pilot for pilot in whole["pilots"] if pilot["state"] not in FINAL]
    if pilots := live[:_PILOTS] or (whole["pilots"][-1:] if phase == "stopped" else []):
        _heading("Pilots" if live else "Last pilot", len(pilots), len(live))
        print_table(None, map(_pilot_cells, pilots), indent="  ")
    if running:
        _heading("Running", len(running), counts.get(State.EXECUTING, 0))
        cells = [
            (_label(row)[:40], duration(row["duration"]), (row["command"] != row["name"] and row["command"]) or "")
            for row in running
        ]
        print_table(None, cells, indent="  ")
    if waiting:
        _heading("Next in line")
        print("  " + plain(f"{_label(waiting[0])}: {_reason(waiting[0]) or waiting[0]['state']}"))
    if failed:
        _heading("Failed", len(failed), counts.get(State.FAILED, 0))
        groups = failures.by_cause(failures.Failure(row["uid"], row["name"], row["reason"]) for row in failed)
        print("\n".join(map(plain, failures.summary(groups))))
        print(f"\nList them:  {store.hint('units', name, '--state', 'failed')}")
        print(f"Try again:  {store.hint('retry', name)}")
    elif phase == "stopped":
        print(f"\nCarry on:  {store.hint('retry', name)}")


def units(
    name: SessionName,
    store: Store,
    states: States = None,
    search: Annotated[str | None, option(None, "TEXT", "Only those with this in their name or uid.")] = None,
    limit: Annotated[int | None, option(None, "N", "At most N; 0 for all. Default on a terminal: 100.", min=0)] = None,
    as_json: Json = False,
) -> None:
    """List a Session's units."""
    wanted = parse_states(states)
    if limit is None and sys.stdout.isatty() and not as_json:
        limit = _SCREENFUL
    with store.overview() as overview:
        rows = overview.units(store.require(name), wanted, search, limit or None)
        total = overview.count_units(name, wanted, search) if len(rows) == limit else len(rows)
    if as_json:
        print_json(list(map(_dated, rows)))
        return
    # A name is the handier way to point at a unit, as long as it points at only one.
    names = {row["name"] for row in rows}
    by_name = len(names) == len(rows) and all(each and len(each) <= 40 and each.isprintable() for each in names)
    cells = [
        (
            *(("", row["name"]) if by_name else (row["uid"], row["name"])),
            row["state"],
            duration(row["duration"]),
            _reason(row),
        )
        for row in rows
    ]
    print_table(("UID", "NAME", "STATE", "TIME", "REASON"), cells)
    if not rows:
        say(f"{name} has no {'such ' * bool(wanted or search)}units.")
    elif total > len(rows):
        say(f"These are the first {len(rows):,} of {total:,}. Narrow them with --state or --search, or add --limit 0.")


def show(
    name: SessionName,
    unit: Annotated[str, Argument(metavar="UNIT", help="Its name or uid.", show_default=False)],
    store: Store,
    as_json: Json = False,
) -> None:
    """Show one unit: its history, and why it waits or failed."""
    with store.open(name) as session:
        handle = store.find_unit(session, unit)
        folder = handle.working_directory
    with store.overview() as overview:
        row = _dated({**overview.unit(name, handle.uid), "working_directory": folder})
    row |= {key: list(map(_dated, row[key])) for key in ("history", "tries")}
    if as_json:
        print_json(row)
        return
    used = [
        row["cpu_time"] and f"{duration(row['cpu_time'])} of CPU",
        row["peak_memory"] and f"{size(row['peak_memory'])} at most",
    ]
    needs = [
        f"{row[key]:g} {noun}{'s' * (row[key] != 1)}" for key, noun in (("cores", "core"), ("gpus", "GPU")) if row[key]
    ]
    reason, *more = _reason(row).splitlines() or [""]
    fields = {"Name": row["name"], "Uid": row["uid"], "State": row["state"], "Reason": reason}
    fields |= {"Command": row["command"] or "a Python function", "Values": _values(row["metadata"]), "Folder": folder}
    fields |= {"Exit code": row["exit_code"], "Time": duration(row["duration"]), "Needs": ", ".join(needs)}
    print_fields(fields | {"Used": ", ".join(filter(None, used))})
    _print_block("Reason, in full", more)
    _heading("History")
    first = row["history"][0]["time"] if row["history"] else None
    steps = [
        (local_time(step["time"]), f"+{duration((step['time'] - first).total_seconds())}", step["state"])
        for step in row["history"]
    ]
    print_table(None, steps, indent="  ")
    if row["tries"]:
        _heading("Tries")
        print_table(None, map(_try_cells, range(1, len(row["tries"]) + 1), row["tries"]), indent="  ")
    for stream in ("stdout", "stderr"):
        lines = row[stream].splitlines()
        cut = f", last {_OUTPUT_LINES} lines (all: {store.hint('logs', name, handle.uid)})"
        _print_block(stream + cut * (len(lines) > _OUTPUT_LINES), lines[-_OUTPUT_LINES:])


def _phase(session: Row) -> str:
    counts, pilots = session["units"], {pilot["state"] for pilot in session["pilots"]}
    if all(state in FINAL for state in counts):
        ended = (state.lower() for state in (State.FAILED, State.CANCELED, State.DONE) if state in counts)
        return next(ended, "empty")
    return "running" if State.ACTIVE in pilots else "queued" if pilots - set(FINAL) else "stopped"


def _dated(row: Row) -> dict[str, Any]:
    moments = ("created", "time", "submission_time", "start_time", "stop_time")
    return {**row} | {key: datetime.fromtimestamp(row[key], UTC) for key in moments if row.get(key) is not None}


def _label(row: Row) -> str:
    return str(row["name"] or row["uid"])


def _reason(row: Row) -> str:
    return for_command_line(row["reason"] or "") if row["state"] not in FINAL else row["reason"] or ""


def _values(metadata: object) -> str:
    if isinstance(metadata, dict):
        return ", ".join(f"{key}={value}" for key, value in metadata.items())
    return "" if metadata is None else str(metadata)


def _pilot_cells(pilot: Row) -> tuple[object, ...]:
    amounts = [counted(pilot[key], noun) for key, noun in (("cores", "core"), ("gpus", "GPU")) if pilot[key]]
    left = pilot["time_left"] is not None and f"{duration(pilot['time_left'])} left"
    return pilot["uid"], pilot["state"], pilot["resource"], ", ".join(amounts), left or "", pilot["reason"]


def _try_cells(number: int, each: Row) -> tuple[object, ...]:
    stopped = each["stop_time"]
    took = duration(((stopped or datetime.now(UTC)) - each["start_time"]).total_seconds())
    nodes = ", ".join(place["node"] for place in each["places"])
    return number, took, nodes, (each["reason"] or ("it succeeded" if stopped else "it is running")).partition("\n")[0]


def _heading(title: str, shown: int = 0, total: int = 0) -> None:
    print("\n" + styled(plain(title), bold=True) + (f" (the first {shown:,} of {total:,})" if total > shown else ""))


def _print_block(title: str, lines: list[str]) -> None:
    if lines:
        _heading(title)
        print("\n".join(f"  {tamed(line)}" for line in lines))
