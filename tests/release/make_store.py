"""`python make_store.py FILE [MONGODB_URL]`: stores a small Session with the installed Pilot, for `test_format.py`.

Run it once for each new format version, in an empty folder: its paths and the host's name become part of the file.
"""

import os
import shutil
import sys
from pathlib import Path

import apsw
import psutil
import pymongo
from bson import json_util

from pilot import PilotManager, Session, UnitManager, task


@task(cache=True)
def squares(count):
    return {"squares": [n * n for n in range(count)]}


@task
def total(found):
    return sum(found["squares"])


@task
def fail():
    raise KeyError("missing")


def fill(session):
    manager, pilots = UnitManager(session), PilotManager(session)
    manager.add_pilots(pilots.submit_pilots({"cores": 1, "gpus": ["0"], "slots_per_gpu": 2, "name": "first"}))
    done = manager.submit_units({"name": "done", "command": "seq 2000", "gpu_slots": 1, "metadata": {"ü": [1, None]}})
    failed = manager.submit_units({"name": "failed", "command": "echo oh >&2; [ $PILOT_ATTEMPT = 3 ]", "retries": 1})
    manager.submit_units({"name": "canceled", "executable": "echo", "arguments": ["after"], "depends_on": failed})
    found = squares.distribute(2000)
    fail.distribute()
    manager.wait_units()
    pilots.cancel_pilots()
    pilots.wait_pilots()
    first = manager.submit_units({"name": "waiting", "command": "echo $WORD", "environment": {"WORD": "one"}})
    manager.get_units()  # folds the journal, so that the records have all up to here
    manager.submit_units({"name": "in the journal", "command": "echo two", "depends_on": [done, first]})
    paused = pause_service(session)
    total.distribute(found)  # stays in the inbox
    session._connection.outbox.flush()
    return paused


def pause_service(session):
    service = psutil.Process(session.status()["service"]["pid"])
    both = service.parent(), service
    for process in both:
        process.suspend()
    return both


def main(fill):
    os.environ["PILOT_HOME"] = "home"
    target, url = Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "sqlite:///pilot.db"
    paused = fill(Session(url, name="stored"))
    if url.startswith("sqlite"):
        apsw.Connection("pilot.db").execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        shutil.copyfile("pilot.db", target)
        if os.path.exists("pilot.db-values"):
            shutil.copytree("pilot.db-values", f"{target}-values")
    else:
        database = pymongo.MongoClient(url).pilot
        dump = {name: list(database[name].find()) for name in sorted(database.list_collection_names())}
        target.write_text(json_util.dumps(dump, indent=1, json_options=json_util.CANONICAL_JSON_OPTIONS) + "\n")
    for each in paused:
        each.kill()
    os._exit(0)


if __name__ == "__main__":
    main(fill)
