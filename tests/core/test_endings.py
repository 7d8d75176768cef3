"""Every way in which a Session ends, and the ways back into one."""

import json
import os
import signal

import pytest

from pilot import (
    ACTIVE,
    CANCELED,
    DONE,
    EXECUTING,
    FAILED,
    FINAL,
    BadParameter,
    DoesNotExist,
    IncorrectState,
    PilotManager,
    Session,
    Stalled,
    UnitManager,
    list_sessions,
)
from pilot.store.backends.base import LOGS, TABLES
from tests.support import eventually, is_running, manager_with, processes_of, run_script, start_script


def test_close_cancels_and_leaves_readable_handles_and_no_process(url, gate, pilot_home):
    session = Session()
    manager = manager_with(session, {"cores": 1})
    (pilot,), done = manager.get_pilots(), manager.submit_units({"executable": "seq", "arguments": [2000]})
    running, waiting = gate.running(manager), manager.submit_units(gate.unit())
    status = json.loads(json.dumps(session.status()))
    assert (status["uid"], status["units"]["Executing"], sum(status["units"].values())) == (session.uid, 1, 3)
    assert [(each["uid"], each["state"]) for each in status["pilots"]] == [(pilot.uid, "Active")]
    assert is_running(status["service"]["pid"])
    assert is_running(status["pilots"][0]["agents"][0]["pid"])

    session.close()
    session.close()
    assert [each.state for each in (done, running, waiting, pilot)] == [DONE, CANCELED, CANCELED, CANCELED]
    assert pilot.state_history == ["PendingLaunch", "Launching", "PendingActive", "Active", "Canceled"]
    assert "closed" in waiting.reason
    assert done.result().split()[-1] == "2000"
    assert done.as_dict()["exit_code"] == 0
    assert running.wait() == CANCELED
    for use in (manager.list_units, lambda: manager.submit_units(gate.unit()), lambda: UnitManager(session)):
        with pytest.raises(IncorrectState, match=session.uid):
            use()
    eventually(lambda: not processes_of(pilot_home))
    assert session.status()["service"] is None

    with Session(uid=session) as again:
        assert (again.closed, again.created) == (True, session.created)
        assert again.get_unit_managers(manager).wait_units() == [DONE, CANCELED, CANCELED]
        assert not processes_of(pilot_home)  # looking needs no service
        with pytest.raises(IncorrectState, match="resume=True"):
            again.get_unit_managers(manager).submit_units(gate.unit())


def test_cleanup_deletes_all_but_what_handles_hold(url, name, pilot_home):
    session = Session(name=name)
    unit = manager_with(session).submit_units({"executable": "echo", "arguments": ["x" * 5000]})
    unit.wait()
    with pytest.raises(BadParameter, match="terminate"):
        session.close(cleanup=True, terminate=False)
    session.close(cleanup=True)
    assert name not in list_sessions()
    assert (unit.stdout, unit.description.arguments) == ("x" * 5000 + "\n", ["x" * 5000])
    eventually(lambda: not processes_of(pilot_home))
    backend = session._connection.store.backend
    assert [table for table in (*TABLES, *LOGS) if backend.count(table, {"session": name})] == []
    assert list((pilot_home / "sessions").iterdir()) == []

    with Session(name=name) as second:
        assert second.list_unit_managers() == []
    session.close(cleanup=True)
    assert name in list_sessions()  # the first has no say over its namesake
    second.close(cleanup=True)
    assert name not in list_sessions()


def test_work_goes_on_after_detaching_and_an_idle_pilot_ends(gate, pilot_home):
    session = Session()
    manager = manager_with(session, {"cores": 1, "idle_timeout": 0.3})
    (pilot,) = manager.get_pilots()
    assert pilot.wait(ACTIVE) == ACTIVE
    with pytest.raises(Stalled, match="stays while a script is attached"):
        pilot.wait()
    unit = gate.running(manager)
    session.detach()
    with pytest.raises(IncorrectState):
        unit.wait()
    Session(uid=session.uid).close(terminate=False)
    with Session(uid=session.uid) as again:  # this block does not wait
        assert again.get_unit_managers(manager.uid).get_units(unit).state == EXECUTING
    gate.open()
    eventually(lambda: not processes_of(pilot_home))
    manager = UnitManager.reconnect(manager.uid)
    assert (manager.wait_units(), manager.get_pilots(pilot).state) == ([DONE], DONE)


def test_the_end_of_with_waits_and_sums_up(capsys):
    with Session() as session:
        units = manager_with(session).submit_units([{"command": "sleep 0.2"}, *[{"command": "exit 2"}] * 2])
    assert ([unit.state for unit in units], session.closed) == ([DONE, FAILED, FAILED], True)
    assert f"2 of 3 units failed:\n  2 x it exited with code 2 (first: {units[1].uid})" in capsys.readouterr().err


