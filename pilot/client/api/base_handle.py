"""What the handles of units and pilots share: states, waits and callbacks."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Self, TypeAlias, TypeVar

from pilot.client.connection import waits
from pilot.client.connection.callbacks import NO_DATA, Callback
from pilot.client.connection.connection import Connected
from pilot.client.connection.mirror import R
from pilot.client.describe.hints import Duration
from pilot.client.describe.quantities import timeout_seconds
from pilot.model import history
from pilot.model.records import Unit
from pilot.model.states import FINAL, State

from .details import StateEntry, moment

Subject = TypeVar("Subject")
Value = TypeVar("Value")
States: TypeAlias = str | Iterable[str]
"""A state such as `pilot.DONE` or its name, or several."""
CallbackFunction: TypeAlias = Callable[[Subject, Value], object] | Callable[[Subject, Value, Any], object]
"""A function of `(object, value)`, or of `(object, value, callback_data)`."""


class Handle(Connected[R]):
    __slots__ = ()

    @property
    def uid(self) -> str:
        """Its identifier, which finds it again from any process."""
        return self._record.uid

    @property
    def state(self) -> State:
        """Its latest state. A background thread keeps this up to date, so reading it costs nothing."""
        return self._record.state

    @property
    def state_history(self) -> list[StateEntry]:
        """Every state that it has been in, oldest first. Each entry equals its state, and has a `timestamp`."""
        return [StateEntry(state, when) for state, when, _ in history.steps(self._record.history)]

    @property
    def callback_history(self) -> list[StateEntry]:
        """The states that callbacks in this process have been called with, and when."""
        return [StateEntry(*each) for each in list(self._hooks.called)] if self._hooks is not None else []

    @property
    def submission_time(self) -> datetime | None:
        """When the Session accepted it, in UTC. None while it is still on its way there."""
        return moment(history.first_time(self._record.history))

    @property
    def stop_time(self) -> datetime | None:
        """When it reached its final state, in UTC. None until then."""
        return moment(history.last_time(self._record.history)) if self.state in FINAL else None

    def wait(self, state: States | None = FINAL, timeout: Duration | None = None) -> State:
        """Wait until it is in or past `state` (one or several), or is final.

        Returns its state, also when `timeout` (seconds, or text such as "5m") has passed.
        Without a timeout, raises Stalled if the wait can never end.
        """
        test = waits.reached(state, isinstance(self._record, Unit))
        waits.wait_for_each(self._connection, [self], test, timeout_seconds(timeout), self._stall_test())
        return self.state

    def register_callback(
        self,
        callback_function: CallbackFunction[Self, State] | None = None,
        callback_data: Any = NO_DATA,
        *,
        callback_func: CallbackFunction[Self, State] | None = None,
    ) -> None:
        """Have `callback_function(self, state)` called with the present state, and then with each new one.

        Callbacks run in order on one background thread. `callback_data`, if given, is passed as a third argument.
        `callback_func` is RADICAL-Pilot's name for the first argument.
        """
        function: Any = callback_func if callback_function is None else callback_function
        callback = Callback(function, callback_data)
        self._connection.require_open()
        if not self._record.entry:
            self._connection.settle()
        self._connection.mirror.add_callback(self, callback)

    def _stall_test(self) -> Callable[[list[Any]], str | None]:
        """Return a function that says why a wait for these records can never end."""
        raise NotImplementedError

    def _summary(self, *names: str) -> dict[str, Any]:
        names = ("uid", "name", "state", "reason", "submission_time", "start_time", "stop_time", "sandbox", *names)
        return {name: getattr(self, name) for name in names}
