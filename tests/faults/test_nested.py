"""Nested units whose try ends badly, and retries that need a dropped result."""

import os
import time

import pytest

from pilot import CANCELED, DONE, EXECUTING, FAILED, TaskSpace, batch, spawn, task
from tests.support import eventually


@task(cores=0)
def descend(levels):
    return descend.distribute(levels - 1).result() if levels else time.sleep(600)


def running(manager):
    return sorted(unit.uid for unit in manager.get_units(state=EXECUTING) if unit.name == "descend")


def test_descendants_end_with_a_try_that_dies_and_with_a_cancel(url, manager, tmp_path):
    @task(retries=1)
    def parent():
        descend.distribute(1)
        while os.environ["PILOT_ATTEMPT"] == "2" or not (tmp_path / "die").exists():
            time.sleep(0.02)
        os.kill(os.getpid(), 9)

    unit = parent.distribute()
    first = eventually(lambda: len(found := running(manager)) == 2 and found)
    (tmp_path / "die").touch()
    eventually(lambda: len(found := running(manager)) == 2 and set(found).isdisjoint(first))
    for orphan in manager.get_units(first):
        assert orphan.state == CANCELED and "which submitted it" in orphan.reason
        assert orphan.stop_time <= unit.attempts[1].start_time
    unit.cancel()
    assert manager.wait_units(timeout=60) == [CANCELED] * 5
    assert manager.retry_units() == []


@pytest.mark.parametrize("kind", ["cached", "named"])
def test_the_next_try_gets_the_result_of_the_child_that_it_submits_again(manager, tmp_path, kind):
    names = TaskSpace()

    def child():
        if not (tmp_path / "died").exists():
            (tmp_path / "started").touch()
            time.sleep(600)
        return 42

    @task(retries=1)
    def parent():
        unit = spawn(names[0])(child) if kind == "named" else task(cache="key")(child).distribute()
        if os.environ["PILOT_ATTEMPT"] == "1":
            eventually((tmp_path / "started").exists)
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)
        return unit.result()

    assert parent.distribute().result(timeout=60) == 42


def test_a_retry_leaves_children_to_the_next_try(manager, tmp_path):
    @task
    def child():
        return (tmp_path / "fixed").read_text()

    @task
    def parent():
        return child.distribute().result()

    assert (unit := parent.distribute()).wait() == FAILED
    (tmp_path / "fixed").write_text("right")
    assert manager.retry_units() == [unit]
    assert unit.result() == "right"
    assert manager.retry_units() == []


def test_a_retry_computes_dropped_results_again(url, manager, tmp_path):
    @task(keep_result=False)
    def add_one(number):
        return number + 1

    @task
    def use(number, kept):
        return number + kept + len((tmp_path / "fixed").read_text())

    with batch():
        first, kept = add_one.distribute(0), task(abs).distribute(-40)
        second = add_one.distribute(first)
        last = use.distribute(second, kept)
    assert last.wait() == FAILED
    (tmp_path / "fixed").touch()
    assert manager.retry_units(memory="1M") == [last]
    assert last.result(timeout=60) == 42
    assert [(each.state, len(each.attempts)) for each in (first, second, kept)] == [(DONE, 2), (DONE, 2), (DONE, 1)]
    assert (first.description.memory, last.description.memory) == (0, 1 << 20)
