"""Units that fail, hang, grow or leave processes behind, and what follows for their dependents."""

import sys

import pytest

from pilot import CANCELED, DONE, EXECUTING, FAILED, SCHEDULING, IncorrectState, Stalled, UnitManager
from tests.faults.tools import Gate, finals
from tests.support import eventually, is_running, manager_with

# A plain child that notes its TERM, one that ignores TERM, and one in a new session without the unit's environment.
FAMILY = """
    bash -c 'trap "touch termed; exit" TERM; echo $$ >>pids; sleep 600 & wait' &
    bash -c 'trap "" TERM; echo $$ >>pids; exec sleep 600' &
    (setsid env -i sh -c 'echo $$ >>pids; exec sleep 600' &)
    until [ "$(wc -l <pids)" = 3 ]; do sleep 0.02; done; touch ready
"""
SURVIVORS = "for pid in $(cat pids); do grep -qs '^State:.[^Z]' /proc/$pid/status && echo $pid; done; true"


def test_a_units_whole_family_gets_term_then_kill_before_its_slot_is_free(url, session, tmp_path):
    ends = {"cancel": ("sleep 600", {}), "timeout": ("sleep 600", {"timeout": 2}), "exit": ("exit 0", {})}
    manager = manager_with(session, *({"cores": 1, "tags": [how]} for how in ends))
    units, successors = {}, []
    for how, (last_line, fields) in ends.items():
        (tmp_path / how).mkdir()
        place = {"cwd": tmp_path / how, "tags": [how]}
        units[how] = manager.submit_units({"command": FAMILY + last_line, **place, **fields})
        successors.append(manager.submit_units({"command": SURVIVORS, "after_start": units[how], **place}))
    eventually((tmp_path / "cancel" / "ready").exists)
    units["cancel"].cancel()

    assert [successor.result() for successor in successors] == [""] * 3
    assert manager.wait_units(units.values()) == [CANCELED, FAILED, DONE]
    assert units["timeout"].reason == "it ran longer than its timeout of 2 s"
    for how, unit in units.items():
        pids = (tmp_path / how / "pids").read_text().split()
        assert len(pids) == 3
        assert not any(is_running(int(pid)) for pid in pids)
        assert (tmp_path / how / "termed").exists()
        assert (unit.stop_time - unit.start_time).total_seconds() >= 3  # the grace


# The C library refuses this flag, as glibc before 2.26 refuses the real one.
WITHOUT_SETSID = """
from pilot.system import libc
libc._SETSID = 0x4000
"""


def test_a_c_library_that_cannot_spawn_into_a_session_still_keeps_units_apart(session, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_SETSID)
    manager = manager_with(session, {"cores": 2, "pre_bootstrap": f"export PYTHONPATH={tmp_path}:$PYTHONPATH"})
    neighbour = manager.submit_units({"command": "sleep 600", "cwd": tmp_path})
    neighbour.wait(EXECUTING)
    # Only its group tells whose the orphan is, since both units may have started it.
    orphan = "(env -i sh -c 'echo $$ >pid; exec sleep 600' &); until [ -s pid ]; do sleep 0.02; done; cat /proc/$$/stat"
    fields = manager.submit_units({"command": orphan, "cwd": tmp_path}).result().split()
    pid, group, its_session = fields[0], fields[4], fields[5]
    assert pid == group != its_session
    assert not is_running(int((tmp_path / "pid").read_text()))
    assert neighbour.state == EXECUTING
    neighbour.cancel()


