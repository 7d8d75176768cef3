"""`spawn`, TaskSpaces, and units as arguments."""

import asyncio
import os
import signal
import time

import numpy
import psutil
import pytest

from pilot import (
    ACTIVE,
    CANCELED,
    DONE,
    BadParameter,
    IncorrectState,
    PilotManager,
    Stalled,
    TaskSpace,
    finish,
    reserve,
    spawn,
    task,
)
from tests.support import eventually, manager_with
from tests.values.conftest import bytes_in_database, stored_files

CHAIN = int(os.environ.get("PILOT_TEST_CHAIN", 500))


def spawn_cholesky(matrix, blocks, pause):
    """`A[i, j, k]` is block (i, j) after k updates, and `L[i, j]` that of the factor."""
    size, A, L = len(matrix) // blocks, TaskSpace("A"), TaskSpace("L")
    for i in range(blocks):
        for j in range(i + 1):

            @spawn(A[i, j, 0])
            def given(block=matrix[i * size : (i + 1) * size, j * size : (j + 1) * size]):
                return block

            for k in range(j):

                @spawn(A[i, j, k + 1], keep_result=False)
                def update(block=A[i, j, k], left=L[i, k], right=L[j, k]):
                    return block - left @ right.T

            if i == j:

                @spawn(L[i, i])
                def factor(block=A[i, i, i], middle=i == blocks // 2):
                    if middle:
                        pause()
                    return numpy.linalg.cholesky(block)
            else:

                @spawn(L[i, j])
                def solve(block=A[i, j, j], diagonal=L[j, j]):
                    return numpy.linalg.solve(diagonal, block.T).T

    return L


def test_cholesky_also_when_a_pilot_is_killed_halfway(url, session, tmp_path):
    manager = manager_with(session, {"cores": 1}, {"cores": 1})
    root = numpy.random.default_rng(4).normal(size=(192, 192))
    matrix = root @ root.T + numpy.eye(192)

    def check(L):
        rows = [[L[i, j].result() if j <= i else numpy.zeros((32, 32)) for j in range(6)] for i in range(6)]
        numpy.testing.assert_allclose(numpy.block(rows), numpy.linalg.cholesky(matrix), atol=1e-9)

    def hang_once():
        if os.environ["PILOT_ATTEMPT"] == "1":
            time.sleep(600)

    check(spawn_cholesky(matrix, 6, lambda: None))
    L = spawn_cholesky(matrix, 6, hang_once)
    middle = L[3, 3].unit()
    middle.wait("Executing")
    victim = manager.get_pilots(middle.pilot_id)
    os.kill(victim.resource_detail["nodes"][0]["pid"], signal.SIGKILL)
    check(L)
    assert victim.wait() == "Failed" and len(middle.attempts) == 2 and middle.pilot_id != victim.uid


@pytest.mark.timeout(180 + CHAIN // 10)
def test_chains_and_fan_ins_take_linear_time(url, manager):
    """Each hop of a chain waits for synced writes, so the full 10,000 take minutes: set PILOT_TEST_CHAIN=10000."""
    step, total = task(lambda x: x + 1), task(sum)

    def last_of(size, unit):
        for _ in range(size):
            unit = step.distribute(unit)
        return unit

    def chain(size):
        assert last_of(size, 0).result() == size

    def fan_in(size):
        assert total.distribute_and_wait(step.map(range(size))) == size * (size + 1) // 2

    def work(shape, size):
        """In the CPU time of every process, which other load on the machine changes little."""
        status = manager.session.status()
        pids = [os.getpid(), status["service"]["pid"], status["pilots"][0]["agents"][0]["pid"]]
        before = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
        shape(size)
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids) - before

    fan_in(10)
    for shape, size in ((chain, CHAIN), (fan_in, 10_000)):
        small, large = work(shape, size // 10), work(shape, size)
        print(f"{shape.__name__}: {small:.2f} s for {size // 10}, {large:.2f} s for {size}")
        assert large < 30 * small  # 10 times if linear, 100 times if quadratic

    root = task(time.sleep).distribute(600)
    last = last_of(10_000, root)
    root.cancel()
    assert last.wait() == CANCELED and root.uid in last.reason


def test_names_and_slices():
    T = TaskSpace("T")
    assert [str(name) for name in T[0:2, 1, 4:9:4]] == ["T[0,1,4]", "T[0,1,8]", "T[1,1,4]", "T[1,1,8]"]
    assert T[numpy.int64(1)] == T[1] != TaskSpace("T")[1] and T[1] != T["1"]
    assert T[numpy.str_("a")] == T["a"]
    assert T[:] == T[3:3] == []
    with pytest.raises(BadParameter, match=r"1\.5"):
        T[1.5]
    with pytest.raises(BadParameter, match="one name"):
        spawn(T[0:2])
    with pytest.raises(BadParameter, match="generator"):
        spawn(T[0])(lambda: (yield))


def test_spawning(url, manager, tmp_path):
    T, log = TaskSpace("T"), tmp_path / "log"
    with finish():

        @spawn(T["sum"])
        def total(parts=T[0:4]):
            return sum(parts)

        for i in reversed(range(4)):

            @spawn(T[i], [T[i - 1]] if i else [], cores=0.5)
            def step():
                with log.open("a") as file:
                    file.write(str(i))  # noqa: B023
                return i  # noqa: B023

    assert (step.state, step.name, total.result(0), log.read_text()) == (DONE, "T[0]", 6, "0123")
    assert T[2:] == [T[3], T[2]] and len(T) == 5
    with pytest.raises(BadParameter, match=r"T\[1\] has been spawned"):
        spawn(T[1])(int)

    @spawn
    async def gather():
        @spawn(T["inner"], T[0:4])
        def inner():
            return 10

        return [*await T[1:3], await step, await inner]

    assert T["inner"].result() == 10

    async def main():
        async with finish():
            late = spawn(None, T)(lambda: "late")
        return late.state, await gather

    assert asyncio.run(main()) == (DONE, [1, 2, 0, 10])

    with pytest.raises(ZeroDivisionError), finish():
        child = spawn(T[11], T[10])(int)
        spawn(T[10])(lambda: 1 / 0)
    assert child.state == CANCELED and "T[10]" in child.reason
    assert spawn(gpus=1, gpu_optional=True)(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).result() in ("", "0")


def test_cycles_and_missing_names_are_named(url, manager):
    T = TaskSpace("T")
    orphan, first = spawn(T[0], T[7])(int), spawn(T[1], T[2])(int)
    spawn(T[2], T[1])(int)

    async def main():
        waits = [asyncio.to_thread(each.result) for each in (orphan, first, T[9])]
        return await asyncio.gather(*waits, orphan, return_exceptions=True)

    errors = asyncio.run(main())
    assert all(isinstance(error, Stalled) for error in errors)
    assert "T[7]" in str(errors[0]) and "T[7]" in str(errors[3]) and "T[9] was never spawned" in str(errors[2])
    assert "each other" in str(errors[1]) and "T[1]" in str(errors[1]) and "T[2]" in str(errors[1])
    spawn(T[7])(int)
    assert orphan.result() == 0


def test_recursion_deeper_than_the_cores(url, session):
    manager_with(session, {"cores": 1})

    @task
    def fibonacci(n):
        return n if n < 2 else sum(unit.result() for unit in fibonacci.map([n - 1, n - 2]))

    @task
    async def outer():
        return await fibonacci.distribute(4)

    assert outer.distribute_and_wait() == 3


def test_results_flow_and_are_dropped(url, session):
    manager = manager_with(session, {"cores": 1, "tags": ["here"]})
    large = task(os.urandom, keep_result=False)
    stamp = task(lambda *_: time.time())

    def stored():
        return sum(stored_files(session).values()) + bytes_in_database(session)

    size = task(lambda found: len(found["in"][0][0]))
    source = large.distribute(30 << 20)
    source.wait()
    assert stored() >= 30 << 20
    assert size.distribute_and_wait({"in": [(source,)]}) == 30 << 20
    eventually(lambda: stored() < 2 << 20)
    for reader in (source, stamp.distribute(source)):
        with pytest.raises(IncorrectState, match="keep_result"):
            reader.result()

    # One branch ends before the next ones open.
    slow = task(lambda *_: (time.sleep(0.2), time.time())[1])
    with finish():
        branches = [(top := slow.distribute(), slow.distribute(top)) for _ in range(3)]
    assert branches[0][1].result() < branches[2][0].result()

    # A pilot joins; a child follows its input, unless it is pinned elsewhere.
    (first,) = manager.get_pilots()
    second = PilotManager(session).submit_pilots({"cores": 1})
    manager.add_pilots(second)
    second.wait(ACTIVE)
    for pilot in (first, second):
        child = stamp.distribute(task(os.urandom, pilot=pilot).distribute(1 << 20))
        assert child.wait() == DONE and child.pilot_id == pilot.uid
    pinned = stamp.with_options(tags=["here"]).distribute(child)
    assert pinned.wait() == DONE and pinned.pilot_id == first.uid


def test_a_reservation_holds_resources_back(url, session):
    manager = manager_with(session, {"cores": 2, "gpus": ["a"], "gpu_memory": "4G"})
    (pilot,) = manager.get_pilots()
    with reserve(pilot, gpu_memory="3G") as held:
        assert held.execution_locations[0].gpus == ["a"]
        large, small = task(int, gpu_memory="2G").distribute(), task(int).distribute()
        assert small.wait() == DONE and large.start_time is None
    assert large.wait() == DONE and large.start_time >= held.stop_time
    assert session.list_unit_managers() == [manager.uid] and session.status()["units"] == {"Done": 2}
    with pytest.raises(BadParameter, match="fits no pilot"), reserve(pilot, cores=3):
        pass


def test_a_wait_for_what_the_waiter_holds_stalls(session):
    manager = manager_with(session, {"cores": 2, "gpus": ["a", "b"]})
    child = task(lambda: 1, gpus=1)
    with reserve(manager.get_pilots()[0], gpus=2), pytest.raises(Stalled, match=r"reserve\(\) block"):
        (waiting := child.distribute()).result()
    assert waiting.result() == 1
    with pytest.raises(Stalled, match="lends only its cores"):
        task(lambda: child.distribute_and_wait(), gpus=2).distribute_and_wait()


def test_units_that_each_hold_what_the_others_children_need_stall(session, tmp_path):
    manager_with(session, {"cores": 2, "gpus": ["a", "b"]})

    @task(gpus=1)
    def parent(name):
        (tmp_path / name).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        try:
            return task(lambda: "ran", gpus=1).distribute_and_wait()
        except Stalled:
            return "stalled"

    assert "stalled" in [unit.result() for unit in parent.map("ab")]


def test_a_fan_in_too_large_for_a_record_is_refused(manager):
    with pytest.raises(BadParameter, match="Gather them in two levels"):
        task(len).distribute(TaskSpace("T" * 100)[0:120_000])
