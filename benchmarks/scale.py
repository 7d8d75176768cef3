"""`python -m benchmarks.scale NAME [SIZE]`: one of Pilot's own measurements, as JSON, on `PILOT_DB_URL`'s store."""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import pymongo

import pilot
from pilot import ACTIVE, DONE, PilotManager, Session, UnitManager
from pilot.model.records import Profile

from . import rules
from .systems import echo

Figures = dict[str, float]
_WAVE = 10_000
_RECONNECT = "import sys, pilot; print(pilot.UnitManager.reconnect(sys.argv[1]).counts()['Done'])"


def with_pilots(session: Session, *descriptions: dict[str, object]) -> UnitManager:
    manager, pilots = UnitManager(session), PilotManager(session)
    manager.add_pilots(pilots.submit_pilots(list(descriptions)))
    pilots.wait_pilots(state=ACTIVE)
    return manager


def daemons(session: Session) -> tuple[psutil.Process, list[psutil.Process]]:
    """The service and the agents."""
    while (status := session.status())["service"] is None:
        time.sleep(0.1)
    agents = [psutil.Process(agent["pid"]) for each in status["pilots"] for agent in each["agents"]]
    return psutil.Process(status["service"]["pid"]), agents


def packing(size: int = 1500) -> Figures:
    """How busy 4 pilots of 16 cores are, counting only the time that the units were asked to sleep."""
    chance = random.Random(1)
    shapes = [(round(chance.uniform(0.2, 2), 3), chance.choice([1, 2, 4, 8])) for _ in range(size)]
    with Session() as session:
        manager = with_pilots(session, *[{"cores": 16}] * 4)
        began = time.perf_counter()
        manager.submit_units({"executable": "sleep", "arguments": [t], "estimate": t, "cores": n} for t, n in shapes)
        assert set(manager.wait_units()) == {DONE}
        return {"busy_percent": 100 * sum(t * n for t, n in shapes) / 64 / (time.perf_counter() - began)}


