"""A Session's units as CSV, JSON Lines or a trace for Perfetto."""

import contextlib
import csv
import heapq
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TextIO

from pilot.model.errors import BadParameter

from .options import SessionName, States, option, parse_states
from .store import Store
from .terminal import counted, json_value, plain, say

Row = Mapping[str, Any]
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class Format(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PERFETTO = "perfetto"


_BY_SUFFIX = {".csv": Format.CSV, ".jsonl": Format.JSONL, ".ndjson": Format.JSONL}
_BY_SUFFIX |= dict.fromkeys((".json", ".trace"), Format.PERFETTO)


def export(
    name: SessionName,
    store: Store,
    output: Annotated[Path | None, option(None, "FILE", "Default: standard output.", "--output", "-o")] = None,
    kind: Annotated[
        Format | None,
        option(None, "FORMAT", "csv, jsonl or perfetto. Default: by the file's ending, or csv.", "--format"),
    ] = None,
    states: States = None,
    as_json: Annotated[bool, option(None, None, "The same as --format jsonl.", "--json")] = False,
) -> None:
    """Write a Session's units as CSV, JSON Lines or a Perfetto trace."""
    kind = kind or (Format.JSONL if as_json else _BY_SUFFIX.get(output.suffix.lower()) if output else Format.CSV)
    if kind is None:
        raise BadParameter(f"The ending of {output} does not show a format. Add --format csv, jsonl or perfetto.")
    wanted = parse_states(states)
    rows: list[Row]
    if kind is Format.PERFETTO:
        with store.overview() as overview:
            tries = overview.tries(store.require(name), limit=1 + overview.count_units(name))
        rows = [each for each in tries if wanted is None or each["state"] in wanted]
    else:
        with store.open(name) as session:
            rows = [row for manager in session.get_unit_managers() for row in manager.records(wanted)]
    with contextlib.ExitStack() as stack:
        file: TextIO = sys.stdout
        try:
            if output is not None:
                file = stack.enter_context(open(output, "w", encoding="utf-8", errors="backslashreplace", newline=""))
        except OSError as error:
            raise BadParameter(f"{output} cannot be written: {error.strerror}.") from None
        if kind is Format.CSV:
            write_csv(rows, file)
        elif kind is Format.JSONL:
            file.writelines(json.dumps(row, default=json_value) + "\n" for row in rows)
        else:
            json.dump({"traceEvents": trace_events(rows, time.time()), "displayTimeUnit": "ms"}, file)
    if output is not None:
        advice = " Open it at https://ui.perfetto.dev" * (kind is Format.PERFETTO)
        say(f"Wrote {counted(len({row['uid'] for row in rows}), 'unit')} to {output}.{advice}")


def write_csv(rows: list[Row], file: TextIO) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["uid", "name", "state"]
    show = plain if file.isatty() else str
    writer = csv.writer(file)
    writer.writerow(show(_cell(name)) for name in columns)
    writer.writerows([show(_cell(row.get(name))) for name in columns] for row in rows)


def _cell(value: object) -> str:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""
    text = "" if value is None else json.dumps(value) if isinstance(value, list) else json_value(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        return f"'{text}"
    # Where a semicolon is the delimiter, a spreadsheet starts a cell after each one.
    return re.sub(r"([;\t])(?=\s*[=@]|\s*[-+][^\s;]*[(|])", r"\1'", text)


def trace_events(tries: list[Row], now: float) -> list[Row]:
    """In Chrome's trace format: a process for each node of a pilot, and a thread for each unit that it ran at once."""
    events: list[Row] = []
    processes: dict[tuple[str, str], int] = {}
    lanes: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # heaps of (free from, lane)
    origin = min((each["start_time"] for each in tries), default=0)
    for each in sorted(tries, key=lambda each: each["start_time"]):
        start, stop = (round((moment - origin) * 1e6) for moment in (each["start_time"], each["stop_time"] or now))
        for place in each["places"]:
            if (key := (each["pilot_id"], place["node"])) not in processes:
                processes[key] = len(processes) + 1
                events.append(_title("process_name", processes[key], 0, f"{key[1]} ({key[0]})"))
            busy = lanes[process := processes[key]]
            if busy and busy[0][0] <= start:
                lane = heapq.heappop(busy)[1]
            else:
                lane = process * 1_000_000 + len(busy)  # thread ids must differ between processes too
                events.append(_title("thread_name", process, lane, f"slot {len(busy)}"))
            heapq.heappush(busy, (stop, lane))
            facts = {name: each[name] for name in ("uid", "state", "exit_code", "reason")} | place
            when = {"ph": "X", "pid": process, "tid": lane, "ts": start, "dur": max(0, stop - start)}
            events.append(when | {"name": each["name"] or each["uid"], "cat": each["state"], "args": facts})
    return events


def _title(kind: str, process: int, thread: int, text: str) -> Row:
    return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": text}}
