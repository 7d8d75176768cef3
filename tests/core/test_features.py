"""What a client finds out about the versions of the service and the pilots."""

import contextlib
import socket
import threading

import pytest
from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot import IncorrectState
from pilot.client.connection import peers
from pilot.client.connection.outbox import Drafts
from pilot.model.features import SUPPORTED, Feature
from pilot.model.messages import Heartbeat, Role
from pilot.model.records import Ending, Profile, Unit
from pilot.model.states import State
from pilot.store.session_store import SessionStore
from pilot.system.uids import new_uid
from pilot.system.wakeups import Wakeup

FEATURE = Feature.FEATURE_CHECKS


def units(*requires, manager="manager"):
    return [Unit(new_uid(), manager, encode(Profile(requires=requires)), b"")]


@pytest.fixture
def store(session):
    """The store of a Session that has no service yet."""
    return SessionStore(session._connection.store.backend, new_uid())


@contextlib.contextmanager
def local_service(store, features):
    """The traces of a service on this host. Its heartbeat stays behind, like that of a killed one."""
    with contextlib.closing(Wakeup(uid := new_uid())):
        store.records.heartbeat(Heartbeat(uid, Role.SERVICE, 1, socket.gethostname(), 7, features=features))
        yield


def test_a_real_service_and_agent_list_their_features(session, manager):
    manager.submit_units({"executable": "true"}).wait()
    connection = session._connection
    connection.mirror.fold()
    (pilot,) = connection.store.records.pilots()
    assert [node.features for node in pilot.nodes] == [SUPPORTED]
    assert connection.peers.support(FEATURE, manager.uid, [pilot])
    old = replace(pilot, nodes=(replace(pilot.nodes[0], features=()),))
    assert not connection.peers.support(FEATURE, manager.uid, [pilot, old])
    unreported, ending = replace(old, nodes=()), replace(old, ending=Ending(State.DONE, "idle"))
    assert connection.peers.support(FEATURE, manager.uid, [unreported, ending, replace(old, serves=("other",))])

    sent = connection.outbox.sent
    for submit in (connection.submit, connection.submit_later):
        with pytest.raises(IncorrectState, match=r"earlier version of Pilot.*of_a_later_version.*Use a new Session"):
            submit(Drafts(units(*SUPPORTED, "of_a_later_version", manager=manager.uid)))
    assert connection.outbox.empty
    assert connection.outbox.sent == sent


def test_the_answer_follows_the_service_that_runs_now(store):
    found = peers.Peers(store, new_uid())
    assert found.support(FEATURE, "manager", [])
    with local_service(store, (*SUPPORTED, "of_a_later_version")):
        found.check_service(units(FEATURE))
    with local_service(store, ()):
        assert not found.support(FEATURE, "manager", [])
        found.check_service(units())
        with pytest.raises(IncorrectState, match=r"process 7 on .* feature_checks"):
            found.check_service(units() + units(FEATURE))
    assert found.support(FEATURE, "manager", [])


def test_a_service_that_has_sent_no_heartbeat_is_not_presumed_able(store, monkeypatch):
    monkeypatch.setattr(peers, "_HEARTBEAT_TIMEOUT", 0.1)
    with contextlib.closing(Wakeup(lock := new_uid())), pytest.raises(IncorrectState, match="version is unknown"):
        peers.Peers(store, lock).check_service(units(FEATURE))


def test_an_earlier_service_on_another_host_counts_only_while_its_heartbeat_changes(store, monkeypatch):
    heartbeat, stop = Heartbeat("remote", Role.SERVICE, 0, "elsewhere", 7), threading.Event()

    def send_heartbeats():
        counter = 0
        while not stop.wait(0.05):
            store.records.heartbeat(replace(heartbeat, counter=(counter := counter + 1)))

    store.records.heartbeat(heartbeat)
    (sender := threading.Thread(target=send_heartbeats)).start()
    try:
        assert not peers.Peers(store, new_uid()).support(FEATURE, "manager", [])
    finally:
        stop.set()
        sender.join()
    monkeypatch.setattr(peers, "_HEARTBEAT_TIMEOUT", 0.1)
    assert peers.Peers(store, new_uid()).support(FEATURE, "manager", [])
