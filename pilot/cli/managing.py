"""The commands that steer a Session: wait, cancel, rm and serve."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.states import FINAL

from .options import Json, Quiet, SessionName, UnitNames, option, session_argument
from .store import Store, pilots_of
from .terminal import counted, print_json, print_table, say, tally

if TYPE_CHECKING:
    from pilot import Session

_TIMEOUT = 60.0


def wait(
    name: SessionName,
    store: Store,
    units: UnitNames = None,
    timeout: Annotated[str | None, option(None, "TIME", "Give up after this long, with status 124.")] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Wait until a Session's units have ended. Ctrl-C stops only the waiting."""
    from pilot.client.describe.quantities import timeout_seconds

    from .watching import Batch, Watch, explaining_stalls

    seconds = timeout_seconds(timeout)
    with store.open(name) as session, explaining_stalls(store, session):
        chosen = store.find_units(session, units) if units else dict.fromkeys(session.list_unit_managers())
        watch = Watch(
            store, session, [Batch(session.get_unit_managers(uid), own) for uid, own in chosen.items()], quiet
        )
        watch.wait(seconds)
        status = watch.conclude(as_json, timed=False)
    sys.exit(status)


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
            unfinished = [unit for units in found.values() for unit in units if unit.state not in FINAL]
            for manager, units in found.items():
                session.get_unit_managers(manager).cancel_units(units)
            for pilot in live:
                pilot.cancel()
            deadline, count = time.monotonic() + _TIMEOUT, len(unfinished)
            for handle in list[Any]([*unfinished, *live]):
                handle.wait(timeout=max(0.0, deadline - time.monotonic()))
        else:
            count = _unfinished(session)
            session.close()
    ended = [counted(number, noun) for number, noun in ((count, "unit"), (len(live), "pilot")) if number]
    say(f"{name}: cancelled {' and '.join(ended)}" if ended else f"{name}: nothing was left to cancel")


def rm(
    names: Annotated[list[str], session_argument("Their names.")],
    store: Store,
    force: Annotated[bool, Option("--force", "-f", help="Cancel unfinished units first.")] = False,
) -> None:
    """Delete Sessions, with their records and stored output."""
    names = [store.require(name) for name in dict.fromkeys(names)]
    with store.overview() as overview:
        for name in () if force else names:
            if count := sum(count for state, count in overview.session(name)["units"].items() if state not in FINAL):
                raise BadParameter(f"{name} has {counted(count, 'unfinished unit')}. Add --force to cancel them.")
    for name in names:
        with store.open(name) as session:
            session.close(cleanup=True)
        say(f"{name}: deleted")


def serve(
    store: Store,
    names: Annotated[list[str] | None, session_argument("Default: all with work.")] = None,
    as_json: Json = False,
) -> None:
    """Set Sessions going again after their host was down."""
    with store.overview() as overview:
        rows = [overview.session(store.require(name)) for name in names] if names else overview.sessions()[::-1]
    found = []
    for row in rows:
        if names or any(state not in FINAL for state in [*row["units"], *(each["state"] for each in row["pilots"])]):
            with store.open(row["uid"]) as session:
                found.append(_served(session))
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("SESSION", "UNITS", "SERVICE"),
            [(each["uid"], tally(each["units"]), _service(store, each)) for each in found],
        )
    else:
        say("No Session has work left.")


def _served(session: "Session") -> dict[str, Any]:
    """Its status, once a service looks after its pilots. Opening it has started one."""
    deadline = time.monotonic() + _TIMEOUT
    while (status := session.status())["service"] is None and _has_pilot(status):
        if time.monotonic() > deadline:
            raise IncorrectState(f"The service of {session.uid} did not start. Run `pilot doctor`.")
        time.sleep(0.1)
    return status


def _has_pilot(status: dict[str, Any]) -> bool:
    return any(pilot["state"] not in FINAL for pilot in status["pilots"])


def _service(store: Store, status: dict[str, Any]) -> str:
    if _has_pilot(status):
        return "process {pid} on {host}".format(**status["service"])
    if all(state in FINAL for state in status["units"]):
        return "none is needed"
    return f"it has no pilot: {store.hint('add', status['uid'])}"


def _unfinished(session: "Session") -> int:
    return sum(count for state, count in session.status()["units"].items() if state not in FINAL)
