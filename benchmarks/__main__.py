"""Runs the benchmarks one at a time, each in a fresh process and folder, and prints Markdown tables."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.servers.mongo import Mongod
from tests.support import end_processes_of

from .scale import MEASUREMENTS, ONLY_ON

ROOT = Path(__file__).parent.parent
OUTPUT = ROOT / "build" / "bench"
PEERS = ROOT / ".tools" / "peers"
STORES = ("SQLite", "MongoDB")
_FULL = "commands=5000 functions=20000 chain=500 calls=300"
# The peers get fewer units, to keep a round short. HyperQueue's wait polls once a second, so its runs last ten.
TURNS = {
    "Pilot, SQLite": ("pilot", f"{_FULL} submits=20000"),
    "Pilot, MongoDB": ("pilot", f"{_FULL} submits=20000"),
    "Ray": ("ray", "commands=2500 functions=10000 chain=500 calls=300"),
    "Dask": ("dask", "commands=2500 functions=4000 chain=500 calls=100"),
    "Parsl": ("parsl", "commands=2500 functions=5000 chain=500 calls=300"),
    "HyperQueue": ("hyperqueue", "commands=5000 chain=250"),
    "`xargs -P2`": ("xargs", "commands=5000"),
    "GNU parallel": ("parallel", "commands=1500"),
    "bare": ("bare", _FULL),
}
COLUMNS = {
    "commands": "`/bin/true` per s",
    "functions": "functions per s",
    "submits": "`Executor.submit` per s",
    "chain": "ms per hop",
    "calls": "ms per round trip",
    "start": "start, s",
}
VALUE_TURNS = {
    "Pilot, SQLite": "pilot",
    "Pilot, managed": "pilot",
    "Pilot, MongoDB": "pilot",
    "Ray": "ray",
    "Dask": "dask",
    "bare insert, MongoDB": "insert",
    "bare write": "write",
}
VALUE_COLUMNS = {"chain": "chain, s", "readers": "100 readers, s", "cholesky": "Cholesky, s", "actor": "actor, s"}
_LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
Results = dict[str, dict[str, list[float]]]


def peers_python() -> Path:
    if not (PEERS / "complete").exists():
        venv.create(PEERS, with_pip=True)
        packages = ["ray", "dask[distributed]", "parsl", "hyperqueue", "scipy", "matplotlib"]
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
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [*(_LOOPBACK_ONLY if "ray" in arguments else ()), python, "-m", *arguments]
    done = subprocess.run(command, env=environment, cwd=environment["PILOT_HOME"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr[-4000:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def interleave(rounds: int, names: list[str], command: Callable[[str], list[str]], **variables: str) -> Results:
    """The systems take turns, so that a noisy spell falls on all alike. `command` gives a module and its arguments."""
    results: Results = {name: defaultdict(list) for name in names}
    peers = peers_python()
    for name in names * rounds:
        python = Path(sys.executable) if name.startswith(("Pilot", "bare")) else peers
        with scratch("MongoDB" in name) as environment:
            environment |= variables | ({"PILOT_DB_URL": "managed"} if "managed" in name else {})
            os.sync()  # No turn pays for the writes of the one before.
            for workload, value in figures_of(python, command(name), environment).items():
                results[name][workload].append(value)
    return results


def print_table(results: Results, columns: dict[str, str]) -> None:
    print("| | " + " | ".join(columns.values()) + " |\n|" + "---|" * (len(columns) + 1))
    for name, figures in results.items():
        cells = [
            f"{shown(statistics.median(runs))} ({shown(min(runs))}-{shown(max(runs))})" if runs else ""
            for runs in map(figures.get, columns)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare(rounds: int, names: list[str]) -> None:
    if "GNU parallel" in names and not shutil.which("parallel"):
        print("GNU parallel is left out, since `parallel` is not on PATH.")
        names.remove("GNU parallel")
    results = interleave(
        rounds, names, lambda name: ["benchmarks.trial", TURNS[name][0], str(time.time()), *TURNS[name][1].split()]
    )
    print_table(results, COLUMNS)
    (OUTPUT / "peers.json").write_text(json.dumps(results))
    chart = ["benchmarks.chart", OUTPUT / "peers.json", OUTPUT / "peers.png"]
    subprocess.run([peers_python(), "-m", *chart], cwd=ROOT, check=True)


def compare_values(rounds: int, names: list[str]) -> None:
    results = interleave(rounds, names, lambda name: ["benchmarks.values", VALUE_TURNS[name]], OMP_NUM_THREADS="1")
    print_table(results, VALUE_COLUMNS)


def measure(name: str, size: int | None, stores: list[str]) -> None:
    for store in stores:
        if ONLY_ON.get(name, store) == store:
            with scratch(store == "MongoDB") as environment:
                arguments = ["benchmarks.scale", name, *([str(size)] if size else [])]
                figures = figures_of(Path(sys.executable), arguments, environment)
            print(
                f"{name} on {store}:", ", ".join(f"{key} {shown(value)}" for key, value in figures.items()), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"peers, values, {', '.join(MEASUREMENTS)} (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of the comparison with the peers")
    parser.add_argument("--only", nargs="+", default=[""], help="the systems and stores whose names have one of these")
    parser.add_argument("--size", type=int, help="how many units, nodes, agents or seconds, as the part has it")
    options = parser.parse_args()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    names, value_names, stores = (
        [name for name in each if any(word in name for word in options.only)] for each in (TURNS, VALUE_TURNS, STORES)
    )
    for part in options.parts or ["peers", "values", *MEASUREMENTS]:
        if part == "peers":
            compare(options.rounds, names)
        elif part == "values":
            compare_values(options.rounds, value_names)
        else:
            measure(part, options.size, stores)


if __name__ == "__main__":
    main()
