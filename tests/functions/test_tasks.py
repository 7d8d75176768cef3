"""`@task` and what goes with it."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pilot
from pilot import (
    CANCELED,
    DONE,
    EXECUTING,
    BadParameter,
    CallPolicy,
    IncorrectState,
    Session,
    Stalled,
    batch,
    shell,
    task,
)
from pilot.client.api.session import open_sessions
from pilot.values import worker_state
from tests.support import eventually, manager_with, run_script, start_script


def test_mistakes_are_refused_before_anything_starts():
    @task(cores=2)
    def add(a, b=1):
        """Adds."""
        return a + b

    def counting():
        yield 1

    assert (add(1), add.run_locally(1, b=2), add.__name__, add.__doc__) == (2, 3, "add", "Adds.")
    assert add.with_options(retries=1, cores=None).options == {"retries": 1} and add.options == {"cores": 2}
    assert shell("echo $((1 + 1))") == "2\n"
    with pytest.raises(TypeError, match=r"add\(a, b=1\).*'c'"):
        add.distribute(1, c=2)
    for message, mistake in {
        "missing a required argument": add.distribute,
        "no units": lambda: add.wait_for([]),
        "afterok": lambda: add.wait_for("unit", method="afterokay"),
        "generator": lambda: task(counting),
        "'cores'": lambda: task(core=2),
        "takes no mpi": lambda: task(mpi=True),
        "not an option": lambda: add.with_options(command="ls"),
        "one length": lambda: add.map([1], [1, 2]),
        "call_policy": lambda: add.with_options(call_policy="remote"),
    }.items():
        with pytest.raises(BadParameter, match=message):
            mistake()
    assert add.map([]) == [] and not open_sessions


def test_a_generator_may_yield_one_object_again_and_again(manager):
    def changing(value, place):
        for number in range(3):
            value[place] = number
            yield value

    pick = task(lambda value, place=0: int(value[place]))
    for value in ({}, bytearray(1 << 20)):
        assert [unit.result() for unit in pick.map(changing(value, 0))] == [0, 1, 2]
    assert [unit.result() for unit in pick.map(changing({}, "n"), "nnn")] == [0, 1, 2]
    calls = ({"function": sum, "args": [numbers]} for numbers in changing([None], 0))
    assert [unit.result() for unit in manager.submit_units(calls)] == [0, 1, 2]
    commands = ({"executable": "echo", "arguments": words} for words in changing([None], 0))
    assert [unit.result() for unit in manager.submit_units(commands)] == ["0\n", "1\n", "2\n"]
    counts = manager.counts()
    with pytest.raises(BadParameter, match="after 2 items"):
        pick.map(changing({}, "n"), "nn")
    assert pick.map(iter([])) == [] and sum(manager.counts().values()) == sum(counts.values())


def test_calls_policies_and_shell(url, manager, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add = task(lambda a, b=0: a + b)
    assert [unit.result() for unit in add.map([1, 2], [10, 20])] == [11, 22]
    assert [unit.result() for unit in add.map(range(2), b=5)] == [5, 6]
    where = task(os.getpid)
    assert where() == os.getpid()
    where.call_policy = CallPolicy.DISTRIBUTED_BLOCKING
    assert where() != os.getpid() == where.run_locally()
    assert add.with_options(call_policy=CallPolicy.DISTRIBUTED)(1, 2).result() == 3

    assert shell.distribute("pwd").result() == f"{tmp_path}\n"
    assert add.distribute_and_wait(shell.distribute(["printf", "$HOME;"]), "!") == "$HOME;!"
    assert task(len).distribute_and_wait(shell.distribute("head -c 100000 /dev/zero")) == 100_000

    # Each call takes the closure as it is then, and cannot change it for the next.
    number, items = 0, []
    read, grow = task(lambda: number), task(lambda: (items.append(0), len(items))[1])
    units = []
    for number in range(3):  # noqa: B007
        units += [read.distribute(), grow.distribute(), grow.distribute()]
        items.append(0)
    assert [unit.result() for unit in units] == [0, 1, 1, 1, 2, 2, 2, 3, 3]


def test_the_five_ways_to_wait(url, session, tmp_path):
    manager_with(session, {"cores": 2})

    @task(cores=0)
    def until(flag):
        while not flag.exists():
            time.sleep(0.01)

    now = task(time.time, cores=0)
    good, bad, held = now.distribute(), task(int).distribute("x"), until.distribute(tmp_path / "go")
    states = {
        (parent, method): now.wait_for(parent, method=method).distribute()
        for parent in (good, bad)
        for method in ("afterok", "afternotok", "afterany")
    }
    assert [unit.wait() for unit in states.values()] == [DONE, CANCELED, DONE, CANCELED, DONE, DONE]
    assert bad.uid in states[bad, "afterok"].reason

    same_name = now.with_options(name="until").wait_for(method="singleton").distribute()
    afterwards = now.with_options(name="other").wait_for([good, held]).distribute()
    assert now.wait_for(held, "after").distribute().wait() == DONE
    assert now.wait_for(method="singleton").distribute().wait() == DONE
    assert held.state == EXECUTING and held.uid in same_name.reason and held.uid in afterwards.reason
    (tmp_path / "go").touch()
    assert same_name.wait() == afterwards.wait() == DONE


def test_a_batch_is_all_or_none(url, session, manager):
    negate = task(lambda x: -x)
    with batch():
        first = negate.distribute(1)
        with batch():
            second = negate.distribute(first)
        assert manager.list_units() == []
        with pytest.raises(Stalled, match="batch"):
            first.result()
    assert second.result() == 1

    with pytest.raises(KeyError), batch():
        dropped = negate.distribute(1)
        raise KeyError
    with pytest.raises(BadParameter, match="fits no pilot"), batch():
        refused = negate.distribute(1)
        negate.with_options(cores=64).distribute(1)
    assert dropped.wait() == refused.wait() == CANCELED and "batch" in refused.reason
    assert len(manager.list_units()) == 2

    with pytest.raises(IncorrectState, match="closed"), batch():
        too_late = negate.distribute(1)
        session.close()
    assert too_late.state == CANCELED


def test_runaway_recursion_is_stopped(url, manager, monkeypatch):
    monkeypatch.setattr(worker_state, "lineage", worker_state.lineage)

    @task
    def forever():
        return forever.distribute()

    pilot.set_nesting_limit(3)
    unit = forever.distribute()
    for _ in range(3):
        unit = unit.result()
    with pytest.raises(RecursionError, match="set_nesting_limit"):
        unit.result()
    assert len(manager.list_units()) == 4


def test_a_script_without_a_session_waits_as_it_exits(url, tmp_path):
    source = """
        import pathlib, time, pilot

        @pilot.task
        def write():
            time.sleep(0.3)
            pathlib.Path("written").touch()

        print(write.distribute()._connection.store.uid)
    """
    with Session(uid=run_script(tmp_path, source).strip()) as session:
        assert session.closed and session.status()["units"] == {"Done": 1}
    assert (tmp_path / "written").exists()


def test_a_graph_outlives_its_script(url, name, tmp_path):
    source = """
        import os, sys, time, pilot

        @pilot.task
        def first():
            while not os.path.exists("go"):
                time.sleep(0.01)
            return 1

        double = pilot.task(lambda x: 2 * x)
        session = pilot.Session(name=sys.argv[1])
        last = double.distribute(double.distribute(first.distribute()))
        print(last.uid, flush=True)
        time.sleep(600)
    """
    with start_script(tmp_path, source, name) as script:
        try:
            uid = script.stdout.readline().strip()
            session = Session(uid=name)
            eventually(lambda: sum(session.status()["units"].values()) == 3)
        finally:
            script.send_signal(signal.SIGKILL)
    (tmp_path / "go").touch()
    assert session.get_unit_managers()[0].get_units(uid).result() == 4
    session.close()


def test_a_method_is_a_task_of_its_instance(manager):
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @task
        def scale(self, x):
            return self.factor * x

    assert (Scaler(2).scale(4), Scaler(3).scale.distribute_and_wait(4)) == (8, 12)


def test_calls_go_to_this_threads_session_and_not_to_one_that_was_looked_at(manager):
    with ThreadPoolExecutor(1) as pool, Session() as inner:
        own, other = manager_with(inner), pool.submit(Session).result()
        pilot.UnitManager.reconnect(manager.uid)
        assert task(abs).distribute_and_wait(-1) == 1 and own.counts() == {DONE: 1}
        other.close()


def test_a_call_that_outlives_its_batch_is_submitted(manager):
    async def call():
        return await task(abs).distribute(-1)

    async def main():
        with batch():
            later = asyncio.create_task(call())
        return await later

    assert asyncio.run(main()) == 1


def test_default_manager_is_the_one_that_tasks_submit_to(manager):
    assert pilot.default_manager() is manager
    unit = task(lambda: pilot.default_manager().uid).distribute()
    assert unit.result() == manager.uid and manager.list_units() == [unit.uid]


def test_the_fields_of_default_manager_describe_only_a_pilot_that_it_starts():
    with pytest.raises(BadParameter):
        pilot.default_manager(cores=-1)
    manager = pilot.default_manager(cores=1)
    assert pilot.default_manager(cores=2) is manager
    assert [each.description.cores for each in manager.get_pilots()] == [1]
