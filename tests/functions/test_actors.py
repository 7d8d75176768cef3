"""Actors in real processes. tests/rules/test_actors.py has the service's decisions."""

import asyncio
import os
import signal
import threading
import time
from pathlib import Path

import pytest

import pilot
from pilot import CANCELED, DONE, EXECUTING, FAILED, BadParameter, DoesNotExist, IncorrectState, Stalled, UnitFailed
from tests.cli.conftest import Cli
from tests.core.gates import Gate
from tests.support import eventually, is_running, manager_with, run_script


def until_exists(path):
    while not os.path.exists(path):
        time.sleep(0.02)


@pilot.actor(cores=0.5)
class Log:
    def __init__(self, *items):
        self.items = list(items)
        self.loop = None

    def add(self, item):
        self.items.append(item)
        return len(self.items)

    def read(self):
        return self.items

    def pid(self):
        return os.getpid()

    def hold(self, gate):
        Path(f"{gate}.{os.getpid()}").touch()
        until_exists(gate)
        return os.getpid()

    def fail(self):
        print("about to fail")
        raise KeyError("no such thing")

    def fail_once(self):
        self.items.append("try")
        assert self.items.count("try") > 1

    def die(self):
        os._exit(7)

    def ask(self, other, method, *args):
        return getattr(other, method).distribute_and_wait(*args)

    def compute(self, function, *args):
        return pilot.task(function).distribute_and_wait(*args)

    async def same_loop(self):
        self.loop = self.loop or asyncio.get_running_loop()
        return self.loop is asyncio.get_running_loop()

    def start(self):
        """An actor's own threads and processes outlast the call."""
        threading.Thread(target=time.sleep, args=(1000,)).start()
        return os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "1000")


@pilot.actor
class Broken:
    def __init__(self, crash):
        if crash:
            os._exit(3)
        raise ValueError("no weights")

    def run(self):
        pass


@pilot.task(cores=0.5)
def add_through(log, item):
    return log.add.distribute_and_wait(item)


def test_calls_run_in_order_in_one_process(url, manager, tmp_path):
    gate, large = Gate(tmp_path), os.urandom(3 << 20)
    with Log.with_options(name="log").start("first") as log:
        slow = manager.submit_units(gate.unit("printf slow", cores=0.5))
        held = [log.add.distribute(slow), log.add.distribute(large), *log.add.map(range(500))]
        eventually(lambda: "an earlier call of its actor" in held[-1].reason)
        gate.open()
        assert [unit.result() for unit in held] == list(range(2, 504))
        assert log.read.distribute_and_wait() == ["first", "slow", large, *range(500)]
        assert held[0].name == "log.add"

        pid, child = log.pid.distribute_and_wait(), log.start.distribute_and_wait()
        with pytest.raises(KeyError, match="no such thing"):
            (failed := log.fail.distribute()).result()
        assert failed.stdout == "about to fail\n" and failed.stderr.splitlines()[1].endswith("in fail")
        log.fail_once.with_options(retries=1).distribute()
        log.add.distribute("after")
        assert log.read.distribute_and_wait()[-3:] == ["try", "try", "after"]
        assert [unit.result() for unit in (log.same_loop.distribute(), log.same_loop.distribute())] == [True, True]
        assert log.pid.distribute_and_wait() == pid and is_running(child)

        # The second call waits for a task that calls the actor too, which would be a deadlock in strict order.
        assert log.add.distribute_and_wait(add_through.distribute(log, "nested")) == 508
        assert manager.wait_units().count(EXECUTING) == 1
        assert all(unit.state in pilot.FINAL for unit in manager.as_completed())
        last, same = log.add.distribute("last"), manager.get_actor("log")
    assert (last.state, log.replicas[0].state) == (DONE, DONE)
    assert not is_running(pid) and not is_running(child)
    with pytest.raises(IncorrectState, match="has been stopped"):
        log.pid.distribute()
    with pytest.raises(UnitFailed, match="its actor was stopped"):
        same.pid.distribute_and_wait()
    with pytest.raises(DoesNotExist, match="no actor named 'log'"):
        manager.get_actor("log")


