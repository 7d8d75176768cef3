"""Processes and descriptors run out, and waiting parents crowd a node."""

import os
import resource
import time

import pytest

from pilot import ACTIVE, CANCELED, DONE, EXECUTING, task
from tests.faults.tools import Gate, agent_of
from tests.support import eventually, manager_with


def limited(session, line):
    return manager_with(session, {"cores": 2, "pre_bootstrap": [line]})


def test_the_agent_raises_its_own_limit_and_not_its_units(session, tmp_path):
    manager = limited(session, "ulimit -Sn 100")
    os.mkfifo(release := tmp_path / "release")
    holder = os.open(release, os.O_RDWR)
    units = manager.submit_units([{"command": "ulimit -Sn; read; true", "stdin": release, "cores": 0}] * 70)
    manager.wait_units(state=EXECUTING)
    call = manager.submit_units({"function": resource.getrlimit, "args": [resource.RLIMIT_NOFILE]})
    assert call.result()[0] == 100
    os.write(holder, b"\n" * 70)
    assert {unit.result() for unit in units} == {"100\n"}
    os.close(holder)


def test_units_beyond_the_hard_limit_wait_in_the_service(url, session):
    manager = limited(session, "ulimit -n 112")
    units = manager.submit_units([{"command": "sleep 1.2", "cores": 0}] * 20)
    assert set(manager.wait_units()) == {DONE}
    spans = [(unit.start_time, unit.stop_time) for unit in units]
    assert max(sum(start <= time < stop for start, stop in spans) for time, _ in spans) == 6
    assert {unit._record.attempt for unit in units} == {1}  # No order was handed back.


def test_a_passing_shortage_makes_units_wait(manager, tmp_path):
    (pilot,) = manager.get_pilots()
    gate = Gate(tmp_path)
    bystander = manager.submit_units(gate.unit(cores=0))
    bystander.wait(EXECUTING)
    agent = agent_of(pilot)
    limits, used = agent.rlimit(resource.RLIMIT_NOFILE), set(map(int, os.listdir(f"/proc/{agent.pid}/fd")))
    agent.rlimit(resource.RLIMIT_NOFILE, (min(set(range(limits[0])) - used), limits[1]))
    works = [{"command": "echo 1"}, {"function": abs, "args": [-1]}, {"command": "true"}]
    units = manager.submit_units([{**work, "cores": 0} for work in works])
    eventually(lambda: all("Too many open files" in (unit.reason or "") for unit in units))
    units[2].cancel()
    assert units[2].wait() == CANCELED
    agent.rlimit(resource.RLIMIT_NOFILE, limits)
    assert [unit.result() for unit in units[:2]] == ["1\n", 1]
    assert (pilot.state, bystander.state, len(gate.tries)) == (ACTIVE, EXECUTING, 1)


@task(memory="600M", cores=0)
def scarce():
    time.sleep(0.5)


@task
def parent():
    scarce.distribute_and_wait()
    return os.getpid()


@task
def grandparent(count):
    return [unit.result() for unit in [parent.distribute() for _ in range(count)]]


@task
def descend(depth):
    return depth and 1 + descend.distribute_and_wait(depth - 1)


@task
def wait_for_a_stranger(path):
    from pilot.values.worker_state import lending

    scarce.distribute()
    with lending():
        while not os.path.exists(path):
            time.sleep(0.1)


def test_parents_that_wait_for_a_scarce_resource_do_not_multiply(session, tmp_path):
    manager = manager_with(session, {"cores": 1, "memory": "1G"})
    gate = Gate(tmp_path)
    manager.submit_units(gate.unit(cores=0, memory="600M")).wait(EXECUTING)
    root = grandparent.distribute(12)
    eventually(lambda: sum(unit.name == "scarce" for unit in manager.get_units()) >= 6, seconds=120)
    assert manager.submit_units({"command": "true"}).wait() == DONE  # It is behind the other parents in the queue.
    gate.open()
    assert len(root.result()) == 12
    assert len(set(root.result())) <= 8


def test_waiters_that_need_a_later_unit_of_their_kind_are_not_held_for_ever(session, tmp_path):
    manager = manager_with(session, {"cores": 1, "memory": "1G"})
    manager.submit_units({"function": wait_for_a_stranger.__wrapped__, "args": [tmp_path / "go"], "memory": "600M"})
    waiters = [wait_for_a_stranger.distribute(tmp_path / "go") for _ in range(6)]
    task(os.mkdir).distribute(tmp_path / "go")
    assert set(manager.wait_units(waiters, timeout=120)) == {DONE}


def test_recursion_goes_as_deep_as_the_node_can_hold_and_then_says_why_not(session):
    limited(session, "ulimit -n 82")
    assert descend.distribute_and_wait(2) == 2
    with pytest.raises(Exception, match="take all the processes and file descriptors"):
        descend.distribute_and_wait(3)
