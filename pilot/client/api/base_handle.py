"""What the handles of units and pilots share: states, waits and callbacks."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from pilot.client.connection import waits
from pilot.client.connection.callbacks import NO_DATA, Callback
from pilot.client.describe.quantities import timeout_seconds
from pilot.model import history
from pilot.model.records import Blob, Pilot, Unit
from pilot.model.states import FINAL, State

from .details import StateEntry, moment

if TYPE_CHECKING:
    from pilot.client.connection.connection import Connection

R = TypeVar("R", Unit, Pilot)


class Hooks:
    """What few handles have, kept apart so that a million plain ones stay small."""

    __slots__ = ("callbacks", "called", "values", "watchers")

    def __init__(self) -> None:
        self.callbacks: list[tuple[Callback, int]] = []  # each with the entry up to which it has been told
        self.watchers: list[Callable[[Any], None]] = []  # run on every change, under the mirror's lock: be quick
        self.called: list[StateEntry] = []
        self.values: dict[Blob, bytes] = {}  # rescued before the Session was deleted


class Handle(Generic[R]):
    __slots__ = ("__weakref__", "_connection", "_hooks", "_record")

    def __init__(self, connection: "Connection", record: R) -> None:
        self._connection = connection
        self._record: R = record
        self._hooks: Hooks | None = None

    @property
    def uid(self) -> str:
        return self._record.uid

    @property
    def state(self) -> State:
        return self._record.state

    @property
    def state_history(self) -> list[StateEntry]:
        return [StateEntry(state, when) for state, when, _ in history.steps(self._record.history)]

    @property
    def callback_history(self) -> list[StateEntry]:
        """The states that callbacks in this process have been called with, and when."""
        return list(self._hooks.called) if self._hooks is not None else []

    @property
    def submission_time(self) -> datetime | None:
        return moment(history.first_time(self._record.history))

    @property
    def stop_time(self) -> datetime | None:
        return moment(history.last_time(self._record.history)) if self.state in FINAL else None

    def wait(self, state: Any = FINAL, timeout: Any = None) -> State:
        """Wait until it is in, or past, `state` (one or several), and return its state, also at the timeout."""
        test = waits.reached(state, isinstance(self._record, Unit))
        waits.wait_for_handles(self._connection, [self], test, timeout_seconds(timeout), self._stall_test())
        return self.state

    def register_callback(self, callback_function: Callable[..., Any], callback_data: Any = NO_DATA) -> None:
        """Have `callback_function(self, state)` called with the present state, and then with each new one."""
        callback, mirror = Callback(callback_function, callback_data), self._connection.mirror
        self._connection.require_open()
        if not self._record.entry:
            self._connection.settle()
        with mirror.changed:
            self._watched().callbacks.append((callback, self._record.entry))
            mirror.callbacks.post(callback, self, self.state)

    def _watch(self, watcher: Callable[[Self], None]) -> None:
        """Call `watcher` now and on every change, under the mirror's lock. The handle is kept until it is final."""
        with self._connection.mirror.changed:
            self._watched().watchers.append(watcher)
            watcher(self)

    def _unwatch(self, watcher: Callable[[Self], None]) -> None:
        with self._connection.mirror.changed:
            if watcher in (watchers := self._own_hooks().watchers):
                watchers.remove(watcher)

    def _watched(self) -> Hooks:
        if self.state not in FINAL:
            self._connection.mirror.watched[self.uid] = self
        return self._own_hooks()

    def _own_hooks(self) -> Hooks:
        with self._connection.mirror.changed:
            if self._hooks is None:
                self._hooks = Hooks()
            return self._hooks

    def _note_callback(self, state: State) -> None:
        called = self._own_hooks().called
        if not called or called[-1] != state:
            called.append(StateEntry(state, time.time()))

    def _stall_test(self) -> Callable[[list[Any]], str | None]:
        raise NotImplementedError

    def _summary(self, *names: str) -> dict[str, Any]:
        names = ("uid", "name", "state", "reason", "submission_time", "start_time", "stop_time", "sandbox", *names)
        return {name: getattr(self, name) for name in names}
