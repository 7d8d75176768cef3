"""Starts the launches and transfers that the journal has recorded, each on a thread of its own."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from pilot.model.history import steps
from pilot.model.records import Pilot
from pilot.model.states import FINAL
from pilot.service import installation
from pilot.service.rules.events import Event, Transfer, Transferred
from pilot.service.rules.pilot_load import PilotLoad
from pilot.service.rules.working_set import Step
from pilot.staging.traces import Watch
from pilot.store.address import Address
from pilot.store.session_store import SessionStore

from .launching import LauncherThread
from .transfers import carry_out

_CANCEL_TIMEOUT = 30.0


class Effects:
    def __init__(self, store: SessionStore, address: Address, folder: Path, emit: Callable[[Event], None]) -> None:
        """The threads call `emit` with what they find out."""
        self._store, self._address, self._folder, self._emit = store, address, folder, emit
        self._launchers: dict[str, LauncherThread] = {}  # by pilot
        self._abandoned: list[Pilot] = []

    def apply(self, step: Step | None, pilot_loads: Mapping[str, PilotLoad], abandoned: Mapping[str, Pilot]) -> None:
        """Act on a step that is in the journal, and see that each pilot whose job may exist has a launcher thread."""
        self._abandoned = list(abandoned.values())
        for pilot in step.entry.pilots if step is not None else ():
            if pilot.uid in self._launchers:
                self._launchers[pilot.uid].update(pilot)
                if pilot.state in FINAL and not pilot.abandoned:
                    del self._launchers[pilot.uid]
        if len(self._launchers) != len(pilot_loads) + len(abandoned):
            for uid in pilot_loads.keys() - self._launchers.keys():
                self._start_launcher(pilot_loads[uid].pilot, step, pilot_loads[uid].resource_worked)
            for uid in abandoned.keys() - self._launchers.keys():
                self._start_launcher(abandoned[uid], step)
        for transfer in step.transfers if step is not None else ():
            threading.Thread(target=self._transfer, args=(transfer,), daemon=True).start()

    def cancel_pilots(self) -> None:
        """Cancel every pilot's job without recording that, and wait a while for the launchers to confirm."""
        deadline = time.monotonic() + _CANCEL_TIMEOUT
        for thread in self._launchers.values():
            thread.cancel()
        for thread in self._launchers.values():
            thread.join(max(0.0, deadline - time.monotonic()))

    def _start_launcher(self, pilot: Pilot, step: Step | None, resource_worked: bool = False) -> None:
        installation.exit_if_changed()  # Neither the launcher nor the agent could be loaded from half of the files.
        _, _, first_entry = next(steps(pilot.history))
        thread = LauncherThread(pilot, self._address, self._store, self._folder, self._emit)
        thread.fresh, thread.resource_worked = step is not None and first_entry == step.entry.number, resource_worked
        thread.abandoned_jobs = partial(self._abandoned_jobs, pilot.spec.resource)
        self._launchers[pilot.uid] = thread
        thread.start()

    def _abandoned_jobs(self, resource: str) -> list[str]:
        return [pilot.job for pilot in self._abandoned if pilot.job and pilot.spec.resource == resource]

    def _transfer(self, transfer: Transfer) -> None:
        error = carry_out(transfer, self._store, self._address, self._folder, watch := Watch())
        self._emit(Transferred(transfer.unit.uid, transfer.unit.attempt, error, watch.release()))
