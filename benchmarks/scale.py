"""`python -m benchmarks.scale NAME [SIZE]`: one of Pilot's own measurements, as JSON, on `PILOT_DB_URL`'s store."""

import json
import random
import subprocess
import sys
import time
import warnings
from collections import deque

import psutil

import pilot
from pilot import ACTIVE, DONE, PilotManager, Session, UnitManager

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


def agents(size: int = 50_000) -> Figures:
    """The rate with 4 and with 256 simulated agents."""
    figures = {}
    for count in (4, 256):
        with Session() as session:
            manager, pilots = UnitManager(session), PilotManager(session)
            # Each pilot's job only sleeps; one other process plays all their agents.
            manager.add_pilots(pilots.submit_pilots([{"pre_bootstrap": "exec sleep 1d"}] * count))
            command = [sys.executable, "-m", "benchmarks.simulated_agents", session.uid, *pilots.list_pilots()]
            with subprocess.Popen(command, stdin=subprocess.PIPE):
                pilots.wait_pilots(state=ACTIVE)
                began = time.perf_counter()
                manager.wait_units(units := pilot.task(echo).map(range(size)))
                figures[f"per_s_with_{count}"] = size / (time.perf_counter() - began)
                assert {unit.state for unit in units} == {DONE}
                figures["agents_that_worked"] = len({unit.pilot_id for unit in units})
                time.sleep(25 if count > 4 else 0)  # beyond the lease
                figures["declared_dead"] = sum(
                    each.state != ACTIVE or bool(each.reason) for each in pilots.get_pilots()
                )
                session.close(terminate=False)
    return figures | {"ratio": figures["per_s_with_256"] / figures["per_s_with_4"]}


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


MEASUREMENTS = {each.__name__: each for each in (packing, memory, million, waiting, idle, agents)}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "cores=")
    print("\n" + json.dumps(MEASUREMENTS[sys.argv[1]](*map(int, sys.argv[2:]))))
