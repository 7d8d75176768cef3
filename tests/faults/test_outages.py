"""The store dies, freezes, loses replies, fills its disk or is opened from a second host."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from pymongo.errors import PyMongoError

from pilot import ACTIVE, DONE, EXECUTING, FAILED, DatabaseError, Session, UnitManager, task
from pilot.client.submit.cache import lookup
from pilot.store.backends.mongo import MongoBackend
from pilot.store.backends.sqlite import SqliteBackend
from tests.faults.tools import LEASE, Gate, finals, require_namespaces, write_lock
from tests.servers.mongo import Mongod, ReplicaSet
from tests.support import eventually, is_running, manager_with, processes_of

ROOMY = "2g"  # a tmpfs takes only the memory that its files do


def ride_out(manager, folder, outage):
    """A unit ends during `outage`, which outlasts the lease. Its child and a bystander must not notice."""
    folder.mkdir()
    ending, staying = Gate(folder, "ending"), Gate(folder, "staying")
    units = manager.submit_units([ending.unit(), staying.unit()])
    child = manager.submit_units({"command": f"echo ran >>{folder}/child", "depends_on": units[0]})
    manager.wait_units(units, EXECUTING)
    with outage:
        ending.open()
        eventually(lambda: not is_running(ending.await_try()))
        time.sleep(1.25 * LEASE)  # the length of the outage
    assert child.wait() == DONE
    staying.open()
    manager.wait_units()
    assert [(finals(unit), len(unit.attempts)) for unit in (*units, child)] == [([DONE], 1)] * 3
    assert (len(ending.tries), len(staying.tries), (folder / "child").read_text()) == (1, 1, "ran\n")
    assert [pilot.state for pilot in manager.get_pilots()] == [ACTIVE]


@contextlib.contextmanager
def between(begin, end):
    begin()
    try:
        yield
    finally:
        end()


def test_sqlite_takes_no_writes_for_longer_than_the_lease(tmp_path, short_lease, open_session):
    url = f"sqlite:///{tmp_path}/store.db"
    ride_out(manager_with(open_session(url)), tmp_path / "locked", write_lock(url))


def test_mongod_is_killed_and_later_frozen_for_longer_than_the_lease(tmp_path, short_lease):
    with Mongod(tmp_path / "mongod") as server, Session(f"{server.url}/outage") as session:
        manager = manager_with(session)
        ride_out(manager, tmp_path / "killed", between(server.kill, server.start))
        process = psutil.Process(server.pid)
        ride_out(manager, tmp_path / "frozen", between(process.suspend, process.resume))


def test_a_service_with_nothing_to_watch_does_not_wait_for_an_absent_store(tmp_path, pilot_home, monkeypatch):
    monkeypatch.setenv("PILOT_LEASE", "0.5")
    with Mongod(tmp_path) as server:
        session = Session(f"{server.url}/absent")
        UnitManager(session)
        server.kill()
        session.detach()
        eventually(lambda: not processes_of(pilot_home))


def test_a_submit_outlasts_an_outage_during_its_cache_lookup(manager, monkeypatch):
    failures, read = [DatabaseError("The store is away.")], lookup.cached_units

    def away_once(*arguments):
        if failures:
            raise failures.pop()
        return read(*arguments)

    monkeypatch.setattr(lookup, "cached_units", away_once)
    assert manager.submit_units({"command": "echo stored", "cache": True}).result() == "stored\n"
    assert not failures and len(manager.list_units()) == 1


def test_a_units_first_nested_call_outlasts_an_outage(url, manager):
    def parent():
        from pilot.client.api import session_state

        failures, connect = [DatabaseError("The store is away.")] * 3, session_state.connect

        def away_at_first(address):
            if failures:
                raise failures.pop()
            return connect(address)

        session_state.connect = away_at_first
        return task(abs).distribute_and_wait(-1), failures

    assert manager.submit_units({"function": parent, "isolate": True}).result() == (1, [])


def test_a_replica_set_loses_its_primary_in_mid_run(tmp_path):
    log = tmp_path / "log"
    with ReplicaSet(tmp_path) as servers, Session(servers.url, "failover") as session:
        manager = manager_with(session)

        def wave(numbers, **fields):
            return manager.submit_units([{"command": f"sleep 0.02; echo {n} >>{log}", **fields} for n in numbers])

        units = wave(range(60))
        units[10].wait()
        old = servers.primary()
        old.kill()
        assert manager.get_units(state=DONE)  # reads wait for the election too
        units += wave(range(60, 80), depends_on=units[-1])
        assert manager.wait_units() == [DONE] * 80
        assert servers.primary() is not old
        assert sorted(map(int, log.read_text().split())) == list(range(80))
        assert all(finals(unit) == [DONE] and len(unit.attempts) == 1 for unit in units)
        assert [pilot.state for pilot in manager.get_pilots()] == [ACTIVE]


def test_the_reply_to_every_committed_write_is_lost_once(url, tmp_path, tamper, monkeypatch, open_session):
    backend = SqliteBackend if url.startswith("sqlite") else MongoBackend
    source = f"""
        from {backend.__module__} import {backend.__name__} as Backend
        from pilot.model.errors import DatabaseError

        def losing(write):
            seen = set()
            def first_reply_lost(self, *arguments):
                reply = write(self, *arguments)
                if repr(arguments) in seen:
                    return reply
                seen.add(repr(arguments))
                with open({str(tmp_path / "lost")!r}, "a") as file:
                    print(write.__name__, file=file)
                raise DatabaseError("The reply was lost.")
            return first_reply_lost

        Backend.send, Backend.append = losing(Backend.send), losing(Backend.append)
    """
    tamper(source, "pilot.service", "pilot.agent")
    for method in ("send", "append"):
        monkeypatch.setattr(backend, method, getattr(backend, method))  # so that it is put back
    exec(textwrap.dedent(source), {})

    manager, log = manager_with(open_session()), tmp_path / "log"
    units = manager.submit_units([{"command": f"echo {n} >>{log}"} for n in range(4)])
    units.append(manager.submit_units({"command": f"echo 4 >>{log}", "depends_on": units}))
    assert manager.wait_units() == [DONE] * 5
    assert sorted(log.read_text().split()) == list("01234")
    assert [(finals(unit), len(unit.attempts)) for unit in units] == [([DONE], 1)] * 5
    assert [pilot.state for pilot in manager.get_pilots()] == [ACTIVE]
    assert set((tmp_path / "lost").read_text().split()) == {"send", "append"}


@pytest.fixture
def small_disk(tmp_path):
    require_namespaces()
    folder = tmp_path / "disk"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={ROOMY}", "small", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    """Shrink the disk to what it holds, and a page."""
    resize(folder, shutil.disk_usage(folder).used + 4096)


def resize(folder, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", folder], check=True)


def test_the_disk_fills_under_sqlite(small_disk, tmp_path, name, short_lease, open_session):
    url, gate = f"sqlite:///{small_disk}/store.db", Gate(tmp_path)
    session = open_session(url, name=name)
    manager = manager_with(session)
    done, running = manager.submit_units([{"command": "echo kept"}, gate.unit()])
    assert (done.wait(), running.wait(EXECUTING)) == (DONE, EXECUTING)
    fill(small_disk)
    gate.open()
    with pytest.raises(DatabaseError, match="Free some disk space"):
        manager.submit_units([{"command": "true"}] * 500)
    reader = Session(url, uid=name)
    assert reader.status()["units"][DONE] >= 1

    resize(small_disk, ROOMY)
    assert reader.get_unit_managers()[0].get_units(done.uid).stdout == "kept\n"
    assert manager.submit_units({"command": "true"}).wait() == DONE
    assert (running.wait(), len(gate.tries)) == (DONE, 1)
    assert [pilot.state for pilot in manager.get_pilots()] == [ACTIVE]


def test_the_disk_fills_under_mongod(small_disk, tmp_path):
    with Mongod(small_disk) as server, Session(f"{server.url}/full") as session:
        manager, gate = manager_with(session), Gate(tmp_path)
        done, running = manager.submit_units([{"command": "echo kept"}, gate.unit()])
        assert (done.wait(), running.wait(EXECUTING)) == (DONE, EXECUTING)
        fill(small_disk)
        with pytest.raises(PyMongoError):
            server.command("fsync")  # its next checkpoint, which it does not survive
        eventually(lambda: not server.running)
        gate.open()
        with session._connection.giving_up_after(0), pytest.raises(DatabaseError, match="Check that the server runs"):
            manager.submit_units({"command": "true"})

        resize(small_disk, ROOMY)
        server.start()
        assert (running.wait(), len(gate.tries)) == (DONE, 1)
        with Session(f"{server.url}/full", uid=session.uid) as reader:
            assert reader.get_unit_managers()[0].get_units(done.uid).stdout == "kept\n"


def test_the_disk_fills_under_a_sandbox(url, small_disk, session):
    manager = manager_with(session, {"cores": 1, "sandbox": small_disk})
    resize(small_disk, "4m")
    unit = manager.submit_units({"command": "head -c 20M /dev/zero"})
    assert unit.wait() == FAILED
    assert "the disk is full" in unit.reason
    os.unlink(unit.output_path())
    assert manager.submit_units({"command": "echo room"}).result() == "room\n"


def test_sqlite_refuses_a_second_host_while_in_use(session, manager):
    require_namespaces()
    source = "import socket, sys, pilot; socket.sethostname('elsewhere'); pilot.Session(uid=sys.argv[1])"
    command = ["unshare", "--uts", sys.executable, "-c", source, session.uid]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr.splitlines()[-1]
    assert "DatabaseError" in refusal
    assert "MongoDB" in refusal
    assert manager.submit_units({"executable": "true"}).wait() == DONE
