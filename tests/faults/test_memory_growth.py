"""A unit that runs out of memory gets more."""

import os
import sys

import pytest

from pilot import DONE, FAILED, BadParameter, task
from tests.support import manager_with

MIB = 1 << 20


def memory_of(unit):
    return [(each.memory // MIB, each.memory_limit and each.memory_limit // MIB) for each in unit.attempts]


def test_the_limit_grows_until_the_command_fits(url, manager):
    # It stays above a limit that is too low until it is killed, however late the sample is taken.
    source = "import os, time; kept = b'x' * (100 << 20); time.sleep(600 if os.environ['PILOT_ATTEMPT'] < '3' else 1)"
    fields = {"memory": "10M", "memory_limit": "20M", "memory_growth": 4, "retries": 5}
    unit = manager.submit_units({"executable": sys.executable, "arguments": ["-c", source], **fields})
    assert unit.wait(timeout=60) == DONE
    assert memory_of(unit) == [(10, 20), (40, 80), (160, 320)]
    assert [each.out_of_memory for each in unit.attempts] == [True, True, False]
    assert "above its memory_limit of 80M" in unit.attempts[1].reason


def test_only_a_lack_of_memory_counts_and_the_pilot_is_the_most(session):
    manager = manager_with(session, {"cores": 1, "memory": "1G"})

    @task(memory="100M", memory_limit="300M", memory_growth=2.5, retries=4)
    def hungry():
        number = int(os.environ["PILOT_ATTEMPT"])
        if number == 2:
            os.kill(os.getpid(), 9)
        raise ValueError("not a MemoryError") if number == 3 else MemoryError

    assert (unit := hungry.distribute()).wait(timeout=60) == FAILED
    assert memory_of(unit) == [(100, 300), (250, 750), (625, 1024), (625, 1024), (1024, 1024)]
    manager.retry_units(memory="200M", memory_limit="400M", retries=0)
    assert unit.wait(timeout=60) == FAILED
    manager.retry_units()
    assert unit.wait(timeout=60) == FAILED
    assert memory_of(unit)[5:] == [(200, 400), (500, 1000)]


@pytest.mark.parametrize("factor", [0.5, float("nan"), "much", True])
def test_a_bad_factor_is_refused(manager, factor):
    with pytest.raises(BadParameter, match="memory_growth"):
        manager.submit_units({"executable": "true", "memory_growth": factor})
