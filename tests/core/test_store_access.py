"""Finding and opening a store, and what users see of it from outside."""

import contextlib
import os
import socket
import stat
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import apsw
import pymongo
import pytest

from pilot import BadParameter, DatabaseError, Session, list_sessions
from pilot.client.connection.addresses import resolve_address, url_unless_default
from pilot.launchers.environment import SubmitEnvironment
from pilot.model.records import FORMAT_VERSION
from pilot.system.uids import new_uid
from pilot.system.wakeups import Wakeup, is_listening
from tests.support import manager_with


def query(url, table, session, state):
    """The uids in that state, by the database's own driver."""
    if url.startswith("mongodb"):
        with pymongo.MongoClient(url) as client:
            return {each["uid"] for each in client.tests[table].find({"session": session, "state": state})}
    with contextlib.closing(apsw.Connection(url.removeprefix("sqlite:///"))) as db:
        db.set_busy_timeout(10_000)  # the last process to leave locks the file while it folds the log in
        return {uid for (uid,) in db.execute(f"SELECT uid FROM {table} WHERE session=? AND state=?", (session, state))}


def test_units_and_pilots_can_be_queried_and_only_by_their_owner(url, pilot_home):
    with Session() as session:
        manager = manager_with(session)
        good, bad = manager.submit_units([{"command": "echo fine"}, {"command": "exit 1"}])
        pilots = manager.list_pilots()
        manager.wait_units()
        own = [path for path in pilot_home.rglob("*") if "sandboxes" not in path.parent.parts]
        assert len(own) > 5
        assert [path for path in own if stat.S_IMODE(path.stat().st_mode) != (0o700 if path.is_dir() else 0o600)] == []
    assert query(url, "units", session.uid, "Done") == {good.uid}
    assert query(url, "units", session.uid, "Failed") == {bad.uid}
    assert query(url, "pilots", session.uid, "Canceled") == set(pilots)


def test_a_newer_format_is_refused(tmp_path, mongod, name):
    list_sessions(sqlite := f"sqlite:///{tmp_path}/new.db")
    with contextlib.closing(apsw.Connection(f"{tmp_path}/new.db")) as db:
        db.pragma("user_version", FORMAT_VERSION + 1)
    with pymongo.MongoClient(mongod.url) as client:
        client[name].meta.insert_one({"_id": "format", "version": FORMAT_VERSION + 1})
    for url in (sqlite, f"{mongod.url}/{name}"):
        with pytest.raises(DatabaseError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
            Session(url)


def test_files_that_are_not_a_store_are_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("precious " * 200)
    with contextlib.closing(apsw.Connection(f"{tmp_path}/other.db")) as db:
        db.execute("CREATE TABLE theirs(x)")
    for file in ("notes.txt", "other.db"):
        before = (tmp_path / file).read_bytes()
        with pytest.raises(DatabaseError, match=file):
            Session(f"sqlite:///{tmp_path}/{file}")
        assert (tmp_path / file).read_bytes() == before
    with pytest.raises(DatabaseError, match=r"notes\.txt"):
        Session(f"sqlite:///{tmp_path}/notes.txt/pilot.db")


def test_an_unusable_database_fails_within_ten_seconds_without_its_password(mongod):
    password = "s3cret%40word"

    def attempt(address):
        began = time.monotonic()
        with pytest.raises(DatabaseError) as caught:
            Session(f"mongodb://ada:{password}@{address}/work")
        return time.monotonic() - began, "".join(traceback.format_exception(caught.value))

    with socket.socket() as refusing, socket.create_server(("127.0.0.1", 0)) as silent:
        refusing.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (refusing, silent)] + [mongod.address]
        with ThreadPoolExecutor(3) as pool:
            for address, (seconds, text) in zip(addresses, pool.map(attempt, addresses), strict=True):
                assert seconds < 10
                assert f"ada:***@{address}" in text
                assert "s3cret" not in text


@pytest.mark.parametrize(
    "template",
    [
        "postgres://ada:{}@127.0.0.1/db",
        "ada:{}@127.0.0.1",
        "mongodb://ada:{}@x@127.0.0.1/db",
        "mongodb://ada:{}/x@127.0.0.1/db",
        "mongodb://ada:{}@127.0.0.1:port/db",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(template):
    url = template.format("s3cret")
    with pytest.raises(BadParameter, match="database_url") as caught:
        Session(url)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_how_a_url_is_resolved(tmp_path, pilot_home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_address().path == pilot_home / "pilot.db"
    assert resolve_address("sqlite:///a/b.db").path == tmp_path / "a/b.db"
    assert resolve_address(f"sqlite:///{pilot_home}/b.db").path == pilot_home / "b.db"
    assert resolve_address("mongodb://127.0.0.1").database == "pilot"
    monkeypatch.setenv("PILOT_DB_URL", "mongodb://ada:s3cret@127.0.0.1/work?authSource=admin")
    assert resolve_address().database == "work"
    assert url_unless_default(resolve_address()) is None
    assert url_unless_default(resolve_address(None, "play")) == "mongodb://ada:***@127.0.0.1/play?authSource=admin"
    assert "s3cret" not in repr(resolve_address())
    for wrong in [("sqlite:///:memory:",), ("",), (5,), (None, "a.b")]:
        with pytest.raises(BadParameter, match="database_"):
            resolve_address(*wrong)


def test_listeners_that_never_read_do_not_silence_a_bell():
    uids = [new_uid() for _ in range(41)]
    with contextlib.ExitStack() as stack:
        ringer, *_, awake = (stack.enter_context(contextlib.closing(Wakeup(uid))) for uid in (None, *uids))
        assert all(ringer.wake(uid) for uid in uids[:-1] * 20)
        assert (is_listening(uids[-1]), awake.wait(0)) == (True, False)
        assert (ringer.wake(uids[-1]), awake.wait(0), awake.wait(0)) == (True, True, False)
        assert not ringer.wake(new_uid())


def test_a_wake_ups_number_counts_only_from_the_listeners_own_user(monkeypatch):
    with contextlib.closing(Wakeup(uid := new_uid())) as listener, contextlib.closing(Wakeup()) as sender:
        for number in (7, 0, 5):
            sender.wake(uid, number)
        assert (listener.wait(0), listener.number) == (True, 7)
        sender.wake(uid, 9)
        with monkeypatch.context() as patch:
            patch.setattr(os, "getuid", lambda: os.geteuid() + 1)
            assert (listener.wait(0), listener.number) == (True, 7)


def test_no_variable_with_the_stores_password_is_passed_on(monkeypatch):
    url = "mongodb://ada:s3cret@127.0.0.1/db"
    for name, value in {"PILOT_DB_PASSWORD": "s3cret", "MY_DATABASE": url, "OTHER": "kept"}.items():
        monkeypatch.setenv(name, value)
    passed = SubmitEnvironment.capture(resolve_address(url)).environment
    assert "s3cret" not in str(passed) and passed["OTHER"] == "kept"
