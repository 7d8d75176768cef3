"""Large values where processes die, disks fill and hosts share no files."""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest

import pilot
from pilot import DONE, FAILED, DatabaseError, Session, task
from tests.faults.tools import agent_of, require_namespaces, service_of
from tests.servers import require, sshd
from tests.support import eventually, manager_with

from .conftest import stored_files

MB = 1 << 20


def mix(left, right, step):
    return (left * 31 + right[::-1] + step) % 1_000_003


def layers(combine, width=3):
    row = [np.arange(MB // 4) * (column + 1) for column in range(width)]
    for step in itertools.count():
        row = [combine(row[column], row[(column + 1) % width], step) for column in range(width)]
        yield row


def test_a_graph_is_right_through_kills_at_random_moments(any_url):
    chance, rows = random.Random(14), []
    graph = layers(task(mix, retries=9).distribute)
    with Session(any_url) as session:
        manager = manager_with(session)
        for number, victim in enumerate(itertools.cycle(["worker", "service", "agent"])):
            if number >= 6 and any(len(unit.attempts) > 1 for row in rows for unit in row):
                break
            rows += itertools.islice(graph, 4)
            rows[-4][0].wait()
            time.sleep(chance.uniform(0, 0.02))
            agent = agent_of(manager.get_pilots()[-1])
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(
                    {"worker": agent.children(), "agent": [agent]}.get(victim) or [service_of(session)]
                ).kill()
            if victim == "agent":
                manager.add_pilots(pilot.PilotManager(session).submit_pilots({"cores": 2}))
        units = [unit for row in rows for unit in row]
        assert set(manager.wait_units(units)) == {DONE}, {unit.reason for unit in units}
        for row, wanted in zip(rows, layers(mix), strict=False):
            assert all(np.array_equal(unit.result(), each) for unit, each in zip(row, wanted, strict=True))
        # Only the three arguments and one result for each unit may stay.
        eventually(lambda: len(stored_files(session)) <= len(units) + 3)
        assert not [key for key in stored_files(session) if key.startswith("drafts")]


class DiesWhenPickled:
    def __init__(self, mark, victim):
        self.mark, self.victim = mark, victim

    def __reduce__(self):
        if not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid() if self.victim == "worker" else os.getppid(), 9)
            time.sleep(60)
        return str, ("whole",)


@pytest.mark.parametrize("victim", ["worker", "agent"])
def test_a_half_written_result_is_never_read_or_kept(session, tmp_path, victim):
    manager_with(session, {"cores": 1}, {"cores": 1})
    make = task(lambda: [np.ones(MB), DiesWhenPickled(tmp_path / "mark", victim), np.ones(MB) * 2], retries=1)
    unit = make.distribute()
    first, word, second = unit.result()
    assert (set(first), word, set(second), len(unit.attempts)) == ({1}, "whole", {2}, 2)
    eventually(lambda: list(stored_files(session).values()) == [16 * MB])


def test_a_full_disk_fails_only_that_unit_and_says_so(pilot_home):
    require_namespaces()
    (folder := pilot_home / "pilot.db-values").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m,mode=700", "small", folder], check=True)
    try:
        with Session() as session:
            manager_with(session)
            ones = task(lambda size: np.ones(size))
            assert (unit := ones.distribute(2 * MB)).wait() == FAILED
            assert "No space left on device" in unit.reason and str(folder) in unit.reason
            with pytest.raises(DatabaseError, match="No space left on device"):
                task(len).distribute(np.ones(2 * MB))
            assert ones.distribute(MB).result().sum() == MB
            assert list(stored_files(session).values()) == [8 * MB]
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_value_above_4_gib_passes_by_the_agent_and_the_service(session, manager, pilot_home):
    require(shutil.disk_usage(pilot_home).free < 6 << 30 and "This needs 6 GiB of free disk")

    @task
    def make(size):
        array = np.zeros(size, np.uint8)
        array[[0, size // 2, -1]] = 1, 2, 3
        return array

    size = (4 << 30) + 1000
    look = task(lambda array: (len(array), *array[[0, size // 2, -2, -1]].tolist()))
    made = make.distribute(size)
    assert look.distribute(made).result() == look(made.result()) == (size, 1, 2, 0, 3)
    for process in (agent_of(manager.get_pilots()[0]), service_of(session)):
        with open(f"/proc/{process.pid}/status") as status:
            assert next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) < 150_000
    session.close(cleanup=True)


@pytest.mark.filterwarnings("ignore:.*has no password")
@pytest.mark.parametrize("store", ["mongo_url", "managed"])
def test_values_pass_between_a_local_pilot_and_one_that_shares_no_files(request, store, pilot_home, serve_ssh):
    require(sshd.missing(private=True))
    url, host = request.getfixturevalue(store), serve_ssh(private=pilot_home)
    step = task(lambda array, more: (array + more, os.path.exists(pilot_home / "seen")))
    first = task(lambda pair: pair[0])
    (pilot_home / "seen").touch()
    with Session(url) as session:
        far = {"resource": "ssh://testhost", "cores": 2, "sandbox": pilot_home / "far"}
        near, far = manager_with(session, {"cores": 1}, far).get_pilots()
        last, ones, steps = np.arange(MB), pilot.put(np.ones(MB, int)), []
        for place in (far, near, far, far, near, far):
            steps.append(step.with_options(pilot=place).distribute(last, ones))
            last = first.with_options(pilot=place).distribute(steps[-1])
        assert np.array_equal(last.result(), np.arange(MB) + 6)
        assert [unit.result()[1] for unit in steps] == [False, True, False, False, True, False]
    eventually(lambda: not host.run(f"find '{pilot_home}' -type f -size +1M"), what="the far host's cache is freed")
    with Session(url, uid=session.uid) as later:
        assert np.array_equal(later.get_unit_managers()[0].get_units(last.uid).result(), np.arange(MB) + 6)
