"""A Session's present condition, as plain JSON values."""

import socket
from typing import Any

from pilot.client.api.handles import ComputePilot
from pilot.client.connection.connection import Connection
from pilot.model.states import FINAL
from pilot.system.wakeups import is_listening


def status_of(connection: Connection) -> dict[str, Any]:
    connection.refresh()
    mirror = connection.mirror
    return {
        "uid": mirror.session.uid,
        "closed": mirror.session.closed,
        "service": _service(connection),
        "units": {str(state): count for state, count in mirror.unit_counts().items()},
        "pilots": [_pilot(pilot) for pilot in list(mirror.pilots.values())],
    }


def _service(connection: Connection) -> dict[str, Any] | None:
    here = socket.gethostname()
    for heartbeat in connection.store.records.heartbeats(role="SERVICE"):
        if heartbeat.host != here or is_listening(heartbeat.uid):  # one that was killed leaves its beat behind
            return {"host": heartbeat.host, "pid": heartbeat.pid}
    return None


def _pilot(pilot: ComputePilot) -> dict[str, Any]:
    detail = pilot.resource_detail
    return {
        "uid": pilot.uid,
        "name": pilot.name,
        "state": str(pilot.state),
        "resource": pilot.resource,
        "reason": pilot.reason,
        **{name: detail[name] for name in ("cores", "memory", "gpus", "time_left")},
        "agents": [{"host": node["host"], "pid": node["pid"]} for node in detail["nodes"] if pilot.state not in FINAL],
    }
