"""Paths that block, large inputs, and an agent whose own threads fail."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from pilot import ACTIVE, CANCELED, COPY, DONE, EXECUTING, FAILED, DatabaseError, Session
from tests.faults.tools import Gate, agent_of, require_namespaces, service_of
from tests.servers import require
from tests.support import eventually, is_running, manager_with


def fifo(folder, name="pipe"):
    os.mkfifo(folder / name)
    return folder / name


def await_blocked(unit, path):
    eventually(lambda: f"waits for {path} " in (unit.reason or ""), what=f"a wait for {path}")
    assert unit.state == EXECUTING


def test_staging_that_stalls_names_its_path_and_goes_on_when_that_comes_free(manager, tmp_path):
    (source := tmp_path / "leased").write_text("data")
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with source.open("r+") as file:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # Another process's `open` now blocks.
        unit = manager.submit_units({"command": "cat leased", "input_staging": {"source": source, "action": COPY}})
        await_blocked(unit, f"the staging of {source}")
    signal.signal(signal.SIGIO, previous)
    assert (unit.result(), unit.reason) == ("data", None)


@pytest.mark.parametrize("work", [{"command": "cat"}, {"function": input}], ids=["command", "function"])
def test_a_unit_that_waits_for_a_pipe_can_be_stopped_and_holds_up_nothing(manager, tmp_path, work):
    pipe = fifo(tmp_path)
    cancelled = manager.submit_units({**work, "stdin": pipe})
    await_blocked(cancelled, pipe)
    assert manager.submit_units({"command": "echo beside"}).result() == "beside\n"
    timed_out = manager.submit_units({**work, "stdin": pipe, "timeout": 2})
    cancelled.cancel()
    assert manager.wait_units([cancelled, timed_out]) == [CANCELED, FAILED]
    assert timed_out.reason.startswith(f"it ran longer than its timeout of 2 s, while it waited for {pipe}")

    reader = manager.submit_units({**work, "stdin": pipe})
    await_blocked(reader, pipe)
    pipe.write_text("at last\n")
    assert reader.result().strip() == "at last"


def test_a_stopped_unit_does_not_stay_behind_as_the_pipes_reader(manager, tmp_path):
    pipe = fifo(tmp_path)
    unit = manager.submit_units({"command": "cat", "stdin": pipe})
    await_blocked(unit, pipe)
    unit.cancel()
    assert unit.wait() == CANCELED
    assert manager.submit_units({"command": "true"}).wait() == DONE
    with pytest.raises(OSError, match="No such device or address"):
        os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)


def test_output_to_a_pipe_waits_for_its_reader_and_arrives_whole(manager, tmp_path):
    works = [{"command": "printf '%05000000d\\n' 0"}, {"function": print, "args": ["0" * 5_000_000]}]
    for number, work in enumerate(works):
        pipe = fifo(tmp_path, f"pipe{number}")
        unit = manager.submit_units({**work, "stdout": pipe})
        await_blocked(unit, pipe)
        assert pipe.read_text() == "0" * 5_000_000 + "\n"
        assert unit.wait() == DONE


def test_a_function_whose_output_is_not_read_can_be_cancelled(manager, tmp_path):
    pipe = fifo(tmp_path)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    try:
        unit = manager.submit_units({"function": print, "args": ["0" * 5_000_000], "stdout": pipe})
        await_blocked(unit, pipe)
        assert manager.submit_units({"function": abs, "args": [-1]}).result() == 1
        unit.cancel()
        assert unit.wait() == CANCELED
    finally:
        os.close(reader)


def test_a_blocked_unit_does_not_hold_up_its_pilots_end(url, manager, tmp_path):
    (pilot,) = manager.get_pilots()
    unit = manager.submit_units({"command": "cat", "stdin": (pipe := fifo(tmp_path))})
    await_blocked(unit, pipe)
    pilot.cancel()
    assert pilot.wait() == CANCELED
    assert "while it waited for" in unit.attempts[0].reason


STALLED_MOUNT = """
    import ctypes, os
    from pilot import Session
    from tests.support import eventually, manager_with

    # No daemon answers this FUSE mount, so every access to it blocks until its descriptor is closed.
    stalled, device, libc = os.path.abspath("stalled"), os.open("/dev/fuse", os.O_RDWR), ctypes.CDLL(None)
    os.mkdir(stalled)
    with open(f"{stalled}/tool", "w") as tool:
        tool.write(f"#!/bin/sh\\ntouch {os.getcwd()}/ran\\n")
    os.chmod(f"{stalled}/tool", 0o755)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert libc.mount(b"stalled", stalled.encode(), b"fuse", 0, options) == 0
    with Session() as session:
        manager = manager_with(session)
        works = [
            {"executable": f"{stalled}/tool"},
            {"command": "true", "cwd": stalled},
            {"command": "true", "stdout": f"{stalled}/out"},
            {"function": abs, "args": [1], "cwd": stalled},
            {"function": abs, "args": [1], "stderr": f"{stalled}/err"},
        ]
        units = manager.submit_units([{**work, "cores": 0} for work in works])
        eventually(lambda: all(f"waits for {stalled}" in (unit.reason or "") for unit in units))
        assert manager.submit_units({"command": "echo beside"}).result() == "beside\\n"
        assert manager.submit_units({"function": abs, "args": [-1]}).result() == 1
        manager.cancel_units(units)
        assert manager.wait_units(units) == ["Canceled"] * len(units)
        left = manager.submit_units(works)
        eventually(lambda: "waits for /" in (left[0].reason or ""))
        (pilot,) = manager.get_pilots()
        pilot.cancel()
        print(pilot.wait(), "|", pilot.reason)
        manager.cancel_units(left)
