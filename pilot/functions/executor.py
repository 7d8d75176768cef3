"""A `concurrent.futures.Executor` whose calls are units."""

import concurrent.futures
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from pilot.client.api.base_manager import open_connection
from pilot.client.api.futures import listen
from pilot.client.api.handles import ComputeUnit
from pilot.client.api.session import PilotManager, Session, UnitManager, new_private_session, state_of
from pilot.client.connection.addresses import resolve_address
from pilot.client.connection.mirror import record_of
from pilot.client.connection.waits import Deadline
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.submit.drafts import Template
from pilot.client.submit.submission import Drafter
from pilot.model.errors import BadParameter, IncorrectState
from pilot.model.messages import CancelUnits
from pilot.model.states import State

from .context import default_target, end_with_interpreter, innermost_session
from .tasks import Task, checked_options

T = TypeVar("T")


class ShutDown(IncorrectState, RuntimeError):
    """What other executors raise as a RuntimeError."""


class UnitFuture(Future[T]):
    def __init__(self, executor: "Executor", unit: ComputeUnit) -> None:
        super().__init__()
        self.unit, self._executor = unit, executor
        self._begun: bool | None = None  # False if it was cancelled first

    def cancel(self) -> bool:
        """Refused once the call is known to have started. `unit.cancel()` ends a running one."""
        self._executor._cancel([self])
        return self.cancelled()

    def on_start(self) -> None:
        if self._begun is None:
            self._begun = self.set_running_or_notify_cancel()

    def on_end(self, wait_error: BaseException | None) -> None:
        cancelled = self.unit.state is State.CANCELED and record_of(self.unit).cause is None
        if cancelled:
            super().cancel()
        self.on_start()
        if self._begun:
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
    """Runs calls on a UnitManager, or on a pilot of its own with these description fields, or where tasks go.

    `options` are fields of ComputeUnitDescription for every call.
    """

    def __init__(
        self,
        manager: UnitManager | int | None = None,
        *,
        max_workers: int | None = None,
        options: dict[str, Any] | None = None,
        **pilot_fields: Any,
    ) -> None:
        if isinstance(manager, int):  # where other executors take max_workers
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
        self._pending: dict[UnitFuture[Any], None] = {}
        self._lock, self._shut = threading.RLock(), False

    @property
    def _max_workers(self) -> int:
        """How many calls Dask keeps under way."""
        pilots = [
            each for each in self._connection.mirror.pilot_records() if each.live and self._manager in each.serves
        ]
        cores = sum(sum(node.cores for node in each.nodes) or each.spec.cores or 0 for each in pilots)
        return 2 * (cores or os.cpu_count() or 1)  # so that no core waits for the store

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> UnitFuture[T]:
        return self._submit(fn, [args], kwargs)[0]

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: Any = None, chunksize: int = 1
    ) -> Iterator[T]:
        """`chunksize` changes nothing: calls travel in batches anyway."""
        deadline = Deadline(timeout_seconds(timeout))
        waiting = deque(self._submit(fn, list(zip(*iterables, strict=False)), {}))

        def results() -> Iterator[T]:
            try:
                while waiting:
                    value = waiting[0].result(deadline.left)
                    waiting.popleft()
                    yield value
            finally:
                self._cancel(waiting)

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._shut = True
        if cancel_futures:
            self._cancel(list(self._pending))
        if wait:
            self._wind_up()
        elif self._session is not None:
            threading.Thread(target=self._wind_up, name="pilot-shutdown").start()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.shutdown()
        elif self._session is not None:
            self._shut = True
            self._session.__exit__(kind, error, trace)

    def _own_manager(self, pilot_fields: dict[str, Any]) -> UnitManager:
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
            if self._shut:
                raise ShutDown("This Executor has been shut down, and takes no new calls.")
            for drafts in Drafter(self._connection, self._manager, template, fn).parts(calls, kwargs):
                for unit in self._connection.submit_later(drafts):
                    futures.append(UnitFuture(self, unit))
                    self._pending[futures[-1]] = None
                    listen(unit, futures[-1])
        return futures

    def _cancel(self, futures: Iterable[UnitFuture[Any]]) -> None:
        fresh = [each for each in futures if not each.done() and not record_of(each.unit).tries]
        if (uids := [each.unit.uid for each in fresh if Future.cancel(each)]) and not self._connection.closed:
            self._connection.request(CancelUnits(self._manager, uids))

    def _wind_up(self) -> None:
        concurrent.futures.wait(list(self._pending))
        with self._lock:
            if self._session is not None:
                self._session.close()
