"""`python -m benchmarks.trial SYSTEM LAUNCHED WORKLOAD=SIZE...`: one system's turn in a round, as JSON."""

import json
import sys
import time
from functools import partial
from typing import Any

from .systems import SYSTEMS

_WARM_UP = 50


def expected(workload: str, size: int) -> object:
    return {"commands": [0] * size, "chain": size}.get(workload) or list(range(size))


def one_by_one(system: Any, count: int) -> list[int]:
    """Each call is submitted once the result of the one before has been read."""
    return [system.chain(1) * number for number in range(count)]


def main(name: str, launched: str, *workloads: str) -> None:
    system = SYSTEMS[name]()
    getattr(system, "functions", system.commands)(1)
    figures = {"start": time.time() - float(launched)}
    for workload, _, text in (each.partition("=") for each in workloads):
        run, size = partial(one_by_one, system) if workload == "calls" else getattr(system, workload), int(text)
        run(_WARM_UP)
        began = time.perf_counter()
        results = run(size)
        seconds = time.perf_counter() - began
        if results != expected(workload, size):
            sys.exit(f"{name} gave wrong results for {workload}")
        figures[workload] = 1000 * seconds / size if workload in ("chain", "calls") else size / seconds
    system.close()
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
