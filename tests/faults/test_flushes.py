"""A mongod has writes that it has not flushed, or that its replica set has not copied."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pymongo
import pytest
from pymongo import WriteConcern

from pilot import DatabaseError
from pilot.client.connection.addresses import resolve_address
from pilot.store import connect
from pilot.store.backends import mongo_connection
from pilot.store.backends.mongo_connection import MongoConnection
from tests.servers.mongo import Mongod, ReplicaSet
from tests.support import eventually

ROWS = [(f"row{n}", 1, b"body") for n in range(20)]


@pytest.fixture
def server(tmp_path):
    with Mongod(tmp_path, "--setParameter", "enableTestCommands=1") as started:
        yield started


def hold_flushes(server):
    point = "pauseJournalFlusherBeforeFlush"
    passed = server.command({"configureFailPoint": point, "mode": "alwaysOn"})["count"]
    server.command({"waitForFailPoint": point, "timesEntered": passed + 1, "maxTimeMS": 15_000})


def test_no_write_is_acknowledged_or_acted_on_before_it_is_flushed(server):
    with (
        contextlib.closing(connect(resolve_address(f"{server.url}/held"))) as backend,
        pymongo.MongoClient(server.url) as outsider,
        ThreadPoolExecutor(8) as pool,
    ):
        backend.append("t", 1, b"flushed", {"agent": b"first"})
        hold_flushes(server)
        assert backend.journal("t", 0, 10, 1) == [(1, b"flushed")]
        assert backend.orders("t", "agent", 0, 1) == [(1, b"first")]
        calls = {
            "send": pool.submit(backend.send, "s", "writer", 1, b"batch"),
            "append": pool.submit(backend.append, "s", 1, b"entry", {"agent": b"order"}),
            "append more": pool.submit(backend.append, "t", 2, b"entry", {}),
            "put": pool.submit(backend.put, "blobs", "s", ROWS),
        }
        shown = {"inbox": 1, "journal": 3, "blobs": len(ROWS)}
        eventually(lambda: {table: outsider.held[table].count_documents({}) for table in shown} == shown)
        calls |= {
            "journal": pool.submit(backend.journal, "s", 0, 10),
            "orders": pool.submit(backend.orders, "s", "agent", 0),
            "beyond what is known to be flushed": pool.submit(backend.journal, "t", 0, 10, 1),
            "put again": pool.submit(backend.put, "blobs", "s", ROWS),
        }
        wait(calls.values(), timeout=1)  # time for a wrong answer to come
        answered = [name for name, call in calls.items() if call.done()]
        server.kill()
    assert answered == []
    assert all(isinstance(call.exception(), DatabaseError) for call in calls.values())


@pytest.mark.server
def test_a_repeated_write_waits_for_the_majority_that_its_first_copy_lacks(tmp_path, monkeypatch):
    with ReplicaSet(tmp_path) as servers, contextlib.closing(connect(resolve_address(servers.url, "w"))) as backend:
        backend.close()
        monkeypatch.setattr(
            mongo_connection, "WriteConcern", lambda **given: WriteConcern(**given | {"wtimeout": 1000})
        )
        primary = servers.primary()
        others = [each for each in servers.members if each is not primary]
        for each in others:
            each.command({"fsync": 1, "lock": True})  # It still votes, but copies nothing.
        for _ in range(2):
            with pytest.raises(DatabaseError, match="replication timed out"):
                backend.send("s", "writer", 1, b"batch")
        for each in others:
            each.command("fsyncUnlock")
        eventually(lambda: backend.inbox("s", []))
        backend.send("s", "writer", 1, b"batch")
        assert backend.inbox("s", []) == [("writer", 1, b"batch")]


def test_what_was_read_just_before_a_restart_is_read_again(server):
    answers = [["kept"], ["lost in the crash"]]

    def read():
        if len(answers) == 2:
            server.kill()
            eventually(lambda: not link.database.client.topology_description.known_servers)
            server.start()
        return answers.pop()

    with contextlib.closing(MongoConnection(resolve_address(server.url), pymongo.MongoClient)) as link:
        assert link.read_durable(read) == ["kept"]
