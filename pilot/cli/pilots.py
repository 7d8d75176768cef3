"""Finds a Session's pilots, and starts those that `run`, `retry` and `add` need."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pilot as library
from pilot import FINAL

from .options import PilotOptions

if TYPE_CHECKING:
    from pilot import ComputePilot, Session, UnitManager

_WARNINGS_SHOWN = 10


def pilots_of(session: "Session") -> list["ComputePilot"]:
    """All of the Session's pilots, oldest first. UnitManagers are asked too: autoscaled pilots have no PilotManager."""
    managers = [*session.get_pilot_managers(), *session.get_unit_managers()]
    found = {pilot.uid: pilot for manager in managers for pilot in manager.get_pilots()}
    return sorted(found.values(), key=lambda pilot: pilot.state_history[0].timestamp)


def live_pilots(session: "Session") -> list["ComputePilot"]:
    return [pilot for pilot in pilots_of(session) if pilot.state not in FINAL]


def last_pilot_fields(session: "Session") -> dict[str, Any]:
    """The fields that were chosen for the Session's newest pilot, if it has had one."""
    return pilots[-1].description.chosen() if (pilots := pilots_of(session)) else {}


def pilot_warnings(session: "Session") -> list[str]:
    """The latest sentences about nodes that were set aside or lost, and about jobs that could not be cancelled."""
    found = list(dict.fromkeys(text for pilot in session.status()["pilots"] for text in pilot["warnings"]))
    earlier = len(found) - _WARNINGS_SHOWN
    return [*found[-_WARNINGS_SHOWN:], *([f"and {earlier:,} more: see `status --json`"] if earlier > 0 else [])]


def ensure_pilot(
    session: "Session",
    managers: list["UnitManager"],
    place: PilotOptions,
    default: dict[str, Any],
    units: Iterable[dict[str, Any]] = (),
) -> "ComputePilot | None":
    """Start a pilot for the managers that have none like the one that the options describe.

    Without options any live pilot will do, and a new one has the `default` fields. A batch job is sized for `units`,
    and one that had to grow is started beside the live ones.
    """
    from pilot import hosts  # It loads the whole client.

    wanted = hosts.sized(session, place.fields() if place.are_given else default, units, grow=not place.are_given)

    def is_served(manager: "UnitManager") -> bool:
        live = [pilot for pilot in manager.get_pilots() if pilot.state not in FINAL]
        if place.are_given or wanted != default:
            return not place.max_pilots and any(pilot.description.chosen() == wanted for pilot in live)
        return bool(live) or any(not rule["stopped"] for rule in manager.scheduler_details["autoscale"])

    unserved = [manager for manager in managers if not is_served(manager)]
    return start_pilot(session, unserved, wanted, place.max_pilots) if unserved else None


def start_pilot(
    session: "Session", managers: list["UnitManager"], fields: dict[str, Any], max_pilots: int | None
) -> "ComputePilot | None":
    """Start one pilot for the managers. With `max_pilots`, turn on autoscaling instead and return None."""
    if max_pilots is not None:
        for manager in managers:
            manager.autoscale(fields, max_pilots)
        return None
    pilot_manager = next(iter(session.get_pilot_managers()), None) or library.PilotManager(session)
    pilot: ComputePilot = pilot_manager.submit_pilots(fields)
    for manager in managers:
        manager.add_pilots(pilot)
    return pilot
