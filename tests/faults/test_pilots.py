"""Pilots that cannot start, run out of time, idle, or have a wrong clock."""

import itertools
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

from pilot import ACTIVE, DONE, EXECUTING, FAILED, BadParameter, PilotManager, Session, Stalled, UnitManager
from tests.faults.tools import LEASE, Gate, finals, require_namespaces
from tests.support import eventually, manager_with, processes_of


def stall_of(session, description):
    manager = manager_with(session, {"cores": 1, **description})
    unit = manager.submit_units({"executable": "true"})
    with pytest.raises(Stalled) as stall:
        manager.wait_units()
    assert (manager.get_pilots()[0].state, finals(unit)) == (FAILED, [])
    return str(stall.value)


def test_a_pilot_that_cannot_start_ends_the_wait_with_its_last_log_lines(url, session):
    assert "/no/such/python: No such file" in stall_of(session, {"python": "/no/such/python"})
    said = stall_of(session, {"pre_bootstrap": ["echo no module gcc >&2; false"]})
    assert "\n  no module gcc\n  pre_bootstrap failed" in said
    assert "is not writable" in stall_of(session, {"sandbox": "/proc/nowhere"})


def test_a_pilot_that_cannot_reach_the_store_says_so(url, session, tmp_path, monkeypatch):
    require_namespaces()
    monkeypatch.setenv("PILOT_LEASE", "0.5")  # for the agent alone: how long it keeps trying
    python = tmp_path / "python"
    python.write_text(
        f"""#!/bin/sh\nexec unshare --net --uts sh -c 'hostname elsewhere; exec "$@"' - {sys.executable} "$@"\n"""
    )
    python.chmod(0o755)
    said = stall_of(session, {"python": python})
    assert "The pilot cannot start" in said
    assert ("one host only" if url.startswith("sqlite") else "can be reached from here") in said


def test_wall_time(url, session, tmp_path):
    """Four managers at once, each on pilots of 6 s, of which 5 are for units."""
    brief = {"cores": 1, "runtime": "6s"}
    estimated, expiring, checkpointing, endless = managers = [UnitManager(session) for _ in range(4)]
    for manager in managers:
        manager.autoscale(brief, max_pilots=1)
    with pytest.raises(BadParameter, match="estimate asks for 6 s"):
        estimated.submit_units({"command": "true", "estimate": 6})
    fitted = estimated.submit_units([{"command": "sleep 2.6", "estimate": 2.6}] * 2)
    _, cut = expiring.submit_units([{"command": "sleep 1"}, {"command": "[ $PILOT_ATTEMPT = 2 ] || sleep 600"}])
    saver = checkpointing.submit_units(
        {
            "command": "cat state && exit; trap 'echo saved >state; exit 9' USR1; sleep 600 & wait",
            "checkpoint_signal": "USR1",
            "checkpoint_before": 1,
        }
    )
    too_long = endless.submit_units({"command": "sleep 600"})
    for manager in managers:
        manager.wait_units()

    assert [(unit.state, len(unit.attempts)) for unit in fitted] == [(DONE, 1)] * 2
    assert fitted[0].pilot_id != fitted[1].pilot_id
    assert (finals(cut), len(cut.attempts)) == ([DONE], 2)
    assert "end of its wall time" in cut.attempts[0].reason
    assert expiring.get_pilots(cut.attempts[0].pilot_id).wait() == DONE
    assert (finals(saver), saver.stdout) == ([DONE], "saved\n")
    assert [attempt.exit_code for attempt in saver.attempts] == [9, 0]
    assert (too_long.state, len(too_long.attempts)) == (FAILED, 1)
    assert "checkpoint_signal" in too_long.reason


def test_an_idle_local_pilot_stays_for_its_script_and_leaves_after_it(name, pilot_home):
    session = Session(name=name)
    pilot = PilotManager(session).submit_pilots({"cores": 1, "idle_timeout": 0.2})
    with pytest.raises(Stalled, match="stays while a script is attached"):
        pilot.wait()
    assert pilot.state == ACTIVE
    session.detach()
    eventually(lambda: not processes_of(pilot_home))
    pilot = Session(uid=name).get_pilot_managers()[0].get_pilots()[0]
    assert (pilot.state, pilot.reason) == (DONE, "it had no work for 0.2 s")


def test_an_agents_clock_is_ten_minutes_off_and_jumps(url, tmp_path, short_lease, tamper, open_session):
    offset, gate = tmp_path / "offset", Gate(tmp_path)
    offset.symlink_to("600")
    skew = f"""
        import os, time
        time.time = lambda true=time.time: true() + int(os.readlink({str(offset)!r}))
    """
    tamper(skew, "pilot.agent")
    began, manager = datetime.now(UTC), manager_with(open_session())
    unit = manager.submit_units(gate.unit(timeout=300))
    for jump in (-600, 6000):
        unit.wait(EXECUTING)
        (tmp_path / "next").symlink_to(str(jump))
        (tmp_path / "next").replace(offset)
        time.sleep(0.6 * LEASE)  # together, longer than the lease
    gate.open()
    assert (unit.wait(), len(unit.attempts), manager.get_pilots()[0].state) == (DONE, 1, ACTIVE)
    times = [began, *(entry.timestamp for entry in unit.state_history), datetime.now(UTC) + timedelta(seconds=5)]
    assert all(earlier <= later for earlier, later in itertools.pairwise(times))
    assert LEASE < (unit.stop_time - unit.start_time).total_seconds() < 300
