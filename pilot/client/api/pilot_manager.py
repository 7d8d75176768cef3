"""Starts and stops pilots."""

# A uid is a `str`, and so an `Iterable[str]` too. The first overload that matches is the right one.
# mypy: disable-error-code="overload-overlap"

import time
from collections.abc import Iterable
from typing import Any, TypeAlias, Union, overload

from pilot.client.connection import stalls, waits
from pilot.client.connection.callbacks import NO_DATA, Callback
from pilot.client.connection.mirror import record_of
from pilot.client.describe import lazy
from pilot.client.describe.arguments import as_list, like
from pilot.client.describe.hints import Duration, PilotFields, Uid, Uids, UntypedFields
from pilot.client.describe.quantities import timeout_seconds
from pilot.client.views.notebook import pilot_manager_html
from pilot.launchers import launcher_class
from pilot.model import messages
from pilot.model.errors import BadParameter
from pilot.model.records import Pilot
from pilot.model.states import FINAL, State
from pilot.system.uids import new_uid

from .base_handle import CallbackFunction, States
from .base_manager import BaseManager
from .handles import ComputePilot

PilotDescription: TypeAlias = Union["lazy.ComputePilotDescription", PilotFields, UntypedFields]


class BasePilotManager(BaseManager):
    """The methods of `PilotManager`, which session.py defines beside the Session that it names."""

    def __repr__(self) -> str:
        count = len(self._own())
        return f"<PilotManager {self.uid}: {count} pilot{'s' * (count != 1)}>"

    def _repr_html_(self) -> str:
        return pilot_manager_html(self.uid, [record_of(pilot) for pilot in self._own()])

    @overload
    def submit_pilots(self, pilot_descriptions: PilotDescription) -> ComputePilot: ...
    @overload
    def submit_pilots(self, pilot_descriptions: Iterable[PilotDescription]) -> list[ComputePilot]: ...
    def submit_pilots(self, pilot_descriptions: object) -> object:
        """Start pilots from descriptions or dicts. Returns one handle, or a list for a list.

        This waits until a batch system has accepted the jobs, but not until the pilots are Active. A bad description
        raises BadParameter. So does a batch system's refusal, which also withdraws the other pilots of this call.
        """
        connection, state = self._open(), self._state
        specs = state.pilot_specs(as_list(pilot_descriptions))
        uids = [state.earlier.pilot(self.uid, spec) or f"pilot.{new_uid()}" for spec in specs]
        new = [
            Pilot(uid, self.uid, spec)
            for uid, spec in zip(uids, specs, strict=True)
            if uid not in connection.mirror.pilots
        ]
        if new:
            connection.request(messages.SubmitPilots(new))
        queued = [connection.mirror.pilots[each.uid] for each in new if launcher_class(each.spec.resource).batch]
        waits.wait_until(connection, lambda: all(pilot.state is not State.LAUNCHING for pilot in queued), None)
        if refused := [pilot for pilot in queued if record_of(pilot).refused]:
            connection.request(
                messages.CancelPilots([each.uid for each in new], "a pilot submitted with it was refused")
            )
            raise BadParameter(f"The pilot on {refused[0].resource!r} was refused: {refused[0].reason}")
        return like(pilot_descriptions, [connection.mirror.pilots[uid] for uid in uids])

    @overload
    def wait_pilots(self, pilot_ids: Uid, state: States | None = FINAL, timeout: Duration | None = None) -> State: ...
    @overload
    def wait_pilots(
        self, pilot_ids: Iterable[Uid] | None = None, state: States | None = FINAL, timeout: Duration | None = None
    ) -> list[State]: ...
    def wait_pilots(
        self, pilot_ids: Uids | None = None, state: States | None = FINAL, timeout: Duration | None = None
    ) -> object:
        """Wait until the pilots (by default all) are in or past `state`, or are final.

        Returns one state or a list, also when `timeout` (seconds, or text such as "5m") has passed.
        Without a timeout, raises Stalled if the wait can never end.
        """
        test, seconds = waits.reached(state, of_units=False), timeout_seconds(timeout)
        pilots = as_list(self.get_pilots(pilot_ids))
        if pilots:
            connection, since = self._connection, time.monotonic()
            waits.wait_for_each(
                connection, pilots, test, seconds, lambda left: stalls.stalled_pilots(connection, left, since)
            )
        return like(pilot_ids, [pilot.state for pilot in pilots])

    def cancel_pilots(self, pilot_ids: Uids | None = None) -> None:
        """Ask pilots (by default all) to stop, and do not wait. Their units go back to their managers."""
        self._open().request(messages.CancelPilots([pilot.uid for pilot in as_list(self.get_pilots(pilot_ids))]))

    def register_callback(
        self, callback_function: CallbackFunction[ComputePilot, State], callback_data: Any = NO_DATA
    ) -> None:
        """Have `callback_function(pilot, state)` called whenever one of its pilots changes state.

        Callbacks run in order on one background thread. `callback_data`, if given, is passed as a third argument.
        """
        callback, mirror = Callback(callback_function, callback_data), self._open().mirror
        with mirror.changed:
            mirror.state_callbacks.setdefault(self.uid, []).append(callback)

    def as_dict(self) -> dict[str, Any]:
        """Return its `uid`, and the uids of its `session` and `pilots`, as a dict."""
        return {"uid": self.uid, "session": self._connection.store.uid, "pilots": [pilot.uid for pilot in self._own()]}

    def close(self, terminate: bool = True) -> None:
        """Close this handle. With `terminate`, first cancel its pilots and wait until they have ended."""
        if (terminate is None or terminate) and not self._closed and not self._connection.closed:
            self.cancel_pilots()
            self.wait_pilots()
        self._close()

    def _own(self) -> list[ComputePilot]:
        return [
            pilot for pilot in list(self._connection.mirror.pilots.values()) if record_of(pilot).manager == self.uid
        ]
