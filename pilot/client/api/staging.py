"""Files that the client itself moves to or from a pilot's side."""

import os
from typing import TYPE_CHECKING, Any

from pilot.client.connection import waits
from pilot.client.describe.directives import UnitFile, parse_directives
from pilot.launchers.file_systems import file_system_of
from pilot.model.errors import BadParameter, DoesNotExist, IncorrectState, StagingError
from pilot.model.states import FINAL, Action
from pilot.staging.local import SHARED_AREA, STREAMS, Item, LocalStager, locate
from pilot.staging.remote import LOCAL, apply_on, copy_files

if TYPE_CHECKING:
    from .handles import ComputePilot, ComputeUnit


def stage_in(pilot: "ComputePilot", directives: Any) -> None:
    """Returns once the files are there. Relative targets lie in `staging:///`."""
    try:
        parsed = parse_directives(directives)
    except ValueError as error:
        raise BadParameter(f"stage_in: {error}. Nothing was staged.") from None
    if any(isinstance(each["source"], UnitFile) for each in parsed):
        raise BadParameter("unit.file() is a source for a unit's input_staging; stage_in takes paths.")
    pilot._connection.require_open()
    waits.wait_until(pilot._connection, lambda: pilot.sandbox is not None or pilot.state in FINAL, None)
    if (root := pilot.sandbox) is None or pilot.state in FINAL:
        raise IncorrectState(f"{pilot.uid} is {pilot.state} ({pilot.reason}), so nothing can be staged to it.")
    side, area = file_system_of(pilot._launch()), locate(SHARED_AREA, "", root)
    sent, on_side = [], []
    for each in parsed:
        item = Item(locate(each["source"], os.getcwd(), root), locate(each["target"], area, root))
        if each["action"] is Action.TRANSFER and not each["source"].startswith(SHARED_AREA):
            sent.append(item)
        else:
            on_side.append((each["action"], item))
    if missing := [item.source for item in sent if not os.path.exists(item.expanded().source)]:
        raise DoesNotExist(f"stage_in: {missing[0]!r} does not exist. Nothing was staged.")
    copy_files(sent, LOCAL, side, LocalStager())
    for action, item in on_side:
        apply_on(side, action, item)


def unit_file(unit: "ComputeUnit", name: str | os.PathLike[str]) -> UnitFile:
    """By its full path if the unit is known to work outside its sandbox."""
    if not isinstance(name, str | os.PathLike) or not (text := os.fsdecode(name)) or "\0" in text:
        raise BadParameter(f"unit.file() takes the path of one of the unit's files, not {name!r:.80}.")
    pilots = unit._connection.mirror.pilot_records()
    certain = unit._settings().cwd is not None or all(pilot.spec.local for pilot in pilots)
    sandbox, folder = unit.sandbox, unit.working_directory
    if certain and text not in STREAMS and folder is not None and folder not in (sandbox, unit.sandbox):
        text = os.path.join(folder, text)
    return UnitFile(unit.uid, text)


def read_output(unit: "ComputeUnit", stream: str = "stdout") -> bytes:
    """All of a unit's stdout or stderr."""
    pilot = unit._connection.mirror.pilots.get(unit.pilot_id or "")
    try:
        return (LOCAL if pilot is None else file_system_of(pilot._launch())).read(unit.output_path(stream) or "")
    except (OSError, StagingError) as error:
        raise DoesNotExist(
            f"The whole output of {unit.uid} cannot be read ({error}). `{stream}` has its end."
        ) from None
