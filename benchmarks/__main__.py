"""Runs the benchmarks one at a time, each in a fresh process and folder, and prints Markdown tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.servers.mongo import Mongod
from tests.support import end_processes_of

from .scale import MEASUREMENTS

ROOT = Path(__file__).parent.parent
OUTPUT = ROOT / "build" / "bench"
PEERS = ROOT / ".tools" / "peers"
STORES = ("SQLite", "MongoDB")
_FULL = "commands=5000 functions=20000 chain=500"
# The peers get fewer units, to keep a round short. HyperQueue's wait polls once a second, so its runs last ten.
TURNS = {
    "Pilot, SQLite": ("pilot", f"{_FULL} submits=20000"),
    "Pilot, MongoDB": ("pilot", f"{_FULL} submits=20000"),
    "Dask": ("dask", "commands=2500 functions=4000 chain=500"),
    "Parsl": ("parsl", "commands=2500 functions=5000 chain=500"),
    "HyperQueue": ("hyperqueue", "commands=5000 chain=250"),
    "bare": ("bare", _FULL),
}
COLUMNS = {
    "commands": "`/bin/true` per s",
    "functions": "functions per s",
    "submits": "`Executor.submit` per s",
    "chain": "ms per hop",
    "start": "start, s",
}


def peers_python() -> Path:
    if not (PEERS / "complete").exists():
        venv.create(PEERS, with_pip=True)
        packages = ["dask[distributed]", "parsl", "hyperqueue", "matplotlib"]
        subprocess.run([PEERS / "bin" / "pip", "install", "--quiet", *packages], check=True)
        (PEERS / "complete").touch()
    return PEERS / "bin" / "python"


@contextmanager
def scratch(with_mongo: bool) -> Iterator[dict[str, str]]:
    """The environment for one run, with a new store."""
    with tempfile.TemporaryDirectory(dir=OUTPUT) as folder:
        environment = os.environ | {"PILOT_HOME": folder, "PYTHONPATH": str(ROOT), "PILOT_DB_URL": ""}
        try:
            if with_mongo:
                with Mongod(Path(folder, "mongod"), cache_gb=4) as server:
                    yield environment | {"PILOT_DB_URL": server.url}
                    end_processes_of(folder)
            else:
                yield environment
        finally:
            end_processes_of(folder)


def figures_of(python: Path, arguments: list[str], environment: dict[str, str]) -> dict[str, float]:
    environment["PATH"] = f"{python.parent}{os.pathsep}{environment['PATH']}"  # Parsl starts its helpers by name
    done = subprocess.run(
        [python, "-m", *arguments], env=environment, cwd=environment["PILOT_HOME"], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr[-4000:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def compare(rounds: int, names: list[str]) -> None:
    results: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
    peers = peers_python()
    for _ in range(rounds):  # interleaved, so that a noisy spell falls on all alike
        for name in names:
            system, workloads = TURNS[name]
            python = Path(sys.executable) if system in ("pilot", "bare") else peers
            with scratch("MongoDB" in name) as environment:
                arguments = ["benchmarks.trial", system, str(time.time()), *workloads.split()]
                for workload, value in figures_of(python, arguments, environment).items():
                    results[name][workload].append(value)
    print("| | " + " | ".join(COLUMNS.values()) + " |\n|" + "---|" * (len(COLUMNS) + 1))
    for name, figures in results.items():
        cells = [
            f"{shown(statistics.median(runs))} ({shown(min(runs))}-{shown(max(runs))})" if runs else ""
            for runs in map(figures.get, COLUMNS)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    (OUTPUT / "peers.json").write_text(json.dumps(results))
    subprocess.run([peers, "-m", "benchmarks.chart", OUTPUT / "peers.json", OUTPUT / "peers.png"], cwd=ROOT, check=True)


def measure(name: str, size: int | None, stores: list[str]) -> None:
    for store in stores:
        if name != "agents" or store == "MongoDB":
            with scratch(store == "MongoDB") as environment:
                arguments = ["benchmarks.scale", name, *([str(size)] if size else [])]
                figures = figures_of(Path(sys.executable), arguments, environment)
            print(
                f"{name} on {store}:", ", ".join(f"{key} {shown(value)}" for key, value in figures.items()), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"peers, {', '.join(MEASUREMENTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="of the comparison with the peers")
    parser.add_argument("--only", nargs="+", default=[""], help="the systems and stores whose names have one of these")
    parser.add_argument("--size", type=int, help="units (or seconds, for idle) in place of the default")
    options = parser.parse_args()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    names, stores = ([name for name in each if any(word in name for word in options.only)] for each in (TURNS, STORES))
    for part in options.parts or ["peers", *MEASUREMENTS]:
        if part == "peers":
            compare(options.rounds, names)
        else:
            measure(part, options.size, stores)


if __name__ == "__main__":
    main()
