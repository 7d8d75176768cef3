"""The service loses a thread, its store, or the script that is deleting its Session."""

import os

import pymongo
import pytest

from pilot import DONE, Session, list_sessions
from pilot.model.messages import Close
from tests.faults.tools import Gate, service_of
from tests.support import eventually, manager_with, processes_of


def test_a_thread_that_dies_has_the_service_replaced(tamper, open_session, tmp_path):
    source = f"""
        import os
        from pilot.service.runtime import launching

        def run(self, run=launching.LauncherThread.run):
            if not os.path.exists({str(tmp_path / "died")!r}):
                open({str(tmp_path / "died")!r}, "w").write(str(os.getpid()))
                raise MemoryError
            run(self)

        launching.LauncherThread.run = run
    """
    tamper(source, "pilot.service")
    session = open_session()
    assert manager_with(session).submit_units({"executable": "true"}).wait(timeout=60) == DONE
    assert service_of(session).pid != int((tmp_path / "died").read_text())


@pytest.mark.parametrize("store", ["sqlite", "mongo"])
def test_the_service_and_its_pilots_leave_when_the_store_is_deleted(request, store, name, tmp_path, pilot_home):
    path = tmp_path / "pilot.db"
    url = f"sqlite:///{path}" if store == "sqlite" else f"{request.getfixturevalue('mongod').url.rstrip('/')}/{name}"
    session, gate = Session(url), Gate(tmp_path)
    manager_with(session).submit_units(gate.unit())
    gate.await_try()
    session.detach()
    if store == "sqlite":
        path.unlink()
    else:
        with pymongo.MongoClient(url) as client:
            client.drop_database(name)
    eventually(lambda: not processes_of(pilot_home))
    assert not path.exists()


def test_the_service_deletes_the_folder_without_the_script_s_help(url, name, pilot_home):
    session = Session(name=name)
    unit = manager_with(session).submit_units({"command": "echo kept > file"})
    assert unit.wait() == DONE and os.listdir(pilot_home / "sessions")
    session._connection.outbox.enqueue(Close(erase=True))
    session._disconnect()  # This sends the request, and does nothing else of a close.
    eventually(lambda: not processes_of(pilot_home))
    assert (os.listdir(pilot_home / "sessions"), name in list_sessions()) == ([], False)