def test_the_constructor_runs_again_after_its_process_is_lost(manager, tmp_path):
    log, gate = Log.start("fresh"), tmp_path / "gate"

    def restarted_by(trouble):
        log.add.distribute("old")
        unit, *later = trouble(), log.add.distribute("a"), log.add.distribute("b"), log.read.distribute()
        return unit, later[-1]

    def running(unit):
        (mark,) = eventually(lambda: list(tmp_path.glob("gate.*")))
        mark.unlink()
        return int(mark.suffix[1:])

    unit, items = restarted_by(log.die.distribute)
    assert items.result() == ["fresh", "a", "b"]
    assert unit.state == FAILED and "exited with code 7, 4 times" in unit.reason

    unit, items = restarted_by(lambda: log.hold.with_options(timeout=0.5).distribute(tmp_path / "never"))
    assert items.result() == ["fresh", "a", "b"]
    assert unit.state == FAILED and "timeout" in unit.reason and unit.uid in log.replicas[0].log[-1]

    unit, items = restarted_by(lambda: log.hold.distribute(gate))
    running(unit)
    queued = log.add.distribute("never")
    queued.cancel()
    assert queued.wait() == CANCELED and unit.wait(EXECUTING) == EXECUTING
    unit.cancel()
    assert items.result() == log.read.distribute_and_wait() == ["fresh", "a", "b"] and unit.state == CANCELED

    unit, items = restarted_by(lambda: log.hold.distribute(gate))
    os.kill(running(unit), signal.SIGKILL)
    second = running(unit)
    gate.touch()
    assert unit.result() == second and items.result() == ["fresh", "a", "b"]


def test_calls_fail_once_no_replica_is_left(manager):
    raising, crashing, fragile = Broken.start(False), Broken.start(True), Log.with_options(restartable=False).start()
    calls = [raising.run.distribute(), crashing.run.distribute(), fragile.die.distribute(), fragile.pid.distribute()]
    assert manager.wait_units(calls) == [FAILED] * 4
    assert "it raised ValueError: no weights" in calls[0].reason and "code 3, 4 times" in calls[1].reason
    assert "not restartable" in calls[2].reason and "not restartable" in calls[3].reason
    with pytest.raises(UnitFailed, match="no weights"):
        raising.run.distribute_and_wait()
    with pytest.raises(ValueError, match="no weights"):
        raising.replicas[0].result()
    manager.retry_units([*fragile.replicas, calls[3]])
    assert calls[3].result() == fragile.pid.distribute_and_wait()
    assert calls[3].description.name == "Log.pid" and fragile.replicas[0].description.cores == 0.5


def test_replicas_keep_their_gpu_shares_and_each_call_goes_to_a_free_one(session, tmp_path):
    manager = manager_with(session, {"cores": 2, "gpus": ["0"]})
    pool, gate = Log.with_options(gpus=0.5).start(replicas=2), tmp_path / "gate"
    held = pool.hold.distribute(gate)
    others = {unit.result() for unit in [pool.pid.distribute() for _ in range(5)]}
    gate.touch()
    assert len(others) == 1 and held.result() not in others
    assert list(held.execution_locations[0].gpus) == ["0"]

    command = manager.submit_units({"executable": "true", "gpus": 1})
    with pytest.raises(Stalled, match=r"the actor unit\S+ \(Log\) holds what it needs"):
        pool.add.distribute_and_wait(command)
    assert "holds what it needs" in command.reason
    with pytest.raises(Stalled, match="holds what it needs"):
        pool.stop()
    pool.stop(cancel=True)
    assert command.wait() == DONE


def test_actors_may_wait_for_units_and_for_each_other_but_not_for_themselves(session):
    manager_with(session, {"cores": 1})
    first, second = Log.start(), Log.start("second")
    assert first.ask.distribute_and_wait(second, "read") == ["second"]
    with pytest.raises(Stalled, match="runs one call at a time"):
        first.ask.distribute_and_wait(first, "read")
    with pytest.raises(Stalled, match="runs one call at a time"):
        first.ask.distribute_and_wait(second, "ask", first, "read")
    second.stop()
    assert first.compute.distribute_and_wait(abs, -3) == 3  # It needs the core that the actor lends meanwhile.


