"""`pilot sessions`."""

import contextlib

from pilot import DoesNotExist
from pilot.cli.options import Json
from pilot.cli.output.formats import local_time, size, tally
from pilot.cli.output.rows import Row, session_phase, with_datetimes
from pilot.cli.output.terminal import print_json, print_table, say
from pilot.cli.store import Store


def sessions(store: Store, as_json: Json = False) -> None:
    """List the Sessions and their sizes, oldest first."""
    with store.overview() as overview:
        rows: list[Row] = []
        for found in overview.sessions()[::-1]:
            with contextlib.suppress(DoesNotExist):  # It may have been deleted since it was listed.
                rows.append({**found, "size": overview.size(found["uid"])})
    if as_json:
        print_json(
            [
                with_datetimes(row) | {"state": session_phase(row), "pilots": list(map(with_datetimes, row["pilots"]))}
                for row in rows
            ]
        )
    elif rows:
        cells = [
            (
                row["uid"],
                session_phase(row),
                tally(row["units"]),
                size(row["size"]),
                local_time(with_datetimes(row)["created"])[:-3],
            )
            for row in rows
        ]
        print_table(("SESSION", "STATE", "UNITS", "SIZE", "CREATED"), cells)
    else:
        say("There are no Sessions yet. Try: pilot run --range 1-10 -- echo {}")
