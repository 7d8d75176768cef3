"""A long Session's store grows only by its units' records."""

import os
from collections import defaultdict

import psutil

from pilot import DONE, Session, list_sessions
from pilot.store.backends.base import LOGS, TABLES
from tests.faults.tools import pause
from tests.support import eventually, manager_with, processes_of, start_script

EAGER_TRIMMING = "from pilot.service.runtime import engine; engine._TRIM_EVERY, engine._MAX_LAG = 5, 5"
WATCHER = """
    import sys
    from pilot import Session
    manager = Session(uid=sys.argv[1]).get_unit_managers()[0]
    manager.register_callback(lambda unit, state: print(unit.uid, state))
    print(manager._connection.mirror.position, flush=True)
    input()
    manager.wait_units()
"""


def rows(store):
    return {table: store.backend.count(table, {"session": store.uid}) for table in (*LOGS, *TABLES)}


def test_the_journal_is_trimmed_a_reader_below_the_floor_misses_nothing_and_cleanup_leaves_nothing(
    url, name, tmp_path, pilot_home, short_lease, tamper
):
    tamper(EAGER_TRIMMING, "pilot.service")
    session = Session(name=name)
    manager, store = manager_with(session), session._connection.store
    watcher = start_script(tmp_path, WATCHER, name, stdin=-1)
    position = int(watcher.stdout.readline())
    pause(psutil.Process(watcher.pid))

    units = []
    for _ in range(31):  # each takes at least three entries: its order, its retry and its end
        units.append(manager.submit_units({"command": "[ $PILOT_ATTEMPT = 2 ]", "retries": 1}))
        assert units[-1].wait() == DONE
    assert session._connection.mirror.position > position + 90

    def only_records_are_left():
        found = rows(store)
        return found.pop("units") == 31 and found.pop("journal") <= 20 and sum(found.values()) <= 15

    eventually(only_records_are_left)
    assert store.journal.trimmed_through() > position

    psutil.Process(watcher.pid).resume()
    seen = defaultdict(list)
    for line in watcher.communicate("\n", timeout=60)[0].splitlines():
        uid, state = line.split()
        seen[uid].append(state)
    assert seen == {unit.uid: unit.state_history for unit in units}

    folder = session._connection.folder
    session.close(cleanup=True)
    eventually(lambda: not processes_of(pilot_home))
    assert not any(rows(store).values()), rows(store)
    assert name not in list_sessions()
    assert not os.path.exists(folder)
    assert units[0].state == DONE
