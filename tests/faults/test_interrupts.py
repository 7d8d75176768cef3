"""Ctrl-C in a script: it returns promptly, and says what still runs and how to reach it."""

import signal
import time

import pytest

from pilot import CANCELED, DONE, EXECUTING, FINAL, Session, UnitManager
from tests.faults.tools import Gate
from tests.support import eventually, is_running, manager_with, run_script, start_script

PROMPT = 10
SCRIPT = """
    import signal, sys
    from pilot import EXECUTING, PilotManager, Session, UnitManager
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it ignored
    with Session(name={name!r}) as session:
        manager = UnitManager(session)
        manager.add_pilots(PilotManager(session).submit_pilots({{"cores": 1}}))
        manager.submit_units({unit!r}).wait(EXECUTING)
        print("ready", flush=True)
        {then}
"""


def start(folder, name, unit, then):
    script = start_script(folder, SCRIPT.format(name=name, unit=unit, then=then))
    assert script.stdout.readline() == "ready\n"
    return script


def interrupt(script):
    """The one line that Pilot prints."""
    script.send_signal(signal.SIGINT)
    stderr = script.communicate(timeout=PROMPT)[1]
    assert script.returncode == -signal.SIGINT, stderr
    (line,) = [line for line in stderr.splitlines() if line.startswith("pilot: ")]
    return line


def test_during_a_wait_nothing_is_cancelled_and_the_named_way_to_resume_works(url, name, tmp_path, open_session):
    gate = Gate(tmp_path)
    script = start(tmp_path, name, gate.unit(), "manager.wait_units()")
    first = gate.await_try()
    line = interrupt(script)
    assert "1 unfinished unit" in line
    assert f"Session(name={name!r}, resume=True)" in line
    assert f"pilot cancel {name}" in line
    eventually(lambda: not is_running(first))
    gate.open()
    assert manager_with(open_session(name=name, resume=True)).wait_units() == [DONE]


def test_a_session_works_after_interrupts_at_any_moment(url, tmp_path):
    """A notebook goes on with the same Session. An interrupt inside a library must leave none of its locks held."""
    source = """
        import faulthandler, random, signal, pilot
        faulthandler.dump_traceback_later(100, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance, negate, caught = random.Random(19), pilot.task(lambda n: -n), 0
        with pilot.start(cores=1) as manager:
            assert negate.distribute(1).result() == -1
            while caught < 1500:
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3), 0.5)  # `__del__` may swallow one.
                    while True:
                        manager.counts()
                except KeyboardInterrupt:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    caught += 1
            print(negate.distribute(2).result())
    """
    assert run_script(tmp_path, source) == "-2\n"


def test_during_a_submit_each_call_is_stored_whole_or_not_at_all(url, name, tmp_path):
    loop = 'while True: manager.submit_units([{"command": "true"}] * 500); print("stored", flush=True)'
    script = start(tmp_path, name, {"command": "sleep 600"}, loop)
    assert script.stdout.readline() == "stored\n"
    time.sleep(0.01)  # into the next call
    assert "resume=True" in interrupt(script)
    counts = UnitManager(Session(name=name, resume=True)).counts()
    assert sum(counts.values()) % 500 == 1 < sum(counts.values())
    assert CANCELED not in counts


@pytest.mark.parametrize("then", ["session.close()", "manager.wait_units()"])
def test_while_it_is_already_stopping(url, name, tmp_path, then):
    """During a close, or as a second Ctrl-C. The unit sits out its TERM, so that stopping takes a while."""
    gate = Gate(tmp_path)
    script = start(tmp_path, name, gate.unit(f"trap 'touch {tmp_path}/termed' TERM"), then)
    gate.await_try()
    if "wait" in then:
        script.send_signal(signal.SIGINT)
    eventually((tmp_path / "termed").exists)
    assert name in interrupt(script)

    gate.open()
    manager = Session(uid=name).get_unit_managers()[0]
    assert manager.get_pilots()[0].wait() == CANCELED
    state = manager.get_units()[0].state
    assert state == CANCELED if "close" in then else state not in (*FINAL, EXECUTING)
