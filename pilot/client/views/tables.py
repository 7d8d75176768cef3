"""Units as rows of a table."""

import json
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TypedDict

from pilot.model import history
from pilot.model.records import Pilot, Unit
from pilot.model.states import State


class UnitCosts(TypedDict):
    """What a unit asked for and used. `attempts` counts its tries, `cpu_time` is seconds and `peak_memory` bytes."""

    attempts: int
    cores: float
    gpus: float
    cached: bool
    cpu_time: float | None
    peak_memory: int | None


def flat_record(unit: Unit, reason: str | None, result: Callable[[], object] | None = None) -> dict[str, Any]:
    """A row of `UnitManager.records`. With `result`, which loads the unit's result, the row has that column too."""
    last, outcome = unit.attempts[-1] if unit.attempts else None, unit.outcome
    row: dict[str, Any] = {
        "uid": unit.uid,
        "name": unit.name,
        "state": str(unit.state),
        "pilot_id": unit.pilot,
        "exit_code": outcome and outcome.exit_code,
        "reason": reason,
        **unit_times(unit),
        "duration": last.stopped - last.started if last else None,
        **unit_costs(unit),
    }
    if result is not None:
        row["result"] = result() if unit.state is State.DONE and not (outcome and outcome.dropped) else None
    metadata = json.loads(unit.metadata) if unit.metadata else {}
    for name, value in _flattened(metadata if isinstance(metadata, dict) else {"metadata": metadata}).items():
        row[f"metadata.{name}" if name in row else name] = value
    if unit.arguments is not None:  # A metadata key of this name keeps its column.
        row["call.arguments" if "arguments" in row else "arguments"] = unit.arguments
    return row


def add_bad_nodes(rows: list[dict[str, Any]], units: list[Unit], pilots: Iterable[Pilot]) -> None:
    """If a host has been set aside, add the column `bad_nodes`: those on which each unit has failed."""
    nodes = {pilot.uid: pilot.nodes for pilot in pilots}
    if bad := {node.host for each in nodes.values() for node in each if node.set_aside is not None}:
        for row, unit in zip(rows, units, strict=True):
            failed = (attempt for attempt in unit.attempts if attempt.reason is not None)
            hosts = {nodes[attempt.pilot][place.node].host for attempt in failed for place in attempt.places}
            row["pilot.bad_nodes" if "bad_nodes" in row else "bad_nodes"] = " ".join(sorted(hosts & bad)) or None


def unit_times(unit: Unit) -> dict[str, datetime | None]:
    """The unit's `submission_time`, `start_time` and `stop_time`."""
    times = {
        "submission_time": history.first_time(unit.history),
        "start_time": unit.start_time,
        "stop_time": unit.stop_time,
    }
    return {name: None if time is None else datetime.fromtimestamp(time, UTC) for name, time in times.items()}


def unit_costs(unit: Unit) -> UnitCosts:
    outcome = unit.outcome
    return {
        "attempts": unit.tries,
        "cores": unit.needs.cores,
        "gpus": unit.needs.gpus,
        "cached": unit.cached,
        "cpu_time": outcome.cpu_time if outcome else None,
        "peak_memory": outcome.peak_memory if outcome else None,
    }


def _flattened(mapping: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in mapping.items():
        flat.update(_flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat
