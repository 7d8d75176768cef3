"""Calls from a forked child are stored, or they raise."""

import textwrap

import pytest

from pilot import Session, list_sessions
from tests.support import run_script

PRELUDE = """
import multiprocessing, os, sys, threading, time
import pilot

name, fork = sys.argv[1], multiprocessing.get_context("fork")
negate = pilot.task(lambda n: -n)

def open_session():
    session = pilot.Session(name=name)
    manager = pilot.UnitManager(session)
    manager.add_pilots(pilot.PilotManager(session).submit_pilots({"cores": 1}))
    return session, manager

def in_process(target, *args):
    (child := fork.Process(target=target, args=args)).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0, child.exitcode

def reconnect_and_call(first):
    pilot.Session(uid=name)
    negate.map(range(first, first + 10))
"""


def run(folder, name, source):
    return run_script(folder, PRELUDE + textwrap.dedent(source), name).strip()


def test_children_that_reconnect_lose_no_call_however_they_end(url, tmp_path, name):
    source = """
        if __name__ == "__main__":
            session, manager = open_session()
            in_process(reconnect_and_call, 0)
            for first, method in ((10, "fork"), (30, "spawn")):
                with multiprocessing.get_context(method).Pool(1) as pool:  # Its end terminates the worker.
                    pool.map(reconnect_and_call, [first, first + 10])
            with pilot.batch():
                negate.distribute(50)
                if os.fork() == 0:
                    reconnect_and_call(51)
                    os._exit(0)
                os.wait()
            print(sorted(-unit.result() for unit in manager.get_units()))
            session.close()
    """
    assert run(tmp_path, name, source) == str(list(range(61)))


def test_a_child_that_imports_pilot_only_after_the_fork_loses_no_call(tmp_path, session, manager):
    source = """
        import os, sys
        if os.fork() == 0:
            import pilot
            pilot.Session(uid=sys.argv[1])
            pilot.task(abs).map(range(10))
            os._exit(0)
        os.wait()
    """
    run_script(tmp_path, source, session.uid)
    assert [unit.result() for unit in manager.get_units()] == list(range(10))


def test_a_child_without_a_session_ends_like_a_script(tmp_path, name):
    run(tmp_path, name, "in_process(negate.map, range(5))")
    (uid,) = list_sessions()
    with Session(uid=uid) as session:
        assert session.closed
        assert session.status()["units"]["Done"] == 5


def test_an_inherited_session_refuses_calls_and_sends_nothing_of_the_parent(url, tmp_path, name):
    source = """
        session, manager = open_session()
        large, executor = pilot.task(bytes).distribute(1 << 20), pilot.Executor(manager)
        large.wait()
        waiting = manager.submit_units({"command": "sleep 600"})

        def child():
            assert len(large.result()) == 1 << 20
            for call in (lambda: negate.distribute(1), lambda: executor.submit(abs, 1), waiting.wait, waiting.cancel):
                try:
                    call()
                except pilot.IncorrectState as error:
                    assert f"uid={name!r}" in str(error)
                else:
                    sys.exit(f"{call} did not raise")
            executor.shutdown()
            session.close()

        future = executor.submit(abs, -7)
        in_process(child)
        assert not session.closed
        waiting.cancel()
        print(future.result(), len(manager.list_units()))
        session.close()
    """
    assert run(tmp_path, name, source) == "7 3"


def test_children_are_forked_while_other_threads_hold_locks_and_write(url, tmp_path, name):
    source = """
        session, manager = open_session()
        done, made = threading.Event(), []

        def submit():
            while not done.is_set():
                made.append(manager.submit_units({"function": abs, "args": [1]}))

        def child(first):
            made[0].wait(timeout=0)
            reconnect_and_call(first)

        made.append(negate.distribute(0))
        (thread := threading.Thread(target=submit, daemon=True)).start()
        for first in range(0, 100, 10):
            in_process(child, first)
        done.set()
        thread.join()

        def hold(held, released):
            with session._connection.mirror._reading, session._connection.mirror.changed, context._targets_lock:
                held.set()
                released.wait()

        from pilot.functions import context
        threading.Thread(target=hold, args=(held := threading.Event(), released := threading.Event())).start()
        held.wait()
        try:
            in_process(child, 100)
        finally:
            released.set()
        print(manager.wait_units().count("Done") - len(made))
        session.close()
    """
    assert run(tmp_path, name, source) == "110"


def test_a_child_outlives_the_parents_connections(tmp_path, name):
    """Without file locks of its own, the child would write to a log that the last process to close has deleted."""
    source = """
        from pilot.client.connection.addresses import resolve_address
        from pilot.store import connect

        parent, opened, closed = connect(resolve_address()), fork.Event(), fork.Event()

        def child():
            own = connect(resolve_address())
            opened.set()
            closed.wait()
            own.put("blobs", "s", [("a", 1, b"kept")])

        (process := fork.Process(target=child)).start()
        opened.wait()
        parent.close()
        closed.set()
        process.join()
        print(connect(resolve_address()).find("blobs", {}, ["body"]))
    """
    assert run(tmp_path, name, source) == "[(b'kept',)]"


@pytest.mark.parametrize("calls_first", [False, True])
def test_the_child_of_a_worker_submits_to_the_workers_session(tmp_path, name, calls_first):
    source = f"""
        @pilot.task
        def parent():
            if {calls_first}:
                negate.distribute(100)
            (child := multiprocessing.get_context("fork").Process(target=negate.map, args=(range(10),))).start()
            child.join()
            return child.exitcode

        session, manager = open_session()
        print(parent.distribute().result(), manager.wait_units().count("Done"))
        session.close()
    """
    assert run(tmp_path, name, source) == f"0 {11 + calls_first}"
