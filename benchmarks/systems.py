"""Each system under test, behind the same calls: `commands`, `functions` and `chain` give results to check.

Imports are local, since the peers live in an environment of their own and since start-up is timed too.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

SLOTS = 2
TRUE = "/bin/true"


def echo(value: int) -> int:
    return value


def increment(value: int) -> int:
    return value + 1


def run_true(_: int) -> int:
    return subprocess.run([TRUE], check=False).returncode


def chained(submit: Callable[[Any], Any], length: int) -> Any:
    last = 0
    for _ in range(length):
        last = submit(last)
    return last


class Bare:
    """The ceilings, which store nothing: a `posix_spawn` loop and `ProcessPoolExecutor`."""

    def __init__(self) -> None:
        from concurrent.futures import ProcessPoolExecutor

        self._pool = ProcessPoolExecutor(SLOTS)

    def commands(self, count: int) -> list[int]:
        codes, environment = [], dict(os.environb)
        for started in range(count + SLOTS):
            if started >= SLOTS:
                codes.append(os.wait()[1])
            if started < count:
                os.posix_spawn(TRUE, [TRUE], environment)
        return codes

    def functions(self, count: int) -> list[int]:
        return [future.result() for future in [self._pool.submit(echo, value) for value in range(count)]]

    def chain(self, length: int) -> int:
        return int(chained(lambda last: self._pool.submit(increment, last).result(), length))

    def close(self) -> None:
        self._pool.shutdown()


class Pilot:
    """On the store that `PILOT_DB_URL` names, with default settings."""

    def __init__(self) -> None:
        import pilot

        self._session = pilot.Session()
        self._manager = pilot.UnitManager(self._session)
        self._manager.add_pilots(pilot.PilotManager(self._session).submit_pilots({"cores": SLOTS}))
        self._echo, self._increment = pilot.task(echo), pilot.task(increment)

    def commands(self, count: int) -> list[int]:
        from pilot import ComputeUnitDescription

        units = self._manager.submit_units([ComputeUnitDescription(executable=TRUE) for _ in range(count)])
        self._manager.wait_units(units)
        return [unit.exit_code for unit in units]

    def functions(self, count: int) -> list[int]:
        return [unit.result() for unit in self._echo.map(range(count))]

    def submits(self, count: int) -> list[int]:
        from pilot import Executor

        with Executor(self._manager) as pool:
            return [future.result() for future in [pool.submit(echo, value) for value in range(count)]]

    def chain(self, length: int) -> int:
        return int(chained(self._increment.distribute, length).result())

    def close(self) -> None:
        self._session.close()


class Xargs:
    """Its exit code is 0 only if each command's is. The same holds for GNU parallel."""

    _words = ("xargs", f"-P{SLOTS}", "-n1", TRUE)

    def commands(self, count: int) -> list[int]:
        return [subprocess.run(self._words, input=b"x\n" * count, check=False).returncode] * count

    def close(self) -> None:
        pass


class GnuParallel(Xargs):
    _words = ("parallel", f"-j{SLOTS}", "-n1", TRUE)


class Dask:
    def __init__(self) -> None:
        from distributed import Client, LocalCluster

        self._cluster = LocalCluster(n_workers=SLOTS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        self._client = Client(self._cluster)

    def commands(self, count: int) -> list[int]:
        return list(self._client.gather(self._client.map(run_true, range(count), pure=False)))

    def functions(self, count: int) -> list[int]:
        return list(self._client.gather(self._client.map(echo, range(count), pure=False)))

    def chain(self, length: int) -> int:
        return int(chained(lambda last: self._client.submit(increment, last, pure=False), length).result())

    def close(self) -> None:
        self._client.close()
        self._cluster.close()


def start_ray() -> Any:
    """Ray looks for outside hosts, so `python -m benchmarks` also gives it a network namespace with only loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(num_cpus=SLOTS, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    return ray


class Ray:
    def __init__(self) -> None:
        self._ray = start_ray()
        self._true, self._echo, self._increment = map(self._ray.remote, (run_true, echo, increment))

    def commands(self, count: int) -> list[int]:
        return list(self._ray.get([self._true.remote(value) for value in range(count)]))

    def functions(self, count: int) -> list[int]:
        return list(self._ray.get([self._echo.remote(value) for value in range(count)]))

    def chain(self, length: int) -> int:
        return int(self._ray.get(chained(self._increment.remote, length)))

    def close(self) -> None:
        self._ray.shutdown()


class Parsl:
    def __init__(self) -> None:
        import parsl
        from parsl.executors import HighThroughputExecutor

        executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=SLOTS, prefetch_capacity=64)
        self._kernel = parsl.load(parsl.Config(executors=[executor], usage_tracking=0, initialize_logging=False))
        self._true, self._echo, self._increment = map(parsl.python_app, (run_true, echo, increment))

    def commands(self, count: int) -> list[int]:
        return [future.result() for future in [self._true(value) for value in range(count)]]

    def functions(self, count: int) -> list[int]:
        return [future.result() for future in [self._echo(value) for value in range(count)]]

    def chain(self, length: int) -> int:
        return int(chained(self._increment, length).result())

    def close(self) -> None:
        self._kernel.cleanup()


class HyperQueue:
    """The wheel's embedded server and worker, in a process of their own. It returns no values, so only commands run."""

    _SERVER = f"""
import os, sys
from hyperqueue.cluster import LocalCluster, WorkerConfig
with LocalCluster(os.path.abspath("hq"), WorkerConfig(cores={SLOTS})):
    print("ready", flush=True)
    sys.stdin.read()
"""

    def __init__(self) -> None:
        from hyperqueue import Client

        self._server = subprocess.Popen([sys.executable, "-c", self._SERVER], stdin=-1, stdout=-1)
        assert self._server.stdout is not None
        self._server.stdout.readline()
        self._client = Client(os.path.abspath("hq"))

    def commands(self, count: int) -> list[int]:
        return self._run(count, chain=False)

    def chain(self, length: int) -> int:
        return len(self._run(length, chain=True))

    def _run(self, count: int, chain: bool) -> list[int]:
        from hyperqueue import Job

        job, last = Job(), []
        for _ in range(count):
            task = job.program([TRUE], stdout=None, stderr=None, deps=last)
            last = [task] if chain else []
        return [0] * count if self._client.wait_for_jobs([self._client.submit(job)]) else []

    def close(self) -> None:
        self._server.communicate()


SYSTEMS = {
    "bare": Bare,
    "pilot": Pilot,
    "ray": Ray,
    "dask": Dask,
    "parsl": Parsl,
    "hyperqueue": HyperQueue,
    "xargs": Xargs,
    "parallel": GnuParallel,
}
