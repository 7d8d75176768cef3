"""A `concurrent.futures.Executor` whose calls are units. It takes the place of `ProcessPoolExecutor`."""

import concurrent.futures
import functools
import numbers
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar, Unpack, overload

from pilot.client.api.base_manager import open_connection
from pilot.client.api.echo import echo_of
from pilot.client.api.session import PilotManager, Session, UnitManager, new_private_session, state_of
from pilot.client.connection.addresses import resolve_address
from pilot.client.connection.waits import Deadline
from pilot.client.describe import lazy
from pilot.client.describe.hints import Duration, PilotFields, UnitOptions, UntypedFields
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.submit.dedication import DedicatedWorkers
from pilot.client.submit.drafts import Template
from pilot.client.submit.function_packing import BadCall, check_function
from pilot.client.submit.submission import Drafter
from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.features import Feature
from pilot.system import forks

from .context import default_target, end_with_interpreter, innermost_session
from .executor_calls import BrokenPool, PendingCalls, UnitFuture
from .tasks import Task, checked_options

T = TypeVar("T")


class ShutDown(IncorrectState, RuntimeError):
    """A call was submitted after `shutdown`. It is a RuntimeError too, as with other executors."""


class UnpicklableCall(BadCall, pickle.PicklingError):
    """A function or its arguments cannot be sent. It is a PicklingError too, as with the standard pool."""


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` that runs each call as a unit, and takes the arguments of `ProcessPoolExecutor`.

    `Executor(manager)` submits to that UnitManager. `Executor(8)`, `Executor(cores=8)` or any other
    ComputePilotDescription fields start a pilot and a Session of its own. `Executor()` submits where tasks do.
    `options` are ComputeUnitDescription fields for every call. With `echo`, what the calls print appears here.

    At most `max_workers` calls run at once. Each worker runs `initializer(*initargs)` before its first call, and exits
    after `max_tasks_per_child` calls. `mp_context` is ignored.
    """

    def __init__(
        self,
        manager: UnitManager | int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = None,
        options: UnitOptions | UntypedFields | None = None,
        echo: bool = False,
        **pilot_fields: Unpack[PilotFields],
    ) -> None:
        if isinstance(manager, numbers.Number | int):  # Other executors take max_workers in this position.
            manager, max_workers = None, manager
        if manager is not None and not isinstance(manager, UnitManager):
            raise BadCall(f"An Executor's first argument is max_workers or a UnitManager, not {manager!r:.80}.")
        # As in the standard pool, a call for which a worker is free counts as started, even while the pilot starts.
        self._free_workers = 0
        self._least_cores = 0.0
        if max_workers is not None:
            self._least_cores = _cores_per_worker(max_workers, pilot_fields.setdefault("cores", max_workers))
            self._free_workers = int(max_workers) if pilot_fields == {"cores": max_workers} and not options else 0
        if manager is not None and pilot_fields:
            raise BadParameter("An Executor takes either a UnitManager, or the fields of a pilot such as cores=8.")
        self._workers = _dedicated_workers(initializer, initargs, max_tasks_per_child)
        required = {} if self._workers is None else {"requires": (Feature.DEDICATED_WORKERS.value,)}
        self._template = self._template_of({"function": True} | checked_options(options or {}) | required)
        self._session: Session | None = None
        if pilot_fields:
            manager = self._own_manager(pilot_fields)
        self._connection, self._manager = (
            default_target() if manager is None else (open_connection(manager), manager.uid)
        )
        self._echo = echo_of(self._connection) if echo else None
        if self._echo is not None and self._session is not None:
            self._echo.follow_all()
        self._calls = PendingCalls(self._connection, self._manager, self._session)
        self._lock, self._shut_down = forks.ForkSafeLock(), False
        # Like the standard pool, an Executor that nobody holds ends its processes once its calls have ended.
        weakref.finalize(self, self._calls.close_later).atexit = False

    @property
    def _max_workers(self) -> int:
        """Dask reads this to decide how many calls to keep submitted."""
        pilots = [
            each for each in self._connection.mirror.pilot_records() if each.live and self._manager in each.serves
        ]
        cores = sum(sum(node.cores for node in each.nodes) or each.spec.cores or 0 for each in pilots)
        return 2 * (cores or os.cpu_count() or 1)  # With two calls for each core, the next is ready when one ends.

    @property
    def _broken(self) -> bool:
        """Programs read this of the standard pool to decide whether to make a new one."""
        return self._calls.failure is not None

    @overload
    def submit(self, fn: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any) -> UnitFuture[T]: ...
    @overload
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> UnitFuture[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> UnitFuture[Any]:
        """Submit a call in the background, and return its future. Units among the arguments arrive as their results."""
        return self._submit(fn, [args], kwargs)[0]

    @overload
    def map(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *iterables: Iterable[Any],
        timeout: Duration | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    @overload
    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: Duration | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: Duration | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """Submit a call for each item, and yield the results in order.

        `timeout` counts from this call, in seconds or as text such as "5m". With `buffersize`, only that many chunks
        of `chunksize` items are taken ahead of the results. `chunksize` has no other effect, because calls are sent in
        batches anyway.
        """
        _check_count("chunksize", chunksize, ">= 1")
        if buffersize is not None:
            _check_count("buffersize", buffersize, "None or > 0", "an integer or None")
        deadline = Deadline(timeout_seconds(0 if isinstance(timeout, int | float) and timeout < 0 else timeout))
        calls = zip(*iterables, strict=False)
        waiting = deque(self._submit(fn, list(islice(calls, buffersize and buffersize * chunksize)), {}))
        # The iterator holds the Executor only if it has more to submit.
        submit, cancel = None if buffersize is None else self._submit, self._calls.cancel
        refill_at = ((buffersize or 0) - 1) * chunksize + 1

        def results() -> Iterator[Any]:
            try:
                while waiting:
                    waiting[0].exception(deadline.left)
                    if submit is not None and len(waiting) <= refill_at and (chunk := list(islice(calls, chunksize))):
                        waiting.extend(submit(fn, chunk, {}))
                    yield waiting.popleft().take_result()
            finally:
                cancel(waiting)

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Once those submitted have ended, close the Executor's own Session if it has one.

        `wait` blocks until then, and until their done callbacks have run. `cancel_futures` cancels the calls that have
        not started.
        """
        with self._lock:
            self._shut_down = True
        if cancel_futures:
            self._calls.cancel_all(but_first=self._free_workers)
        if wait:
            self._calls.close()
        else:
            self._calls.close_later()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.shutdown()
        elif self._session is not None:
            self._shut_down = True
            self._session.__exit__(kind, error, trace)

    def _own_manager(self, pilot_fields: PilotFields) -> UnitManager:
        outer = innermost_session()
        session = new_private_session(resolve_address() if outer is None else state_of(outer).connection.address)
        try:
            manager = UnitManager(session)
            manager.add_pilots(PilotManager(session).submit_pilots(pilot_fields))
        except BaseException:
            session.close(cleanup=True)
            raise
        self._session = session
        end_with_interpreter(session)
        return manager

    def _template_of(self, chosen: dict[str, Any]) -> Template:
        too_few = chosen.get("cores", 1) < self._least_cores
        return Template(chosen | {"cores": self._least_cores} if too_few else chosen)

    def _submit(self, fn: Any, calls: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> list[UnitFuture[Any]]:
        if (template := self._template).folder != os.getcwd():
            template = self._template = Template(template.chosen)
        if isinstance(fn, Task) and fn.options:
            template = self._template_of(template.chosen | fn.options)
        futures: list[UnitFuture[Any]] = []
        with self._lock:
            if self._calls.failure is not None:
                raise BrokenPool.after(self._calls.failure)
            if self._shut_down or (self._connection.closed and not self._connection.inherited):
                why = "this Executor has been shut down" if self._shut_down else "its Session has ended"
                raise ShutDown(f"cannot schedule new futures after shutdown: {why}.")
            try:
                drafter = Drafter(self._connection, self._manager, template, fn, self._workers)
                for drafts in drafter.parts(calls, kwargs):
                    if self._echo is not None:
                        self._echo.follow(drafts.units)
                    for unit in self._connection.submit_later(drafts):
                        futures.append(self._calls.add(unit, (fn, calls[len(futures)], kwargs)))
            except BadCall as error:
                if error.__cause__ is None:
                    raise
                raise UnpicklableCall(*error.args) from error.__cause__
        return futures


def _check_count(name: str, value: object, rule: str, kind: str = "an integer") -> None:
    """The texts begin as the standard pool's do."""
    if not isinstance(value, numbers.Integral):
        raise BadCall(f"{name} must be {kind}, not {value!r:.80}.")
    if int(value) < 1:
        raise BadParameter(f"{name} must be {rule}, not {value}.")


def _cores_per_worker(max_workers: Any, cores: object) -> float:
    """The cores that each call books at least, so that no more than `max_workers` calls fit the pilot."""
    whole = int(max_workers) if isinstance(max_workers, float) and max_workers.is_integer() else max_workers
    _check_count("max_workers", whole, "greater than 0")
    share: float = lazy.checked_pilot({"cores": cores}).get("cores", whole) / int(whole)
    return int(share) if share.is_integer() else share


def _dedicated_workers(initializer: Any, initargs: Iterable[Any], max_calls: int | None) -> DedicatedWorkers | None:
    if max_calls is not None:
        _check_count("max_tasks_per_child", max_calls, ">= 1")
    if initializer is not None:
        from pilot.values.shared_objects import with_proxies  # `multiprocessing.managers` is slow to import.

        if not callable(initializer):
            raise BadCall(f"initializer must be a callable, not {initializer!r:.80}.")
        if not isinstance(initargs, Iterable):
            raise BadCall(f"initargs must be a tuple of the initializer's arguments, not {initargs!r:.80}.")
        check_function(initializer)
        initializer = functools.partial(initializer, *with_proxies(tuple(initargs)))
    if initializer is None and max_calls is None:
        return None
    return DedicatedWorkers(initializer, max_calls and int(max_calls))
