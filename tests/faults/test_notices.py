"""An agent on another host waits for its orders without polling, and gets them whatever becomes of the notices."""

import contextlib
import itertools
import os
import queue
import time

import pymongo
import pytest
from pymongo import monitoring

from pilot import DatabaseError
from pilot.agent.link import link as links
from pilot.client.connection.addresses import resolve_address
from pilot.model import messages as m
from pilot.model.features import SUPPORTED
from pilot.model.records import Session
from pilot.store.backends.mongo import MongoBackend
from pilot.store.notices import Announcer
from pilot.store.session_store import SessionStore
from tests.servers.mongo import Mongod
from tests.support import eventually


class Commands(monitoring.CommandListener, list):
    def started(self, event):
        self.append(event.command_name)

    def succeeded(self, event):
        pass

    failed = succeeded


class Scene:
    """A real link to a real server. The test plays a service on another host."""

    def __init__(self, url, name, stack, features):
        self.commands, self._arrived, self._numbers = Commands(), queue.SimpleQueue(), itertools.count(1)
        address = resolve_address(url)
        backends = [
            MongoBackend(address, lambda *url, own=own, **more: pymongo.MongoClient(*url, event_listeners=own, **more))
            for own in ([], [self.commands])
        ]
        for backend in backends:
            stack.callback(backend.close)
            backend.format_version()
        self.store = SessionStore(backends[0], name)
        self.store.records.create(Session(name, time.time(), "elsewhere", "/folder"))
        self.store.records.heartbeat(m.Heartbeat("service", m.Role.SERVICE, 1, "elsewhere", 1, features=features))
        self.announcer = Announcer(backends[0], name, lambda agent: False)
        self.link = links.Link(SessionStore(backends[1], name), "pilot", 1 << 30, self._arrived.put, os.devnull)
        stack.callback(self.link._dismiss)
        self.link.start()

    def order(self, reason, announce=True):
        number, orders = next(self._numbers), {self.link.uid: [m.Stop(reason)]}
        self.store.journal.append(m.Entry(number, "service"), orders)
        self.announcer.add(number, orders)
        if announce:
            self.announcer.send()

    def received(self, count=1):
        reasons = []
        while len(reasons) < count:
            reasons += [order.reason for order, _ in self._arrived.get(timeout=50).deliveries]
        return reasons

    def settle(self):
        """Wait until the agent relies on notices, and has read the journal for what came before."""
        eventually(self.link._is_told)
        for _ in range(2):
            self.order("settled")
            assert self.received() == ["settled"]
        eventually(lambda: self.commands[-1] == "getMore")
        self.commands.clear()


@pytest.fixture
def scene(name, monkeypatch):
    monkeypatch.setattr(links, "_REMOTE_CHECK_INTERVAL", 600)  # No check may bring what a notice should.
    monkeypatch.setattr(links, "_CHECK_INTERVAL", 600)
    with contextlib.ExitStack() as stack:
        yield lambda url, features=SUPPORTED: Scene(url, name, stack, features)


def test_an_idle_agent_asks_nothing_and_an_order_costs_it_one_read(scene, mongo_url, monkeypatch):
    monkeypatch.setattr(links, "_REMOTE_HEARTBEAT_INTERVAL", 600)
    scene = scene(mongo_url)
    scene.link.heartbeat_due.set()
    eventually(lambda: scene.store.records.heartbeats(role="AGENT"))
    scene.settle()
    for _ in range(12):  # In this time it would poll at least ten times.
        scene.link.heartbeat_due.set()
        time.sleep(0.1)
    for reason in "abc":
        scene.order(reason)
        assert scene.received() == [reason]
    assert set(scene.commands) == {"getMore"} and len(scene.commands) <= 4

    scene.commands.clear()
    monkeypatch.setattr(links, "_REMOTE_HEARTBEAT_INTERVAL", 0)
    scene.link.heartbeat_due.set()
    eventually(lambda: scene.store.records.heartbeats(role="AGENT")[0].counter > 1)
    assert [name for name in scene.commands if name != "getMore"] == ["update"]


def test_orders_come_once_and_in_order_when_their_notices_do_not_hold_them(scene, mongo_url):
    scene = scene(mongo_url)
    scene.settle()
    scene.order("overtaken", announce=False)
    scene.order("next")
    assert scene.received(2) == ["overtaken", "next"]
    scene.order(large := "x" * 2_000_000)
    assert scene.received() == [large]
    scene.order("its service died", announce=False)
    scene.announcer.begin(scene.store.journal.fold(), [scene.link.uid])
    scene.announcer.send()
    scene.order("last")
    assert scene.received(2) == ["its service died", "last"]

    scene.link._dismiss()
    scene.store.erase()
    with pymongo.MongoClient(mongo_url) as client:
        database = client[scene.store.backend.address.database]
        assert not any(
            database[name].find_one({"session": scene.store.uid}) for name in database.list_collection_names()
        )


def test_a_listening_agent_leaves_when_its_database_is_dropped(scene, mongod):
    scene = scene(f"{mongod.url}/dropped_under_a_listener")
    scene.settle()
    with pymongo.MongoClient(mongod.url) as client:
        client.drop_database("dropped_under_a_listener")
    assert scene.received() == ["its store is gone or damaged"]


def test_an_agent_polls_for_a_service_that_sends_no_notices(scene, mongo_url):
    scene = scene(mongo_url, features=())
    for reason in "ab":
        scene.order(reason, announce=False)
        assert scene.received() == [reason]
    assert "getMore" not in scene.commands


def test_an_agent_listens_again_after_its_server_has_restarted(scene, tmp_path):
    with Mongod(tmp_path) as server:
        scene = scene(f"{server.url}/restarted")
        scene.settle()
        scene.order("unannounced", announce=False)
        server.kill()
        server.start()
        assert scene.received() == ["unannounced"]

        def answers():
            with contextlib.suppress(DatabaseError):
                return scene.store.records.session()

        eventually(answers)
        scene.settle()
        scene.link._dismiss()
