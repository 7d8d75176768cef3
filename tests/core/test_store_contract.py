"""What every back end must do, and the protocol that is written over them."""

import contextlib
import gc
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mongomock
import pytest
from mongomock.collection import BulkOperationBuilder

from pilot import DoesNotExist, State
from pilot.client.connection.addresses import resolve_address
from pilot.model import messages as m
from pilot.model.records import FORMAT_VERSION, Blob, Manager, Pilot, PilotSpec, Session, Unit
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.backends.base import TABLES, Above, Contains
from pilot.store.backends.mongo import MongoBackend
from pilot.store.blobs import CHUNK, content_blob
from pilot.store.journal import Superseded
from pilot.store.records import all_sessions, cached_units, session_of_manager
from pilot.store.session_store import SessionStore
from tests.simulation.memory import MemoryBackend

LARGE = random.Random(1).randbytes(1 << 20) * 17  # more than a MongoDB document holds


@pytest.fixture(params=["sqlite", "mongomock", "mongod", "memory"])
def backend(request, tmp_path, monkeypatch):
    if request.param == "mongomock":
        add_replace = BulkOperationBuilder.add_replace
        monkeypatch.setattr(  # pymongo passes a `sort` that mongomock does not know
            BulkOperationBuilder, "add_replace", lambda *given, sort=None, **more: add_replace(*given, **more)
        )
        monkeypatch.setattr(mongomock.Database, "command", lambda *_: {"setName": "mock"})  # it knows no `hello`
        monkeypatch.setattr(  # nor does it have this
            mongomock.Database, "list_collections", lambda db, filter: [{"name": n} for n in filter["name"]["$in"]]
        )
        client = mongomock.MongoClient()
        opened = MongoBackend(Address("mongodb://127.0.0.1", "tests"), lambda *_, **__: client)
    elif request.param == "memory":
        opened = MemoryBackend()
    elif request.param == "mongod":
        opened = connect(resolve_address(request.getfixturevalue("mongo_url")))
    else:
        opened = connect(resolve_address(f"sqlite:///{tmp_path}/store.db"))
    with contextlib.closing(opened):
        assert opened.format_version() == FORMAT_VERSION
        yield opened


@pytest.fixture
def store(backend, name):
    opened = SessionStore(backend, name)
    assert opened.records.create(Session(name, 1.0, "host", "/folder"))
    yield opened
    opened.erase()


def unit(serial, entry, state=State.SCHEDULING, **more):
    return Unit(f"unit.{serial}", "umgr", b"\x80", more.pop("work", b""), state, entry, order=serial, **more)


def append(store, number, *units, orders=None, **more):
    entry = m.Entry(number, "service", units=list(units), **more)
    store.journal.append(entry, orders or {})
    return entry


def test_a_row_is_inserted_once_and_yields_only_to_a_newer_one(store):
    backend, session = store.backend, store.uid
    assert backend.insert("writers", session, ("a", 5, b"first"))
    assert not backend.insert("writers", session, ("a", 6, b"second"))
    for version, body, expected in [(4, b"older", b"first"), (5, b"equal", b"first"), (6, b"newer", b"newer")]:
        backend.put("writers", session, [("a", version, body), (f"b{version}", 1, b"")])
        assert backend.find("writers", {"session": session, "uid": "a"}, ["body"]) == [(expected,)]
    assert backend.count("writers", {"session": session}) == 4


def test_rows_are_filtered_ordered_paged_and_deleted(store):
    names = ["Alpha", "a.*b", "$where", "x' OR '1'='1", None]
    append(
        store, 1, *(unit(n + 1, 1, State.DONE if n % 2 else State.FAILED, name=name) for n, name in enumerate(names))
    )
    store.journal.fold()

    def serials(where, **paging):
        return [each.order for each in store.records.unit_page(where, order="serial", **paging)]

    assert serials({"state": "Done"}) == [2, 4]
    assert serials({"state": ["Done", "Canceled"], "serial": Above(2)}) == [4]
    assert serials({"uid": ["unit.5", "unit.1", "unit.9"]}) == [1, 5]
    assert serials({}, descending=True, skip=1, limit=2) == [4, 3]
    assert serials({"uid": []}) == serials({}, limit=0) == []
    assert [serials({"name": Contains(text)}) for text in ("ALP", ".*", "%", "' or")] == [[1], [2], [], [4]]
    assert [serials({"name": name}) for name in names[:4]] == [[1], [2], [3], [4]]
    store.backend.delete("units", {"session": store.uid, "state": "Failed"})
    assert serials({}) == [2, 4]


