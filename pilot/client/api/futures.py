"""Completes futures as their units end, for `await` and the Executor."""

import atexit
import contextlib
import threading
from collections import deque
from concurrent.futures import Future
from typing import Protocol

from pilot.client.connection import stalls, waits
from pilot.client.connection.connection import Connected, Connection, connection_of
from pilot.client.connection.mirror import record_of
from pilot.model.records import Unit
from pilot.model.states import FINAL, State


class Listener(Protocol):
    def on_start(self) -> None: ...

    def on_end(self, error: BaseException | None) -> None:
        """The unit is final, or else `error` says why the wait for it has failed."""


class _Notifier(threading.Thread):
    """A thread that calls a Session's listeners, which must not run under the mirror's lock. It ends with the last."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(name="pilot-futures", daemon=True)
        self.connection = connection
        self._listeners: dict[Connected[Unit], list[Listener]] = {}  # The mirror's lock guards this and `_changed`.
        self._changed: deque[Connected[Unit]] = deque()
        self._ended: deque[tuple[Connected[Unit], list[Listener]]] = deque()  # These have yet to be told.
        self._watcher = self._note

    def add(self, unit: Connected[Unit], listener: Listener) -> None:
        if unit in self._listeners:
            self._listeners[unit].append(listener)
            return
        self._listeners[unit] = [listener]
        self.connection.mirror.watch(unit, self._watcher)
        if self._changed:
            self.connection.mirror.changed.notify_all()

    def run(self) -> None:
        try:
            while self._notify_next():
                pass
        except BaseException as error:
            self._fail_all(self.connection.health.fail(error))

    def _fail_all(self, failure: BaseException) -> None:
        """This thread is dying, and no other would complete these futures."""
        with self.connection.mirror.changed:
            if _notifiers.get(self.connection) is self:
                del _notifiers[self.connection]
            self._ended.extend((unit, self._drop(unit)) for unit in list(self._listeners))
        for _, listeners in self._ended:
            for listener in listeners:
                with contextlib.suppress(BaseException):  # It may be the one that raised, or be complete already.
                    listener.on_end(failure)

    def _notify_next(self) -> bool:
        """Return whether listeners are left. No variable outlasts this call, so none keeps a result alive."""
        connection, changed, ended, error = self.connection, self._changed, self._ended, None
        try:
            waits.wait_until(connection, lambda: bool(changed), None, self._stall)
        except Exception as raised:
            error = raised
        with connection.mirror.changed:
            units = dict.fromkeys(self._listeners if error else changed)
            changed.clear()
            running = [unit for unit in units if record_of(unit).state not in FINAL]
            started = [each for unit in running for each in self._listeners.get(unit, ())]
            ended.extend((unit, self._drop(unit)) for unit in units if error or record_of(unit).state in FINAL)
            if last := not self._listeners:
                del _notifiers[connection]
        for listener in () if error else started:
            listener.on_start()
        while ended:
            unit, listeners = ended[0]
            for listener in listeners:
                listener.on_end(None if record_of(unit).state in FINAL else error)
            ended.popleft()
        return not last

    def _note(self, unit: Connected[Unit]) -> None:
        if (state := record_of(unit).state) in FINAL or state is State.EXECUTING:
            self._changed.append(unit)

    def _drop(self, unit: Connected[Unit]) -> list[Listener]:
        self.connection.mirror.unwatch(unit, self._watcher)
        return self._listeners.pop(unit, [])

    def _stall(self) -> str | None:
        with self.connection.mirror.changed:
            records = [record_of(unit) for unit in self._listeners]
        return stalls.stalled_units(self.connection, records)


_notifiers: dict[Connection, _Notifier] = {}


def listen(unit: Connected[Unit], listener: Listener) -> None:
    """Have `listener` told, on a background thread, when the unit starts and when it ends."""
    connection = connection_of(unit)
    with connection.mirror.changed:
        if (notifier := _notifiers.get(connection)) is None:
            notifier = _notifiers[connection] = _Notifier(connection)
            notifier.start()
        notifier.add(unit, listener)


def is_notifying(connection: Connection) -> bool:
    """Whether this thread is running a listener of this Session, and so must not wait for others."""
    return isinstance(thread := threading.current_thread(), _Notifier) and thread.connection is connection


@atexit.register
def _await_last_listeners() -> None:
    """A Session that ends with the interpreter has closed by now, but its last done callbacks may still be running."""
    for thread in threading.enumerate():
        if isinstance(thread, _Notifier) and thread.connection.closed:
            thread.join()


class _FinalFuture(Future[None]):
    def on_start(self) -> None:
        pass

    def on_end(self, error: BaseException | None) -> None:
        if not self.set_running_or_notify_cancel():
            return
        if error is None:
            self.set_result(None)
        else:
            self.set_exception(error)


def when_final(unit: Connected[Unit]) -> Future[None]:
    """Return a future that is done once the unit is final."""
    future = _FinalFuture()
    if record_of(unit).state in FINAL:
        future.on_end(None)
    else:
        listen(unit, future)
    return future
