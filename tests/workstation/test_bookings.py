"""GPUs and cores are booked across pilots. No device is real: the pilots are given ids."""

import os
import random
import signal
import sys
import threading
from contextlib import closing

import pytest
from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot import DONE, EXECUTING, Session
from pilot.agent.core.slots import Slots
from pilot.agent.machine_bookings import MachineBookings
from pilot.agent.node.gpus import Gpus
from pilot.agent.node.machine import Machine
from pilot.model import messages as m
from pilot.model.booking import DEVICE
from pilot.model.reasons import why_waiting
from pilot.model.records import Node, Profile, TakenGpu
from pilot.system import linux
from tests.rules.harness import Harness, ran
from tests.support import eventually, is_running, manager_with


@pytest.fixture
def pilot_with():
    """Makes the slots of an agent in this process."""
    made = []

    def make(name, ids=("0", "1"), uuids=("", "")):
        node = Node(0, "host", 1, 4, 1 << 30, ids, (8,) * len(ids))
        made.append(MachineBookings(Machine(node, [0, 1, 2, 3], Gpus(ids, uuids=uuids[: len(ids)])), name))
        return Slots(node, made[-1], 1)

    yield make
    for each in made:
        for core in list(each._claims):
            each.release_core(core)


def order(**needs):
    return m.Run("unit", 1, 1, 1, (0, 0, 0), encode(Profile(**needs)), b"")


def devices(slots, **needs):
    slots.review_neighbours()
    booking = slots.book(order(cores=0, **needs))
    return booking and booking.place.devices


def test_shares_and_memory_add_up_across_pilots(pilot_with):
    a, b, c = map(pilot_with, "abc")
    assert [devices(each, gpus=0.5) for each in (a, b)] == [(0,), (0,)]
    assert [devices(c, gpus=2), devices(c, gpu_memory=5), devices(a, gpu_memory=5)] == [None, (0,), (1,)]
    assert [devices(b, gpus=1), devices(b, gpus=1, gpu_optional=True), devices(b, gpu_memory=4)] == [None, (), None]
    holders = [each.holders for each in b.review_neighbours()[1]]
    assert "'a'" in holders[0] and "'c'" in holders[0] and holders[1] == f"the Session 'a' (process {os.getpid()})"


def test_pilots_agree_on_a_device_whatever_they_call_it(pilot_with, monkeypatch):
    assert devices(pilot_with("by number", ("0",), ("GPU-x",)), gpus=1) == (0,)
    assert devices(pilot_with("by uuid", ("GPU-x", "GPU-y"), ("GPU-x", "GPU-y")), gpus=1) == (1,)
    for job in "12":  # A batch system may give each job its own device 0.
        monkeypatch.setenv("SLURM_JOB_ID", job)
        assert [devices(pilot_with(name, ("0",)), gpus=1) for name in "ab"] == [(0,), None]