def test_retries_limits_and_retry_units(url, manager):
    hog = "import time; held = bytearray(b'x') * (150 << 20); time.sleep({})"
    lucky, unlucky, slow, greedy, modest = manager.submit_units(
        [
            {"command": "echo x >>count; [ $(wc -l <count) = 3 ] && echo $PILOT_ATTEMPT", "retries": 5},
            {"command": "echo no luck >&2; exit $CODE", "environment": {"CODE": 7}, "retries": 1},
            {"command": "[ $PILOT_ATTEMPT = 3 ] || sleep 600", "timeout": 0.3, "retries": 1},
            {"command": f'{sys.executable} -c "{hog.format(600)}" & wait', "memory_limit": "100M"},
            {"executable": sys.executable, "arguments": ["-c", hog.format(0.5)], "memory_limit": "400M"},
        ]
    )
    assert manager.wait_units() == [DONE, FAILED, FAILED, FAILED, DONE]
    assert (lucky.stdout, finals(lucky), lucky.state_history.count(SCHEDULING)) == ("3\n", [DONE], 3)
    assert [attempt.exit_code for attempt in lucky.attempts] == [1, 1, 0]
    assert (len(unlucky.attempts), unlucky.reason) == (2, "it exited with code 7: no luck")
    assert ["timeout" in attempt.reason for attempt in slow.attempts] == [True, True]
    assert "above its memory_limit of 100M" in greedy.reason
    assert modest.usage.peak_memory > 150 << 20

    manager.retry_units(unlucky)
    assert (unlucky.wait(), len(unlucky.attempts)) == (FAILED, 4)  # with its retries anew
    manager.retry_units([unlucky, slow], environment={"CODE": 0}, timeout=600)
    assert manager.wait_units([unlucky, slow]) == [DONE, DONE]
    assert (finals(unlucky), unlucky.reason) == ([FAILED, FAILED, DONE], None)


def test_the_four_dependencies_and_cascades_that_name_their_root(url, manager, tmp_path):
    def submit(**fields):
        return manager.submit_units({"executable": "true", **fields})

    gate = Gate(tmp_path)
    root = manager.submit_units(gate.unit(f"trap '[ -e {tmp_path}/mended ] || exit 3' EXIT", name="root"))
    child = submit(depends_on=root)
    grandchild, never_started = submit(depends_on=child), submit(after_start=child)
    beside, anyway, rescue = submit(after_start=root), submit(after_any=root), submit(after_failure=root)
    needless = submit(after_failure=beside)
    assert manager.wait_units([beside, needless]) == [DONE, CANCELED]
    assert root.state == EXECUTING
    assert needless.reason == f"its dependency {beside.uid} ended Done"
    assert [unit.reason for unit in (child, anyway, rescue, never_started)] == [
        f"waits for {root.uid} (root) to be Done",
        f"waits for {root.uid} (root) to end",
        f"waits for {root.uid} (root) to fail",
        f"waits for {child.uid} to start",
    ]
    with pytest.raises(IncorrectState, match="Only a unit that has ended"):
        manager.retry_units(root)

    gate.open()
    assert manager.wait_units([root, anyway, rescue]) == [FAILED, DONE, DONE]
    cascade = [child, grandchild, never_started, submit(depends_on=grandchild)]
    assert manager.wait_units(cascade) == [CANCELED] * 4
    assert {unit.reason for unit in cascade} == {
        f"its dependency {root.uid} (root) ended Failed: it exited with code 3"
    }
    assert not any(unit.attempts for unit in cascade)

    (tmp_path / "mended").touch()
    assert manager.retry_units() == [root, *cascade]
    assert manager.wait_units([root, *cascade, needless]) == [DONE] * 5 + [CANCELED]


def test_every_waiting_unit_says_why_and_a_wait_that_cannot_end_raises(session, tmp_path):
    manager, gate = UnitManager(session, raise_insufficient=False), Gate(tmp_path)
    first, second, huge = manager.submit_units([gate.unit(), {"command": "true"}, {"command": "true", "cores": 64}])
    child = manager.submit_units({"command": "true", "depends_on": huge})
    assert "has no live pilot" in first.reason
    with pytest.raises(Stalled, match="has no live pilot"):
        manager.wait_units()

    manager.add_pilots(manager_with(session, {"cores": 1}).get_pilots())
    first.wait(EXECUTING)
    assert first.reason is None
    assert second.reason.startswith("waits for free slots")
    assert huge.reason.startswith("no pilot fits it")
    gate.open()
    with pytest.raises(Stalled, match=f"{huge.uid} cannot run: no pilot fits it"):
        child.wait()
    assert manager.wait_units([first, second]) == [DONE, DONE]
    assert finals(huge) == finals(child) == []
    huge.cancel()
    assert (huge.reason, child.state) == ("it was cancelled", CANCELED)
