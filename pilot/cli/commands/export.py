"""`pilot export`."""

import contextlib
import json
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TextIO

from pilot import BadParameter
from pilot.cli.options import SessionName, States, option, parse_states
from pilot.cli.output.csv_export import write_csv
from pilot.cli.output.formats import counted
from pilot.cli.output.rows import Row
from pilot.cli.output.terminal import json_value, say
from pilot.cli.output.trace_export import trace_events
from pilot.cli.store import Store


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
