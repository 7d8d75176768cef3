"""A joblib back end. Importing this module registers it, for `joblib.parallel_config(backend="pilot")`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from joblib import register_parallel_backend
from joblib.parallel import AutoBatchingMixin, BatchedCalls, FallbackToBackend, ParallelBackendBase, ThreadingBackend

import pilot

from .joblib_arrays import SharedArrays
from .joblib_worker import run_batch

__all__ = ["PilotBackend"]

Callback = Callable[[Future[Any]], None]

# joblib keeps two batches submitted for each core that it is told of, so this many stand for pilots of unknown size.
_ASSUMED_CORES = 256
_CANCEL_TIMEOUT = 30


class PilotBackend(ParallelBackendBase):  # type: ignore[misc]
    """Runs each batch of a `Parallel` as a unit of `manager`, by default the one that tasks go to.

    `options` are ComputeUnitDescription fields for every unit, such as `cores` or `gpus`.
    """

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self,
        manager: pilot.UnitManager | None = None,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        if manager is not None and not isinstance(manager, pilot.UnitManager):
            raise pilot.BadParameter(f"manager must be a UnitManager, as pilot.start returns, not {manager!r:.80}.")
        self.manager, self.options = manager, options

    @property
    def default_n_jobs(self) -> int:
        """An inner loop stays in its unit unless it asks for more, since the outer one already fills the pilots."""
        return 1 if self.nesting_level else -1

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return how many calls may run at once. Negative numbers count back from the pilots' cores."""
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        # With 1, joblib would run the calls in this process.
        return n_jobs if n_jobs > 0 else max(2, _cores_of(self.manager or pilot.default_manager()) + 1 + n_jobs)

    def configure(self, n_jobs: int = 1, parallel: Any = None, prefer: str | None = None, **settings: Any) -> int:
        """Give the `Parallel` a back end of its own, so that its abort cancels no other's units."""
        if self.nesting_level and prefer == "threads":
            raise FallbackToBackend(ThreadingBackend(nesting_level=self.nesting_level))
        raise FallbackToBackend(
            PilotLoopBackend(self.manager, self.nesting_level, self.inner_max_num_threads, **self.options)
        )


class PilotLoopBackend(AutoBatchingMixin, PilotBackend):  # type: ignore[misc]
    """The back end of one `Parallel` object, which makes one call at a time."""

    def __init__(self, manager: Any, level: int | None, threads: int | None, **options: Any) -> None:
        super().__init__(manager=manager, nesting_level=level, inner_max_num_threads=threads, **options)

    def configure(self, n_jobs: int = 1, parallel: Any = None, prefer: str | None = None, **settings: Any) -> int:
        self.parallel, self._settings = parallel, settings
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        manager, options = self.manager or pilot.default_manager(), dict(self.options)
        if self.inner_max_num_threads is not None:
            threads = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.inner_max_num_threads))
            options["environment"] = threads | options.get("environment", {})
        given = self._settings | options
        initializer = {name: given[name] for name in ("initializer", "initargs") if name in given}
        options = {name: value for name, value in options.items() if name not in initializer}
        executor = pilot.Executor(manager, options=options, **initializer)
        arrays = SharedArrays(manager.session, given["max_nbytes"], given["mmap_mode"] == "r")

        def send(batch: BatchedCalls) -> Future[Any]:
            function = batch.items[0][0]
            task = _task_named(options.get("name") or getattr(function, "__name__", type(function).__name__))
            with arrays.by_reference():
                calls = [arrays.replaced(*call) for call in batch.items]
                return executor.submit(task, calls, (self.nesting_level or 0) + 1)

        # Batches are held back only if the pilots could run more than `n_jobs` of them at once.
        most = self.effective_n_jobs(self.parallel.n_jobs)
        is_limited = self.parallel.n_jobs != -1 and most * options.get("cores", 1) < _cores_of(manager)
        self._batches = _Batches(manager, send, most if is_limited else sys.maxsize)

    def submit(self, func: BatchedCalls, callback: Callback) -> None:
        self._batches.add(func, callback)

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        if (error := out.exception()) is not None and error.__traceback__ is not None:
            # joblib drops the traceback, which has the worker's frames.
            frames = "".join(traceback.format_tb(error.__traceback__))
            error.add_note(f"\nTraceback of the call:\n{frames.rstrip()}")
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._batches.stop()

    def stop_call(self) -> None:
        self._batches.stop()

    def terminate(self) -> None:
        self.reset_batch_stats()


