"""Units as rows of a table."""

import json
from typing import Any

from pilot.client.api.handles import ComputeUnit
from pilot.model.states import State


def flat_record(unit: ComputeUnit, with_result: bool = False) -> dict[str, Any]:
    record, usage = unit._record, dict(unit.usage or {})
    last = record.attempts[-1] if record.attempts else None
    names = ("uid", "name", "state", "pilot_id", "exit_code", "reason", "submission_time", "start_time", "stop_time")
    row = {name: getattr(unit, name) for name in names} | {
        "state": str(record.state),
        "duration": last.stopped - last.started if last else None,
        "attempts": record.tries,
        "cores": record.needs.cores,
        "gpus": record.needs.gpus,
        "cached": record.cached,
        "cpu_time": usage.get("cpu_time"),
        "peak_memory": usage.get("peak_memory"),
    }
    if with_result:
        row["result"] = unit.result() if record.state is State.DONE and not unit._outcome.dropped else None
    metadata = json.loads(record.metadata) if record.metadata else {}
    for name, value in _flattened(metadata if isinstance(metadata, dict) else {"metadata": metadata}).items():
        row[f"metadata.{name}" if name in row else name] = value
    return row


def _flattened(mapping: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in mapping.items():
        flat.update(_flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat
