"""`pilot units`."""

from typing import Annotated

from pilot.cli.options import Json, SessionName, States, option, parse_states, row_limit
from pilot.cli.output.formats import duration
from pilot.cli.output.rows import with_datetimes
from pilot.cli.output.terminal import print_json, print_table, say
from pilot.cli.store import Store


def units(
    name: SessionName,
    store: Store,
    states: States = None,
    search: Annotated[str | None, option(None, "TEXT", "Only those with this in their name, uid or reason.")] = None,
    limit: Annotated[int | None, option(None, "N", "At most N; 0 for all. Default on a terminal: 100.", min=0)] = None,
    as_json: Json = False,
) -> None:
    """List a Session's units."""
    wanted = parse_states(states)
    limit = row_limit(limit, as_json)
    with store.overview(reworded=not as_json) as overview:
        rows = overview.units(store.require(name), wanted, search, limit)
        total = overview.count_units(name, wanted, search) if len(rows) == limit else len(rows)
    if as_json:
        print_json(list(map(with_datetimes, rows)))
        return
    # Names are easier to type than uids, so the uids are left out if every name is short and unique.
    names = {row["name"] for row in rows}
    by_name = len(names) == len(rows) and not any(row["uid"].isdecimal() for row in rows)
    by_name = by_name and all(each and len(each) <= 40 and each.isprintable() for each in names)
    cells = [
        (
            *(("", row["name"]) if by_name else (row["uid"], row["name"])),
            row["arguments"],
            row["state"],
            duration(row["duration"]),
            row["reason"],
        )
        for row in rows
    ]
    print_table(("UID", "NAME", "ARGUMENTS", "STATE", "TIME", "REASON"), cells)
    if not rows:
        say(f"{name} has no {'such ' * bool(wanted or search)}units.")
    elif total > len(rows):
        say(f"These are the first {len(rows):,} of {total:,}. Narrow them with --state or --search, or add --limit 0.")