"""


def test_a_stalled_file_system_holds_up_only_the_units_that_use_it(tmp_path):
    require_namespaces()
    require(not os.access("/dev/fuse", os.W_OK) and "This needs /dev/fuse")
    command = ["unshare", "--mount", sys.executable, "-c", textwrap.dedent(STALLED_MOUNT)]
    environment = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(os.path.dirname(__file__)))}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Canceled") and "could not confirm" not in done.stdout


# The store's reads or writes of the test's values wait for a file. Much larger values would pass the agent by.
SLOW_BLOBS = """
    import os, time
    from pilot.agent.link import link
    from pilot.store.blobs import Blobs

    link._SMALL_FETCH = 100_000

    def slow(method, size):
        def slowed(self, value, *more):
            while 200_000 <= size(value) < 201_000 and not os.path.exists({key!r}):
                open({key!r} + ".awaited", "w").close()
                time.sleep(0.05)
            return method(self, value, *more)
        return slowed

    Blobs.read = slow(Blobs.read, lambda value: getattr(value, "size", 0))
    Blobs.write = slow(Blobs.write, lambda blobs: sum(blob.size for blob in blobs))
"""


def heartbeats_of(session):
    return sum(each.counter for each in session._connection.store.records.heartbeats(role="AGENT"))


def test_a_large_value_holds_up_neither_heartbeats_nor_other_orders(url, short_lease, tamper, open_session, tmp_path):
    tamper(SLOW_BLOBS.format(key=str(tmp_path / "key")), "pilot.agent")
    session = open_session()
    manager = manager_with(session, {"cores": 4})
    gate = Gate(tmp_path)
    running = manager.submit_units(gate.unit())
    gate.await_try()
    kept, dropped = manager.submit_units([{"function": len, "args": [bytes([n]) * 200_000]} for n in (1, 2)])
    eventually((tmp_path / "key.awaited").exists)
    manager.cancel_units([running, dropped])
    assert manager.wait_units([running, dropped]) == [CANCELED, CANCELED]
    assert manager.submit_units({"function": abs, "args": [-1]}).result() == 1
    large_result = manager.submit_units({"function": bytes, "args": [200_000]})
    before = heartbeats_of(session)
    eventually(lambda: heartbeats_of(session) > before + 4)
    (tmp_path / "key").touch()
    assert (kept.result(), len(large_result.result()), dropped.attempts) == (200_000, 200_000, [])


BROKEN_PART = """
    import os, time
    from {module} import {owner} as owner

    def broken(*arguments, original=owner.{method}):
        if os.path.exists({key!r}):
            {fault}
        return original(*arguments)

    owner.{method} = broken
"""


@pytest.mark.parametrize(
    ("part", "fault", "said"),
    [
        ("pilot.agent.reactor Reactor turn", "time.sleep(600)", "fell silent"),
        ("pilot.agent.reactor Reactor turn", "1 / 0", "its loop thread raised ZeroDivisionError"),
        ("pilot.store.inbox Inbox send", "1 / 0", "its reports thread raised ZeroDivisionError"),
        ("pilot.store.journal Journal orders", "1 / 0", "its orders thread raised ZeroDivisionError"),
    ],
)
def test_a_stuck_loop_or_a_dead_thread_fails_the_pilot(short_lease, tamper, open_session, tmp_path, part, fault, said):
    names = dict(zip(("module", "owner", "method"), part.split(), strict=True))
    tamper(BROKEN_PART.format(**names, fault=fault, key=str(tmp_path / "key")), "pilot.agent")
    manager = manager_with(open_session())
    (pilot,) = manager.get_pilots()
    pilot.wait(ACTIVE)
    agent = agent_of(pilot)
    (tmp_path / "key").touch()
    manager.submit_units({"command": "true"})
    assert pilot.wait() == FAILED
    assert said in f"{pilot.reason} {pilot.log}"
    assert not is_running(agent.pid)


def test_an_agent_leaves_when_its_store_is_deleted(short_lease, tmp_path):
    (folder := tmp_path / "store").mkdir()
    session = Session(f"sqlite:///{folder}/pilot.db")
    manager, gate = manager_with(session), Gate(tmp_path)
    manager.submit_units(gate.unit())
    pid, agent, service = gate.await_try(), agent_of(manager.get_pilots()[0]), service_of(session)
    for process in (service.parent(), service):  # The service would cancel the pilot.
        process.suspend()
    try:
        shutil.rmtree(folder)
        eventually(lambda: not is_running(agent.pid) and not is_running(pid))
    finally:
        for process in (service.parent(), service):
            process.kill()
        with contextlib.suppress(DatabaseError):
            session.detach()
