"""`python -m benchmarks.trial SYSTEM LAUNCHED WORKLOAD=SIZE...`: one system's turn in a round, as JSON."""

import json
import sys
import time

from .systems import SYSTEMS

_WARM_UP = 50


def expected(workload: str, size: int) -> object:
    return {"commands": [0] * size, "chain": size}.get(workload) or list(range(size))


def main(name: str, launched: str, *workloads: str) -> None:
    system = SYSTEMS[name]()
    getattr(system, "functions", system.commands)(1)
    figures = {"start": time.time() - float(launched)}
    for workload, _, text in (each.partition("=") for each in workloads):
        run, size = getattr(system, workload), int(text)
        run(_WARM_UP)
        began = time.perf_counter()
        results = run(size)
        seconds = time.perf_counter() - began
        if results != expected(workload, size):
            sys.exit(f"{name} gave wrong results for {workload}")
        figures[workload] = 1000 * seconds / size if workload == "chain" else size / seconds
    system.close()
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
