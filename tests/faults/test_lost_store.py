"""A store that is deleted, replaced, dropped, cut short or corrupt is an error at once, and stays one."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time

import apsw
import pymongo
import pytest

from pilot import DatabaseError, Executor, Session, task
from pilot.client.connection.addresses import resolve_address
from pilot.model.errors import StoreLost
from pilot.store import connect
from tests.faults.tools import Gate
from tests.support import eventually, manager_with, start_script


def drop(address, collection=None):
    with pymongo.MongoClient(address.url) as client:
        client[address.database].drop_collection(collection) if collection else client.drop_database(address.database)


def drop_and_set_up_again(address):
    drop(address)
    connect(address).close()


def replace(address):
    other = resolve_address(f"{address.url}.other")
    connect(other).close()
    os.replace(other.path, address.path)


def overwrite(address):
    for name in (address.path, f"{address.path}-wal"):
        with open(name, "r+b") as file:
            file.write(b"\xff" * os.path.getsize(name))


# Each kind of harm has what the error says of it.
SQLITE_HARM = {
    "deleted": (lambda address: address.path.unlink(), "is gone: its file was deleted"),
    "folder deleted": (lambda address: shutil.rmtree(address.path.parent), "is gone: its file was deleted"),
    "log deleted": (lambda address: os.unlink(f"{address.path}-wal"), "is gone: its write-ahead log"),
    "replaced": (replace, "is gone: its file was replaced"),
    "emptied": (lambda address: os.truncate(address.path, 0), "is damaged"),
    "log cut short": (lambda address: os.truncate(f"{address.path}-wal", 100), "is damaged"),
    "overwritten": (overwrite, "is damaged"),
}
MONGO_HARM = {
    "dropped": (drop, "is gone: the database .* was dropped"),
    "dropped and set up again": (drop_and_set_up_again, "is gone: the database .* was dropped or replaced"),
    "collection dropped": (lambda address: drop(address, "blobs"), "is damaged: its collection 'blobs' was dropped"),
}
HARM = SQLITE_HARM | MONGO_HARM


@pytest.fixture
def address(request, harm, tmp_path, name):
    if harm in MONGO_HARM:
        return resolve_address(f"{request.getfixturevalue('mongod').url}/{name}")
    return resolve_address(f"sqlite:///{tmp_path}/store/pilot.db")


@pytest.mark.parametrize("harm", HARM)
def test_a_back_end_raises_for_good(address, harm):
    do_harm, message = HARM[harm]
    with contextlib.closing(connect(address)) as backend, contextlib.closing(connect(address)) as writer:
        writer.put("blobs", "s", [("a", 1, b"kept")])
        assert backend.count("blobs", {}) == 1
        writer.put("blobs", "s", [("b", 1, b"kept")])
        backend.verify()
        do_harm(address)
        with pytest.raises(StoreLost, match=message):
            backend.find("blobs", {"session": "s"}, ["body"])
            backend.verify()
        backend.close()
        with pytest.raises(StoreLost, match=f"{message}.*backup"):
            backend.send("s", "writer", 1, b"")


@pytest.mark.parametrize("harm", ["deleted", "emptied", "dropped"])
def test_a_store_that_should_exist_is_not_made_anew(address, harm):
    connect(address).close()
    connect(address, create=False).close()
    HARM[harm][0](address)
    for _ in range(2):
        with pytest.raises(StoreLost):
            connect(address, create=False)


def test_a_vacuum_is_no_harm(tmp_path):
    address = resolve_address(f"sqlite:///{tmp_path}/pilot.db")
    with contextlib.closing(connect(address)) as backend, contextlib.closing(apsw.Connection(str(address.path))) as db:
        backend.put("blobs", "s", [("large", 1, bytes(8 << 20)), ("small", 1, b"kept")])
        backend.delete("blobs", {"uid": "large"})
        size = address.path.stat().st_size
        db.execute("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        assert address.path.stat().st_size < size
        db.execute("INSERT INTO spills VALUES('s', 'grown', 1, zeroblob(100000))")
        assert backend.find("blobs", {}, ["body"]) == [(b"kept",)]


@pytest.mark.parametrize("harm", ["deleted", "emptied", "dropped"])
def test_submits_waits_and_results_raise(address, harm, tmp_path):
    do_harm, message = HARM[harm]
    session = Session(address.url)
    manager = manager_with(session, {"cores": 1})
    large = task(bytes).distribute(1 << 20)
    large.wait()
    running = manager.submit_units(Gate(tmp_path).unit())
    future = Executor(manager).submit(time.sleep, 600)
    session._connection.settle()
    do_harm(address)
    for call in (
        lambda: manager.submit_units({"command": "true"}),
        lambda: task(abs).distribute(1),
        lambda: future.result(30),
        running.result,
        lambda: running.wait(timeout=0),
        large.result,
        manager.wait_units,
        manager.counts,
        session.close,
    ):
        with pytest.raises(DatabaseError, match=message):
            call()


@pytest.mark.parametrize("harm", ["deleted", "emptied", "dropped"])
def test_a_script_and_a_command_that_wait_end_with_the_error(address, harm, tmp_path, name, monkeypatch):
    do_harm, message = HARM[harm]
    monkeypatch.setenv("PILOT_DB_URL", address.url)
    source = """
        import sys, pilot
        from tests.support import manager_with
        with pilot.Session(name=sys.argv[1]) as session:
            manager_with(session, {"cores": 1}).submit_units({"command": "sleep 600"}).wait("Executing")
            print(flush=True)
    """
    with start_script(tmp_path, source, name, env=os.environ | {"PYTHONPATH": os.getcwd()}) as script:
        script.stdout.readline()
        words = [sys.executable, "-c", "import pilot.cli; pilot.cli.main()", "wait", name]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as command:
            with contextlib.closing(connect(address)) as backend:
                eventually(lambda: backend.count("beats", {"session": name, "role": "SCRIPT"}) == 2)
            do_harm(address)
            for process in (script, command):
                said = process.communicate(timeout=30)[1]
                assert process.returncode != 0
                assert re.search(message, said.splitlines()[-1])
                assert "are kept" not in said


@pytest.mark.parametrize("harm", ["deleted", "dropped"])
def test_calls_that_are_sent_to_a_lost_store_at_exit_fail_the_script(address, harm, tmp_path):
    source = """
        import sys, pilot
        pilot.UnitManager(pilot.Session(sys.argv[1]))
        print(flush=True)
        input()
        pilot.task(abs).distribute(1)
    """
    with start_script(tmp_path, source, address.url, stdin=subprocess.PIPE) as script:
        script.stdout.readline()
        HARM[harm][0](address)
        said = script.communicate("\n", timeout=30)[1]
    assert script.returncode == 1
    assert re.search(HARM[harm][1], said)
