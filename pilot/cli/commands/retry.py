"""`pilot retry`."""

import sys

import pilot as library
from pilot.cli.exit_status import Exit
from pilot.cli.interruptions import stop_on_interrupt
from pilot.cli.monitor import Monitor, Selection, announce_detached, is_finished
from pilot.cli.options import Detach, Json, PilotOptions, Quiet, SessionName, UnitNames, UnitOptions
from pilot.cli.output.formats import counted
from pilot.cli.output.terminal import say
from pilot.cli.pilots import ensure_pilot
from pilot.cli.store import Store


def retry(
    name: SessionName,
    needs: UnitOptions,
    place: PilotOptions,
    store: Store,
    units: UnitNames = None,
    detach: Detach = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Run failed units again, and carry on with unfinished ones.

    Named units bring along those that were cancelled for depending on them.
    New options apply to the failed ones. If no pilot is running, one like the last is started.
    """
    changes = needs.fields()
    place.fields()  # This refuses bad options before anything is changed.
    with store.open(name) as session:
        was_closed = session.closed
        named = store.find_units(session, units) if units else None
    with store.open(name, reopen=was_closed) as session, stop_on_interrupt(store, session):
        # The new pilot starts before the retry, because with new options the units may fit no existing pilot.
        started = ensure_pilot(session, session.get_unit_managers(), place, {}) if place.are_given else None
        chosen = None if named is None else [unit for own in named.values() for unit in own]
        retried = library.retry_session(session, chosen, not place.are_given, **changes)
        started, selections = started or retried.pilot, [Selection(*each) for each in retried.units.items()]
        if retried.unchanged and changes:
            kind = "dependent unit" if named else "unfinished unit"
            say(f"{name}: the new options do not apply to {counted(retried.unchanged, kind)}")
        count = counted(sum(len(selection.units or ()) for selection in selections), "unit")
        if detach and selections:
            announce_detached(store, session, f"{count} queued", as_json)
            return
        status = Exit.OK
        if selections or as_json:
            if not (quiet or as_json):
                say(f"{name}: {count} to run")
            monitor = Monitor(store, session, selections, quiet or as_json)
            monitor.follow(not as_json)
            status = monitor.summarise(as_json)
        else:
            say(f"{name}: no unit has failed or is unfinished. To run others again, name them.")
        if is_finished(session):
            if was_closed:
                session.close()
            elif started is not None:
                started.cancel()
    sys.exit(status)
