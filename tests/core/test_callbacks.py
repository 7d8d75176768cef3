import sys
import threading
import time
from collections import defaultdict
from itertools import pairwise

import pytest

from pilot import (
    ACTIVE,
    CANCELED,
    DONE,
    EXECUTING,
    FAILED,
    WAIT_QUEUE_SIZE,
    BadParameter,
    DoesNotExist,
    PilotManager,
    Session,
    UnitManager,
)
from tests.support import eventually, manager_with


def test_callbacks_that_read_raise_sleep_cancel_submit_and_wait(url, manager, gate, caplog):
    seen, threads, more = defaultdict(list), set(), []

    def meddle(unit, state):
        threads.add(threading.current_thread())
        assert unit.uid in manager.list_units()
        assert manager.session.status()["units"]
        if (unit.name, state) == ("cancel", EXECUTING):
            unit.cancel()
        elif (unit.name, state) == ("submit", DONE):
            time.sleep(0.2)
            more.append(manager.submit_units({"command": "echo waited"}).result())
            more.append(manager.submit_units({"command": "sleep 0.2"}))
        elif unit.name == "raise":
            raise RuntimeError("on purpose")

    manager.register_callback(meddle)
    manager.register_callback(lambda unit, state: seen[unit.uid].append(state))
    manager.submit_units([gate.unit(name="cancel"), *({"command": ":", "name": name} for name in ("submit", "raise"))])
    assert manager.wait_units() == [CANCELED, DONE, DONE, DONE, DONE]
    assert (more[0], more[1].state) == ("waited\n", DONE)
    assert seen == {unit.uid: unit.state_history for unit in manager.get_units()}
    assert len(threads) == 1
    assert threading.current_thread() not in threads
    assert {str(record.exc_info[1]) for record in caplog.records if record.exc_info} == {"on purpose"}


def test_the_wait_queue_metric_fires_on_changes_only(session):
    manager, sizes = UnitManager(session), []
    manager.register_callback(lambda source, size: sizes.append((source, size)), WAIT_QUEUE_SIZE)
    manager.submit_units([{"executable": "true"}] * 20)
    assert manager.wait_queue_size == 20
    manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1}))
    manager.wait_units()
    assert (sizes[0], sizes[-1], manager.wait_queue_size) == ((manager, 20), (manager, 0), 0)
    assert all(earlier != later for earlier, later in pairwise(sizes))


def test_callback_data_handles_and_unregistering(session):
    pilots, of_pilots, calls = PilotManager(session), [], defaultdict(list)
    pilots.register_callback(lambda pilot, state, data: of_pilots.append((state, data)), "mine")
    (manager := UnitManager(session)).add_pilots(pilot := pilots.submit_pilots({"cores": 1}))
    assert pilots.wait_pilots(pilot, ACTIVE) == ACTIVE
    assert of_pilots == [(state, "mine") for state in ("PendingLaunch", "Launching", "PendingActive", "Active")]

    def dropped(unit, state):
        calls["dropped"].append(state)

    manager.register_callback(dropped)
    manager.register_callback(lambda unit, state, data: calls["given"].append(data), callback_data=0)
    manager.register_callback(lambda unit, state, data: calls["needed"].append(data))
    manager.register_callback(lambda unit, state, data="own": calls["optional"].append(data))
    manager.unregister_callback(dropped)
    (unit := manager.submit_units({"executable": "true"})).wait()
    assert {name: set(data) for name, data in calls.items()} == {"given": {0}, "needed": {None}, "optional": {"own"}}

    unit.register_callback(lambda unit, state: calls["unit"].append(state))
    pilot.register_callback(lambda pilot, state: calls["pilot"].append(state))
    pilots.close()
    assert (calls["unit"], calls["pilot"]) == ([DONE], [ACTIVE, CANCELED])

    with pytest.raises(DoesNotExist):
        manager.unregister_callback(dropped)
    for wrong, said in [
        (("text",), "callable"),
        ((lambda unit: 0,), "object, value"),
        ((print, "STATE"), "UNIT_STATE"),
    ]:
        with pytest.raises(BadParameter, match=said):
            manager.register_callback(*wrong)


def test_callbacks_can_retry_and_end_a_wait(session, gate):
    manager = manager_with(session)
    manager.register_callback(lambda unit, state: state == FAILED and manager.retry_units(unit, command="sleep 0.2"))
    assert manager.submit_units({"command": "exit 1"}).wait() == DONE
    manager.register_callback(lambda unit, state: state == EXECUTING and sys.exit(7))
    unit = manager.submit_units(gate.unit())
    with pytest.raises(SystemExit, match="7"):
        manager.wait_units()
    assert unit.state == EXECUTING


def test_a_client_that_fell_behind_the_trimmed_journal_skips_nothing(manager):
    behind, seen = UnitManager.reconnect(manager.uid), defaultdict(list)
    behind.register_callback(lambda unit, state: seen[unit.uid].append(state))
    connection = manager.session._connection
    with behind.session._connection.mirror._reading:  # as if its process were paused
        units = manager.submit_units([{"executable": "true"}] * 5)
        manager.wait_units()
        connection.store.journal.trim(connection.store.journal.fold() - 1)
    assert behind.wait_units() == [DONE] * 5
    assert seen == {unit.uid: unit.state_history for unit in units}


def test_the_end_of_with_follows_a_chain_of_callbacks():
    units = []

    def go_on(unit, state):
        if state == DONE and len(units) < 6:
            time.sleep(0.1)
            units.append(manager.submit_units({"executable": "true"}))
            units[-1].wait()  # so that nothing is unfinished as this callback returns

    with Session() as session:
        manager = manager_with(session)
        manager.register_callback(go_on)
        first = manager.submit_units({"executable": "true"})
        eventually(lambda: first.state == DONE)
    assert [unit.state for unit in units] == [DONE] * 6


def test_a_wait_is_not_held_up_by_another_managers_callbacks(session, manager):
    busy, stop = manager_with(session), threading.Event()

    def go_on(unit, state):
        if state == DONE and not stop.is_set():
            busy.submit_units({"executable": "true"}).wait()

    busy.register_callback(go_on)
    busy.submit_units({"executable": "true"}).wait()
    manager.submit_units({"executable": "true"})
    try:
        assert manager.wait_units() == [DONE]
    finally:
        stop.set()
