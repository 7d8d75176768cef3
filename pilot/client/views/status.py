"""A Session's present condition, as plain JSON values."""

import socket
from typing import Any

from pilot.client.connection.connection import Connection
from pilot.model.messages import Heartbeat
from pilot.model.records import Pilot
from pilot.model.states import FINAL
from pilot.store.session_store import SessionStore
from pilot.system.wakeups import is_listening

from .pilots import capacity, resource_label, time_left, warnings_of


def status_of(connection: Connection) -> dict[str, Any]:
    connection.refresh()
    mirror, service = connection.mirror, live_service(connection.store)
    return {
        "uid": mirror.session.uid,
        "closed": mirror.session.closed,
        "service": service and {"host": service.host, "pid": service.pid},
        "units": {str(state): count for state, count in mirror.unit_counts().items()},
        "pilots": [_pilot_status(pilot) for pilot in mirror.pilot_records()],
        "replicas": sum(len(manager.replicas) for manager in mirror.manager_records()),
    }


def live_service(store: SessionStore) -> Heartbeat | None:
    """The heartbeat of the Session's service. A killed service leaves its heartbeat, so a local one must listen too."""
    here, services = socket.gethostname(), store.records.heartbeats(role="SERVICE")
    return next((each for each in services if each.host != here or is_listening(each.uid)), None)


def attached_scripts(store: SessionStore) -> list[Heartbeat]:
    """A killed script leaves its heartbeat. One on this host stops listening, and a running service removes others."""
    return [
        each
        for each in store.records.heartbeats(role="SCRIPT")
        if is_listening(each.uid) or (each.host != socket.gethostname() and live_service(store) is not None)
    ]


def has_other_owners(connection: Connection) -> bool:
    return any(each.is_owner and each.uid != connection.uid for each in attached_scripts(connection.store))


def _pilot_status(pilot: Pilot) -> dict[str, Any]:
    return {
        "uid": pilot.uid,
        "name": pilot.spec.name,
        "state": str(pilot.state),
        "resource": resource_label(pilot),
        "reason": pilot.reason,
        **capacity(pilot)._asdict(),
        "time_left": time_left(pilot),
        "agents": [
            {"host": node.host, "pid": node.pid} for node in pilot.nodes if pilot.state not in FINAL and not node.gone
        ],
        "warnings": warnings_of(pilot),
    }
