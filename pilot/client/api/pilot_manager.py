"""Starts and stops pilots."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pilot.client.connection import waits
from pilot.client.connection.callbacks import NO_DATA, Callback
from pilot.client.describe.arguments import as_list, like
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.views.notebook import pilot_manager_html
from pilot.launchers import launcher_class
from pilot.model import messages
from pilot.model.errors import BadParameter
from pilot.model.records import Manager, Pilot
from pilot.model.states import FINAL, State
from pilot.system.uids import new_uid

from .base_manager import BaseManager
from .handles import ComputePilot

if TYPE_CHECKING:
    from .session import Session


class PilotManager(BaseManager):
    def __init__(self, session: "Session") -> None:
        self._require_session(session)
        uid = session._earlier.manager(of_units=False) or f"pmgr.{new_uid()}"
        self._create(session, Manager(uid))

    def __repr__(self) -> str:
        count = len(self._own())
        return f"<PilotManager {self.uid}: {count} pilot{'s' * (count != 1)}>"

    def _repr_html_(self) -> str:
        return pilot_manager_html(self.uid, [pilot._record for pilot in self._own()])

    def submit_pilots(self, pilot_descriptions: Any) -> Any:
        """Start pilots. A batch system's refusal raises BadParameter, and withdraws the others of this call."""
        connection, session = self._open(), self.session
        specs = session._pilot_specs(as_list(pilot_descriptions))
        uids = [session._earlier.pilot(self.uid, spec) or f"pilot.{new_uid()}" for spec in specs]
        new = [
            Pilot(uid, self.uid, spec)
            for uid, spec in zip(uids, specs, strict=True)
            if uid not in connection.mirror.pilots
        ]
        if new:
            connection.request(messages.SubmitPilots(new))
        queued = [connection.mirror.pilots[each.uid] for each in new if launcher_class(each.spec.resource).batch]
        waits.wait_until(connection, lambda: all(pilot.state is not State.LAUNCHING for pilot in queued), None)
        if refused := [pilot for pilot in queued if pilot._record.refused]:
            connection.request(
                messages.CancelPilots([each.uid for each in new], "a pilot submitted with it was refused")
            )
            raise BadParameter(f"The pilot on {refused[0].resource!r} was refused: {refused[0].reason}")
        return like(pilot_descriptions, [connection.mirror.pilots[uid] for uid in uids])

    def list_pilots(self) -> list[str]:
        return [pilot.uid for pilot in self.get_pilots()]

    def get_pilots(self, pilot_ids: Any = None) -> Any:
        self._open().refresh()
        return like(pilot_ids, self._pilots_among(self._own(), pilot_ids))

    def wait_pilots(self, pilot_ids: Any = None, state: Any = FINAL, timeout: Any = None) -> Any:
        """Wait until the pilots are in, or past, `state`, and return their states, also at the timeout."""
        test, seconds = waits.reached(state, of_units=False), timeout_seconds(timeout)
        pilots = as_list(self.get_pilots(pilot_ids))
        if pilots:
            waits.wait_for_handles(self._connection, pilots, test, seconds, pilots[0]._stall_test())
        return like(pilot_ids, [pilot.state for pilot in pilots])

    def cancel_pilots(self, pilot_ids: Any = None) -> None:
        """Have the pilots stop. Their units go back to their managers."""
        self._open().request(messages.CancelPilots([pilot.uid for pilot in as_list(self.get_pilots(pilot_ids))]))

    def register_callback(self, callback_function: Callable[..., Any], callback_data: Any = NO_DATA) -> None:
        """Have `callback_function(pilot, state)` called on every change of this manager's pilots."""
        callback, mirror = Callback(callback_function, callback_data), self._open().mirror
        with mirror.changed:
            mirror.state_callbacks.setdefault(self.uid, []).append(callback)

    def as_dict(self) -> dict[str, Any]:
        return {"uid": self.uid, "session": self.session.uid, "pilots": [pilot.uid for pilot in self._own()]}

    def close(self, terminate: bool = True) -> None:
        """End this handle, and with `terminate` its pilots."""
        if (terminate is None or terminate) and not self._closed and not self._connection.closed:
            self.cancel_pilots()
            self.wait_pilots()
        self._close()

    def _own(self) -> list[ComputePilot]:
        return [pilot for pilot in list(self._connection.mirror.pilots.values()) if pilot._record.manager == self.uid]