def test_mistakes_are_refused_before_anything_is_submitted(manager):
    log = Log.with_options(name="log").start()
    for mistake, error, message in [
        (lambda: Log.with_options(name="log").start(), BadParameter, "named 'log' runs already"),
        (lambda: manager.get_actor("lgo"), DoesNotExist, "'log'"),
        (lambda: Log.with_options(cores=64).start(), BadParameter, "fits no pilot"),
        (lambda: Log.start(replicas=0), BadParameter, "replicas must be"),
        (lambda: Broken.start(), TypeError, "crash"),
        (lambda: pilot.actor(cache=True), BadParameter, "takes no cache"),
        (lambda: pilot.actor(abs), TypeError, "takes a class"),
        (lambda: pilot.actor(type("Engine", (), {"stop": lambda self: 0})), BadParameter, "Rename the method"),
        (lambda: log.add.with_options(cache=True), BadParameter, "the actor's state"),
        (lambda: log.add.with_options(gpus=1), BadParameter, "takes no gpus"),
        (lambda: log.add.distribute(), TypeError, "item"),
        (lambda: log.add(1), TypeError, "distribute"),
        (lambda: setattr(log, "items", []), AttributeError, "would not change the actor"),
        (lambda: log.ad, AttributeError, "'add'"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert manager.list_units() == [log.replicas[0].uid]
    assert Log("plain").read() == ["plain"]


def test_a_later_script_finds_the_actor_and_the_sessions_end_stops_it(tmp_path):
    first = """
        import pilot

        calls = 0

        @pilot.actor(name="counter")
        class Counter:
            def __init__(self, step):
                self.step = step

            def count(self, change=None):
                global calls
                calls += self.step if change is None else change(self.step)
                return calls

        manager = pilot.start("study", cores=1)
        print(Counter.start(10).count.distribute_and_wait())
        manager.session.detach()
    """
    second = """
        import pilot

        calls = -1

        with pilot.start("study", cores=1) as manager:
            counter = manager.get_actor("counter")
            print(counter.count.distribute_and_wait(lambda step: step + 1))
            last, (replica,) = counter.count.distribute(), counter.replicas
        print(last.result(), replica.state)
    """
    assert run_script(tmp_path, first).split() == ["10"]
    assert run_script(tmp_path, second).split() == ["21", "31", "Done"]


@pilot.actor(cores=0.25)
class Files:
    def read(self, path):
        return Path(path).read_text()

    def write(self, name):
        Path(name).write_text(name)


def test_output_is_staged_when_an_actor_is_stopped_or_its_session_ends(tmp_path):
    with pilot.start(cores=1):
        stopped, left = (
            Files.with_options(output_staging=[{"source": name, "target": str(tmp_path / name)}]).start()
            for name in ("stopped", "left")
        )
        stopped.write.distribute("stopped")
        left.write.distribute("left")
        stopped.stop()
        assert (tmp_path / "stopped").read_text() == "stopped"
        replicas = stopped.replicas + left.replicas
    assert [each.state for each in replicas] == [DONE, DONE] and (tmp_path / "left").read_text() == "left"


def test_the_command_line_waits_for_calls_only_and_a_retry_starts_a_stopped_actor_again(tmp_path, name):
    cli, path = Cli(tmp_path), tmp_path / "late"
    with pilot.start(name, cores=1):
        files, fragile = Files.with_options(name="files").start(), Files.with_options(restartable=False).start()
        cli("wait", name)
        calls = [files.read.distribute(path), fragile.read.distribute(path)]
        assert [call.wait() for call in calls] == [FAILED, FAILED]
        assert cli.json("retry", name, status=1)["units"] == {FAILED: 2}
        (replica,) = files.replicas
    path.write_text("there")
    assert cli.json("retry", name, status=1)["failures"] == [
        {"reason": "its actor was stopped", "units": [calls[1].uid]}
    ]
    rows = {row["uid"]: (row["state"], row["attempts"]) for row in cli.json("units", name)}
    assert [rows[each.uid] for each in (*calls, replica)] == [(DONE, 3), (FAILED, 2), (DONE, 2)]
    assert cli.json("status", name)["closed"]
