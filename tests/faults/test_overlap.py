"""Commands that start on the agent's other threads, while many start at once or one is stuck."""

import os
import signal

from pilot import DONE
from tests.faults.tools import Gate
from tests.servers import require
from tests.support import eventually, is_running, manager_with

# Each start logs how many others are under way. The pause afterwards lets a brief command end before it is followed.
SLOW_STARTS = """
    import time
    from pilot.system import libc

    starting = []

    def spawn(*arguments, original=libc.spawn):
        starting.append(None)
        with open({log!r}, "a") as log:
            print(len(starting), file=log)
        pid = original(*arguments)
        time.sleep(0.02)
        starting.pop()
        return pid

    libc.spawn = spawn
"""


def test_slow_starts_overlap_and_each_unit_keeps_its_own_ending(tamper, open_session, tmp_path):
    tamper(SLOW_STARTS.format(log=str(tmp_path / "log")), "pilot.agent")
    manager = manager_with(open_session(), {"cores": 12})
    lines = [f"echo {n}; exit {n % 3}" if n % 10 else "setsid sleep 600 >/dev/null & echo $!" for n in range(150)]
    units = manager.submit_units([{"command": line} for line in lines])
    manager.wait_units(units)
    for n, unit in enumerate(units):
        if n % 10:
            assert (unit.stdout, unit.exit_code) == (f"{n}\n", n % 3)
        else:
            assert unit.state == DONE and not is_running(int(unit.stdout))
    assert max(map(int, (tmp_path / "log").read_text().split())) >= 6


SEARCHES = """
    from pilot.agent.processes import Processes

    def end(*arguments, original=Processes.end):
        open({mark!r}, "w").close()
        original(*arguments)

    Processes.end = end
"""


def test_all_processes_are_searched_only_after_a_unit_that_has_left_one(tamper, open_session, tmp_path):
    require(not os.path.exists("/proc/thread-self/children") and "This needs a kernel with CONFIG_PROC_CHILDREN")
    tamper(SEARCHES.format(mark=str(mark := tmp_path / "searched")), "pilot.agent")
    manager = manager_with(open_session(), {"cores": 2})
    assert manager.wait_units(manager.submit_units([{"command": "sleep 1.1; true"}] * 2)) == [DONE] * 2
    assert not mark.exists()
    left = manager.submit_units({"command": "(setsid env -i sleep 600 >/dev/null & echo $!); sleep 1.1"}).result()
    assert mark.exists() and not is_running(int(left))


def test_a_program_that_dies_with_its_parent_outlasts_a_change_of_the_loops_thread(manager, tmp_path):
    gate = Gate(tmp_path)
    tied = manager.submit_units(
        {"executable": "setpriv", "arguments": ["--pdeathsig", "KILL", "sh", "-c", gate.unit()["command"]]}
    )
    pid = gate.await_try()
    os.mkfifo(pipe := tmp_path / "pipe")
    stuck = manager.submit_units({"command": "cat", "stdin": pipe})
    eventually(lambda: "waits for" in (stuck.reason or ""))
    pipe.write_text("free")
    assert stuck.result() == "free"
    manager.submit_units({"command": "sleep 3"}).wait()  # An idle thread without children ends in this time.
    gate.open()
    assert tied.result() == f"{pid}\n"


def test_a_command_ignores_the_signals_that_its_pilot_was_told_to_and_no_others(session):
    manager = manager_with(session, {"cores": 1, "pre_bootstrap": ["trap '' USR1"]})
    said = manager.submit_units({"executable": "grep", "arguments": ["SigIgn", "/proc/self/status"]}).result()
    assert int(said.split()[1], 16) & 0x7FFFFFFF == 1 << signal.SIGUSR1 - 1
