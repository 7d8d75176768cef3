"""No value file is deleted or given up while a record or a try still needs it."""

import os
import shutil
from threading import Event

import numpy as np
import pytest
from msgspec.structs import replace

import pilot
from pilot import DONE, BadParameter, DatabaseError, Session, task
from pilot.agent.link.reports import ReportSender
from pilot.client.connection.mirror import record_of
from pilot.launchers.spool import Spool
from pilot.model.errors import StoreLost
from pilot.model.messages import Cause, Ended
from pilot.model.records import Outcome, Place
from pilot.service.runtime.spooling import SpoolReader
from pilot.service.runtime.sweeping import Sweeper
from pilot.store.report_batch import ReportBatch
from pilot.store.session_store import SessionStore
from pilot.store.value_files import Location, ValueFiles
from tests.support import eventually, manager_with

from .conftest import stored_files

MB = 1 << 20


def ended(uid, attempt, cause, file=None):
    return Ended(uid, attempt, 0.0, 1.0, Place(0), cause, Outcome(result=file and b"manifest", result_file=file))


def test_a_twin_keeps_its_result_while_the_original_waits_for_a_retry(session, manager):
    original, twin = task(lambda size: np.ones(size), cache=True).map([MB, MB])
    assert manager.wait_units([original, twin]) == [DONE, DONE] and twin.cached
    manager.pause()
    manager.retry_units(original)
    (ending := manager.get_pilots()[0]).cancel()
    ending.wait()
    store = session._connection.store
    Sweeper(store).sweep(store.journal.fold())
    assert twin.result().sum() == MB


def test_a_report_that_is_sent_again_spares_the_draft_of_a_later_try(session):
    store = session._connection.store
    tries = [("unit", 1), ("unit", 12), ("unit~1.5", 1)]
    _, *others = (store.files.result_draft("pilot", *each).append(memoryview(b"half")) for each in tries)
    ReportBatch("agent", 1, [ended("unit", 1, Cause.FAILED)], [], "pilot", store.files.location).send(store)
    for file in others:
        store.files.commit(file)
    assert stored_files(session).keys() == {file.key for file in others}


def test_the_service_leaves_a_result_that_it_cannot_see_to_the_agent_while_that_lives(session, tmp_path):
    store, far = session._connection.store, Location(str(tmp_path / "far"), is_cache=True)
    file = ValueFiles(lambda: far, lambda: store.blobs).result_draft("pilot", "unit", 1).append(memoryview(b"whole"))
    shutil.rmtree(far.folder)
    (spool := Spool(tmp_path / "spool")).make()
    for agent, number, reports in [
        ("a", 1, [ended("unit", 1, Cause.SUCCEEDED, file)]),
        ("a", 2, [ended("child", 1, Cause.SUCCEEDED)]),
        ("b", 1, [ended("other", 1, Cause.SUCCEEDED)]),
    ]:
        batch = ReportBatch(agent, number, reports, [], "pilot", far, f"host.{agent}")
        (tmp_path / "spool" / f"{agent}.{number}.batch").write_bytes(batch.encoded())
    reader = SpoolReader(spool, "pilot", store, lambda event: None)
    reader.follow_nodes([])
    assert spool.names() == ["a.1.batch", "a.2.batch"]
    spool.touch("host.a.ended")
    reader.follow_nodes([])
    assert spool.names() == ["host.a.ended"]


def test_a_result_is_copied_and_kept_though_the_first_release_has_rewritten_its_record(session, manager):
    unit = task(lambda: np.ones(MB)).distribute()
    assert unit.wait() == DONE
    record = record_of(unit)
    record.outcome = replace(record.outcome, result_file=None)
    with Session() as other:
        other._connection.store.copy_values(session._connection.store, record.outcome)
        assert list(stored_files(other).values()) == [8 * MB]
    session.close(cleanup=True)
    assert unit.result().sum() == MB


def test_an_agent_that_leaves_waits_for_an_upload_but_not_for_an_absent_store(session, tmp_path):
    store, far = session._connection.store, Location(str(tmp_path / "far"), is_cache=True)
    store = SessionStore(store.backend, store.uid)
    store.files, fails = ValueFiles(lambda: far, lambda: store.blobs), Event()

    def write_chunks(*_):
        fails.wait()
        raise StoreLost("gone") if sender.all_spooled else DatabaseError("away")

    store.blobs.write_chunks = write_chunks
    sender = ReportSender(store, "agent", "pilot", str(tmp_path), lambda error: None)
    sender.start(lambda: None)
    sender.add(ended("unit", 1, Cause.SUCCEEDED, store.files.result_draft("pilot", "unit", 1).append(memoryview(b"x"))))
    eventually(lambda: sender.flush() or sender._spooled)
    assert not sender.all_spooled
    fails.set()
    eventually(lambda: sender.all_spooled)


def test_a_session_that_has_lost_a_file_can_still_be_cleaned_up(session, manager):
    lost = task(lambda: np.zeros(MB)).distribute()
    assert lost.wait() == DONE
    shutil.rmtree(folder := session._connection.store.files.location.folder)
    whole = task(lambda: np.ones(MB)).distribute()
    assert whole.wait() == DONE
    session.close(cleanup=True)
    assert not os.path.exists(folder) and whole.result().sum() == MB


def test_a_copied_and_renamed_store_gives_its_large_values(tmp_path):
    (old := tmp_path / "old").mkdir()
    with Session(f"sqlite:///{old}/pilot.db") as session:
        manager_with(session)
        unit = task(lambda array: array + 1).distribute(np.arange(MB))
        assert unit.wait() == DONE
    for suffix in ("", "-wal"):
        if (old / f"pilot.db{suffix}").exists():
            shutil.copy(old / f"pilot.db{suffix}", tmp_path / f"copy.db{suffix}")
    shutil.copytree(old / "pilot.db-values", tmp_path / "copy.db-values")
    shutil.rmtree(old / "pilot.db-values")
    with Session(f"sqlite:///{tmp_path}/copy.db", uid=session.uid) as later:
        found = later.get_unit_managers()[0].get_units(unit.uid)
        assert np.array_equal(found.result(), np.arange(MB) + 1)
        assert np.array_equal(found.description.args[0], np.arange(MB))


def test_put_refuses_a_path_that_no_call_would_declare(session):
    with pytest.raises(BadParameter, match="Pass the path to the call itself"):
        pilot.put({"table": pilot.Input("table.csv")}, session)


def test_a_unit_with_a_very_long_name_keeps_its_large_result(session, manager):
    make = pilot.spawn(pilot.TaskSpace("T")["x" * 222])(lambda: np.ones(MB))
    assert make.result().sum() == MB
