"""A scheduler plug-in that hangs, dies or is slow costs only its own manager."""

import ctypes
import os
import time

import pytest

from pilot import DONE, EXECUTING, BadParameter, PilotManager, Scheduler, Stalled, UnitManager
from pilot.schedulers.backfilling import Backfilling
from tests.faults.tools import Gate, service_of
from tests.support import eventually, is_running, manager_with

TRUE = {"executable": "true"}


def hanging(place, how, marker):
    """A scheduler class that misbehaves in `place` while `marker` exists. It writes its process id there."""
    script = os.getpid()

    def hang(here, units=(), pilots=()):
        if here != place or os.getpid() == script or not marker.exists():
            return
        marker.write_text(str(os.getpid()))
        os.nice(19)  # One that spins must leave the cores to the other tests.
        while True:
            try:
                if how == "sleep":
                    time.sleep(3600)
                elif how == "C":
                    ctypes.PyDLL(None).sleep(3600)  # This keeps the GIL.
                elif how == "exit":
                    os._exit(7)
                elif how == "ask":
                    [pilots[0].has_room(unit) for unit in units]
            except BaseException:
                pass

    class OnLoading:
        def __reduce__(self):
            return hang, ("loading",)

    class Hangs(Scheduler):
        trap = OnLoading()

        def __init__(self):
            hang("constructor")

        def pilot_added(self, pilot):
            hang("pilot_added")

        def schedule(self, units, pilots):
            hang("schedule", units, pilots)
            return [(unit, pilots[0]) for unit in units]

    return Hangs


def test_hanging_schedulers_stall_only_their_managers_and_recover(session, manager, tmp_path):
    cases = [("schedule", how) for how in ("spin", "C", "ask")]
    cases += [(place, "sleep") for place in ("loading", "constructor", "pilot_added")]
    service, stuck = service_of(session), {}
    for place, how in cases:
        (marker := tmp_path / f"{place}-{how}").touch()
        (own := UnitManager(session, hanging(place, how, marker))).add_pilots(manager.get_pilots())
        stuck[marker] = own.submit_units(TRUE)
        first = int(eventually(marker.read_text))
        assert manager.submit_units(TRUE).wait() == DONE
        assert is_running(first), "the healthy manager waited until the scheduler was given up"
    for marker, unit in stuck.items():
        with pytest.raises(Stalled, match=r"the scheduler Hangs failed: TimeoutError: it .* 10 s"):
            unit.wait()
        assert "the scheduler Hangs failed" in unit.reason
        marker.unlink()
    assert [unit.wait(timeout=60) for unit in stuck.values()] == [DONE] * len(cases)
    assert service_of(session) == service


def test_a_scheduler_that_exits_is_named_and_one_that_hangs_ends_with_the_service(session, tmp_path):
    (marker := tmp_path / "marker").touch()
    with pytest.raises(Stalled, match="the scheduler Hangs failed: its process exited with code 7"):
        manager_with(session, scheduler=hanging("schedule", "exit", marker)).submit_units(TRUE).wait()
    (marker := tmp_path / "other").touch()
    manager_with(session, scheduler=hanging("schedule", "C", marker)).submit_units(TRUE)
    worker = int(eventually(marker.read_text))
    service_of(session).kill()
    eventually(lambda: not is_running(worker))


def test_a_slow_scheduler_may_propose_what_has_been_cancelled_meanwhile(session, tmp_path):
    class Slow(Scheduler):
        def schedule(self, units, pilots):
            listed = list(units)
            (tmp_path / "listed").touch()
            while not (tmp_path / "go").exists():
                time.sleep(0.01)
            return [(unit, pilots[0]) for unit in listed]

    manager = manager_with(session, scheduler=Slow)
    problems = []
    cancelled, *kept = manager.submit_units([TRUE] * 40)
    eventually((tmp_path / "listed").exists)
    cancelled.cancel()
    kept.append(manager.submit_units(TRUE))
    (tmp_path / "go").touch()
    eventually(lambda: problems.append(manager.scheduler_details["problem"]) or manager.counts().get(DONE) == 40)
    assert set(problems) == {None} and cancelled.attempts == []


def test_backfilling_decides_alike_in_a_process_of_its_own(session, tmp_path):
    class Own(Backfilling):
        max_pilots = 1

    manager, gate = manager_with(session, scheduler=Own), Gate(tmp_path)
    with pytest.raises(BadParameter, match="serves 1 pilot"):
        manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1}))
    running = manager.submit_units(gate.unit(estimate="1h"))
    running.wait(EXECUTING)
    wide, *behind, brief = manager.submit_units([TRUE | {"cores": 2}, *[TRUE] * 100, TRUE | {"estimate": 1}])
    assert brief.wait() == DONE
    eventually(lambda: manager.scheduler_details["holds"] == {wide.uid: running.pilot_id})
    gate.open()
    assert manager.wait_units() == [DONE] * 103
    assert wide.start_time <= min(unit.start_time for unit in behind)
