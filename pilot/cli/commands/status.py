"""`pilot status`."""

from typing import Annotated

from pilot import FINAL, State
from pilot.cli.options import Json, parse_states, session_argument
from pilot.cli.output.failures import failure_summary, unit_title
from pilot.cli.output.formats import counted, duration, local_time, tally
from pilot.cli.output.rows import Row, session_phase, with_datetimes
from pilot.cli.output.terminal import plain, print_fields, print_heading, print_json, print_table
from pilot.cli.pilots import pilot_warnings
from pilot.cli.store import Store

_MAX_PILOTS = 8
_MAX_RUNNING = 5


def status(
    store: Store,
    name: Annotated[str | None, session_argument("Default: the newest.")] = None,
    as_json: Json = False,
) -> None:
    """Show how far a Session is, what failed, and why units wait."""
    with store.open(name) as session:  # Opening it also restarts its service after a reboot.
        name = session.uid
        if as_json:
            print_json(session.status())
            return
        warnings = pilot_warnings(session)
    with store.overview(reworded=True) as overview:
        whole = overview.session(name)
        counts, time_left = whole["units"], overview.time_left(name)
        unfinished = any(state not in FINAL for state in counts)
        deferred = unfinished and overview.is_catching_up(name)
        listed = unfinished and not deferred
        failed = overview.failures(name) if State.FAILED in counts else []
        running = overview.units(name, State.EXECUTING, limit=_MAX_RUNNING) if listed else []
        waiting = overview.units(name, parse_states(["waiting"]), limit=1) if listed else []
    phase = session_phase(whole)
    created = local_time(with_datetimes(whole)["created"])
    left = time_left and f"about {duration(time_left)}"
    print_fields({"Session": name, "State": phase, "Units": tally(counts), "Time left": left, "Created": created})
    live = [pilot for pilot in whole["pilots"] if pilot["state"] not in FINAL]
    jobs = [pilot for pilot in whole["pilots"] if _job(pilot)]  # The batch system's accounts know them by their ids.
    if pilots := live[:_MAX_PILOTS] or (jobs[-_MAX_PILOTS:] or (whole["pilots"][-1:] if phase == "stopped" else [])):
        print_heading("Pilots" if live or jobs else "Last pilot", len(pilots), len(live or jobs))
        print_table(None, map(_pilot_cells, pilots), indent="  ")
    if warnings:
        print_heading("Warnings")
        print("\n".join(f"  {plain(text)}" for text in warnings))
    if deferred:
        print(f"\nUnits are changing too fast to be listed here. To wait for a list:  {store.hint('units', name)}")
    if running:
        print_heading("Running", len(running), counts.get(State.EXECUTING, 0))
        cells = [
            (_label(row)[:40], duration(row["duration"]), (row["command"] != row["name"] and row["command"]) or "")
            for row in running
        ]
        print_table(None, cells, indent="  ")
    if waiting:
        print_heading("Next in line")
        print("  " + plain(f"{_label(waiting[0])}: {waiting[0]['reason'] or waiting[0]['state']}"))
    if failed:
        print_heading("Failed")
        print("\n".join(map(plain, failure_summary(failed))))
        print(f"\nList them:  {store.hint('units', name, '--state', 'failed')}")
        print(f"Try again:  {store.hint('retry', name)}")
    elif phase == "stopped":
        print(f"\nCarry on:  {store.hint('retry', name)}")


def _label(row: Row) -> str:
    return unit_title(row["uid"], row["name"])


def _job(pilot: Row) -> str:
    """The job's id, after a space. The names of local and SSH pilots are process ids, which have spaces in them."""
    return f" job {pilot['job']}" if pilot["job"] and " " not in pilot["job"] else ""


def _pilot_cells(pilot: Row) -> tuple[object, ...]:
    amounts = [counted(pilot[key], noun) for key, noun in (("cores", "core"), ("gpus", "GPU")) if pilot[key]]
    left = pilot["time_left"] is not None and f"{duration(pilot['time_left'])} left"
    return (
        pilot["uid"],
        pilot["state"],
        pilot["resource"] + _job(pilot),
        ", ".join(amounts),
        left or "",
        pilot["reason"],
    )
