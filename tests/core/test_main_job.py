"""The main job from end to end, on both stores."""

import json
from collections import defaultdict

from pilot import ACTIVE, DONE, UnitManager
from tests.support import eventually, manager_with, run_script, start_script

PATH = ["Scheduling", "Unscheduled", "PendingExecution", "Allocating", "Executing", "Done"]


def test_the_first_script(url, tmp_path):
    source = """
        from pilot import ComputePilotDescription, ComputeUnitDescription, PilotManager, Session, UnitManager

        with Session() as session:
            pilots = PilotManager(session).submit_pilots(ComputePilotDescription(resource="localhost", cores=4))
            manager = UnitManager(session, scheduler="backfilling")
            manager.add_pilots(pilots)
            manager.register_callback(lambda unit, state: print(unit.uid, state))
            manager.submit_units([ComputeUnitDescription(executable="echo", arguments=[n]) for n in range(100)])
            manager.wait_units()
        print(manager.uid)
    """
    (tmp_path / "agent.py").write_text("raise SystemExit('the user has such a file')")
    *lines, uid = run_script(tmp_path, source).splitlines()
    units = UnitManager.reconnect(uid).get_units()
    assert [unit.stdout for unit in units] == [f"{n}\n" for n in range(100)]
    assert {line for line in lines if line.endswith("Done")} == {f"{unit.uid} Done" for unit in units}


def test_a_thousand_commands_over_two_pilots_and_each_state_once(url, session):
    manager = manager_with(session, {"cores": 1}, {"cores": 1})
    assert [pilot.wait(ACTIVE) for pilot in manager.get_pilots()] == [ACTIVE, ACTIVE]
    seen = defaultdict(list)
    manager.register_callback(lambda unit, state: seen[unit.uid].append(state))
    units = manager.submit_units({"executable": "echo", "arguments": [n]} for n in range(1000))
    assert manager.wait_units() == [DONE] * 1000
    assert [unit.stdout for unit in units] == [f"{n}\n" for n in range(1000)]
    assert {unit.pilot_id for unit in units} == set(manager.list_pilots())
    for unit in units:
        assert seen[unit.uid] == unit.state_history == unit.callback_history
        assert seen[unit.uid] in (PATH, [state for state in PATH if state != "Unscheduled"])


def test_work_outlives_a_killed_script(url, tmp_path):
    source = """
        import os, signal
        from pilot import PilotManager, Session, UnitManager

        session = Session()
        manager = UnitManager(session, scheduler="round_robin")
        manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1}))
        gate = manager.submit_units({"command": "until [ -e go ]; do sleep 0.02; done", "cwd": "."})
        line = "echo {0}; touch {0}.done"
        manager.submit_units({"command": line.format(n), "cwd": ".", "depends_on": gate} for n in range(30))
        print(manager.uid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    script = start_script(tmp_path, source)
    uid, stderr = script.communicate(timeout=100)
    assert script.returncode == -9, stderr
    (tmp_path / "go").touch()
    eventually(lambda: len(list(tmp_path.glob("*.done"))) == 30)  # with no script anywhere
    source = """
        import json, sys
        from pilot import UnitManager

        manager = UnitManager.reconnect(sys.argv[1])
        manager.submit_units({"command": "echo more"})
        print(json.dumps([manager.scheduler, len(manager.get_pilots()), [u.result() for u in manager.get_units()]]))
        manager.session.close()
    """
    outputs = ["", *(f"{n}\n" for n in range(30)), "more\n"]
    assert json.loads(run_script(tmp_path, source, uid.strip())) == ["round_robin", 1, outputs]


def test_gpu_slots_are_all_used_and_never_overbooked(url, session, tmp_path):
    manager = manager_with(session, {"cores": 6, "gpus": ["a", "b"], "slots_per_gpu": 3})
    log = tmp_path / "log"
    log.touch()
    line = (
        "echo $CUDA_VISIBLE_DEVICES +{0} >> log; until [ -e go ]; do sleep 0.02; done; sleep 0.03; "
        "echo $CUDA_VISIBLE_DEVICES -{0} >> log"
    )
    needs = {1: {"gpu_slots": 1}, 2: {"gpu_slots": 2}, 3: {"gpus": 1}}
    sizes = [2, 3, 1, *[1, 3, 2, 1, 1, 2, 2, 3, 1] * 3]
    manager.submit_units({"command": line.format(size), "cwd": tmp_path, **needs[size]} for size in sizes)
    eventually(lambda: sum(map(int, log.read_text().split()[1::2])) >= 6)
    (tmp_path / "go").touch()
    assert manager.wait_units() == [DONE] * len(sizes)
    used, totals = {"a": 0, "b": 0}, []
    for device, change in map(str.split, log.read_text().splitlines()):
        used[device] += int(change)
        assert used[device] <= 3
        totals.append(sum(used.values()))
    assert (max(totals), len(totals)) == (6, 2 * len(sizes))