def test_the_inbox_keeps_a_resent_batch_once_and_in_order(store):
    for writer, number in [("b", 2), ("a", 1), ("b", 1), ("b", 2), ("b", 10)]:
        store.inbox.send(writer, number, [m.CancelPilots([f"{writer}{number}"])])
    assert [batch.messages[0].pilots for batch in store.inbox.read()] == [["a1"], ["b1"], ["b2"], ["b10"]]
    assert [batch.number for batch in store.inbox.read({("a", 1), ("b", 2)})] == [1, 10]
    store.inbox.discard([("b", 1), ("b", 2), ("b", 10), ("never", 1)])
    store.backend.send(store.uid, "c", 1, b"no batch")
    store.inbox.send("d", 1, [m.CancelPilots(["\ud800"])])  # what cannot be encoded must still use up its number
    *others, unencodable = store.inbox.read()
    assert others == [m.Batch("a", 1, [m.CancelPilots(["a1"])]), m.Batch("c", 1, None)]
    assert unencodable == m.Batch("d", 1, None, unencodable.problem)
    assert "surrogates not allowed" in unencodable.problem


def test_only_one_service_can_write_an_entry(store):
    entry = append(store, 1, orders={"a1": [m.Stop("mine")]})
    store.journal.append(entry, {"a1": [m.Stop("mine")]})  # as after a lost reply
    with pytest.raises(Superseded):
        store.journal.append(m.Entry(1, "rival"), {"a1": [m.Stop("theirs")], "b2": [m.Stop("theirs")]})
    assert store.journal.read(0) == [entry]
    assert store.journal.orders("a1", 0) == (1, [m.Stop("mine")])
    assert store.journal.orders("b2", 0) == (0, [])


@pytest.mark.parametrize("backend", ["sqlite", "mongod"], indirect=True)
def test_racing_writers_leave_one_entry_and_the_newest_record(store):
    def race(writer):
        store.backend.put("writers", store.uid, [(f"row{n}", writer, b"") for n in range(50)])
        return [store.backend.append(store.uid, number, b"%d" % writer, {}) for number in range(1, 11)]

    with ThreadPoolExecutor(6) as pool:
        wins = list(pool.map(race, range(6)))
    assert [sum(each) for each in zip(*wins, strict=True)] == [1] * 10
    assert all(wins[int(body)][number - 1] for number, body in store.backend.journal(store.uid, 0, 99))
    assert store.backend.find("writers", {"session": store.uid}, ["version"]) == [(5,)] * 50


def test_an_agent_reads_only_its_own_orders(store):
    append(store, 1, orders={"a1": [m.Cancel("u", 1), m.Cancel("v", 1)], "b2": [m.Stop("no")]})
    append(store, 2, orders={"a1": [m.Recall("w", 2)]})
    append(store, 3)
    assert store.journal.orders("a1", 0) == (2, [m.Cancel("u", 1), m.Cancel("v", 1), m.Recall("w", 2)])
    assert store.journal.orders("a1", 1) == (2, [m.Recall("w", 2)])
    assert store.journal.orders("a1", 2) == (2, [])


def test_folding_brings_the_records_up_to_the_journal_and_never_back(store, name):
    manager, pilot = Manager(f"umgr.{name}", "backfilling", entry=1), Pilot("pilot.1", None, PilotSpec(), entry=1)
    first = append(store, 1, unit(1, 1), unit(2, 1, cache_key=name), managers=[manager], pilots=[pilot])
    done = append(store, 2, unit(1, 2, State.DONE, cache_key=name, pilot=pilot.uid)).units[0]
    assert store.records.count_units() == 0
    assert store.journal.fold() == 2 == store.journal.folded_through()
    store.records.put([first])  # as a slow second folder would
    assert list(store.records.units()) == [done, first.units[1]]
    assert (store.records.managers(), store.records.pilots()) == ([manager], [pilot])
    assert session_of_manager(store.backend, manager.uid) == store.uid
    assert list(cached_units(store.backend, [name, "another"])) == [(store.uid, done)]


