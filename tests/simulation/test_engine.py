"""Rare turns of the engine, each set up by hand."""

import pytest

from pilot.model import messages as m
from pilot.model.records import Manager, Node, Outcome, Pilot, PilotSpec, Session, Unit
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


@pytest.mark.parametrize("refresh", [False, True])
def test_a_twin_that_ends_and_leaves_memory_after_the_client_looked_is_reused(store, refresh):
    service, node = engine(store, "service"), Node(0, "host", 1, 1 << 30, 0)
    pilot = [m.SubmitPilots([Pilot("pilot", None, PilotSpec())]), m.AddPilots("manager", ["pilot"])]
    store.inbox.send("client", 2, [*pilot, m.SubmitUnits([new_unit("twin", "manager", cache_key="key")])])
    service.step(0)
    store.inbox.send("agent", 1, [m.Hello("pilot", node, 1, 0, None)])
    service.events.append(Launched("pilot", "job", "/sandboxes"))
    (twin,) = service.step(0).entry.units
    ended = m.Ended("twin", twin.attempt, 0, 1, twin.assignment.places[0], m.Cause.SUCCEEDED, Outcome(result=b"7"))
    store.inbox.send("agent", 2, [ended])
    service.step(1)
    service.tidy()
    service.step(2)
    assert not service.rules.working_set.units
    late = new_unit("late", "manager", cache_key="key")
    store.inbox.send("client", 3, [m.SubmitUnits([late], refresh=["late"] if refresh else [])])
    (late,) = service.step(3).entry.units
    assert (late.cached, late.outcome and late.outcome.result) == ((False, None) if refresh else (True, b"7"))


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
