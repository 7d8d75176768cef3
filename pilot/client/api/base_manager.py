"""What the two kinds of manager share."""

# A uid is a `str`, and so an `Iterable[str]` too. The first overload that matches is the right one.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Iterable
from typing import overload

from pilot.client.describe.arguments import like, uids_of
from pilot.client.describe.hints import Uid, Uids
from pilot.model.errors import DoesNotExist, IncorrectState
from pilot.model.messages import PutManager
from pilot.model.records import Blob, Manager

from .handles import ComputePilot, SessionConnection
from .session_state import SessionState


class BaseManager:
    """A handle of the manager `uid`, which must exist in the Session."""

    def __init__(self, state: SessionState, uid: str) -> None:
        self.uid = uid
        """Its identifier, which finds it again from any process."""
        self._state, self._connection, self._closed = state, state.connection, False
        state.managers[uid] = self

    def list_pilots(self) -> list[str]:
        """Return the uids of its pilots: those that a PilotManager started, or that were added to a UnitManager."""
        return [pilot.uid for pilot in self.get_pilots()]

    @overload
    def get_pilots(self, pilot_ids: Uid) -> ComputePilot: ...
    @overload
    def get_pilots(self, pilot_ids: Iterable[Uid] | None = None) -> list[ComputePilot]: ...
    def get_pilots(self, pilot_ids: Uids | None = None) -> object:
        """Return the pilot with this uid, a list for several uids, or by default a list of all its pilots.

        Raises DoesNotExist for a pilot that it does not have.
        """
        self._open().refresh()
        known = {pilot.uid: pilot for pilot in self._own()}
        uids = list(known) if pilot_ids is None else uids_of(pilot_ids, "pilot")
        if missing := [uid for uid in uids if uid not in known]:
            raise DoesNotExist(f"{self.uid} has no pilot {missing[0]!r}. list_pilots() names those that it has.")
        return like(pilot_ids, [known[uid] for uid in uids])

    def unregister_callback(self, callback_function: Callable[..., object]) -> None:
        """Stop calling a function that `register_callback` was given. Raises DoesNotExist if it was not."""
        mirror = self._open().mirror
        with mirror.changed:
            of_states, of_queue = mirror.state_callbacks.get(self.uid, []), mirror.queue_callbacks.get(self.uid, [])
            found = [
                each for each in (*of_states, *(pair[0] for pair in of_queue)) if each.function == callback_function
            ]
            if not found:
                raise DoesNotExist(f"{callback_function!r} is not registered with {self.uid}.")
            for callback in found:
                callback.active = False
            of_states[:] = [each for each in of_states if each.active]
            of_queue[:] = [pair for pair in of_queue if pair[0].active]

    @property
    def _record(self) -> Manager:
        return self._connection.mirror.managers[self.uid]

    def _open(self) -> SessionConnection:
        if self._closed:
            raise IncorrectState(f"This handle of {self.uid} is closed. Its Session can give a new one.")
        self._connection.require_open()
        return self._connection

    def _own(self) -> list[ComputePilot]:
        raise NotImplementedError

    def _close(self) -> None:
        if self._closed:  # The callbacks under this uid may belong to a newer handle by now.
            return
        self._closed = True
        if self._state.managers.get(self.uid) is self:
            del self._state.managers[self.uid]
        mirror = self._connection.mirror
        with mirror.changed:
            mirror.state_callbacks.pop(self.uid, None)
            mirror.queue_callbacks.pop(self.uid, None)


def create_manager(state: SessionState, record: Manager, blobs: dict[Blob, bytes] | None = None) -> str:
    """Store a manager, and return its uid."""
    state.connection.request(PutManager(record), blobs)
    # Fold at once: another process may be given this uid, and finds the Session by this record.
    state.connection.mirror.fold()
    return record.uid


def open_connection(manager: BaseManager) -> SessionConnection:
    """Return a manager's connection. Raises IncorrectState if the manager or its Session is closed."""
    return manager._open()
