"""What goes wrong on the client's own threads reaches the script, and chains of callbacks hold a wait."""

import contextlib
import re
import sys
import threading
import time

import pytest

import pilot
from pilot import DONE, FAILED, Executor, IncorrectState, Session, Stalled, UnitFailed, UnitManager, task
from pilot.client.connection import connection, health, service_starter
from pilot.client.connection.callbacks import CallbackThread
from pilot.client.connection.mirror import Mirror
from pilot.functions.executor_calls import UnitFuture
from pilot.store import inbox
from tests.faults.tools import Gate, write_lock
from tests.servers.mongo import Mongod
from tests.support import eventually, manager_with, start_script

LINKS = 20


def chain(manager, links):
    """Each unit has ended before the callback that submits the next is registered."""

    def next_link(unit, state):
        if state == DONE and len(links) < LINKS:
            links.append(manager.submit_units({"function": abs, "args": [1]}))
            links[-1].wait()
            links[-1].register_callback(next_link)

    manager.submit_units({"function": abs, "args": [1]}).register_callback(next_link)


def test_a_managers_wait_outlasts_a_chain_of_callbacks(url, manager):
    chain(manager, links := [])
    assert manager.wait_units() == [DONE] * (LINKS + 1)
    assert len(links) == LINKS


def test_a_with_block_outlasts_a_chain_of_callbacks():
    with Session() as session:
        chain(manager_with(session), links := [])
    assert [unit.state for unit in links] == [DONE] * LINKS


def test_a_units_wait_outlasts_a_chain_of_retries(manager):
    def retry(unit, state):
        if state == FAILED and len(unit.attempts) < 6:
            manager.retry_units(unit)
            unit.wait()

    unit = manager.submit_units({"command": "false"})
    unit.register_callback(retry)
    assert (unit.wait(), len(unit.attempts)) == (FAILED, 6)


def test_a_chain_on_another_manager_holds_no_wait(session, manager):
    other, stop = manager_with(session, {"cores": 1}), threading.Event()

    def again(unit, state):
        if not stop.wait(0.01):
            unit.register_callback(again)

    endless = other.submit_units({"command": "true"})
    endless.wait()
    endless.register_callback(again)
    try:
        assert manager.submit_units({"command": "true"}).wait() == DONE
        assert manager.wait_units() == [DONE]
    finally:
        stop.set()


def broken(*_):
    raise ModuleNotFoundError("No module named 'pilot.moved'")


@pytest.mark.parametrize(
    ("thread", "owner", "method"),
    [
        ("journal", Mirror, "_apply"),
        ("outbox", inbox.Inbox, "send"),
        ("callbacks", CallbackThread, "_call"),
        ("futures", UnitFuture, "on_start"),
    ],
)
def test_a_thread_that_dies_ends_every_wait_and_call(thread, owner, method, tmp_path, monkeypatch):
    manager = manager_with(Session())
    running, original = manager.submit_units(Gate(tmp_path).unit()), getattr(owner, method)
    running.wait("Executing")

    deaths = []

    def once_on_that_thread(*arguments):
        if threading.current_thread().name == f"pilot-{thread}" and not deaths:
            deaths.append(thread)
            broken()
        return original(*arguments)

    monkeypatch.setattr(owner, method, once_on_that_thread)
    manager.register_callback(lambda *_: None)
    future = Executor(manager).submit(time.sleep, 600)
    message = f"pilot-{thread} has died of ModuleNotFoundError.*reinstalled"
    for call in (lambda: future.result(30), running.wait, manager.wait_units, lambda: task(abs).distribute(1)):
        with pytest.raises(IncorrectState, match=message):
            call()


