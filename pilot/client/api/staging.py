"""Files that the client itself moves to or from a pilot's host."""

import os

from pilot.client.connection import waits
from pilot.client.connection.connection import Connected, Connection, connection_of
from pilot.client.connection.mirror import record_of
from pilot.client.describe.directives import UnitFile, parse_directives
from pilot.launchers import Launch
from pilot.launchers.file_systems import file_system_of
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState, StagingError
from pilot.model.records import Pilot, Unit
from pilot.model.states import FINAL, Action
from pilot.staging.local import SHARED_AREA, Item, LocalStager, locate
from pilot.staging.remote import LOCAL, apply_on, copy_files


def launch_of(connection: Connection, pilot: Pilot) -> Launch:
    """Describe a pilot to its launcher, which can reach its host and its log."""
    folder = connection.folder / "pilots" / pilot.uid
    return Launch(connection.store.uid, pilot.uid, pilot.spec, connection.address, folder)


def stage_in(tracked: Connected[Pilot], directives: object) -> None:
    """Carry out `ComputePilot.stage_in`. Every source on this host is checked before anything is copied."""
    try:
        parsed = parse_directives(directives)
    except ValueError as error:
        raise BadParameter(f"stage_in: {error}. Nothing was staged.") from None
    if any(isinstance(each["source"], UnitFile) for each in parsed):
        raise BadParameter("unit.file() is a source for a unit's input_staging; stage_in takes paths.")
    connection = connection_of(tracked)
    connection.require_open()
    waits.wait_until(connection, lambda: record_of(tracked).root is not None or record_of(tracked).state in FINAL, None)
    pilot = record_of(tracked)
    if (root := pilot.root) is None or pilot.state in FINAL:
        raise IncorrectState(f"{pilot.uid} is {pilot.state} ({pilot.reason}), so nothing can be staged to it.")
    host, area = file_system_of(launch_of(connection, pilot)), locate(SHARED_AREA, "", root)
    sent, on_host = [], []
    for each in parsed:
        item = Item(locate(each["source"], os.getcwd(), root), locate(each["target"], area, root))
        if each["action"] is Action.TRANSFER and not each["source"].startswith(SHARED_AREA):
            sent.append(item)
        else:
            on_host.append((each["action"], item))
    if missing := [item.source for item in sent if not os.path.exists(item.expanded().source)]:
        raise DoesNotExist(f"stage_in: {missing[0]!r} does not exist. Nothing was staged.")
    copy_files(sent, LOCAL, host, LocalStager())
    for action, item in on_host:
        apply_on(host, action, item)


def read_output(connection: Connection, unit: Unit, stream: str, path: str | None) -> bytes:
    """Read all of a unit's stdout or stderr from `path` on its pilot's host."""
    pilot = connection.mirror.pilots.get(unit.pilot or "")
    try:
        host = LOCAL if pilot is None else file_system_of(launch_of(connection, record_of(pilot)))
        return host.read(path or "")
    except (OSError, StagingError) as error:
        raise DoesNotExist(
            f"The whole output of {unit.uid} cannot be read ({error}). `{stream}` has its end."
        ) from None
