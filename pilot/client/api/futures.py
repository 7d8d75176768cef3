"""Completes futures as their units end, for `await` and the Executor."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING, Protocol

from pilot.client.connection import stalls, waits
from pilot.model.states import FINAL, State

if TYPE_CHECKING:
    from pilot.client.connection.connection import Connection

    from .handles import ComputeUnit


class Follower(Protocol):
    def on_start(self) -> None: ...

    def on_end(self, obstacle: BaseException | None) -> None:
        """The unit is final, unless there is an `obstacle` to that."""


class _Relay:
    """One thread for a Session, for as long as any unit is followed. It does what may not be done under a lock."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._followed: dict[ComputeUnit, list[Follower]] = {}  # all this is under the mirror's lock
        self._changed: deque[ComputeUnit] = deque()
        self._watcher = self._note

    def add(self, unit: "ComputeUnit", follower: Follower) -> None:
        if unit in self._followed:
            self._followed[unit].append(follower)
            return
        self._followed[unit] = [follower]
        unit._watch(self._watcher)
        if self._changed:
            self._connection.mirror.changed.notify_all()

    def run(self) -> None:
        connection, changed = self._connection, self._changed
        while True:
            obstacle = None
            try:
                waits.wait_until(connection, lambda: bool(changed), None, self._stall)
            except Exception as error:
                obstacle = error
            with connection.mirror.changed:
                units = dict.fromkeys(self._followed if obstacle else changed)
                changed.clear()
                started = [each for unit in units if unit.state not in FINAL for each in self._followed.get(unit, ())]
                ended = [(unit, self._drop(unit)) for unit in units if obstacle or unit.state in FINAL]
                if last := not self._followed:
                    del _relays[connection]
            for follower in () if obstacle else started:
                follower.on_start()
            for unit, followers in ended:
                for follower in followers:
                    follower.on_end(None if unit.state in FINAL else obstacle)
            if last:
                return

    def _note(self, unit: "ComputeUnit") -> None:
        if (state := unit.state) in FINAL or state is State.EXECUTING:
            self._changed.append(unit)

    def _drop(self, unit: "ComputeUnit") -> list[Follower]:
        unit._unwatch(self._watcher)
        return self._followed.pop(unit, [])

    def _stall(self) -> str | None:
        with self._connection.mirror.changed:
            records = [unit._record for unit in self._followed]
        return stalls.stalled_units(self._connection, records)


_relays: dict["Connection", _Relay] = {}


def follow(unit: "ComputeUnit", follower: Follower) -> None:
    connection = unit._connection
    with connection.mirror.changed:
        if (relay := _relays.get(connection)) is None:
            relay = _relays[connection] = _Relay(connection)
            threading.Thread(target=relay.run, name="pilot-futures", daemon=True).start()
        relay.add(unit, follower)


class _Ending(Future[None]):
    def on_start(self) -> None:
        pass

    def on_end(self, obstacle: BaseException | None) -> None:
        if not self.set_running_or_notify_cancel():
            return
        if obstacle is None:
            self.set_result(None)
        else:
            self.set_exception(obstacle)


def ending(unit: "ComputeUnit") -> Future[None]:
    """Done once the unit is final."""
    future = _Ending()
    if unit.state in FINAL:
        future.on_end(None)
    else:
        follow(unit, future)
    return future
