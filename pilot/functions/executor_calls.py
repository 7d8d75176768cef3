"""The futures of an Executor's calls, and what happens to those that are pending when it ends or breaks."""

import contextlib
import os
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeVar

from pilot.client.api.futures import is_notifying, listen
from pilot.client.api.handles import ComputeUnit, SessionConnection
from pilot.client.api.session import Session
from pilot.client.connection.condition import Condition
from pilot.client.connection.mirror import record_of
from pilot.model.errors import IncorrectState, InitializerFailed, PilotException, UnitFailed
from pilot.model.messages import CancelUnits
from pilot.model.states import State
from pilot.system import forks

T = TypeVar("T")


class BrokenPool(IncorrectState, BrokenProcessPool):
    """An initializer has failed, so the Executor runs no more calls."""

    @classmethod
    def after(cls, failure: InitializerFailed) -> Self:
        error = cls(f"This Executor runs no more calls, because {failure}")
        error.__cause__ = failure.__cause__
        return error


class WorkerLost(UnitFailed, BrokenProcessPool):
    """A call has ended without a result or an exception of its own. The Executor's other calls go on."""


class UnitFuture(Future[T]):
    """The future of one call on an Executor."""

    unit: ComputeUnit[T]
    """The unit that runs the call."""

    def __init__(self, calls: "PendingCalls", unit: ComputeUnit[T], call: object) -> None:
        super().__init__()
        self._condition = Condition()  # type: ignore[assignment]
        self.unit, self._calls = unit, calls
        self._call = call  # An argument may own what the call needs, as a `multiprocessing.Manager`'s proxy does.
        self._started: bool | None = None  # This becomes False if the call is cancelled before it starts.

    def cancel(self) -> bool:
        """Cancel the call, or return False if it is known to have started. `unit.cancel()` ends a running call."""
        self._calls.cancel([self])
        return self.cancelled()

    def take_result(self) -> T:
        """`map` calls this to get the result, which the future then no longer keeps alive."""
        value, self._result = self.result(), None
        return value

    def on_start(self) -> None:
        """Pilot calls this when the unit starts."""
        if self._started is None:
            self._started = self.set_running_or_notify_cancel()

    def on_end(self, wait_error: BaseException | None) -> None:
        """Pilot calls this when the unit has ended, or with the error that makes it impossible to wait for that."""
        self._call = None
        cancelled = self.unit.state is State.CANCELED and record_of(self.unit).cause is None
        if cancelled and self._calls.failure is None:
            super().cancel()
        self.on_start()
        try:
            if self._started:
                self._settle(wait_error or (CancelledError(self.unit.reason) if cancelled else None))
        finally:
            self._calls.remove(self)

    def _settle(self, error: BaseException | None) -> None:
        if error is None:
            try:
                values = [self.unit.result()]
            except BaseException as raised:
                error = self._as_in_standard_pool(raised)
            else:
                self.set_result(values.pop())
                return
        if isinstance(error, InitializerFailed):
            self._calls.fail(error)
        if isinstance(error, InitializerFailed | CancelledError) and self._calls.failure is not None:
            error = BrokenPool.after(self._calls.failure)
        self.set_exception(error)

    def _as_in_standard_pool(self, error: BaseException) -> BaseException:
        unit = self.unit
        if not isinstance(error, Exception):  # Loading the result has raised SystemExit, which would end the script.
            return WorkerLost(f"The result of {unit.uid} cannot be loaded: it raised {error!r}.", unit.uid)
        lost = type(error) is UnitFailed and error.unit_id == unit.uid and unit.state is State.FAILED
        return WorkerLost(str(error), unit.uid) if lost and record_of(unit).tries else error


class PendingCalls:
    """An Executor's calls that have not ended. They do not keep the Executor alive."""

    def __init__(self, connection: SessionConnection, manager: str, own_session: Session | None) -> None:
        self._connection, self._manager, self._session, self._pid = connection, manager, own_session, os.getpid()
        self._futures: dict[UnitFuture[Any], None] = {}
        self._emptied, self._closing = threading.Condition(), forks.ForkSafeLock()
        self.failure: InitializerFailed | None = None
        forks.reset_in_child(self, PendingCalls._forget)

    def add(self, unit: ComputeUnit[T], call: object) -> UnitFuture[T]:
        self._futures[future := UnitFuture(self, unit, call)] = None
        listen(unit, future)
        return future

    def remove(self, future: UnitFuture[Any]) -> None:
        """The future is done, and its callbacks have run."""
        del self._futures[future]
        if not self._futures:
            with self._emptied:
                self._emptied.notify_all()

    def cancel_all(self, but_first: int) -> None:
        self.cancel([each for each in list(self._futures) if not each.done()][but_first:])

    def cancel(self, futures: Iterable[UnitFuture[Any]]) -> None:
        """Cancel those of these calls that have not started."""
        unstarted = [each for each in futures if not each.done() and not record_of(each.unit).tries]
        self._cancel_units([each for each in unstarted if Future.cancel(each)])

    def fail(self, failure: InitializerFailed) -> None:
        """Break the Executor, and end its calls, the running ones too."""
        if self.failure is None:
            self.failure = failure
            with contextlib.suppress(PilotException):  # Each call then fails at its own worker's initializer.
                self._cancel_units(list(self._futures))

    def close(self) -> None:
        """Wait for the calls, and then close the Executor's own Session."""
        if is_notifying(self._connection):  # A done callback cannot wait for what its own thread completes.
            self.close_later()
            return
        with self._emptied:
            self._emptied.wait_for(lambda: not self._futures)
        with self._closing:
            if self._session is not None:
                self._session.close()

    def close_later(self) -> None:
        if self._session is not None and not self._connection.closed and os.getpid() == self._pid:
            # No thread can start while the interpreter exits, and the Session then ends by itself.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self.close, name="pilot-shutdown", daemon=False).start()

    def _forget(self) -> None:
        """No thread of a forked child would end its parent's futures."""
        self._futures.clear()

    def _cancel_units(self, futures: list[UnitFuture[Any]]) -> None:
        if futures and not self._connection.closed:
            self._connection.request(CancelUnits(self._manager, [each.unit.uid for each in futures]))