def test_trimming_is_noticed_by_readers_and_by_a_stale_service(store):
    entries = [append(store, number, unit(number, number)) for number in range(1, 5)]
    store.journal.fold()
    store.journal.trim(2)
    assert store.journal.read(2) == entries[2:]
    assert store.journal.read(1) is None
    store.journal.confirm(4)
    store.journal.append(m.Entry(2, "stale"), {})
    with pytest.raises(Superseded):
        store.journal.confirm(2)
    assert store.journal.read(1) is None


def test_large_values_pass_whole_and_leave_nothing_behind(store):
    def count(table):
        return store.backend.count(table, {"session": store.uid})

    values = {content_blob(data): data for data in (b"", LARGE[:CHUNK], LARGE)}
    store.blobs.write(values)
    assert all(store.blobs.read(blob) == data for blob, data in values.items())
    with pytest.raises(DoesNotExist):
        store.blobs.read(Blob("absent", 10))

    request = m.SubmitUnits([unit(1, 0, work=LARGE)])
    store.inbox.send("a", 1, [request])
    assert store.inbox.read() == [m.Batch("a", 1, [request])]
    store.inbox.discard([("a", 1)])

    units = [unit(n + 1, 1, work=LARGE[: 1 << 20]) for n in range(17)]
    entry = append(store, 1, *units, orders={"a1": [m.Stop("x" * len(LARGE))]}, garbage=list(values))
    assert store.journal.read(0) == [entry]
    assert len(store.journal.orders("a1", 0)[1][0].reason) == len(LARGE)
    append(store, 2)
    store.journal.fold()
    store.journal.trim(1)
    assert (store.records.count_units(), count("blobs"), count("spills")) == (17, 0, 0)


def test_sessions_are_kept_apart_and_erased_whole(store):
    other = SessionStore(store.backend, f"{store.uid} $.'\"/é")
    assert other.records.create(Session(other.uid, 2.0, "host", "/folder"))
    assert not other.records.create(Session(other.uid, 3.0, "host", "/folder"))
    for each in (store, other):
        append(each, 1, unit(1, 1, name=each.uid), orders={"a1": [m.Stop("")]})
        each.journal.fold()
        each.inbox.send("a", 1, [m.Reopen()])
        each.blobs.write({Blob("key", 1): b"x"})
        each.records.heartbeat(m.Heartbeat("a", m.Role.SCRIPT, 1, "host", 1))
    other.erase()
    assert {store.backend.count(table, {"session": other.uid}) for table in TABLES} == {0}
    assert other.inbox.read() == other.journal.read(0) == other.journal.orders("a1", 0)[1] == []
    assert [each.uid for each in all_sessions(store.backend) if each.uid.startswith(store.uid)] == [store.uid]
    assert [each.name for each in store.records.units()] == [store.uid]
    assert len(store.inbox.read()) == len(store.records.heartbeats()) == len(store.journal.read(0)) == 1


def test_a_closed_back_end_opens_again_when_it_is_used(store):
    store.backend.close()
    assert store.records.session().uid == store.uid


def test_a_refused_insert_does_not_keep_its_row_in_memory(mongo_url, name):
    """An agent and its service may upload one large result at once, and the slower is refused every chunk."""
    with contextlib.ExitStack() as stack:
        stack.callback((backend := connect(resolve_address(mongo_url))).close)
        assert backend.insert("blobs", name, ("key/0", 0, bytes(CHUNK)))
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        assert not any(backend.insert("blobs", name, ("key/0", 0, bytes(CHUNK))) for _ in range(5))
        assert tracemalloc.get_traced_memory()[0] < CHUNK