def million(size: int = 1_000_000) -> Figures:
    """Functions in waves, two at a time, with their handles dropped; then a new process reconnects and counts."""
    task, wave = pilot.task(echo), min(_WAVE, size // 10)
    with Session() as session:
        manager = with_pilots(session, {"cores": 2})
        task.distribute(0).result()
        times, waves = [time.perf_counter()], deque([task.map(range(wave))])
        for start in range(0, size, wave):
            if start + wave < size:
                waves.append(task.map(range(start + wave, start + 2 * wave)))
            assert [unit.result() for unit in waves.popleft()] == list(range(start, start + wave))
            times.append(time.perf_counter())
        service, (agent,) = daemons(session)
        processes = {"script": psutil.Process(), "service": service, "agent": agent}
        figures = {f"{name}_mb": process.memory_info().rss / 1e6 for name, process in processes.items()}
    began = time.perf_counter()
    assert int(subprocess.check_output([sys.executable, "-c", _RECONNECT, manager.uid])) == size + 1
    tenth = (len(times) - 1) // 10
    first, last = (size / 10 / seconds for seconds in (times[tenth] - times[0], times[-1] - times[-1 - tenth]))
    rates = {"first_tenth_per_s": first, "last_tenth_per_s": last, "last_to_first": last / first}
    return rates | {"reconnect_s": time.perf_counter() - began} | figures


def waiting(size: int = 1_000_000) -> Figures:
    """Memory for functions that wait behind a busy pilot, with every handle kept."""
    task, session = pilot.task(echo), Session()
    manager = with_pilots(session, {"cores": 2})
    task.distribute(0).result()
    manager.submit_units({"executable": "sleep", "arguments": ["1d"], "cores": 2}).wait(pilot.EXECUTING)
    service, (agent,) = daemons(session)
    processes = {"script": psutil.Process(), "service": service}
    before = {name: process.memory_info().rss for name, process in processes.items()}
    units = task.map(range(size))
    assert manager.wait_queue_size == len(units) == size
    figures = {f"{name}_bytes": (each.memory_info().rss - before[name]) / size for name, each in processes.items()}
    figures["agent_mb"] = agent.memory_info().rss / 1e6
    session.detach()  # cancelling a million units is not part of this; the caller ends the processes
    return figures


def idle(size: int = 20) -> Figures:
    """The CPU time of script, service and agent, with their parents and workers, over `size` seconds."""
    with Session() as session:
        with_pilots(session, {"cores": 2})
        pilot.task(echo).distribute(0).result()
        service, (agent,) = daemons(session)
        processes = [psutil.Process(), service, service.parent(), agent, agent.parent(), *agent.children()]
        time.sleep(2)
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(size)
        return {"percent_of_a_core": 100 * (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / size}


def nodes(size: int = 2048) -> Figures:
    """The rules alone, in CPU time: placing units on 4 nodes and on `size`, and booking one MPI unit on all."""
    clock = time.process_time
    few, many = (1 / min(rules.filling(clock, count) for _ in range(3)) for count in (4, size))
    steps = [min(rules.refilling(clock, count, Profile()) for _ in range(3)) for count in (4, size)]
    figures = {"per_s_with_4": few, f"per_s_with_{size}": many, "ratio": many / few}
    return figures | {"ratio_when_full": steps[0] / steps[1], "mpi_s": rules.spanning(clock, size)}


def _service_seconds(session: Session) -> float:
    return float(sum(daemons(session)[0].cpu_times()[:2]))


def kinds(size: int = 10_000) -> Figures:
    """The service's CPU time for each of many functions that book equal memory, and that all differ in it."""
    costs = {}
    for label, step in (("equal", 0), ("different", 1)):
        with Session() as session:
            manager = with_pilots(session, {"cores": 2, "memory": "8G"})
            manager.submit_units({"function": abs, "args": [1]}).result()
            manager.autoscale({"cores": 1, "memory": "1G"}, max_pilots=1)  # Its pilots are too small for these.
            before = _service_seconds(session)
            units = manager.submit_units(
                {"function": abs, "args": [-n], "memory": 2**31 + n * step} for n in range(size)
            )
            assert [unit.result() for unit in units] == list(range(size))
            manager.list_units()  # This waits for the records, which are part of the cost.
            costs[f"{label}_ms"] = 1000 * (_service_seconds(session) - before) / size
    waits = {sizes: rules.differing(time.process_time, size, sizes) for sizes in rules.SIZES}
    ratio = costs["different_ms"] / costs["equal_ms"]
    return costs | {"ratio": ratio, "rules_ratio_when_short_of_memory": max(waits.values()) / waits["equal"]}


def memory(size: int = 1_000_000_000) -> Figures:
    """Peak memory of the service and the agent, while a result of `size` bytes goes to a child and to 16 readers."""
    import numpy as np

    with Session() as session:
        with_pilots(session, {"cores": 2})
        made = pilot.task(lambda array: array + 1).distribute(pilot.task(np.ones).distribute(size // 8))
        assert {unit.result() for unit in pilot.task(np.sum).map([made] * 16)} == {size // 8 * 2}
        service, (agent,) = daemons(session)
        return {"service_mb": peak_memory(service), "agent_mb": peak_memory(agent)}


def peak_memory(process: psutil.Process) -> float:
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def managers(size: int = 1000) -> Figures:
    """The service's CPU time for a call, one at a time, before and after many managers were made and closed."""
    with Session() as session:
        manager, costs = with_pilots(session, {"cores": 2}), []
        for others in (0, size):
            for _ in range(others):
                other = UnitManager(session)
                other.add_pilots(manager.get_pilots())
                other.close()
            manager.submit_units({"function": abs, "args": [1]}).result()
            before = _service_seconds(session)
            assert all(manager.submit_units({"function": abs, "args": [-n]}).result() == n for n in range(500))
            costs.append(1000 * (_service_seconds(session) - before) / 500)
    return {"alone_ms": costs[0], "beside_ms": costs[1], "ratio": costs[1] / costs[0]}


def status(size: int = 100_000) -> Figures:
    """How long `pilot status` takes as soon as a `map` has been submitted, and as soon as its results are in."""

    def timed() -> tuple[float, str]:
        began = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-m", "pilot", "status", session.uid], text=True)
        return time.perf_counter() - began, said

    with Session() as session:
        manager = with_pilots(session, {"cores": 2})
        empty = timed()[0]
        units = pilot.task(echo).map(range(size))
        assert sum(manager.counts().values()) == size
        submitted = timed()[0]
        assert [unit.result() for unit in units] == list(range(size))
        ended, said = timed()
        assert f"{size:,} done" in said
    return {"empty_s": empty, "after_submitting_s": submitted, "after_results_s": ended}


def sweep(size: int = 1_000_000) -> Figures:
    """The peak memory of `pilot run --detach` and of its service, until every unit has a record."""
    command = ["run", "--name", "sweep", "--detach", "--range", f"1-{size}", "--", "sh", "-c", "exec sleep 1d", "{}"]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pilot", *command], check=True, stdout=subprocess.DEVNULL)
    took, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    with Session(uid="sweep") as session, pilot.Overview() as overview:  # The caller ends the processes.
        assert overview.count_units("sweep") == size
        served = peak_memory(daemons(session)[0])
    return {"command_mb": peak, "service_mb": served, "total_mb": peak + served, "submit_s": took}


@contextmanager
def simulated_agents(count: int, clients: str, pilots: int = 4) -> Iterator[tuple[UnitManager, PilotManager]]:
    """Pilots whose jobs only sleep. Four other processes play their agents, `count` in all."""
    with Session() as session, ExitStack() as players:
        manager, launched = UnitManager(session), PilotManager(session)
        manager.add_pilots(launched.submit_pilots([{"pre_bootstrap": "exec sleep 1d"}] * pilots))
        for part in range(4):
            arguments = [clients, session.uid, str(count // pilots), *launched.list_pilots()[part::4]]
            command = [sys.executable, "-m", "benchmarks.simulated_agents", *arguments]
            players.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        launched.wait_pilots(state=ACTIVE)
        yield manager, launched
        session.close(terminate=False)


def _declared_dead(pilots: PilotManager) -> int:
    return sum(each.state != ACTIVE or bool(each.reason) for each in pilots.get_pilots())


def agents(size: int = 1000, units: int = 200_000) -> Figures:
    """The rate with 4 simulated agents on other hosts, and with `size`, which are the nodes of four pilots."""
    figures: Figures = {}
    for count in (4, size):
        with simulated_agents(count, "shared") as (manager, pilots):
            time.sleep(count / 200)  # The last agents are still connecting.
            began = time.perf_counter()
            manager.wait_units(handles := pilot.task(abs).map(range(units)))
            figures[f"per_s_with_{count}"] = units / (time.perf_counter() - began)
            assert {unit.state for unit in handles} == {DONE}
            figures["declared_dead"] = _declared_dead(pilots)
            manager.list_units()  # This waits for the records, whose writing would slow the next run.
    return figures | {"ratio": figures[f"per_s_with_{size}"] / figures["per_s_with_4"]}


def load(size: int = 1000, seconds: int = 128) -> Figures:
    """All that MongoDB is asked while `size` simulated agents idle for longer than their lease; then a call's time."""
    with (
        simulated_agents(size, "own") as (manager, pilots),
        pymongo.MongoClient[dict[str, Any]](os.environ["PILOT_DB_URL"]) as client,
    ):

        def requests() -> int:
            return int(client.admin.command("serverStatus")["network"]["numRequests"])

        time.sleep(5 + size / 200)  # The last agents are still connecting.
        before = requests()
        time.sleep(seconds)
        rate, times = (requests() - before) / seconds, []
        for _ in range(21):
            began = time.perf_counter()
            assert manager.submit_units({"executable": "true"}).wait() == DONE
            times.append(1000 * (time.perf_counter() - began))
        return {"requests_per_s": rate, "unit_ms": sorted(times)[10], "declared_dead": _declared_dead(pilots)}


def submit(size: int = 20) -> Figures:
    """The seconds that `pilot submit` takes: the first, which starts the queue, and the later ones."""
    command, times = [Path(sys.executable).with_name("pilot"), "submit", "--", "true"], []
    for _ in range(size + 1):
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return {"first_s": times[0], "median_s": statistics.median(times[1:]), "slowest_s": max(times[1:])}


MEASUREMENTS: dict[str, Callable[..., Figures]] = {
    each.__name__: each
    for each in (submit, packing, memory, million, waiting, idle, nodes, kinds, managers, status, sweep, agents, load)
}
ONLY_ON = {"nodes": "SQLite", "agents": "MongoDB", "load": "MongoDB"}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "cores=")
    print("\n" + json.dumps(MEASUREMENTS[sys.argv[1]](*map(int, sys.argv[2:]))))
