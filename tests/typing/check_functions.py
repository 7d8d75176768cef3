"""Tasks, spawns and executors under a type checker. A `type: ignore` marks a line that must be an error."""

import concurrent.futures
from collections.abc import Iterator
from typing import Any, assert_type

from pilot import (
    CallPolicy,
    ComputePilot,
    ComputeUnit,
    Executor,
    TaskSpace,
    UnitManager,
    UnitOptions,
    finish,
    reserve,
    shell,
    spawn,
    task,
)


@task
def square(n: int) -> int:
    return n * n


@task(memory="4G", timeout="5m", environment={"N": 1})
def join(numbers: list[int], separator: str = " ") -> str:
    return separator.join(map(str, numbers))


@task(cores=0.5)
async def fetch(url: str) -> bytes:
    return url.encode()


@task(call_policy=CallPolicy.DISTRIBUTED)
def remote(n: int) -> float:
    return n


@task
def untyped(n: Any) -> Any:
    return n


class Model:
    @task
    def score(self, n: int) -> float:
        return n


def tasks(options: UnitOptions) -> None:
    assert_type(square.distribute(1), ComputeUnit[int])
    assert_type(square.distribute(1).result(), int)
    assert_type(square.map(range(3))[0].result(), int)
    assert_type(square.distribute_and_wait(1), int)
    assert_type(square.distribute(square.distribute(1)).result(), int)
    assert_type(join.distribute(square.map([1, 2]), separator=",").result(), str)
    assert_type(square.with_options(gpus=0.5, memory=None).distribute(1).result(), int)
    assert_type(square.with_options(**options).wait_for(square.map([1]), "afterok").distribute(1).result(), int)
    assert_type(task(len, retries=1).distribute("a").result(), int)
    assert_type(Model().score.distribute(1).result(), float)
    assert_type(shell.distribute("make").result(), str)
    assert_type(untyped.distribute(1), ComputeUnit[Any])


def plain_calls() -> None:
    assert_type(square(1), int)
    assert_type(square.run_locally(1), int)
    assert_type(Model().score(1), float)
    assert_type(remote(square.distribute(1)), Any)
    assert_type(remote.distribute(1).result(), float)
    assert_type(square.with_options(call_policy="distributed", cores=2)(1), Any)
    square.call_policy = "distributed_blocking"
    square("1")  # type: ignore[arg-type]


async def async_functions(pool: Executor) -> None:
    assert_type(await fetch("a"), bytes)
    assert_type(await fetch.distribute("a"), bytes)
    assert_type(fetch.map(["a"])[0].result(), bytes)
    assert_type(fetch.with_options(retries=1).distribute_and_wait("a"), bytes)
    assert_type(pool.submit(fetch, "a").result(), bytes)
    assert_type(pool.map(fetch, ["a"]), Iterator[bytes])

    @spawn
    async def bare() -> int:
        return 1

    @spawn(cores=2)
    async def with_options() -> str:
        return ""

    assert_type(bare, ComputeUnit[int])
    assert_type(with_options, ComputeUnit[str])


def spawns(pilot: ComputePilot) -> None:
    space = TaskSpace()

    @spawn
    def bare() -> int:
        return 1

    with finish(), reserve(pilot, gpu_memory="2G"):

        @spawn(space[1, "a"], [bare, space[0], space[0:2, "a"], [space]], memory="1G")
        def named(parts: Any = space[0:4]) -> str:
            return str(parts)

    assert_type(bare, ComputeUnit[int])
    assert_type(named.result(), str)
    assert_type(space[1, 2].unit("5s"), ComputeUnit[Any])
    assert_type(space[0:2, 1].result(), list[Any])


def executors(manager: UnitManager, untyped_options: dict[str, Any]) -> None:
    with Executor(cores=8, runtime="2h", options={"gpus": 1, "memory": "1G"}) as pool:
        future = pool.submit(square.run_locally, square.distribute(1))
        assert_type(future.result(), int)
        assert_type(future.unit, ComputeUnit[int])
        assert_type(next(concurrent.futures.as_completed([future])).result(), int)
        assert_type(pool.map(square, range(3), timeout="5m"), Iterator[int])
    _standard: concurrent.futures.Executor = Executor(manager, options=untyped_options)


def mistakes() -> None:
    task(memroy="4G")  # type: ignore[call-overload]
    task(len, memroy="4G")  # type: ignore[call-overload]
    task(command="true")  # type: ignore[call-overload]
    square.with_options(memroy="4G")  # type: ignore[call-overload]
    spawn(memroy="4G")  # type: ignore[call-overload]
    spawn(TaskSpace()[0:2])  # type: ignore[call-overload]
    Executor(corse=8)  # type: ignore[call-arg]
    Executor(options={"memroy": "4G"})  # type: ignore[dict-item]
