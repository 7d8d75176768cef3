"""`pilot cancel`."""

import time
from typing import Annotated, Any

from typer import Argument

from pilot import FINAL
from pilot.cli.options import SessionName
from pilot.cli.output.formats import counted
from pilot.cli.output.rows import unfinished
from pilot.cli.output.terminal import say
from pilot.cli.pilots import pilots_of
from pilot.cli.store import Store

_TIMEOUT = 60.0


def cancel(
    name: SessionName,
    store: Store,
    which: Annotated[
        list[str] | None,
        Argument(metavar="UNIT", help="Units' names or uids, or pilots' uids. Default: all.", show_default=False),
    ] = None,
) -> None:
    """Cancel some units or pilots, or all of a Session. Its records stay."""
    with store.open(name) as session:
        pilots = [pilot for pilot in pilots_of(session) if not which or pilot.uid in which]
        live = [pilot for pilot in pilots if pilot.state not in FINAL]
        if which:
            others = [each for each in which if each not in {pilot.uid for pilot in pilots}]
            found = store.find_units(session, others)
            cancelled = [unit for units in found.values() for unit in units if unit.state not in FINAL]
            for manager, units in found.items():
                session.get_unit_managers(manager).cancel_units(units)
            for pilot in live:
                pilot.cancel()
            deadline, count = time.monotonic() + _TIMEOUT, len(cancelled)
            for handle in list[Any]([*cancelled, *live]):
                handle.wait(timeout=max(0.0, deadline - time.monotonic()))
        else:
            count = unfinished(session.status()["units"])
            session.close()
    ended = [counted(number, noun) for number, noun in ((count, "unit"), (len(live), "pilot")) if number]
    say(f"{name}: cancelled {' and '.join(ended)}" if ended else f"{name}: nothing was left to cancel")