def test_the_end_of_with_does_not_hang_without_a_pilot():
    with pytest.raises(Stalled, match="no live pilot"), Session() as session:
        unit = UnitManager(session).submit_units({"executable": "true"})
    assert unit.state not in FINAL


def test_an_exception_keeps_the_units_for_a_later_run(gate, name, tmp_path, capsys):
    url = f"sqlite:///{tmp_path}/own.db"
    with pytest.raises(ZeroDivisionError), Session(url, name=name) as session:
        manager = manager_with(session, {"cores": 1})
        first, second = gate.running(manager), manager.submit_units(gate.unit())
        raise ZeroDivisionError
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Session({url!r}, name={name!r}, resume=True)" in line
    assert f"PILOT_DB_URL={url} pilot cancel {name}" in line
    gate.open()
    with Session(url, name=name, resume=True) as session:
        again = manager_with(session, {"cores": 1})
        assert again.uid == manager.uid
        assert again.wait_units([first, second]) == [DONE, DONE]
        assert [pilot.state for pilot in again.get_pilots()] == [CANCELED, ACTIVE]


def test_ctrl_c_cancels_nothing(tmp_path, name):
    source = """
        import signal, sys
        from pilot import EXECUTING, PilotManager, Session, UnitManager

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Session(name=sys.argv[1]) as session:
            manager = UnitManager(session)
            manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1}))
            manager.submit_units({"command": "echo $$; exec sleep 600"}).wait(EXECUTING)
            print(manager.uid, flush=True)
    """
    script = start_script(tmp_path, source, name)
    uid = script.stdout.readline().strip()
    (unit,) = UnitManager.reconnect(uid).get_units()
    pid = int(eventually(lambda: unit.stdout))
    os.kill(script.pid, signal.SIGINT)
    assert f"pilot cancel {name}" in script.communicate(timeout=60)[1]
    eventually(lambda: not is_running(pid) and unit.pilot_id is None)
    assert unit.state not in FINAL


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resumed_script_finds_its_managers_and_pilots(url, name, tmp_path):
    source = """
        import json, sys
        from pilot import PilotManager, Session, UnitManager

        session = Session(name=sys.argv[1], resume=True)
        first, pilots, second = UnitManager(session), PilotManager(session), UnitManager(session, "round_robin")
        first.add_pilots(pilots.submit_pilots({"cores": 1}))
        first.submit_units({"command": "echo kept"})
        print(json.dumps([first.uid, pilots.uid, second.uid, *pilots.list_pilots()]))
    """
    *managers, pilot = json.loads(run_script(tmp_path, source, name))
    with pytest.raises(BadParameter, match="resume=True"):
        Session(name=name)
    with Session(name=name, resume=True) as session:
        first, pilots, second = UnitManager(session), PilotManager(session), UnitManager(session, "round_robin")
        assert [first.uid, pilots.uid, second.uid] == managers
        assert UnitManager(session).uid not in managers
        found = pilots.submit_pilots([{"cores": 1, "name": "other"}, {"cores": 1}, {"cores": 1}])
        assert [each.uid == pilot for each in found] == [False, True, False]
        first.add_pilots(found)
        assert [unit.result() for unit in first.get_units()] == ["kept\n"]
        assert session.get_pilot_managers() == [pilots]
    with Session(name=name, resume=True) as session:
        assert (session.closed, session.name, UnitManager(session).wait_units()) == (False, name, [DONE])


def test_reconnecting_to_what_is_not_there(url, session):
    pilots = PilotManager(session)
    for wrong in (lambda: Session(uid="nobody"), lambda: UnitManager.reconnect("nobody")):
        with pytest.raises(DoesNotExist, match="nobody"):
            wrong()
    with pytest.raises(DoesNotExist, match="not a UnitManager"):
        UnitManager.reconnect(pilots.uid)
    for wrong in ({"resume": True}, {"name": ""}, {"name": "a\nb"}, {"name": 5}, {"uid": "a", "name": "b"}, {"uid": 5}):
        with pytest.raises(BadParameter):
            Session(**wrong)


def test_a_handle_on_a_deleted_session_leaves_a_new_one_of_that_name_alone(name):
    first, onlooker = Session(name=name), Session(uid=name)
    first.close(cleanup=True)
    with Session(name=name) as second:
        eventually(lambda: onlooker._connection.error)
        with pytest.raises(DoesNotExist, match="has been deleted"):
            UnitManager(onlooker)
        assert second.list_unit_managers() == []


def test_closing_an_old_handle_again_leaves_the_new_ones_callbacks(manager):
    manager.close()
    again, seen = manager.session.get_unit_managers(manager.uid), []
    again.register_callback(lambda _, state: seen.append(state))
    manager.close()
    assert again.submit_units({"command": "true"}).wait() == seen[-1]
