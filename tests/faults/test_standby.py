"""When a standby leaves its job. The test writes the heartbeats of a service on another host."""

import time

import msgspec

from pilot.client.connection.addresses import resolve_address
from pilot.launchers.base import AgentTicket
from pilot.model.messages import Entry, Heartbeat, Role
from pilot.model.records import Pilot, PilotSpec, Session
from pilot.service.standby import Standby
from pilot.store import connect
from pilot.store.session_store import SessionStore
from pilot.system.linux import steady_time


def test_a_heartbeat_from_before_an_outage_does_not_let_the_standby_leave(tmp_path, name):
    address, spec = resolve_address(), PilotSpec()
    store = SessionStore(connect(address), name)
    store.records.create(Session(name, time.time(), "login", str(tmp_path)))
    store.records.put([Entry(1, "service", pilots=[Pilot("pilot", None, spec, entry=1)])])
    (ticket := tmp_path / "pilots/pilot/ticket").parent.mkdir(parents=True)
    ticket.write_bytes(msgspec.msgpack.encode(AgentTicket(address, name, "pilot", spec, str(tmp_path))))
    standby = Standby(ticket)

    def look_after_heartbeat(counter):
        store.records.heartbeat(Heartbeat("service", Role.SERVICE, counter, "login", 1))
        standby._service_is_missing(store)

    look_after_heartbeat(1)
    agent_ended = steady_time()
    look_after_heartbeat(2)  # The service may have written it, and died, before the agent ended.
    assert standby._heard_at < agent_ended
    look_after_heartbeat(3)
    assert standby._may_leave(agent_ended)
    store.backend.close()
