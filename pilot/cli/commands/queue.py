"""`pilot queue`."""

import contextlib
from typing import Annotated

from pilot import FINAL, DoesNotExist
from pilot.cli.options import Json, option, parse_states, row_limit
from pilot.cli.output.formats import duration
from pilot.cli.output.rows import Row, unfinished, with_datetimes
from pilot.cli.output.terminal import print_json, print_table, say
from pilot.cli.store import Store


def queue(
    store: Store,
    limit: Annotated[
        int | None, option(None, "N", "At most N of each Session; 0 for all. Default on a terminal: 100.", min=0)
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what runs and what waits, in order, across all Sessions."""
    limit = row_limit(limit, as_json)
    rows: list[Row] = []
    notes = []
    with store.overview(reworded=not as_json) as overview:
        for session in overview.sessions()[::-1]:
            name, total = session["uid"], unfinished(session["units"])
            with contextlib.suppress(DoesNotExist):  # It may have been deleted since it was listed.
                rows += overview.queue(name, limit) if total else []
            if limit and total > limit:
                notes.append(f"{name}: these are the first {limit:,} of {total:,}. For all, add --limit 0.")
            if total and not session["served"] and any(each["state"] not in FINAL for each in session["pilots"]):
                notes.append(f"{name}: its service is down, as after a reboot. To carry on: {store.hint('serve')}")
    waiting = parse_states(["waiting"]) or []
    rows.sort(key=lambda row: row["state"] in waiting)
    if as_json:
        print_json(list(map(with_datetimes, rows)))
    elif rows:
        header = ("SESSION", "ID", "STATE", "PRIORITY", "TIME", "COMMAND", "REASON")
        print_table(header, (_cells(row, row["state"] in waiting) for row in rows))
    else:
        say("Nothing runs or waits.")
    for note in notes:
        say(note)


def _cells(row: Row, waits: bool) -> tuple[object, ...]:
    return (
        row["session"],
        row["uid"],
        "waiting" if waits else "running",
        row["priority"] or "",
        "" if waits else duration(row["duration"]),
        row["command"] or f"{row['name'] or 'a function'}({row['arguments'] or ''})",
        row["reason"],
    )
