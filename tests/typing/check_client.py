"""Sessions, managers and handles, as a user's type checker sees them. A `type: ignore` marks a required error."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, assert_type

import pilot
from pilot import (
    ComputePilot,
    ComputePilotDescription,
    ComputeUnit,
    ComputeUnitDescription,
    PilotManager,
    Scheduler,
    Session,
    State,
    UnitFields,
    UnitManager,
)


def sessions(manager: UnitManager, scheduler: type[Scheduler]) -> None:
    with Session("sqlite:///pilot.db", name="run", resume=True) as session:
        assert_type(session, Session)
        assert_type(session.get_unit_managers(), list[UnitManager])
        assert_type(session.get_unit_managers("umgr.1"), UnitManager)
        assert_type(session.get_unit_managers(manager), UnitManager)
        assert_type(session.get_unit_managers(session.list_unit_managers()), list[UnitManager])
        assert_type(session.get_pilot_managers(), list[PilotManager])
        assert_type(session.get_pilot_managers("pmgr.1"), PilotManager)
    assert_type(Session(uid=session), Session)
    assert_type(PilotManager(session).session, Session)
    assert_type(UnitManager(session, pilot.SCHED_ROUND_ROBIN).session, Session)
    assert_type(UnitManager(session, scheduler).uid, str)
    assert_type(UnitManager.reconnect("umgr.1"), UnitManager)
    UnitManager("session.1")  # type: ignore[arg-type]
    Session(uid=1)  # type: ignore[arg-type]


def pilots(manager: PilotManager, units: UnitManager) -> None:
    one = manager.submit_pilots({"cores": 4, "memory": "4G", "runtime": "1h"})
    several = manager.submit_pilots([ComputePilotDescription(cores=2), {"resource": "localhost"}])
    assert_type(one, ComputePilot)
    assert_type(several, list[ComputePilot])
    assert_type(manager.submit_pilots({}), ComputePilot)
    assert_type(manager.submit_pilots(ComputePilotDescription()), ComputePilot)
    assert_type(manager.get_pilots(), list[ComputePilot])
    assert_type(manager.get_pilots(one.uid), ComputePilot)
    assert_type(units.get_pilots([one, "pilot.2"]), list[ComputePilot])
    assert_type(manager.wait_pilots(state=pilot.ACTIVE, timeout="5m"), list[State])
    assert_type(manager.wait_pilots(one, [pilot.ACTIVE, "Failed"], 30), State)
    assert_type(manager.wait_pilots(several), list[State])
    assert_type(one.wait(pilot.ACTIVE, timedelta(minutes=1)), State)
    assert_type(one.description, ComputePilotDescription)
    one.stage_in(["a.txt", Path("b.txt"), {"source": "c", "target": "staging:///c"}])
    units.add_pilots(one)
    units.add_pilot(several)
    units.remove_pilots([one.uid], drain=False)
    units.autoscale({"cores": 8}, max_pilots=4)
    units.autoscale(None)
    manager.cancel_pilots()
    manager.submit_pilots({"corse": 4})  # type: ignore[dict-item]
    units.add_pilots(4)  # type: ignore[arg-type]


def units(manager: UnitManager, parsed: dict[str, Any], fields: UnitFields) -> None:
    one = manager.submit_units({"executable": "echo", "arguments": [1], "memory": "4G", "timeout": "5m"})
    several = manager.submit_units([{"executable": "true"}] * 10)
    assert_type(one, ComputeUnit[Any])
    assert_type(several, list[ComputeUnit[Any]])
    assert_type(manager.submit_units(ComputeUnitDescription(command="true")), ComputeUnit[Any])
    assert_type(manager.submit_units(fields), ComputeUnit[Any])
    assert_type(manager.submit_units([parsed, fields]), list[ComputeUnit[Any]])
    assert_type(manager.submit_units(parsed), ComputeUnit[Any])
    assert_type(manager.submit_units({"function": abs, "args": (n,)} for n in range(3)), list[ComputeUnit[Any]])
    assert_type(manager.submit_units([{"command": "ls", "depends_on": one} for _ in "ab"]), list[ComputeUnit[Any]])
    assert_type(manager.get_units(), list[ComputeUnit[Any]])
    assert_type(manager.get_units(state=pilot.FAILED), list[ComputeUnit[Any]])
    assert_type(manager.get_units(one.uid), ComputeUnit[Any])
    assert_type(manager.get_units(one, state=pilot.DONE), ComputeUnit[Any] | None)
    assert_type(manager.wait_units(timeout="5m", progress=True), list[State])
    assert_type(manager.wait_units(one), State)
    assert_type(manager.wait_units([one.uid], pilot.EXECUTING), list[State])
    assert_type(manager.retry_units(memory="8G"), list[ComputeUnit[Any]])
    assert_type(manager.retry_units(one, cores=2), ComputeUnit[Any])
    assert_type(manager.as_completed(), Iterator[ComputeUnit[Any]])
    assert_type(manager.counts(), dict[State, int])
    manager.cancel_units(several)
    manager.submit_units({"exectuable": "true"})  # type: ignore[dict-item]
    manager.retry_units(one, memroy="8G")  # type: ignore[call-overload]
    manager.wait_units(timeout=[1])  # type: ignore[call-overload]


async def results(manager: UnitManager, unit: ComputeUnit[int], bare: ComputeUnit) -> None:
    assert_type(unit.result(timeout="5m"), int)
    assert_type(await unit, int)
    assert_type(bare.result(), Any)
    assert_type(manager.as_completed([unit]), Iterator[ComputeUnit[int]])
    assert_type(unit.state_history[0].timestamp, datetime)
    assert_type(unit.attempts[0].locations[0].cores, list[int])
    _wider: ComputeUnit[object] = unit
    _other: ComputeUnit[str] = unit  # type: ignore[assignment]


def callbacks(manager: UnitManager, pilots: PilotManager, unit: ComputeUnit[int]) -> None:
    def with_data(unit: ComputeUnit[int], state: State, seen: list[State]) -> None: ...
    def on_pilot(pilot: ComputePilot, state: str) -> None: ...
    def on_size(manager: UnitManager, size: int) -> None: ...

    unit.register_callback(lambda unit, state: print(unit.uid, state))
    unit.register_callback(lambda unit, state, data: print(unit.uid, state, data), "data")
    unit.register_callback(with_data, [])
    manager.register_callback(lambda unit, state: print(unit.uid, state))
    manager.register_callback(on_size, pilot.WAIT_QUEUE_SIZE)
    manager.unregister_callback(on_size)
    pilots.register_callback(on_pilot)
    unit.register_callback(on_pilot)  # type: ignore[arg-type]
