"""Stores that a released Pilot wrote. The `make_` scripts say what is in them. Never write them anew."""

import shutil
import sys
from pathlib import Path

import pymongo
import pytest
from bson import json_util

from pilot import CANCELED, DONE, FAILED, Overview, PilotManager, Session

STORES = Path(__file__).with_name("stores")


@pytest.fixture(params=["sqlite", "mongo.json"])
def copy_of(request, tmp_path, name):
    """Gives the URL of a copy of a stored Session."""

    def copy(stem):
        source = STORES / f"{stem}.{request.param}"
        if request.param == "sqlite":
            if Path(f"{source}-values").exists():
                shutil.copytree(f"{source}-values", tmp_path / "pilot.db-values")
            return f"sqlite:///{shutil.copyfile(source, tmp_path / 'pilot.db')}"
        url = request.getfixturevalue("mongod").url
        with pymongo.MongoClient(url) as client:
            for collection, documents in json_util.loads(source.read_text()).items():
                if documents:
                    client[name][collection].insert_many(documents)
        return f"{url}/{name}"

    return copy


def test_a_stored_session_is_read_whole_and_its_work_finishes(copy_of):
    with Overview(stored := copy_of("format-1")) as overview:
        assert overview.session("stored")["units"] == {"Unscheduled": 2, "Done": 2, "Failed": 2, "Canceled": 1}
    session = Session(stored, uid="stored")
    (manager,) = session.get_unit_managers()
    (first,) = manager.get_pilots()
    assert (first.name, first.state, first.description.slots_per_gpu) == ("first", CANCELED, 2)
    assert first.state_history == ["PendingLaunch", "Launching", "PendingActive", "Active", "Canceled"]

    done, failed, canceled, squares, raised, waiting, journaled = manager.get_units()[:7]
    assert done.state_history[-4:] == ["PendingExecution", "Allocating", "Executing", "Done"]
    assert (done.result().split(), done.exit_code) == ([str(n + 1) for n in range(2000)], 0)
    assert done.description.chosen() == {
        "name": "done",
        "command": "seq 2000",
        "gpu_slots": 1,
        "metadata": {"ü": [1, None]},
    }
    assert (done.pilot_id, list(done.execution_locations[0].gpus)) == (first.uid, ["0"])
    assert session.created < done.submission_time <= done.start_time < done.stop_time < first.stop_time
    assert (failed.state, failed.stderr, [each.exit_code for each in failed.attempts]) == (FAILED, "oh\n", [1, 1])
    assert canceled.state == CANCELED and failed.uid in canceled.reason
    assert squares.result() == {"squares": [n * n for n in range(2000)]}
    with pytest.raises(KeyError, match="missing"):
        raised.result()
    assert "has no live pilot" in waiting.reason and waiting.uid in journaled.reason

    manager.add_pilots(PilotManager(session).submit_pilots({"cores": 1}))
    manager.retry_units([failed, canceled])
    manager.wait_units()
    assert [unit.result() for unit in (failed, canceled, waiting, journaled)] == ["", "after\n", "one\n", "two\n"]
    (total,) = manager.get_units()[7:]
    if sys.version_info[:2] == (3, 11):
        assert (total.state, total.result()) == (DONE, sum(n * n for n in range(2000)))
    else:
        assert total.state == FAILED and "Python 3.11" in total.reason
    session.close()


def test_stored_large_values_modules_and_actors_are_read_and_their_work_finishes(copy_of):
    session = Session(copy_of("format-1-features"), uid="stored")
    (manager,) = session.get_unit_managers()
    units = {unit.name: unit for unit in manager.get_units()}
    assert manager.paused and units["large"].result() == b"ab" * 140_000
    assert units["stored value"].result()[0].result() == b"c" * 270_000
    if sys.version_info[:2] == (3, 11):  # The rest holds bytecode.
        with pytest.raises(Exception, match="too odd") as raised:
            units["raised"].result()
        assert (type(raised.value).__name__, raised.value.number) == ("Odd", 7)

        manager.add_pilots(PilotManager(session).submit_pilots({"cores": 2}))
        manager.resume()
        assert units["lengths"].result() == [280_000 * 3, 270_000 * 3]
        assert units["initialized"].result() == "set up"
        assert units["through the handle"].result() == 111
        assert manager.get_actor("counter").add.distribute_and_wait(1000) == 1111
    session.close()
