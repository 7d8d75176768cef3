"""`python -m benchmarks.values SYSTEM`: one system's turn with large values and an actor, in seconds, as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from .systems import SLOTS, start_ray

ELEMENTS = 12_500_000  # 100 MB
STEPS, READERS, CALLS = 8, 100, 10_000
ORDER, TILE = 6000, 1000


def add_one(array: np.ndarray) -> np.ndarray:
    return array + 1


def element(array: np.ndarray, index: int) -> float:
    return float(array[index])


def factor(tile: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(tile)


def solve(diagonal: np.ndarray, tile: np.ndarray) -> np.ndarray:
    return solve_triangular(diagonal, tile.T, lower=True, check_finite=False).T


def update(tile: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return tile - left @ right.T


class Counter:
    def __init__(self) -> None:
        self.total = 0

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


class Pilot:
    def __init__(self) -> None:
        import pilot

        self._pilot, self.manager = pilot, pilot.start(cores=SLOTS)
        self.put, self.remote = pilot.put, lambda function: pilot.task(function).distribute
        self.close = lambda: self.manager.session.close()

    def get(self, units: list[Any]) -> list[Any]:
        return [unit.result() for unit in units]

    def counter(self) -> Callable[[int], Any]:
        return self._pilot.actor(Counter).start().add.distribute


class Ray:
    def __init__(self) -> None:
        self._ray = ray = start_ray()
        self.put, self.get, self.close = ray.put, ray.get, ray.shutdown
        self.remote = lambda function: ray.remote(function).remote

    def counter(self) -> Callable[[int], Any]:
        self._actor = self._ray.remote(Counter).remote()
        return self._actor.add.remote


class Dask:
    def __init__(self) -> None:
        from distributed import Client

        self._client = client = Client(n_workers=SLOTS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        self.put, self.get, self.close = lambda value: client.scatter(value, hash=False), client.gather, client.close
        self.remote = lambda function: lambda *args: client.submit(function, *args, pure=False)


def chain(system: Any, size: int) -> float:
    array, step = np.arange(size, dtype=float), system.remote(add_one)
    began, last = time.perf_counter(), system.put(array)
    for _ in range(STEPS):
        last = step(last)
    (result,) = system.get([last])
    seconds = time.perf_counter() - began
    assert np.array_equal(result, array + STEPS)
    return seconds


def readers(system: Any, size: int) -> float:
    array, read = np.arange(size, dtype=float) * 2, system.remote(element)
    positions = range(0, size, size // READERS)
    began, stored = time.perf_counter(), system.put(array)
    results = system.get([read(stored, position) for position in positions])
    seconds = time.perf_counter() - began
    assert results == [2 * position for position in positions]
    return seconds


def cholesky(system: Any, order: int, tile: int) -> float:
    """The right-looking blocked algorithm, with a task for each operation on a tile."""
    matrix = np.random.default_rng(1).random((order, order))
    matrix = matrix + matrix.T + 2 * order * np.eye(order)
    count = order // tile
    places = {(i, j): np.s_[i * tile : (i + 1) * tile, j * tile : (j + 1) * tile] for i, j in np.ndindex(count, count)}
    parts = {(i, j): matrix[place].copy() for (i, j), place in places.items() if j <= i}
    factor_task, solve_task, update_task = map(system.remote, (factor, solve, update))
    began, tiles = time.perf_counter(), {key: system.put(part) for key, part in parts.items()}
    for k in range(count):
        tiles[k, k] = factor_task(tiles[k, k])
        for i in range(k + 1, count):
            tiles[i, k] = solve_task(tiles[k, k], tiles[i, k])
        for i, j in tiles:
            if j > k:
                tiles[i, j] = update_task(tiles[i, j], tiles[i, k], tiles[j, k])
    results = system.get(list(tiles.values()))
    seconds, lower = time.perf_counter() - began, np.zeros_like(matrix)
    for key, result in zip(tiles, results, strict=True):
        lower[places[key]] = result
    assert np.allclose(lower @ (lower.T @ matrix[0]), matrix @ matrix[0], rtol=1e-10)
    return seconds


def actor(system: Any) -> float:
    add = system.counter()
    system.get([add(0) for _ in range(50)])
    began = time.perf_counter()
    results = system.get([add(1) for _ in range(CALLS)])
    seconds = time.perf_counter() - began
    assert results == list(range(1, CALLS + 1))
    return seconds


def inserts() -> dict[str, float]:
    """What a MongoDB alone needs for the bytes of the chain and of the readers, each value synced once."""
    from pymongo import MongoClient, WriteConcern

    figures, piece = {}, 4 << 20
    with MongoClient(os.environ["PILOT_DB_URL"]) as client:
        table = client.bare.get_collection("values", write_concern=WriteConcern(w=1, j=True))
        table.insert_one({})
        array = np.arange(ELEMENTS, dtype=float)
        for workload, arrays in (("chain", [array + step for step in range(STEPS + 1)]), ("readers", [array * 2])):
            began = time.perf_counter()
            for data in (memoryview(each).cast("B") for each in arrays):
                table.insert_many({"body": bytes(data[at : at + piece])} for at in range(0, len(data), piece))
            figures[workload] = time.perf_counter() - began
    return figures


def writes() -> dict[str, float]:
    """What the disk alone needs for the same bytes, with each value in a synced file."""
    figures, array = {}, np.arange(ELEMENTS, dtype=float)
    for workload, count in (("chain", STEPS + 1), ("readers", 1)):
        began = time.perf_counter()
        for number in range(count):
            with open(f"{workload}.{number}", "wb") as file:
                file.write(array)
                os.fsync(file.fileno())
        figures[workload] = time.perf_counter() - began
    return figures


def turn(name: str) -> dict[str, float]:
    system = {"pilot": Pilot, "ray": Ray, "dask": Dask}[name]()
    for _ in range(3):  # Both workers start, and import NumPy and SciPy.
        cholesky(system, 1200, 200)
    figures = {"chain": chain(system, ELEMENTS), "readers": readers(system, ELEMENTS)}
    figures["cholesky"] = cholesky(system, ORDER, TILE)
    if hasattr(system, "counter"):
        figures["actor"] = actor(system)
    system.close()
    return figures


if __name__ == "__main__":
    from . import values  # Workers then import the functions, as they would a user's module.

    bare = {"insert": values.inserts, "write": values.writes}.get(sys.argv[1])
    print("\n" + json.dumps(bare() if bare else values.turn(sys.argv[1])))
