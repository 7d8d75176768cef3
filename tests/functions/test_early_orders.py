"""Children that an agent starts by itself, as their parents succeed."""

import time

import numpy as np
import pytest

import pilot
from pilot import CANCELED, DONE, EXECUTING, FAILED, task
from pilot.client.connection.mirror import record_of
from tests.support import eventually


def chain(step, length, first=0):
    with pilot.batch():
        units = [step.distribute(first)]
        for _ in range(length - 1):
            units.append(step.distribute(units[-1]))
    return units


def test_a_chain_takes_far_fewer_journal_entries_than_hops(url, manager):
    units = chain(task(lambda value: value + 1), 400)
    assert [unit.result() for unit in units] == list(range(1, 401))
    assert len({record_of(unit).entry for unit in units}) < 200
    for unit in units:
        assert unit.state_history[-4:] == ["PendingExecution", "Allocating", "Executing", DONE]


@pytest.mark.parametrize("size", [5_000, 100_000, 1_000_000])
def test_results_of_any_size_pass_from_two_parents(manager, size):
    add, units = task(lambda left, right: (left + right) % 251), [np.full(size, 1, np.uint16)] * 2
    wanted = [1, 1]
    with pilot.batch():
        for _ in range(60):
            units.append(add.distribute(units[-1], units[-2]))
            wanted.append((wanted[-1] + wanted[-2]) % 251)
    assert [np.unique(unit.result()).tolist() for unit in units[2:]] == [[each] for each in wanted[2:]]


def test_a_failure_is_retried_or_cancels_all_that_follows(manager, tmp_path):
    @task(retries=1)
    def step(value):
        with open(tmp_path / "ran", "a") as file:
            print(value, file=file)
        if value == 150 or (value == 100 and (tmp_path / "ran").read_text().split().count("100") == 1):
            raise ValueError(value)
        return value + 1

    units = chain(step, 200)
    assert manager.wait_units(units) == [*[DONE] * 150, FAILED, *[CANCELED] * 49]
    assert {unit.reason.split()[2] for unit in units[151:]} == {units[150].uid}
    assert list(map(int, (tmp_path / "ran").read_text().split())) == sorted([*range(151), 100, 150])


def test_children_of_a_slow_step_come_back_and_say_what_they_wait_for(manager, tmp_path):
    @task
    def step(value):
        (tmp_path / str(value)).touch()
        while value == 100 and not (tmp_path / "open").exists():
            time.sleep(0.01)
        return value + 1

    units = chain(step, 200)
    units[100].wait(EXECUTING)
    assert units[100].uid in units[101].reason
    units[150].cancel()
    eventually(lambda: record_of(units[101]).pilot is None)
    (tmp_path / "open").touch()
    assert manager.wait_units(units) == [*[DONE] * 150, *[CANCELED] * 50]
    assert units[149].result() == 150 and not (tmp_path / "150").exists()
