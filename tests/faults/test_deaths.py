"""KILL and pause for each of Pilot's own processes."""

import time

import psutil
import pytest

from pilot import ACTIVE, DONE, EXECUTING, FAILED, Session, Stalled, UnitManager
from pilot.model.messages import Entry
from tests.faults.tools import LEASE, NOTICED_WITHIN, Gate, agent_of, finals, pause, service_of
from tests.faults.victims import roles
from tests.support import eventually, is_running, manager_with, processes_of, start_script


def test_work_goes_on_after_the_script_is_killed_and_then_every_process_leaves(url, name, tmp_path, pilot_home):
    gate = Gate(tmp_path)
    script = start_script(
        tmp_path,
        f"""
        import time
        from pilot import Session, UnitManager
        with Session(name={name!r}) as session:
            manager = UnitManager(session)
            manager.autoscale({{"cores": 1, "idle_timeout": 0.5}}, max_pilots=1)
            first = manager.submit_units({gate.unit()!r})
            flaky = "[ $PILOT_ATTEMPT = 2 ] && echo late"
            manager.submit_units({{"command": flaky, "retries": 1, "depends_on": first}})
            print("submitted", flush=True)
        """,
    )
    assert script.stdout.readline() == "submitted\n"
    gate.await_try()
    script.kill()
    script.communicate()
    roles(pilot_home)["agent"][0].kill()
    gate.await_try(2)
    gate.open()
    eventually(lambda: not processes_of(pilot_home))

    first, second = Session(uid=name).get_unit_managers()[0].get_units()
    assert (first.state, second.state) == (DONE, DONE)
    assert (first.stdout, second.stdout) == (f"{gate.tries[1]}\n", "late\n")


def test_the_service_and_its_parent_mend_each_other_without_a_script(
    url, name, tmp_path, pilot_home, short_lease, open_session
):
    session = open_session(name=name)
    manager, gates, units = manager_with(session, {"cores": 1}), [Gate(tmp_path, n) for n in range(6)], []
    for gate in gates:
        units.append(manager.submit_units(gate.unit(depends_on=units[-1:])))
    session.detach()

    def pair():
        found = eventually(lambda: (found := roles(pilot_home))["service"] and found)
        return found["parent"][0], found["service"][0]

    def advance(step):
        """Only a service can release the next unit."""
        gates[step].open()
        gates[step + 1].await_try()

    gates[0].await_try()
    for step, victim in enumerate((1, 0)):
        before = pair()
        before[victim].kill()
        eventually(lambda: set(roles(pilot_home)["service"]) - set(before), NOTICED_WITHIN)  # noqa: B023
        advance(step)
    parent, service = pair()
    parent.suspend()
    advance(2)
    parent.resume()
    pause(service)
    advance(3)
    assert not is_running(service.pid)

    store = session._connection.store
    eventually(lambda: store.records.units_named([units[4].uid])[0].state == EXECUTING)  # so the service is idle
    store.journal.append(Entry(store.journal.fold() + 1, "a killed service, whose last write lands late"), {})
    advance(4)

    gates[5].open()
    manager = open_session(uid=name).get_unit_managers()[0]
    assert manager.wait_units() == [DONE] * 6
    assert [len(gate.tries) for gate in gates] == [1] * 6
    assert [pilot.state for pilot in manager.get_pilots()] == [ACTIVE]


def test_a_script_replaces_a_service_whose_parent_is_dead_or_paused(session, manager, tmp_path):
    gate = Gate(tmp_path)
    unit = manager.submit_units(gate.unit())
    gate.await_try()
    for hurt in (psutil.Process.kill, psutil.Process.suspend):
        service = service_of(session)
        parent = service.parent()
        parent.suspend()
        service.kill()
        hurt(parent)
        assert manager.submit_units({"executable": "true"}).wait() == DONE
    parent.resume()
    eventually(lambda: not is_running(parent.pid), what="the spare parent's leaving")
    gate.open()
    assert (unit.wait(), len(unit.attempts)) == (DONE, 1)


def test_a_service_that_keeps_crashing_ends_requests_and_waits_and_loses_nothing(tmp_path, tamper, open_session):
    broken, gate = tmp_path / "broken", Gate(tmp_path)
    source = f"""
        import os
        from pilot.service.rules.core import Rules
        Rules.decide = lambda self, decide=Rules.decide: 1 / 0 if os.path.exists({str(broken)!r}) else decide(self)
    """
    tamper(source, "pilot.service")
    session = open_session()
    manager = manager_with(session)
    manager.submit_units(gate.unit()).wait(EXECUTING)
    broken.touch()
    gate.open()
    with pytest.raises(Stalled, match=r"keeps crashing \(ZeroDivisionError"):
        manager.wait_units()
    with pytest.raises(Stalled, match="The request is stored"):
        manager.submit_units({"executable": "true"})
    broken.unlink()
    eventually(lambda: not session._connection.starter.failure)
    assert manager.wait_units() == [DONE, DONE]


