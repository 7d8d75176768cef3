"""`pilot serve`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

from pilot import FINAL, IncorrectState
from pilot.cli.options import Json, session_argument
from pilot.cli.output.formats import tally
from pilot.cli.output.terminal import print_json, print_table, say
from pilot.cli.store import Store

if TYPE_CHECKING:
    from pilot import Session

_TIMEOUT = 60.0


def serve(
    store: Store,
    names: Annotated[list[str] | None, session_argument("Default: all with work.")] = None,
    as_json: Json = False,
) -> None:
    """Set Sessions going again after their host was down, with their local pilots."""
    with store.overview() as overview:
        rows = [overview.session(store.require(name)) for name in names] if names else overview.sessions()[::-1]
    found = []
    for row in rows:
        if names or any(state not in FINAL for state in [*row["units"], *(each["state"] for each in row["pilots"])]):
            with store.open(row["uid"]) as session:
                session.restart_local_pilots()
                found.append(_await_service(session))
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("SESSION", "UNITS", "SERVICE"),
            [(each["uid"], tally(each["units"]), _service(store, each)) for each in found],
        )
    else:
        say("No Session has work left.")


def _await_service(session: "Session") -> dict[str, Any]:
    """Wait for the service that opening the Session started, if a pilot needs one. Return the Session's status."""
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
