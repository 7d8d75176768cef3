"""Carries out units' TRANSFER directives, and removes the sandboxes that have been emptied that way."""

import json
import logging
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from pilot.launchers import Launch
from pilot.launchers.file_systems import file_system_of
from pilot.model.errors import DatabaseError, PilotException, StagingError
from pilot.model.records import Pilot
from pilot.model.states import Action
from pilot.model.work import Settings, decode_work, file_name, settings_of
from pilot.service.rules.events import Transfer
from pilot.staging.local import Item, LocalStager, locate, unit_item
from pilot.staging.remote import LOCAL, copy_files
from pilot.store.address import Address
from pilot.store.session_store import SessionStore
from pilot.system.state_folder import open_private_log, private_folder

log = logging.getLogger(__name__)
_RECEIPTS = "delivered"


def carry_out(transfer: Transfer, store: SessionStore, address: Address, folder: Path) -> str | None:
    """Run a transfer to its end. Return the reason if it failed; this never raises."""
    try:
        staging = _UnitTransfer(transfer, _settings(transfer, store), store.uid, address, folder)
        if transfer.inbound:
            staging.stage_in()
        else:
            staging.stage_out()
    except Exception as error:
        if not isinstance(error, PilotException | OSError):
            log.exception("A transfer for %s failed", transfer.unit.uid)
        reason = f"{'input' if transfer.inbound else 'output'} staging failed: {error}"
        return reason.encode(errors="backslashreplace").decode()
    return None


def clear_delivered(launch: Launch) -> None:
    """Once a pilot with `cleanup` has ended, remove the sandboxes that its agents had to keep for transfers."""
    if launch.spec.cleanup:
        _clear(launch, [sandbox for sandbox, _ in _receipts(launch)])


class _UnitTransfer:
    def __init__(self, transfer: Transfer, settings: Settings, session: str, address: Address, folder: Path) -> None:
        self._transfer, self._settings = transfer, settings
        self._session, self._address, self._folder = session, address, folder
        self._root, self._own = transfer.pilot.root or "", self._launch(transfer.pilot)
        self._stager = LocalStager(file_name(transfer.unit.uid), transfer.unit.attempt, durable=not transfer.inbound)

    def stage_in(self) -> None:
        transfer, settings, side = self._transfer, self._settings, file_system_of(self._own)
        items = defaultdict(list)
        for directive in settings.input_staging:
            if directive.action is not Action.TRANSFER:
                continue
            target = locate(directive.target, settings.cwd or transfer.sandbox, self._root)
            if directive.unit is None:
                origin = side if directive.source.startswith("staging:") else LOCAL
                items[origin].append(Item(locate(directive.source, settings.folder, self._root), target))
                continue
            pilot, sandbox = transfer.sources[directive.unit]
            likely = LOCAL if os.path.isdir(sandbox) else side  # A cached parent may be from another Session.
            origin = likely if pilot is None else file_system_of(self._launch(pilot))
            items[origin].append(unit_item(directive.source, target, sandbox, self._root))
        for origin, group in items.items():
            copy_files(group, origin, side, self._stager)

    def stage_out(self) -> None:
        transfer, settings = self._transfer, self._settings
        receipt = [transfer.sandbox, transfer.unit.start_time]
        try:
            self._deliver()
        except StagingError:
            # A service that was killed after it had removed the sandbox may not have recorded the delivery.
            if receipt not in _receipts(self._own):
                raise
        if settings.cleanup or transfer.pilot.spec.cleanup:
            with open_private_log(private_folder(self._own.folder) / _RECEIPTS) as receipts:
                receipts.write(json.dumps(receipt).encode() + b"\n")
            if settings.cleanup or not transfer.pilot.live:
                _clear(self._own, [transfer.sandbox])

    def _deliver(self) -> None:
        settings, root, side = self._settings, self._root, file_system_of(self._own)
        items = defaultdict(list)
        moved: dict[str, str] = {}
        for directive in sorted(settings.output_staging, key=lambda each: each.action is Action.TRANSFER):
            target = locate(directive.target, settings.folder, root)
            item = unit_item(directive.source, target, self._transfer.sandbox, root, settings.cwd)
            if directive.action is Action.MOVE:  # The agent has moved the file already.
                moved[item.source] = item.destination
            elif directive.action is Action.TRANSFER:
                found = Item(moved[item.source], item.destination) if item.source in moved else item
                items[side if directive.target.startswith("staging:") else LOCAL].append(found)
        for destination, group in items.items():
            copy_files(group, side, destination, self._stager)

    def _launch(self, pilot: Pilot) -> Launch:
        return Launch(self._session, pilot.uid, pilot.spec, self._address, self._folder / "pilots" / pilot.uid)


def _settings(transfer: Transfer, store: SessionStore) -> Settings:
    """Read the unit's settings. An outage of the store is waited out, since it is no fault of the unit."""
    while True:
        try:
            return settings_of(decode_work(store.blobs.read(transfer.unit.work)).settings)
        except DatabaseError as error:
            if error.lasting:
                raise
            time.sleep(1)


def _receipts(launch: Launch) -> list[list[Any]]:
    try:
        lines = (launch.folder / _RECEIPTS).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    return [json.loads(line) for line in lines if line.endswith(b"]")]


def _clear(launch: Launch, sandboxes: list[str]) -> None:
    try:
        if sandboxes:
            file_system_of(launch).remove(sandboxes)
    except (PilotException, OSError) as error:
        log.warning("Sandboxes of %s are left: %s", launch.pilot, error)
