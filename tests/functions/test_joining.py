"""A unit with `cache` waits for a unit of another Session that is doing the same work."""

import os
import signal
from pathlib import Path

import pytest

from pilot import Session
from tests.support import eventually, manager_with, start_script

CELL = """
    import os, sys, time, pilot

    @pilot.task(cache=True)
    def slow(salt, x):
        with open("runs", "a") as runs:
            print(x, file=runs)
        while not os.path.exists("go"):
            time.sleep(0.01)
        return [x] * 5000

    @pilot.task(cache=True)
    def total(*parts):
        return sum(map(sum, parts))

    with pilot.Session(name=sys.argv[1]) as session:
        pilot.UnitManager(session).add_pilots(pilot.PilotManager(session).submit_pilots({"cores": 1}))
        unit = total.distribute(*slow.map([sys.argv[2]] * 2, [1, 2]))
        print(unit.uid, flush=True)
        print(unit.result(), unit.cached)
"""


def units_of(session):
    return session.get_unit_managers()[0].get_units()


def has_joined(unit):
    return "as it does the same work" in (unit.reason or "")


@pytest.mark.parametrize("second_is_killed", [False, True])
def test_a_new_script_joins_the_units_of_a_killed_one(url, name, tmp_path, second_is_killed):
    with start_script(tmp_path, CELL, f"{name}-1", name) as first:
        try:
            first.stdout.readline()
            watching = Session(uid=f"{name}-1")
            eventually(lambda: len(units_of(watching)) == 3 and (tmp_path / "runs").exists())
            watching.detach()
        finally:
            first.kill()
    with start_script(tmp_path, CELL, f"{name}-2", name) as second:
        try:
            second.stdout.readline()
            session = Session(uid=f"{name}-2")
            eventually(lambda: len(units := units_of(session)) == 3 and sum(map(has_joined, units)) == 2)
            session.detach()
            if second_is_killed:
                second.kill()
            (tmp_path / "go").touch()
            assert second.communicate(timeout=60)[0] == ("" if second_is_killed else "15000 True\n")
        finally:
            second.kill()
    assert units_of(Session(uid=f"{name}-2"))[-1].result(timeout=60) == 15000
    assert (tmp_path / "runs").read_text() == "1\n2\n"


def work(folder):
    """It waits for `go` on its first run only, and then fails."""
    script = "if mkdir first; then until [ -e go ]; do sleep 0.02; done; exit 1; else echo own; fi"
    return {"command": script, "cwd": str(folder), "cache": True}


def kill_processes_of(session):
    (pilot,) = session.get_unit_managers()[0].get_pilots()
    pids = session.status()["service"]["pid"], pilot.resource_detail["nodes"][0]["pid"]
    session.detach()
    supervisors = [int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) for pid in pids]
    for pid in (*supervisors, *pids):
        os.kill(pid, signal.SIGKILL)


ENDINGS = {
    "fails": lambda session, twin, folder: (folder / "go").touch(),
    "is cancelled": lambda session, twin, folder: session.get_unit_managers()[0].cancel_units(twin),
    "is deleted": lambda session, twin, folder: session.close(cleanup=True),
    "loses its pilot": lambda session, twin, folder: session.get_unit_managers()[0].get_pilots()[0].cancel(),
    "loses all processes": lambda session, twin, folder: kill_processes_of(session),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_joined_unit_runs_itself_if_its_twin(url, manager, tmp_path, ending):
    twin = manager_with(other := Session()).submit_units(work(tmp_path))
    eventually((tmp_path / "first").exists)
    unit = manager.submit_units(work(tmp_path))
    assert has_joined(unit) and unit.wait(timeout=0.2) == "Unscheduled"
    ENDINGS[ending](other, twin, tmp_path)
    assert (unit.result(timeout=60), unit.cached) == ("own\n", False)


def test_a_joined_unit_needs_no_pilot_and_can_be_cancelled_alone(session, tmp_path):
    fields = {"command": "touch began; until [ -e go ]; do sleep 0.02; done; pwd", "cwd": str(tmp_path), "cache": True}
    twin = manager_with(Session()).submit_units(fields)
    eventually((tmp_path / "began").exists)
    manager = session._unit_manager(session)
    cancelled = manager.submit_units(fields)
    manager.cancel_units(cancelled)
    unit = manager.submit_units(fields)
    (tmp_path / "go").touch()
    assert (cancelled.wait(), unit.result(), twin.result()) == ("Canceled", f"{tmp_path}\n", f"{tmp_path}\n")