def test_racing_pilots_neither_overbook_nor_deadlock(pilot_with):
    held, faults, lock = [0, 0], [], threading.Lock()

    def work(slots, dice):
        for _ in range(150):
            wanted = order(cores=0, gpus=dice.choice([0.5, 1, 2]))
            while (booking := slots.book(wanted)) is None:
                threading.Event().wait(dice.random() / 500)
                slots.review_neighbours()
            for sign in (1, -1):
                with lock:
                    for device in booking.place.devices:
                        held[device] += sign * booking.demand.share
                    faults.extend(each for each in held if each > DEVICE)
                os.sched_yield()
            slots.release(booking)

    threads = [
        threading.Thread(target=work, args=(pilot_with(str(n)), random.Random(n)), daemon=True) for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(100)
    assert not faults and not any(thread.is_alive() for thread in threads)


def test_a_pilot_with_a_long_queue_gives_way(pilot_with, monkeypatch):
    now = [0]
    monkeypatch.setattr(linux, "steady_time", lambda: now[0])
    busy, other = (pilot_with(name, ("0",)) for name in "ab")
    booking = busy.book(order(gpus=1))
    assert devices(other, gpus=1) is None and other.review_neighbours()[1]
    for now[0], books_again in ((1, True), (6, False)):
        busy.review_neighbours()
        busy.release(booking)
        booking = busy.book(order(gpus=1))
        assert bool(booking) == books_again
    assert devices(other, gpus=1) == (0,)


def test_cores_are_claimed_while_they_are_used_and_never_waited_for(pilot_with):
    a, b = map(pilot_with, "ab")
    first, halves = a.book(order(cores=2)), [b.book(order(cores=0.5)) for _ in range(2)]
    assert [each.place.cores for each in (first, *halves)] == [(0, 1), (2,), (2,)]
    assert b.book(order(cores=2)).place.cores == ()
    a.release(first)
    for each in (a, b):
        each.release_idle_cores()
    assert pilot_with("c").book(order(cores=3)).place.cores == (0, 1, 3)


def test_the_service_waits_for_a_taken_gpu_and_runs_other_work():
    rules = Harness()
    rules.add_pilot("pilot", cores=1, gpus=1)

    def report(*taken):
        return rules.report(m.Hello("pilot", replace(rules["pilot"].nodes[0], taken=taken), 1, 0, None), "pilot/0")

    rules.submit("gpu", gpus=1)
    rules.submit("cpu")
    report(TakenGpu(0, DEVICE, 0, "another"))
    assert ran(rules.hand_back("gpu")) == ["cpu"]
    assert rules.end("cpu") + rules.restart() + rules.wait(1000) + rules.wait(1000) == []
    reason = why_waiting(rules["gpu"], rules.manager, rules.working_set.pilots, rules.working_set.units.get, 0)
    assert reason == "waits for a GPU: GPU gpu0 is held by another"
    assert ran(report()) == ["gpu"] and rules["pilot"].reason is None


def test_three_terminals_share_two_gpus(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    script = "echo $CUDA_VISIBLE_DEVICES $(taskset -cp $$ | cut -d: -f2) > $0.tmp; mv $0.tmp $0; exec sleep 300"
    runs = {}

    def start(name, *more):
        runs[name] = cli.start("run", "--name", name, "--gpus", 1, *more, "--", "bash", "-c", script, name)

    def place(name):
        eventually((tmp_path / name).exists)
        return (tmp_path / name).read_text().split()

    start("a")
    start("b", "--db", f"sqlite:///{tmp_path}/another.db")
    (gpu_a, cores_a), (gpu_b, cores_b) = place("a"), place("b")
    assert {gpu_a, gpu_b} == {"0", "1"}
    assert len(os.sched_getaffinity(0)) < 2 or (cores_a.isdigit() and cores_b.isdigit() and cores_a != cores_b)
    start("c")
    said = next(line for line in runs["c"].stderr if b"waiting" in line).decode()
    assert f"GPU {gpu_a} is held by the Session 'a'" in said and f"GPU {gpu_b} is held by the Session 'b'" in said
    assert "waits for a GPU: GPU 0 is held by" in cli.json("units", "c")[0]["reason"]
    assert cli("run", "-q", "--", "echo", "cores are shared").stdout == "cores are shared\n"
    os.kill(cli.json("status", "a")["pilots"][0]["agents"][0]["pid"], signal.SIGKILL)
    assert place("c")[0] == gpu_a
    for run in runs.values():
        run.kill()
        run.communicate()


def test_an_idle_pilot_holds_nothing_and_a_unit_may_start_a_pilot(session, tmp_path):
    wanted = {"cores": 1, "gpus": ["0"]}
    first = manager_with(session, wanted)
    worker = first.submit_units({"function": os.getpid, "gpus": 1}).result()
    inner = [sys.executable, "-m", "pilot", "run", "-q", "--gpus", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES"]
    with closing(Session()) as other:
        second = manager_with(other, wanted)
        holder = second.submit_units({"command": f"until [ -e {tmp_path}/go ]; do sleep 0.05; done", "gpus": 1})
        holder.wait(EXECUTING)
        eventually(lambda: not is_running(worker), 30, "the end of a worker that may hold GPU memory")
        (tmp_path / "go").touch()
        nested = first.submit_units({"executable": inner[0], "arguments": inner[1:], "gpus": 1})
        assert (nested.wait(timeout=100), nested.stdout) == (DONE, "0\n")
