"""`pilot wait`."""

import sys
from typing import Annotated

import pilot as library
from pilot.cli.interruptions import explain_stalls
from pilot.cli.monitor import Monitor, Selection
from pilot.cli.options import Json, Quiet, SessionName, UnitNames, option
from pilot.cli.store import Store


def wait(
    name: SessionName,
    store: Store,
    units: UnitNames = None,
    timeout: Annotated[str | None, option(None, "TIME", "Give up after this long, with status 124.")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Wait until a Session's units have ended. Ctrl-C stops only the waiting."""
    seconds = library.timeout_seconds(timeout)
    with store.open(name) as session, explain_stalls(store, session):
        chosen = store.find_units(session, units) if units else dict.fromkeys(session.list_unit_managers())
        monitor = Monitor(
            store, session, [Selection(session.get_unit_managers(uid), own) for uid, own in chosen.items()], quiet
        )
        monitor.wait(seconds)
        status = monitor.summarise(as_json, timed=False)
    sys.exit(status)