def test_a_killed_agent_or_supervisor_takes_whole_process_trees_along_before_the_next_try(url, session, tmp_path):
    manager, gate, strays = UnitManager(session), Gate(tmp_path), tmp_path / "strays"
    manager.autoscale({"cores": 1}, max_pilots=1)
    # Each try first notes what is left of the earlier ones.
    before = f"""
        for pid in $(cat {strays}); do grep -qs '^State:.[^Z]' /proc/$pid/status && echo $pid >>{tmp_path}/left; done
        setsid sleep 600 & echo $! >>{strays}
        (trap '' TERM; exec sleep 600) & echo $! >>{strays}
    """
    unit = manager.submit_units(gate.unit(before))
    once = manager.submit_units({"command": "sleep 600", "cores": 0, "restartable": False})
    once.wait(EXECUTING)
    for number, victims in enumerate((["agent"], ["supervisor", "agent"], ["agent"], ["supervisor"], ["agent"]), 1):
        if (
            unit.state == FAILED
        ):  # an agent that outlives its supervisor may get to hand the unit back, which is no loss
            break
        gate.await_try(number)
        eventually(lambda: len(unit.attempts) == number)  # noqa: B023
        pilot = manager.get_pilots(unit.pilot_id)
        processes = {"agent": agent_of(pilot), "supervisor": agent_of(pilot).parent()}
        for hurt in (pause, psutil.Process.kill):
            for victim in victims:
                hurt(processes[victim])
        assert pilot.wait(timeout=NOTICED_WITHIN) == FAILED
        assert "killed" in pilot.reason
        assert not any(map(is_running, [*gate.tries[:number], *map(int, strays.read_text().split()[: 2 * number])]))

    assert (once.state, len(once.attempts)) == (FAILED, 1)
    assert once.reason.startswith("outcome unknown")
    assert unit.state == FAILED
    assert "4 pilots lost" in unit.reason
    assert len(gate.tries) == len(unit.attempts) >= 4
    assert not (tmp_path / "left").exists()


def test_a_paused_supervisor_is_harmless_and_a_paused_agent_is_stopped_before_its_units_move(
    url, tmp_path, short_lease, open_session
):
    manager, gate = manager_with(open_session(), {"cores": 1}, {"cores": 1}), Gate(tmp_path)
    unit = manager.submit_units(gate.unit())
    unit.wait(EXECUTING)
    first, pilot = gate.await_try(), manager.get_pilots(unit.pilot_id)
    pause(agent_of(pilot).parent())
    assert manager.submit_units({"executable": "true", "cores": 0, "pilot": pilot}).wait() == DONE
    began = time.monotonic()
    pause(agent_of(pilot))

    second = gate.await_try(2)
    assert time.monotonic() - began > LEASE / 2
    assert not is_running(first)
    assert (pilot.wait(), pilot.reason) == (FAILED, "its agent fell silent")
    gate.open()
    assert unit.result() == f"{second}\n"
    assert gate.tries == [first, second]


def test_an_agent_that_comes_back_after_it_was_written_off_changes_nothing_and_stops_its_units(
    url, tmp_path, short_lease, tamper, open_session
):
    out_of_reach = """
        from pilot.launchers.local import LocalLauncher
        from pilot.service.rules import pilots
        LocalLauncher.cancel, pilots.KILL_GRACE = lambda self, job: None, 0.5
    """
    tamper(out_of_reach, "pilot.service")
    session, late, endless = open_session(), Gate(tmp_path, "late"), Gate(tmp_path, "endless")
    manager = manager_with(session)
    unit, once = manager.submit_units(
        [late.unit("[ $PILOT_ATTEMPT = 1 ] || { echo second; exit; }"), endless.unit(restartable=False)]
    )
    manager.wait_units(state=EXECUTING)
    pilot = manager.get_pilots()[0]
    agent = agent_of(pilot)
    pause(agent)
    late.open()
    manager.add_pilots(session.get_pilot_managers()[0].submit_pilots({"cores": 1}))
    assert manager.wait_units() == [DONE, FAILED]
    assert "could not confirm" in pilot.reason
    assert once.reason.startswith("outcome unknown")
    assert is_running(endless.await_try())

    agent.resume()
    eventually(lambda: not is_running(agent.pid))
    assert not is_running(endless.tries[0])
    assert manager.submit_units({"executable": "true"}).wait() == DONE  # so its reports have been read
    assert (finals(unit), finals(once), unit.stdout) == ([DONE], [FAILED], "second\n")
    assert [attempt.exit_code for attempt in unit.attempts] == [None, 0]
