"""`pilot rm` gives the disk back, while another Session of the store goes on."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from pilot import Session, list_sessions
from pilot.client.connection.addresses import resolve_address
from pilot.model.records import LARGE_BYTES
from pilot.store import connect
from tests.support import eventually, manager_with

RELEASED = Path(__file__).parents[1] / "release/stores/format-1.sqlite"


@pytest.mark.parametrize("store", ["new", "released", "managed mongod"])
def test_rm_gives_the_disk_back(cli, store, pilot_home, monkeypatch, request):
    if store == "released":
        shutil.copy(RELEASED, pilot_home / "pilot.db")
    elif store != "new":
        request.getfixturevalue("mongod")  # This skips the test if there is no server to run.
        monkeypatch.setenv("PILOT_DB_URL", "managed")

    def megabytes():  # MongoDB's journal files have a fixed size, and are left out.
        return sum(path.stat().st_size for kind in ("pilot.db*", "*.wt") for path in pilot_home.rglob(kind)) >> 20

    def large_files():
        return [path for path in pilot_home.rglob("*") if path.is_file() and path.stat().st_size // 1000 == 5000]

    with Session(name="large") as large:  # The small results go into the database, and the large ones into files.
        sizes = [LARGE_BYTES // 2] * (100_000_000 // LARGE_BYTES) + [5_000_000] * 2
        manager_with(large).submit_units([{"function": os.urandom, "args": [size]} for size in sizes])
    assert len(large_files()) == 2
    with Session(name="kept") as kept:
        manager = manager_with(kept)
        earlier = manager.submit_units({"function": bytes, "args": [100_000]})
        earlier.wait()
        assert 55 <= next(row["size"] for row in cli.json("sessions") if row["uid"] == "large") >> 20 <= 65
        if store == "managed mongod":  # It would write its data files only once a minute.
            with closing(connect(resolve_address())) as backend:
                backend._db.client.admin.command("fsync")
        eventually(lambda: megabytes() > 40, 100)
        meanwhile = manager.submit_units([{"executable": "true"}] * 500)
        cli("rm", "large")
        assert megabytes() < 10 and "large" not in list_sessions() and not large_files()
        assert set(manager.wait_units(meanwhile)) == {"Done"} and earlier.result() == bytes(100_000)