class _Batches:
    """The unfinished batches of one call of a `Parallel`. At most `most` of them are units at any time."""

    def __init__(self, manager: pilot.UnitManager, send: Callable[[BatchedCalls], Any], most: int) -> None:
        self._manager, self._send, self._most = manager, send, most
        self._waiting: deque[tuple[BatchedCalls, Callback]] = deque()
        self._units: set[pilot.ComputeUnit] = set()
        self._lock, self._stopped = threading.RLock(), False
        # A callback takes the next items from the user's iterator, which may wait for another loop's results.
        # So it must not run on the thread that completes all the futures of a Session.
        self._callbacks = ThreadPoolExecutor(1, "pilot-joblib")

    def add(self, batch: BatchedCalls, callback: Callback) -> None:
        self._waiting.append((batch, callback))
        self._submit_waiting()

    def stop(self) -> None:
        """Cancel the units that are left, and wait until their processes have ended."""
        with self._lock:
            self._stopped, units = True, list(self._units)
            self._units.clear()
            self._waiting.clear()
        self._callbacks.shutdown(wait=False, cancel_futures=True)
        if units:
            with contextlib.suppress(pilot.IncorrectState):  # A generator of results may outlive its Session.
                self._manager.cancel_units(units)
                self._manager.wait_units(units, timeout=_CANCEL_TIMEOUT)

    def _submit_waiting(self) -> None:
        with self._lock:
            while self._waiting and len(self._units) < self._most and not self._stopped:
                batch, callback = self._waiting.popleft()
                try:
                    future = self._send(batch)
                except Exception as error:  # On the callbacks' thread, nobody would see it raised.
                    (refused := Future[Any]()).set_exception(error)
                    self._callbacks.submit(callback, refused)
                    return
                self._units.add(future.unit)
                future.add_done_callback(functools.partial(self._post, future.unit, callback))

    def _post(self, unit: pilot.ComputeUnit, callback: Callback, future: Future[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # The call has been aborted.
            self._callbacks.submit(self._finish, unit, callback, future)

    def _finish(self, unit: pilot.ComputeUnit, callback: Callback, future: Future[Any]) -> None:
        if future.cancelled():  # Someone else has cancelled the unit, and its reason says who.
            future = Future()
            future.set_exception(pilot.UnitFailed(f"{unit.uid} is {unit.state}: {unit.reason}", unit.uid))
        if future.exception() is None:
            with self._lock:
                self._units.discard(unit)
                self._submit_waiting()
        callback(future)


@functools.lru_cache(64)
def _task_named(name: str) -> pilot.Task[..., list[Any]]:
    return pilot.Task(run_batch, {"name": name}, pilot.CallPolicy.LOCALLY)


def _cores_of(manager: pilot.UnitManager) -> int:
    """The cores that the manager's pilots have or may come to have."""
    live = [each for each in manager.get_pilots() if each.state not in pilot.FINAL]
    cores = sum(each.resource_detail["cores"] or _expected_cores(each) for each in live)
    return max(_ASSUMED_CORES, 2 * cores) if not cores or manager.scheduler_details["autoscale"] else cores


def _expected_cores(starting: pilot.ComputePilot) -> int:
    here = len(os.sched_getaffinity(0)) if starting.resource == "localhost" else _ASSUMED_CORES
    return starting.resource_detail["cores_requested"] or here


register_parallel_backend("pilot", PilotBackend)
