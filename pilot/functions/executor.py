"""A `concurrent.futures.Executor` whose calls are units."""

import concurrent.futures
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar, Unpack, overload

from pilot.client.api.base_manager import open_connection
from pilot.client.api.echo import echo_of
from pilot.client.api.futures import listen
from pilot.client.api.handles import ComputeUnit
from pilot.client.api.session import PilotManager, Session, UnitManager, new_private_session, state_of
from pilot.client.connection.addresses import resolve_address
from pilot.client.connection.mirror import record_of
from pilot.client.connection.waits import Deadline
from pilot.client.describe.hints import Duration, PilotFields, UnitOptions, UntypedFields
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.submit.drafts import Template
from pilot.client.submit.submission import Drafter
from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.messages import CancelUnits
from pilot.model.states import State
from pilot.system import forks

from .context import default_target, end_with_interpreter, innermost_session
from .tasks import Task, checked_options

T = TypeVar("T")


class ShutDown(IncorrectState, RuntimeError):
    """A call was submitted after `shutdown`. It is a RuntimeError too, as with other executors."""


class UnitFuture(Future[T]):
    """The future of one call on an Executor."""

    unit: ComputeUnit[T]
    """The unit that runs the call."""

    def __init__(self, executor: "Executor", unit: ComputeUnit[T]) -> None:
        super().__init__()
        self.unit, self._executor = unit, executor
        self._started: bool | None = None  # This becomes False if the call is cancelled before it starts.

    def cancel(self) -> bool:
        """Cancel the call, or return False if it is known to have started. `unit.cancel()` ends a running call."""
        self._executor._cancel([self])
        return self.cancelled()

    def on_start(self) -> None:
        """Pilot calls this when the unit starts."""
        if self._started is None:
            self._started = self.set_running_or_notify_cancel()

    def on_end(self, wait_error: BaseException | None) -> None:
        """Pilot calls this when the unit has ended, or with the error that makes it impossible to wait for that."""
        cancelled = self.unit.state is State.CANCELED and record_of(self.unit).cause is None
        if cancelled:
            super().cancel()
        self.on_start()
        if self._started:
            try:
                if wait_error is not None or cancelled:
                    raise wait_error or CancelledError(self.unit.reason)
                value = self.unit.result()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(value)
        self._executor._pending.pop(self, None)


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` that runs each call as a unit.

    `Executor(manager)` submits to that UnitManager. `Executor(cores=8)`, or any other ComputePilotDescription fields,
    starts a pilot and a Session of its own; `max_workers` means `cores`. `Executor()` submits where tasks do.
    `options` are ComputeUnitDescription fields for every call. With `echo`, what the calls print appears here.
    """

    def __init__(
        self,
        manager: UnitManager | int | None = None,
        *,
        max_workers: int | None = None,
        options: UnitOptions | UntypedFields | None = None,
        echo: bool = False,
        **pilot_fields: Unpack[PilotFields],
    ) -> None:
        if isinstance(manager, int):  # Other executors take max_workers in this position.
            manager, max_workers = None, manager
        if max_workers is not None:
            pilot_fields.setdefault("cores", max_workers)
        if manager is not None and (pilot_fields or not isinstance(manager, UnitManager)):
            raise BadParameter("An Executor takes either a UnitManager, or the fields of a pilot such as cores=8.")
        self._options = checked_options(options or {})
        self._template = Template({"function": True} | self._options)
        self._session: Session | None = None
        if pilot_fields:
            manager = self._own_manager(pilot_fields)
        self._connection, self._manager = (
            default_target() if manager is None else (open_connection(manager), manager.uid)
        )
        self._echo = echo_of(self._connection) if echo else None
        if self._echo is not None and self._session is not None:
            self._echo.follow_all()
        self._pending: dict[UnitFuture[Any], None] = {}
        self._lock, self._shut_down = forks.ForkSafeLock(), False
        forks.reset_in_child(self, lambda executor: executor._pending.clear())  # No thread there would end them.

    @property
    def _max_workers(self) -> int:
        """Dask reads this to decide how many calls to keep submitted."""
        pilots = [
            each for each in self._connection.mirror.pilot_records() if each.live and self._manager in each.serves
        ]
        cores = sum(sum(node.cores for node in each.nodes) or each.spec.cores or 0 for each in pilots)
        return 2 * (cores or os.cpu_count() or 1)  # With two calls for each core, the next is ready when one ends.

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
    ) -> Iterator[T]: ...
    @overload
    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: Duration | None = None, chunksize: int = 1
    ) -> Iterator[T]: ...
    def map(
        self, fn: Callable[..., Any], *iterables: Iterable[Any], timeout: Duration | None = None, chunksize: int = 1
    ) -> Iterator[Any]:
        """Submit a call for each item at once, and yield the results in order.

        `timeout` counts from this call, in seconds or as text such as "5m". `chunksize` is ignored, because calls are
        sent in batches anyway.
        """
        deadline = Deadline(timeout_seconds(timeout))
        waiting = deque(self._submit(fn, list(zip(*iterables, strict=False)), {}))

        def results() -> Iterator[Any]:
            try:
                while waiting:
                    value = waiting[0].result(deadline.left)
                    waiting.popleft()
                    yield value
            finally:
                self._cancel(waiting)

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Once those submitted have ended, close the Executor's own Session if it has one.

        `wait` blocks until then. `cancel_futures` cancels the calls that have not started.
        """
        with self._lock:
            self._shut_down = True
        if cancel_futures:
            self._cancel(list(self._pending))
        if wait:
            self._wait_and_close()
        elif self._session is not None:
            threading.Thread(target=self._wait_and_close, name="pilot-shutdown").start()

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

    def _submit(self, fn: Any, calls: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> list[UnitFuture[Any]]:
        if (template := self._template).folder != os.getcwd():
            template = self._template = Template(template.chosen)
        if isinstance(fn, Task) and fn.options:
            template = Template(template.chosen | fn.options)
        futures: list[UnitFuture[Any]] = []
        with self._lock:
            if self._shut_down:
                raise ShutDown("This Executor has been shut down, and takes no new calls.")
            for drafts in Drafter(self._connection, self._manager, template, fn).parts(calls, kwargs):
                if self._echo is not None:
                    self._echo.follow(drafts.units)
                for unit in self._connection.submit_later(drafts):
                    futures.append(UnitFuture(self, unit))
                    self._pending[futures[-1]] = None
                    listen(unit, futures[-1])
        return futures

    def _cancel(self, futures: Iterable[UnitFuture[Any]]) -> None:
        unstarted = [each for each in futures if not each.done() and not record_of(each.unit).tries]
        if (uids := [each.unit.uid for each in unstarted if Future.cancel(each)]) and not self._connection.closed:
            self._connection.request(CancelUnits(self._manager, uids))

    def _wait_and_close(self) -> None:
        concurrent.futures.wait(list(self._pending))
        with self._lock:
            if self._session is not None:
                self._session.close()
