"""Where a unit's files are, and the end of what it printed."""

import contextlib
import os
from collections.abc import Callable

from pilot.model.errors import PilotException
from pilot.model.records import Pilot, Unit, Value
from pilot.model.work import TAIL_BYTES, Work, sandbox_path, settings_of
from pilot.staging.remote import LOCAL, FileSystem


def sandbox(unit: Unit, pilot_named: Callable[[str], Pilot]) -> str | None:
    """The unit's folder on the host of its latest pilot, or None if it has had no pilot."""
    pilot = unit.pilot or (unit.attempts[-1].pilot if unit.attempts else None)
    root = pilot_named(pilot).root if pilot else None
    return unit.sandbox or (sandbox_path(root, unit.uid, unit.order) if root else None)


def working_directory(unit: Unit, work: Work, sandbox: str | None) -> str | None:
    """The unit's `cwd`, else the script's folder for a function that stages no files, else the sandbox."""
    settings, stages = settings_of(work.settings), unit.needs.stages_in or unit.needs.stages_out
    in_script_folder = work.function is not None and not (stages or settings.scratch) and os.path.isdir(settings.folder)
    return settings.cwd or (settings.folder if in_script_folder else sandbox)


def output_path(unit: Unit, work: Work, sandbox: str | None, stream: str) -> str | None:
    """The file, on the pilot's host, that holds all of "stdout" or "stderr"."""
    chosen = getattr(settings_of(work.settings), stream)
    folder = sandbox if chosen is None else working_directory(unit, work, sandbox)
    return folder and os.path.join(folder, chosen or stream.upper())


def tail(
    unit: Unit,
    stream: str,
    read: Callable[[Value], bytes],
    path_of: Callable[[str], str | None],
    host: Callable[[], FileSystem] = lambda: LOCAL,
) -> str:
    """The end of "stdout" or "stderr", marked if it is cut. Until the unit has an outcome, its file is read."""
    data, size = b"", 0
    if unit.outcome is not None:
        data, size = read(getattr(unit.outcome, stream)), getattr(unit.outcome, f"{stream}_size")
    elif unit.tries and (path := path_of(stream)) is not None:
        with contextlib.suppress(OSError, PilotException):  # The output is stored anyway when the unit ends.
            data, size = host().tail(path, TAIL_BYTES)
    return (cut_mark(size - len(data)) if size > len(data) else "") + data.decode(errors="replace")


def cut_mark(size: int) -> str:
    """The line that stands for this many bytes of output that cannot be shown."""
    return f"[... {size} earlier bytes cut ...]\n"
