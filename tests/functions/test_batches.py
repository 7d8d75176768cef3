"""Brief calls go to a worker many at a time. None may notice that."""

import ctypes
import os
import time
from collections import Counter
from itertools import pairwise

from pilot import CANCELED, DONE, EXECUTING, FAILED, task
from tests.support import manager_with

COUNT = 3000


def runs_in(log):
    return Counter(map(int, log.read_text().split()))


def test_each_call_runs_once_and_keeps_its_own_output_and_fate(session, tmp_path):
    manager, log = manager_with(session, {"cores": 1}), tmp_path / "log"

    @task
    def work(number):
        with log.open("a") as file:
            print(number, file=file)
        if number % 500 == 100:
            print(number)
        elif number % 500 == 200:
            os.write(2, b"%d" % number)
            time.sleep(0.005)  # the agent has read it by the time that the call ends
        elif number % 500 == 300:
            raise ValueError(number)
        elif number % 500 == 400:
            time.sleep(0.05)  # beyond the batch window
        elif number % 1000 == 450:
            os._exit(7)
        return os.environ["PILOT_UNIT_ID"], b"x" * (3000 if number % 7 == 0 else 9000 if number % 97 == 0 else 0)

    units = work.map(range(COUNT))
    manager.wait_units()
    assert runs_in(log) == Counter(range(COUNT))
    for number, unit in enumerate(units):
        if number % 500 == 300:
            assert unit.reason == f"it raised ValueError: {number}"
        elif number % 1000 == 450:
            assert (unit.state, unit.exit_code) == (FAILED, 7)
        else:
            assert unit.result()[0] == unit.uid
            assert unit.stdout == (f"{number}\n" if number % 500 == 100 else "")
            assert unit.stderr == (f"{number}" if number % 500 == 200 else "")
    spans = sorted((unit.start_time, unit.attempts[0].stop_time) for unit in units)
    gaps = [later[0] - earlier[1] for earlier, later in pairwise(spans)]
    assert min(gaps).total_seconds() == 0  # no overlap, and some followed without the agent
    assert {len(unit.attempts) for unit in units} == {1}


def test_calls_behind_one_that_hangs_or_waits_for_them_go_elsewhere(manager):
    @task
    def work(number):
        if number == 1500:
            ctypes.PyDLL(None).sleep(600)  # keeps the GIL
        return work.distribute_and_wait(0) if number == 2000 else number

    units = work.map(range(COUNT))
    hanging = units.pop(1500)
    assert set(manager.wait_units(units)) == {DONE}
    assert hanging.state == EXECUTING
    hanging.cancel()
    assert hanging.wait() == CANCELED


def test_a_cancel_in_full_flow_stops_exactly_those_that_it_says(manager, tmp_path):
    log = tmp_path / "log"

    @task
    def work(number):
        with log.open("a") as file:
            print(number, file=file)

    units = work.map(range(4 * COUNT))
    units[COUNT // 2].wait()
    manager.cancel_units(units[1::2])
    manager.wait_units()
    runs = runs_in(log)
    assert {unit.state for unit in units[::2]} == {DONE}
    assert CANCELED in {unit.state for unit in units[1::2]}
    for number, unit in enumerate(units):
        assert runs[number] == 1 if unit.state == DONE else runs[number] <= len(unit.attempts) <= 1
