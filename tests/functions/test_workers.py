"""Function units and the workers that run them. The functions are local, so that they travel by value."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

from pilot import CANCELED, DONE, EXECUTING, FAILED, BadParameter, Session, UnitFailed, task
from pilot.values import packed
from tests.support import eventually, is_running, manager_with, run_script


def test_crashes_fail_only_their_own_units(url, manager):
    def work(number):
        if number == 10:
            ctypes.string_at(0)
        if number == 20:
            os._exit(0)
        if number == 30:
            ctypes.PyDLL(None).sleep(600)  # keeps the GIL
        return number

    units = manager.submit_units([{"function": work, "args": [number]} for number in range(50)])
    others = [number for number in range(50) if number not in (10, 20, 30)]
    assert [units[number].result() for number in others] == others
    assert manager.wait_units([units[10], units[20]]) == [FAILED, FAILED]
    assert "SIGSEGV" in units[10].reason and units[10].exit_code == -signal.SIGSEGV
    with pytest.raises(UnitFailed, match="exited with code 0 before the function returned"):
        units[20].result()
    assert units[30].wait(EXECUTING) == EXECUTING
    units[30].cancel()
    assert units[30].wait() == CANCELED
    assert manager.get_pilots()[0].state == "Active"


def test_what_can_travel(url, tmp_path):
    (tmp_path / "beside.py").write_text(
        "import threading, pilot\n"
        "LOCK = threading.Lock()\n"
        "def twice(x): return 2 * x\n"
        "@pilot.task\n"
        "def locked(x):\n"
        "    with LOCK: return x + 1\n"
    )
    source = """
        import dataclasses, threading
        import beside, pilot

        @dataclasses.dataclass
        class Point:
            x: int

        class Odd(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")
                self.second = second

        def odd():
            raise Odd(1, 2)

        with pilot.Session() as session:
            assert pilot.task(lambda x: x + 1).distribute_and_wait(1) == 2
            assert pilot.task(lambda p: Point(p.x + 1)).distribute_and_wait(Point(1)) == Point(2)
            assert pilot.task(beside.twice).distribute_and_wait(4) == 8
            assert beside.locked.with_options(retries=1).distribute_and_wait(4) == 5
            try:
                pilot.task(odd).distribute_and_wait()
            except Odd as error:
                print(error, error.second)
            manager = session.get_unit_managers()[0]
            try:
                manager.submit_units([{"function": abs, "args": [1]}, {"function": id, "args": [threading.Lock()]}])
            except pilot.BadParameter as error:
                print(error)
            unit = pilot.task(lambda: (x for x in "ab")).distribute()
            print(unit.wait(), unit.reason)
            print(len(manager.list_units()))
    """
    odd, lock, generator, count = run_script(tmp_path, source).splitlines()
    assert odd == "1 and 2 2"
    assert "Unit 2 of 2" in lock and "_thread.lock" in lock
    assert generator.startswith("Failed its result cannot be sent back") and "generator" in generator
    assert count == "6"


def test_fifty_megabytes(url, manager):
    def complain(size):
        raise ValueError("x" * size)

    size = 50_000_000
    data = os.urandom(1000) * (size // 1000)
    assert task(lambda data: data[::-1]).distribute_and_wait(data) == data[::-1]
    unit = task(complain).distribute(size)
    with pytest.raises(ValueError, match=r"^x") as caught:
        unit.result()
    assert len(str(caught.value)) == size
    assert len(unit.reason) < 1000


def test_a_worker_keeps_its_gpu_and_thread_settings(url, session):
    manager_with(session, {"cores": 2, "gpus": ["a", "b"]})

    @task
    def look(change=None):
        os.environ.update(change or {})
        return os.getpid(), tuple(os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MINE"))

    wanted = [
        ({}, ("", "1", None)),
        ({"cores": 2}, ("", "2", None)),
        ({"gpus": 2}, ("a,b", "1", None)),
        ({"environment": {"MINE": "1", "OMP_NUM_THREADS": 7}}, ("", "7", "1")),
    ]
    pids = {}
    for options, settings in wanted * 2:
        pid, seen = look.with_options(**options).distribute_and_wait()
        assert seen == settings
        assert pids.setdefault(settings, pid) == pid
    assert len(set(pids.values())) == len(wanted)

    look.distribute_and_wait({"CUDA_VISIBLE_DEVICES": "b"})
    assert look.distribute_and_wait()[1] == ("", "1", None)
    # One that may hold memory on a device makes way for the device's next user.
    assert look.with_options(gpus=0.5).distribute_and_wait()[1][0] in "ab"
    eventually(lambda: not is_running(pids["a,b", "1", None]))


def test_another_python_version_is_refused_before_loading(url, manager, monkeypatch, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    trap, real = Trap(), packed.python_version()
    monkeypatch.setattr(packed, "python_version", lambda: "3.9")
    function, command = manager.submit_units([{"function": lambda _: trap, "args": [trap]}, {"command": "echo fine"}])
    assert command.result() == "fine\n"
    assert function.wait() == FAILED
    assert "Python 3.9" in function.reason and f"Python {real}" in function.reason
    assert not (tmp_path / "loaded").exists()


def test_output_and_exceptions(url, manager, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quiet = task(os.getcwd).distribute()
    assert quiet.result() == str(tmp_path)
    assert (quiet.stdout, quiet.exit_code, os.path.exists(quiet.sandbox)) == ("", 0, False)

    @task
    def talk(word):
        print(word, end="")
        ctypes.CDLL(None).printf(b"C")
        subprocess.run(["sh", "-c", f"echo {word} >&2"])
        return os.environ["PILOT_UNIT_ID"]

    for word, unit in zip("abcd", talk.map("abcd"), strict=True):
        assert (unit.result(), unit.stdout, unit.stderr) == (unit.uid, f"{word}C", f"{word}\n")
    loud = task(print).distribute("x" * 1_000_000)
    loud.wait()
    assert Path(loud.sandbox, "STDOUT").stat().st_size == 1_000_001 and "cut" in loud.stdout
    Path("in.txt").write_text("given")
    task(lambda: print(input()), stdin="in.txt", stdout="out.txt").distribute_and_wait()
    assert Path("out.txt").read_text() == "given\n"

    def fail():
        try:
            {}["inner"]
        except KeyError as error:
            raise ValueError("outer") from error

    unit = task(fail).distribute()
    with pytest.raises(ValueError, match="outer") as caught:
        unit.result()
    assert isinstance(caught.value.__cause__, KeyError)
    frame = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (frame.filename, frame.name, frame.line) == (__file__, "fail", 'raise ValueError("outer") from error')
    assert unit.reason == "it raised ValueError: outer" and "KeyError" in unit.stderr

    def unpicklable():
        raise RuntimeError("held", threading.Lock())

    with pytest.raises(UnitFailed, match=r"RuntimeError.*held"):
        task(unpicklable).distribute_and_wait()
    with pytest.raises(UnitFailed, match="SystemExit: 3"):
        task(sys.exit).distribute_and_wait(3)

    running = task(lambda: (print("so far"), time.sleep(600))).distribute()
    eventually(lambda: running.stdout == "so far\n")
    assert talk.distribute(word=quiet).description.kwargs == {"word": quiet}


def test_limits_retries_and_leftovers(url, manager, tmp_path):
    def flaky():
        print("try", os.environ["PILOT_ATTEMPT"])
        return 1 / (os.environ["PILOT_ATTEMPT"] == "3")

    def hog():
        held = b"x" * 300_000_000
        time.sleep(600)
        return held

    retried = task(flaky, retries=2).distribute()
    late = task(time.sleep, timeout=0.5).distribute(600)
    large = task(hog, memory_limit="100M").distribute()
    assert (retried.result(), retried.stdout, len(retried.attempts)) == (1, "try 3\n", 3)
    assert late.wait() == FAILED and "timeout" in late.reason
    assert large.wait() == FAILED and "memory_limit" in large.reason

    pid = task(os.getpid, cores=2)
    warm = pid.distribute_and_wait()
    fresh = pid.with_options(isolate=True).distribute_and_wait()
    assert fresh != warm == pid.distribute_and_wait() and not is_running(fresh)
    os.kill(warm, signal.SIGKILL)
    eventually(lambda: not is_running(warm))
    assert pid.distribute_and_wait() != warm

    daemon = task(subprocess.check_output).distribute(["sh", "-c", "setsid sleep 600 >/dev/null & echo $!"])
    assert daemon.wait() == DONE and not is_running(int(daemon.result()))
    held = task(os.sched_getaffinity).distribute(0)
    assert sorted(held.result()) == (held.execution_locations[0].cores or sorted(os.sched_getaffinity(0)))
    with pytest.raises(UnitFailed, match="nowhere"):
        task(int, cwd=tmp_path / "nowhere").distribute_and_wait()

    with Session(), pytest.raises(BadParameter, match="another Session"):
        task(abs).distribute(held)


def test_warm_workers_never_serve_an_edited_module(manager, tmp_path):
    source = """
        import importlib, pathlib, sys, helper, pilot

        manager = pilot.UnitManager.reconnect(sys.argv[1])
        ask = pilot.task(lambda: helper.version())
        print(ask.distribute_and_wait())
        pathlib.Path("helper.py").write_text("def version(): return 'reloaded'")
        importlib.reload(helper)
        print(ask.distribute_and_wait())
    """
    for version in ("old", "newer"):
        (tmp_path / "helper.py").write_text(f"def version(): return {version!r}")
        assert run_script(tmp_path, source, manager.uid) == f"{version}\nreloaded\n"
