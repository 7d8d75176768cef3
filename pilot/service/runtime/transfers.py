"""Carries out units' TRANSFER directives, and removes the sandboxes that have been emptied that way."""

import contextlib
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from pilot.launchers import Launch
from pilot.launchers.file_systems import file_system_of
from pilot.model.errors import DatabaseError, PilotException, StagingError
from pilot.model.features import Feature
from pilot.model.records import Pilot
from pilot.model.states import Action
from pilot.model.work import Directive, Settings, decode_work, file_name, settings_of
from pilot.service.rules.events import Transfer
from pilot.staging.collisions import Copy, refuse_collisions
from pilot.staging.local import Item, LocalStager, appears, locate, output_item, unit_item, unshared_sandbox
from pilot.staging.remote import LOCAL, FileSystem, copy_files
from pilot.staging.traces import Watch
from pilot.staging.wildcards import matched_items, matches, target_folder
from pilot.store.address import Address
from pilot.store.session_store import SessionStore
from pilot.system.state_folder import open_private_log, private_folder

log = logging.getLogger(__name__)
_RECEIPTS = "delivered"


def carry_out(
    transfer: Transfer, store: SessionStore, address: Address, folder: Path, watch: Watch | None = None
) -> str | None:
    """Run a transfer to its end. Return the reason if it failed; this never raises.

    `watch` is given the inputs that are part of the unit's cache key.
    """
    try:
        staging = _UnitTransfer(transfer, _settings(transfer, store), store.uid, address, folder)
        if transfer.inbound:
            staging.stage_in(watch or Watch())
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

    def stage_in(self, watch: Watch) -> None:
        directives, files = self._settings.input_staging, self._transfer.unit.files
        copies = [self._input(directive) for directive in directives]
        refuse_collisions(copies)
        transfers = {
            position: copy for position, copy in enumerate(copies) if directives[position].action is Action.TRANSFER
        }
        for position, expected in files.sources.items() if files is not None else ():
            if position in transfers and transfers[position].origin == LOCAL:
                watch.add(transfers[position].item.expanded().source, expected)
            elif position in transfers:
                watch.spoil()  # The key was made from a file on this host.
        self._copy(transfers.values())

    def _input(self, directive: Directive) -> Copy:
        transfer, settings, side = self._transfer, self._settings, file_system_of(self._own)
        target = locate(directive.target, settings.cwd or transfer.sandbox, self._root)
        sent = directive.action is Action.TRANSFER
        if directive.unit is None:
            origin = LOCAL if sent and not directive.source.startswith("staging:") else side
            return Copy(Item(locate(directive.source, settings.folder, self._root), target), origin, side)
        pilot, sandbox = transfer.sources[directive.unit]
        likely = LOCAL if os.path.isdir(sandbox) else side  # A cached parent may be from another Session.
        origin = likely if pilot is None else file_system_of(self._launch(pilot))
        return Copy(unit_item(directive.source, target, sandbox, self._root), origin if sent else side, side)

    def _copy(self, copies: Iterable[Copy]) -> None:
        groups = defaultdict(list)
        for item, origin, destination in copies:
            groups[origin, destination].append(item)
        for (origin, destination), items in groups.items():
            copy_files(items, origin, destination, self._stager)

    def stage_out(self) -> None:
        transfer, settings = self._transfer, self._settings
        receipt = [transfer.sandbox, transfer.unit.start_time]
        try:
            self._deliver()
        except StagingError as error:
            # A service that was killed after it had removed the sandbox may not have recorded the delivery.
            if receipt not in _receipts(self._own):
                if "does not exist" in str(error) and self._is_unshared():
                    raise StagingError(f"{error}: {unshared_sandbox(self._root)}") from None
                raise
        if settings.cleanup or transfer.pilot.spec.cleanup:
            with open_private_log(private_folder(self._own.folder) / _RECEIPTS) as receipts:
                # A full disk may have cut the last line short, so this one starts a line of its own.
                receipts.write(f"\n{json.dumps(receipt)}\n".encode())
            if settings.cleanup or not transfer.pilot.live:
                _clear(self._own, [transfer.sandbox])

    def _is_unshared(self) -> bool:
        """Whether an output that is missing here must be on the node's own disk, as its agent has just found it."""
        transfer = self._transfer
        if transfer.pilot.spec.local or self._settings.cwd is not None:
            return False
        inside = [each for each in self._settings.output_staging if not each.source.startswith(("/", "~/"))]
        return bool(inside) and all(Feature.FILES in node.features for node in transfer.pilot.nodes)

    def _deliver(self) -> None:
        settings, side = self._settings, file_system_of(self._own)
        copies, staged = [], []
        moved: dict[str, str] = {}
        for directive in sorted(settings.output_staging, key=lambda each: each.action is Action.TRANSFER):
            item = output_item(directive, settings.folder, self._transfer.sandbox, self._root, settings.cwd)
            if directive.action is Action.TRANSFER:
                found = Item(moved[item.source], item.destination) if item.source in moved else item
                destination = LOCAL if directive.leaves_pilot else side
                items = [found] if found is not item else self._matches(directive, item, side, destination)
                copies += [Copy(each, side, destination) for each in items]
            elif directive.action is Action.MOVE:  # The agent has moved the file already.
                moved[item.source] = item.destination
                arrived = item.destination
                if side == LOCAL and os.path.isfile(inside := os.path.join(arrived, item.name)):
                    arrived = inside
                if side != LOCAL or os.path.isfile(arrived):
                    staged.append(Copy(Item(arrived, arrived), side, side))
            else:
                found_there = matches(directive.source, item.source, side)
                folder = item.target if found_there == [item.source] else target_folder(item)
                staged += [Copy(Item(each, folder, item.optional), side, side) for each in found_there]
        # The agent has seen each source, but a network file system may be late to show it on this host.
        for item in [copy.item.expanded() for copy in copies if side == LOCAL and not copy.item.optional]:
            if not self._transfer.pilot.spec.local and not appears(partial(os.path.exists, item.source), item.source):
                break
        if copies:
            refuse_collisions([*staged, *copies])
            self._copy(copies)

    def _matches(self, directive: Directive, item: Item, side: FileSystem, destination: FileSystem) -> list[Item]:
        if side == LOCAL and not self._transfer.pilot.spec.local:
            appears(lambda: bool(matches(directive.source, item.source)), item.source)
        return matched_items(directive.source, item, side, destination)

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
    receipts = []
    for line in lines:
        with contextlib.suppress(ValueError):
            receipts.append(json.loads(line))
    return receipts


def _clear(launch: Launch, sandboxes: list[str]) -> None:
    try:
        if sandboxes:
            file_system_of(launch).remove(sandboxes)
    except (PilotException, OSError) as error:
        log.warning("Sandboxes of %s are left: %s", launch.pilot, error)
