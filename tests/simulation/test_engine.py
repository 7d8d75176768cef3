"""Rare turns of the engine, each set up by hand."""

import pytest

from pilot.model import messages as m
from pilot.model.records import Manager, Node, Pilot, PilotSpec, Session, Unit
from pilot.schedulers.backfilling import Backfilling
from pilot.service.rules.events import Launched
from pilot.service.runtime.engine import Engine
from pilot.store.journal import Superseded
from pilot.store.session_store import SessionStore

from .machine import new_unit
from .memory import MemoryBackend


@pytest.fixture
def store():
    store = SessionStore(MemoryBackend(), "session")
    store.records.create(Session("session", 0, "host", "/home"))
    store.inbox.send("client", 1, [m.PutManager(Manager("manager", "backfilling"))])
    return store


def engine(store, uid):
    return Engine(store, uid, lambda manager: Backfilling())


def test_a_batch_that_breaks_the_rules_is_refused_whole_and_others_are_served(store):
    broken = Unit("broken", "manager", b"\xc1", b"")
    store.inbox.send("client", 2, [m.SubmitUnits([new_unit("beside", "manager"), broken])])
    store.inbox.send("client", 3, [m.SubmitUnits([new_unit("fine", "manager")])])
    service = engine(store, "service")
    entry = (service.step(0) or service.step(0)).entry
    assert [unit.uid for unit in entry.units] == ["fine"]
    assert [refusal.batch for refusal in entry.writers[0].refusals] == [2]


def test_an_overtaken_service_stops_though_it_has_nothing_to_write(store):
    old, new = engine(store, "old"), engine(store, "new")
    old.step(0)
    store.inbox.send("client", 2, [m.Reopen()])
    new.step(0)
    new.tidy()
    with pytest.raises(Superseded):
        old.step(1, tick=True)


def test_a_service_that_is_overtaken_in_mid_step_trims_no_orders_for_a_new_agent(store, monkeypatch):
    old, new, read_heartbeats = engine(store, "old"), engine(store, "new"), store.records.heartbeats
    old.step(0)

    def overtake():
        store.inbox.send("client", 2, [m.SubmitPilots([Pilot("pilot", None, PilotSpec())])])
        new.step(0)
        store.inbox.send("agent", 1, [m.Hello("pilot", Node(0, "host", 1, 1, 0), 1, 0, None)])
        new.events.append(Launched("pilot", "job", "/sandboxes"))
        new.step(0)
        store.inbox.send("client", 3, [m.Reopen()])
        store.records.heartbeat(m.Heartbeat("client", m.Role.SCRIPT, 1, "host", 1, new.step(0).entry.number))
        new.tidy()
        return read_heartbeats()

    monkeypatch.setattr(store.records, "heartbeats", overtake)
    assert old.step(1, tick=True) is None
    old.tidy(thorough=True)
    assert store.journal.orders("agent", 0)[1] == [m.Grant(("host",))]
