import os
from pathlib import Path

import pytest

from pilot import Session
from pilot.managed_db.server import Server


@pytest.fixture
def managed(pilot_home):
    yield "managed"
    Server(pilot_home / "mongodb").end()


@pytest.fixture(params=["sqlite", "mongo", "managed mongo"])
def any_url(request, pilot_home):
    """Each of the three ways in which a store keeps large values."""
    if request.param == "sqlite":
        return f"sqlite:///{pilot_home}/pilot.db"
    return request.getfixturevalue("mongo_url" if request.param == "mongo" else "managed")


def stored_files(session: Session):
    """The sizes of the Session's value files on this host, drafts included, by their paths within its folder."""
    folder = Path(session._connection.store.files.location.folder)
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if not name.startswith("lock~")):
            try:
                found[str(path.relative_to(folder))] = path.stat().st_size
            except FileNotFoundError:
                continue
    return found


def bytes_in_database(session: Session):
    """The bytes of the Session's blobs, without the snapshot, which holds the tests' source and Pilot's."""
    store = session._connection.store
    bodies = store.backend.find("blobs", {"session": store.uid}, ["body"])
    return sum(len(body) for (body,) in bodies if b"tests.values.conftest" not in body)
