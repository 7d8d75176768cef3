"""Pauses a manager and changes its waiting units, and returns once the agents have handed back what that concerns."""

from collections.abc import Mapping
from typing import Any

from pilot.client.connection import waits
from pilot.client.connection.connection import Connection
from pilot.client.connection.mirror import record_of
from pilot.client.submit.updates import draft_updates
from pilot.model import messages
from pilot.model.records import Unit
from pilot.model.states import State

from . import unit_waits
from .handles import ComputeUnit

_RECALL_TIMEOUT = 10.0  # An agent that takes longer is out of reach, and will obey when it reads its orders.
_STARTED = (State.EXECUTING, State.PENDING_OUTPUT_STAGING, State.STAGING_OUTPUT)


def pause(connection: Connection, manager: str) -> None:
    def all_handed_back() -> bool:
        record = connection.mirror.managers[manager]
        bound = record.unfinished - record.waiting  # These two counts leave actors' replicas out.
        started = sum(record.counts.get(state, 0) for state in _STARTED)
        return not record.paused or bound <= started - sum(record_of(replica).state in _STARTED for replica in replicas)

    connection.request(messages.PauseUnits(manager, True))
    replicas = connection.units(connection.mirror.managers[manager].replicas).values()
    waits.wait_until(connection, all_handed_back, _RECALL_TIMEOUT)


def update(
    connection: Connection, manager: str, units: list[ComputeUnit], changes: Mapping[str, Any]
) -> list[ComputeUnit]:
    """Change those of the units that have not started, and return them."""
    waiting = [unit for unit in units if record_of(unit).is_changeable]
    drafts, fields = draft_updates(connection, [*map(record_of, waiting)], changes)
    if not waiting:
        return []
    unit_waits.wait_for_pilot_sizes(connection, manager, drafts.units)
    connection.peers.check_service(drafts.units)
    connection.request(messages.UpdateUnits(drafts.units, fields), drafts.blobs)
    recalled = [unit for unit in waiting if _is_recalled(record_of(unit))]
    waits.wait_until(connection, lambda: not any(_is_recalled(record_of(unit)) for unit in recalled), _RECALL_TIMEOUT)
    return [
        unit
        for unit, draft in zip(waiting, drafts.units, strict=True)
        if _is_recalled(record := record_of(unit)) or _values(record, fields) == _values(draft, fields)
    ]


def _is_recalled(unit: Unit) -> bool:
    return unit.assignment is not None and unit.assignment.change is not None and unit.is_waiting


def _values(unit: Unit, fields: tuple[str, ...]) -> list[object]:
    return [getattr(unit.needs if hasattr(unit.needs, name) else unit, name) for name in fields]