@pytest.mark.parametrize("opening", ["pilot.UnitManager(pilot.Session())", ""])
def test_a_death_that_no_call_has_raised_fails_the_script_at_exit(tmp_path, opening):
    source = f"""
        import threading, pilot
        from pilot.client.connection.mirror import Mirror
        {opening}
        pilot.task(abs).distribute(1).wait("Scheduling")
        (journal,) = [each for each in threading.enumerate() if each.name == "pilot-journal"]
        Mirror.catch_up = None
        journal.join()
        unclosed = open("kept", "w")
        unclosed.write("flushed")
    """
    with start_script(tmp_path, source) as script:
        said = script.communicate(timeout=60)[1]
    assert script.returncode == 1
    assert re.match("pilot: Session .*pilot-journal has died of TypeError", said.splitlines()[-1])
    assert (tmp_path / "kept").read_text() == "flushed"


@pytest.fixture(params=["refused", "unencodable", "unprepared"])
def spoiled(request, monkeypatch):
    """A `with` block in which no background batch gets through, and the words that say why."""

    def unencodable(messages, encode=inbox.encode):
        if isinstance(messages, list):
            raise OverflowError("too large")
        return encode(messages)

    patch, why = {
        "refused": ((inbox, "encode", lambda messages: b"\x91\x91\xa5Newer"), "cannot read this request"),
        "unencodable": ((inbox, "encode", unencodable), "cannot be stored .OverflowError: too large"),
        "unprepared": ((connection.Outbox, "submission", broken), "No module named 'pilot.moved'"),
    }[request.param]

    @contextlib.contextmanager
    def block(session):
        with monkeypatch.context() as patcher:
            patcher.setattr(*patch)
            yield why
            session._connection.settle()

    return block


def test_a_background_batch_that_does_not_get_through_fails_its_units(url, session, manager, spoiled, caplog):
    absolute, executor = task(abs), Executor(manager)
    assert absolute.distribute(-1).result() == 1
    with spoiled(session) as why:
        units = [absolute.distribute(1), *absolute.map([2, 3]), pilot.spawn(lambda: 4)]
        future = executor.submit(abs, 5)
        absolute.distribute(6)  # Nobody keeps this one.
    for result in (lambda: future.result(30), *(unit.result for unit in units)):
        with pytest.raises(UnitFailed, match=f"Failed: it could not be submitted: .*{why}"):
            result()
    with pytest.raises(IncorrectState, match=f"6 calls could not be submitted.*{why}"):
        manager.wait_units()
    assert "could not be submitted" in caplog.text
    assert absolute.distribute(-7).result() == 7
    assert manager.wait_units() == [DONE] * 2


@pytest.mark.parametrize("spoiled", ["refused"], indirect=True)
def test_the_child_of_a_unit_that_never_got_through_does_not_hang(session, manager, spoiled):
    with spoiled(session):
        parent = task(abs).distribute(1)
    with pytest.raises(Stalled, match=parent.uid):
        task(abs).distribute(parent).result()


def test_a_wait_gives_up_on_a_service_that_cannot_be_started(monkeypatch):
    """So it is while the package is uninstalled."""
    monkeypatch.setattr(sys, "executable", "false")
    monkeypatch.setattr(service_starter, "_START_TIMEOUT", 0.01)
    monkeypatch.setattr(service_starter, "_MOST_STARTS", 2)
    with pytest.raises(Stalled, match=r"service does not start\. Check that Pilot is still installed"):
        UnitManager(Session())


@pytest.mark.parametrize("store", ["sqlite", "mongo"])
def test_a_wait_keeps_telling_of_an_outage(store, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(health, "REMINDER_INTERVAL", 0.2)
    monkeypatch.setattr("pilot.store.backends.sqlite._LOCK_WAIT", 0.2)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Mongod(tmp_path / "mongod")) if store == "mongo" else None
        url = f"{server.url}/outage" if server else f"sqlite:///{tmp_path}/store.db"
        gate = Gate(tmp_path)
        unit = manager_with(stack.enter_context(Session(url))).submit_units(gate.unit())
        unit.wait("Executing")
        with contextlib.ExitStack() as outage:
            if server:
                server.kill()
                outage.callback(server.start)
            else:
                outage.enter_context(write_lock(url))
            gate.open()
            eventually(lambda: unit.wait(timeout=0.1) and "Still trying, after" in caplog.text)
        assert unit.wait() == DONE
        eventually(lambda: "can be used again" in caplog.text)
