"""`pilot retry`."""

import sys
from collections.abc import Iterator
from typing import Any

import pilot as library
from pilot.cli.exit_status import Exit
from pilot.cli.interruptions import stop_on_interrupt
from pilot.cli.monitor import Monitor, Selection, announce_detached, is_finished
from pilot.cli.options import Detach, Json, PilotOptions, Quiet, SessionName, UnitNames, UnitOptions
from pilot.cli.output.formats import counted
from pilot.cli.output.terminal import say
from pilot.cli.pilots import ensure_pilot, last_pilot_fields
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
    from pilot import hosts  # It loads the whole client.

    changes = needs.fields()
    place.fields()  # This refuses bad options before anything is changed.
    with store.open(name) as session:
        was_closed = session.closed
        named = store.find_units(session, units) if units else None
    with store.open(name, reopen=was_closed) as session, stop_on_interrupt(store, session):
        managers, started = session.get_unit_managers(), None
        chosen = None if named is None else [unit for own in named.values() for unit in own]
        failed = chosen or [unit for manager in managers for unit in manager.get_units(state=library.FAILED)]
        last = last_pilot_fields(session)

        def sizes() -> Iterator[dict[str, Any]]:
            return (unit.description.chosen() | changes for unit in failed)

        # The new pilot starts before the retry, because with new options the units may fit no existing pilot.
        if own_pilot := place.are_given or hosts.sized(session, last, sizes(), grow=True) != last:
            started = ensure_pilot(session, managers, place, last, sizes())
        retried = library.retry_session(session, chosen, not own_pilot, **changes)
        started, selections = started or retried.pilot, [Selection(*each) for each in retried.units.items()]
        if retried.unchanged and changes:
            kind = "dependent unit" if named else "unfinished unit"
            say(f"{name}: the new options do not apply to {counted(retried.unchanged, kind)}")
        count = counted(sum(len(selection.units or ()) for selection in selections), "unit")
        if retried.replicas and not selections:
            announce_detached(store, session, f"{counted(retried.replicas, 'replica')} queued", as_json)
            return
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
        if is_finished(session, but_for_actors=was_closed):
            if was_closed:
                session.close()
            elif started is not None:
                started.cancel()
    sys.exit(status)
