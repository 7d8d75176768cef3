"""What `pilot retry` and the dashboard's Retry do: run units again, and see that a pilot will take them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Unpack

from pilot.client.connection.mirror import record_of
from pilot.client.describe import lazy
from pilot.client.describe.hints import UnitFields
from pilot.client.submit.retries import canceled_dependents
from pilot.client.views.pilots import is_served, next_description
from pilot.model.states import FINAL, UNIT_STATES, State

from .handles import ComputePilot, ComputeUnit
from .session import PilotManager, Session, UnitManager, state_of


class Retried(NamedTuple):
    """The `units` that are now to run, by manager, and the `pilot` that was started for them, if any.

    `unchanged` counts those of them that kept their descriptions: unfinished units, and dependents. Actors'
    replicas run until they are stopped, so they are not among the `units`. `replicas` counts those that were retried.
    """

    units: dict[UnitManager, list[ComputeUnit]]
    pilot: ComputePilot | None
    unchanged: int
    replicas: int = 0


def retry_session(
    session: Session,
    units: Iterable[ComputeUnit] | None = None,
    start_pilot: bool = True,
    **changes: Unpack[UnitFields],
) -> Retried:
    """Retry `units` of an open Session with these `changes`, and those that were cancelled for depending on them.

    By default it takes what `retry_units` does, and the unfinished units. Unless `start_pilot` is false, managers that
    have work and no pilot get one like the Session's last.
    """
    connection, managers = state_of(session).connection, session.get_unit_managers()
    if units is None:
        unfinished = [state for state in UNIT_STATES if state not in FINAL]
        kept = [unit for manager in managers for unit in manager.get_units(state=unfinished)]
        changed = [unit for manager in managers for unit in manager.retry_units(**changes)]
    else:
        # The handles may be those of an earlier connection, which no longer follows them.
        changed = list(connection.units({unit.uid for unit in units}).values())
        canceled = [unit for manager in managers for unit in manager.get_units(state=State.CANCELED)]
        along = canceled_dependents(connection, [*map(record_of, canceled)], {unit.uid for unit in changed})
        kept = [unit for unit in canceled if unit.uid in along]
        for manager, own in _by_manager(managers, changed).items():
            manager.retry_units(own, **changes)
        for manager, own in _by_manager(managers, kept).items():
            manager.retry_units(own)
    kept, others = ([unit for unit in each if not record_of(unit).needs.is_replica] for each in (kept, changed))
    started = _serve(session, len(others) < len(changed)) if start_pilot else None
    return Retried(_by_manager(managers, kept + others), started, len(kept), len(changed) - len(others))


def _by_manager(managers: list[UnitManager], units: list[ComputeUnit]) -> dict[UnitManager, list[ComputeUnit]]:
    """The manager of the oldest unit comes first, so that parents are reopened before their children."""
    known, grouped = {manager.uid: manager for manager in managers}, defaultdict(list)
    for unit in sorted(units, key=lambda unit: record_of(unit).order):
        grouped[known[record_of(unit).manager]].append(unit)
    return dict(grouped)


def _serve(session: Session, for_actors: bool) -> ComputePilot | None:
    """Start a pilot for every manager that needs one. One without a retry may be computing a dropped result again."""
    connection = state_of(session).connection
    connection.refresh()
    pilots = list(connection.mirror.pilot_records())
    busy = [each for each in connection.mirror.manager_records() if each.unfinished or (for_actors and each.replicas)]
    if not (unserved := [manager.uid for manager in busy if not is_served(manager, pilots)]):
        return None
    last = lazy.ComputePilotDescription.restored(next_description(pilots))
    pilot_manager = next(iter(session.get_pilot_managers()), None) or PilotManager(session)
    pilot = pilot_manager.submit_pilots(last)
    for manager in session.get_unit_managers(unserved):
        manager.add_pilots(pilot)
    return pilot
