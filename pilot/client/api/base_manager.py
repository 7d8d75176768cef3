"""What the two kinds of manager share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from pilot.client.connection.connection import Connection
from pilot.client.describe.arguments import uids_of
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState
from pilot.model.messages import PutManager
from pilot.model.records import Blob, Manager

from .handles import ComputePilot

if TYPE_CHECKING:
    from .session import Session


class BaseManager:
    session: "Session"
    uid: str
    _closed = False

    def unregister_callback(self, callback_function: Callable[..., Any]) -> None:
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

    @classmethod
    def _existing(cls, session: "Session", uid: str) -> Self:
        manager = cls.__new__(cls)
        manager._join(session, uid)
        return manager

    def _join(self, session: "Session", uid: str) -> None:
        self.session, self.uid = session, uid
        self._connection = session._connection
        session._managers[uid] = self

    def _create(self, session: "Session", record: Manager, blobs: dict[Blob, bytes] | None = None) -> None:
        connection = session._connection
        connection.request(PutManager(record), blobs)
        # At once, not a moment later: another process may be given this uid, and finds the Session by this record.
        connection.mirror.fold()
        self._join(session, record.uid)

    @staticmethod
    def _require_session(session: object) -> None:
        from .session import Session

        if not isinstance(session, Session):
            raise BadParameter(f"session must be a Session, not {session!r:.80}.")

    @property
    def _record(self) -> Manager:
        return self._connection.mirror.managers[self.uid]

    def _open(self) -> Connection:
        if self._closed:
            raise IncorrectState(f"This handle of {self.uid} is closed. Its Session can give a new one.")
        self._connection.require_open()
        return self._connection

    def _pilots_among(self, pilots: list[ComputePilot], pilot_ids: Any) -> list[ComputePilot]:
        if pilot_ids is None:
            return pilots
        known = {pilot.uid: pilot for pilot in pilots}
        uids = uids_of(pilot_ids, "pilot")
        if missing := [uid for uid in uids if uid not in known]:
            raise DoesNotExist(f"{self.uid} has no pilot {missing[0]!r}. list_pilots() names those that it has.")
        return [known[uid] for uid in uids]

    def _note_callback(self, value: object) -> None:
        """Managers keep no history of their callbacks."""

    def _close(self) -> None:
        if self._closed:  # a newer handle may have callbacks by now
            return
        self._closed = True
        if self.session._managers.get(self.uid) is self:
            del self.session._managers[self.uid]
        mirror = self._connection.mirror
        with mirror.changed:
            mirror.state_callbacks.pop(self.uid, None)
            mirror.queue_callbacks.pop(self.uid, None)
