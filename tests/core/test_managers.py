"""What a UnitManager does with its pilots and units."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from pilot import (
    ACTIVE,
    CANCELED,
    DONE,
    EXECUTING,
    FAILED,
    FINAL,
    SCHED_DIRECT,
    SCHEDULING,
    BadParameter,
    ComputeUnitDescription,
    DoesNotExist,
    IncorrectState,
    PilotManager,
    Stalled,
    UnitManager,
)
from tests.support import manager_with, run_script

TRUE = {"executable": "true"}


@pytest.mark.parametrize("scheduler", ["backfilling", "round_robin"])
def test_removing_a_pilot_with_and_without_drain(session, gate, scheduler):
    first, second = PilotManager(session).submit_pilots([{"cores": 1}, {"cores": 1}])
    (manager := UnitManager(session, scheduler)).add_pilot(first)
    drained, moved = gate.running(manager), manager.submit_units([TRUE] * 3)
    manager.add_pilot(second.uid)
    manager.remove_pilots(first, drain=None)  # which means the default
    assert manager.list_pilots() == [second.uid]
    assert manager.wait_units(moved) == [DONE] * 3
    assert {unit.pilot_id for unit in moved} == {second.uid}

    evicted, kept = gate.running(manager), manager.submit_units(TRUE)
    manager.remove_pilot(second, drain=False)
    assert (evicted.wait(), drained.state) == (CANCELED, EXECUTING)
    gate.open()
    assert (drained.wait(), drained.pilot_id) == (DONE, first.uid)
    assert (first.state, second.state, kept.attempts) == (ACTIVE, ACTIVE, [])
    with pytest.raises(DoesNotExist, match=first.uid):
        manager.remove_pilots(first)
    with pytest.warns(UserWarning, match="already been added"):
        manager.add_pilots([second, second])
    assert kept.wait() == DONE


def test_cancelling_and_retrying(url, session, gate):
    manager = manager_with(session, {"cores": 1})
    done, failed = manager.submit_units([TRUE, {"command": "exit 1"}])
    child = manager.submit_units(TRUE | {"depends_on": failed})
    running, waiting = gate.running(manager), manager.submit_units([TRUE] * 2)
    assert waiting[1].wait(timeout=0.01) not in FINAL
    manager.cancel_units([waiting[0].uid, done])
    assert waiting[0].wait() == CANCELED
    with pytest.raises(IncorrectState, match="Executing"):
        manager.retry_units(running)
    manager.cancel_units()
    assert manager.wait_units() == [DONE, FAILED, CANCELED, CANCELED, CANCELED, CANCELED]
    assert (running.exit_code, running.reason, waiting[1].attempts) == (-15, "it was cancelled", [])
    assert manager.get_units(state="failed") == [failed]

    blocker = gate.running(manager)
    assert manager.retry_units(command="echo $PILOT_ATTEMPT", executable=None) == [failed, child]
    assert failed.wait(EXECUTING, timeout=0.05) not in (EXECUTING, *FINAL)  # its first try does not count
    manager.get_pilots()[0].cancel()
    with pytest.raises(Stalled, match="no live pilot"):
        manager.wait_units()
    gate.open()
    manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1}))
    assert (failed.result(), child.result(), blocker.wait()) == ("2\n", "1\n", DONE)


def test_one_in_gives_one_out_and_results_come_in_many_shapes(manager, gate, capsys):
    description = ComputeUnitDescription(executable="echo", arguments=["a"], metadata={"n": {"m": 1}, "state": "x"})
    slow, quick = manager.submit_units(gate.unit()), manager.submit_units(description)
    description.arguments.append("later")
    assert manager.submit_units([]) == manager.wait_units([]) == []
    assert manager.list_units() == [slow.uid, quick.uid]
    assert manager.get_units(slow.uid) is slow
    assert manager.get_units(uid for uid in (quick.uid, slow.uid)) == [quick, slow]
    assert manager.wait_units(quick, EXECUTING) in (EXECUTING, DONE)
    ending = manager.as_completed()
    assert next(ending) is quick
    assert manager.wait_units(state=EXECUTING) == manager.wait_units(timeout=0.01) == [EXECUTING, DONE]
    assert manager.wait_units(slow, SCHEDULING) == EXECUTING
    gate.open()
    assert list(ending) == [slow]
    assert manager.wait_units(state=FAILED, progress=True) == [DONE, DONE]
    assert "2/2" in capsys.readouterr().err

    async def awaited():
        return await quick

    assert (asyncio.run(awaited()), quick.description.arguments) == ("a\n", ["a"])
    row = manager.records(results=True)[1]
    assert {"uid": quick.uid, "state": "Done", "n.m": 1, "metadata.state": "x", "result": "a\n"}.items() <= row.items()
    assert manager.as_dict()["units"] == {DONE: 2}
    times = [entry.timestamp for entry in quick.state_history]
    assert times == sorted(times)

    manager.close()
    with pytest.raises(IncorrectState):
        manager.list_units()
    assert manager.session.get_unit_managers(manager.uid).list_units() == [slow.uid, quick.uid]


def test_the_scheduler_says_what_it_holds_and_why(session, gate):
    manager = manager_with(session, raise_insufficient=False)
    running = gate.running(manager, estimate="1h")
    wide, huge = manager.submit_units([TRUE | {"cores": 2}, TRUE | {"cores": 64}])
    unknown, brief = manager.submit_units([TRUE, TRUE | {"estimate": 1}])
    assert brief.wait() == DONE
    details = json.loads(json.dumps(manager.scheduler_details))
    assert (details["name"], details["wait_queue_size"]) == ("backfilling", 3)
    assert details["holds"] == {wide.uid: running.pilot_id}
    assert "a place is held" in details["reasons"][wide.uid]
    assert "has cores=2, and the unit needs cores=64" in details["reasons"][huge.uid] == huge.reason
    assert details["reasons"][unknown.uid] == "waits for free slots"
    gate.open()
    with pytest.raises(Stalled, match=huge.uid):
        manager.wait_units()
    assert (wide.state, unknown.state, manager.wait_queue_size) == (DONE, DONE, 1)


def test_managers_share_pilots_each_by_its_own_scheduler(session, tmp_path):
    pilots = PilotManager(session).submit_pilots([{"cores": 1}, {"cores": 1}])
    in_turn, late, direct = (UnitManager(session, name) for name in ("round_robin", None, SCHED_DIRECT))
    in_turn.add_pilots(pilots)
    late.add_pilots(pilots)
    with pytest.raises(BadParameter, match="serves 1 pilot"):
        direct.add_pilots(pilots)
    direct.add_pilots(pilots[1])
    alone = {"command": "mkdir $PILOT_ID && sleep 0.01 && rmdir $PILOT_ID", "cwd": tmp_path}
    units = {manager: manager.submit_units([alone] * 10) for manager in (in_turn, late, direct)}
    assert [manager.wait_units() for manager in units] == [[DONE] * 10] * 3
    assert [unit.pilot_id for unit in units[in_turn]] == [pilot.uid for pilot in pilots] * 5
    assert {unit.pilot_id for unit in units[direct]} == {pilots[1].uid}
    with pytest.raises(DoesNotExist, match=late.uid):
        late.cancel_units(units[direct][0])


def test_a_scheduler_defined_in_the_script_outlives_it(tmp_path):
    source = """
        from pilot import PilotManager, Scheduler, Session, UnitManager

        KEY = "where"

        class ByMetadata(Scheduler):
            def schedule(self, units, pilots):
                for unit in units:
                    yield from ((unit, pilot) for pilot in pilots if pilot.name == unit.metadata[KEY])

        session = Session()
        manager = UnitManager(session, ByMetadata)
        manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1, "name": name} for name in "ab"))
        print(manager.uid)
    """
    manager = UnitManager.reconnect(run_script(tmp_path, source).strip())
    units = manager.submit_units(TRUE | {"metadata": {"where": name}} for name in "bbab")
    assert (manager.scheduler, manager.wait_units()) == ("ByMetadata", [DONE] * 4)
    assert [manager.get_pilots(unit.pilot_id).name for unit in units] == list("bbab")

    manager.submit_units(TRUE)  # on which it raises
    with pytest.raises(Stalled, match="ByMetadata"):
        manager.wait_units()
    other = UnitManager(manager.session, "pilot.schedulers.round_robin:RoundRobin")
    other.add_pilots(manager.get_pilots())
    assert other.submit_units(TRUE).wait() == DONE


def test_threads_share_a_session(url, session, manager):
    finished = Counter()
    manager.register_callback(lambda unit, state: state == DONE and finished.update([unit.uid]))

    def work(thread):
        with pytest.raises(DoesNotExist, match=f"absent{thread}'"):
            manager.submit_units(TRUE | {"depends_on": f"absent{thread}"})
        units = [manager.submit_units({"executable": "echo", "arguments": [thread, n]}) for n in range(3)]
        assert {unit.uid for unit in units} <= {unit.uid for unit in manager.get_units()}
        return [unit.result() for unit in units]

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(work, range(24))) == [[f"{thread} {n}\n" for n in range(3)] for thread in range(24)]
        assert finished == dict.fromkeys(manager.list_units(), 1)
        list(pool.map(lambda _: session.close(), range(4)))
    assert session.closed


def test_bad_input_names_the_fault_and_submits_nothing(url, session):
    manager, pilots = manager_with(session, {}), PilotManager(session)
    for wrong, said in [
        ({"executable": "true", "corse": 2}, "Unit 2 of 2.*'corse'.*'cores'"),
        ({}, "exactly one of executable"),
        (TRUE | {"command": "true"}, "executable and command"),
        ({"command": "true", "arguments": ["a"]}, "arguments"),
        (TRUE | {"cores": 100_000}, "Unit 2 of 2 fits no pilot.*cores=100000"),
        (TRUE | {"memory": "900T"}, "memory=900T"),
        (TRUE | {"tags": "fast"}, "lacks the tags"),
        (TRUE | {"gpus": 1.5}, "gpus=1.5"),
        (TRUE | {"depends_on": "unit.absent"}, "unit.absent"),
        (TRUE | {"arguments": ["x" * 100_000] * 50}, "above the limit of 4"),
        ("true", "ComputeUnitDescription or a dict"),
    ]:
        with pytest.raises(BadParameter, match=said):
            manager.submit_units([TRUE, wrong])
    for wrong, said in [
        (lambda: pilots.submit_pilots([{}, {"resource": "localhots"}]), "localhost"),
        (lambda: pilots.submit_pilots([{}, {"cores": 0}]), "cores"),
        (lambda: pilots.wait_pilots(state=EXECUTING), "A pilot has no state"),
        (lambda: pilots.cancel_pilots("pilot.absent"), "pilot.absent"),
        (lambda: manager.add_pilots("pilot.absent"), "pilot.absent"),
        (lambda: manager.add_pilots("\ud800"), "Expected a pilot"),
        (lambda: pilots.submit_pilots({"sandbox": b"/caf\xe9"}), "UTF-8"),
        (lambda: manager.add_pilots(None), "Expected a pilot"),
        (lambda: manager.wait_units(state="Excuting"), "Did you mean 'Executing'"),
        (lambda: manager.wait_units(timeout="soon"), "timeout='soon'"),
        (lambda: manager.get_units("unit.absent"), "unit.absent"),
        (lambda: manager.retry_units(corse=2), "'cores'"),
        (lambda: UnitManager(session, "backfiling"), "backfilling"),
        (lambda: UnitManager(session, "no_such_module:Class"), "no_such_module"),
        (lambda: UnitManager(session, dict), "subclass"),
        (lambda: UnitManager(session, input_transfer_workers=0), "input_transfer_workers"),
        (lambda: UnitManager("session"), "must be a Session"),
    ]:
        with pytest.raises(BadParameter, match=said):
            wrong()
    assert (manager.list_units(), pilots.list_pilots(), session.list_unit_managers()) == ([], [], [manager.uid])


def test_a_remote_pilot_needs_mongodb(session):
    with pytest.raises(BadParameter, match='"managed"'):
        PilotManager(session).submit_pilots({"resource": "ssh://127.0.0.1:1"})


def test_no_refusal_is_lost_among_many_threads(manager):
    def refused(_):
        with pytest.raises(BadParameter, match="fits no pilot"):
            manager.submit_units({"command": "true", "cores": 99})

    with ThreadPoolExecutor(100) as pool:
        list(pool.map(refused, range(400)))
