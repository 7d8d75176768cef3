"""`pilot show`."""

from datetime import UTC, datetime
from typing import Annotated

from typer import Argument

from pilot.cli.options import Json, SessionName
from pilot.cli.output.formats import duration, local_time, size
from pilot.cli.output.rows import Row, with_datetimes
from pilot.cli.output.terminal import print_fields, print_heading, print_json, print_table, sanitised
from pilot.cli.store import Store

_OUTPUT_LINES = 15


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
    with store.overview(reworded=not as_json) as overview:
        row = with_datetimes({**overview.unit(name, handle.uid), "working_directory": folder})
    row |= {key: list(map(with_datetimes, row[key])) for key in ("history", "tries")}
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
    needs += [size(row["memory"])] if row["memory"] else []
    reason, *more = (row["reason"] or "").splitlines() or [""]
    fields = {"Name": row["name"], "Uid": row["uid"], "State": row["state"], "Reason": reason}
    fields |= {"Command": row["command"] or "a Python function", "Arguments": row["arguments"]}
    fields |= {"Values": _values(row["metadata"]), "Folder": folder}
    fields |= {"Exit code": row["exit_code"], "Time": duration(row["duration"]), "Needs": ", ".join(needs)}
    print_fields(fields | {"Used": ", ".join(filter(None, used))})
    _print_block("Reason, in full", more)
    print_heading("History")
    first = row["history"][0]["time"] if row["history"] else None
    steps = [
        (local_time(step["time"]), f"+{duration((step['time'] - first).total_seconds())}", step["state"])
        for step in row["history"]
    ]
    print_table(None, steps, indent="  ")
    if row["tries"]:
        print_heading("Tries")
        print_table(None, map(_try_cells, range(1, len(row["tries"]) + 1), row["tries"]), indent="  ")
    for stream in ("stdout", "stderr"):
        lines = row[stream].splitlines()
        cut = f", last {_OUTPUT_LINES} lines (all: {store.hint('logs', name, handle.uid)})"
        _print_block(stream + cut * (len(lines) > _OUTPUT_LINES), lines[-_OUTPUT_LINES:])


def _values(metadata: object) -> str:
    if isinstance(metadata, dict):
        return ", ".join(f"{key}={value}" for key, value in metadata.items())
    return "" if metadata is None else str(metadata)


def _try_cells(number: int, each: Row) -> tuple[object, ...]:
    stopped = each["stop_time"]
    took = duration(((stopped or datetime.now(UTC)) - each["start_time"]).total_seconds())
    nodes = ", ".join(place["node"] for place in each["places"])
    return number, took, nodes, (each["reason"] or ("it succeeded" if stopped else "it is running")).partition("\n")[0]


def _print_block(title: str, lines: list[str]) -> None:
    if lines:
        print_heading(title)
        print("\n".join(f"  {sanitised(line)}" for line in lines))
