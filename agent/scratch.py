"""The folders on a node's own disk in which units with `scratch` run. Their sandboxes stay the way in and out."""

import os
import tempfile
import threading

from pilot.model.errors import StagingError
from pilot.model.messages import Run
from pilot.model.states import Action
from pilot.model.work import Settings, file_name
from pilot.staging.local import SHARED_AREA, STREAMS, Item, LocalStager, remove
from pilot.staging.wildcards import matches
from pilot.system.paths import expand_variables

from . import temporary


class ScratchDisk:
    def __init__(self, chosen: str | None) -> None:
        """`chosen` is the pilot's `scratch` field."""
        self._chosen, self._lock = chosen, threading.Lock()
        self._folder: str | None = None

    def folder(self) -> str:
        """This agent's folder on the disk. The first call makes it, and so may block or raise StagingError."""
        with self._lock:
            if self._folder is None:
                disk = self._chosen
                try:
                    disk = tempfile.gettempdir() if disk is None else expand_variables(disk, os.environ)
                    if not os.path.isabs(disk):
                        raise ValueError("it is not an absolute path")
                    self._folder = temporary.make_folder(disk)
                except (OSError, ValueError) as error:
                    raise StagingError(
                        f"the scratch folder {disk} cannot be used on {os.uname().nodename}: "
                        f"{getattr(error, 'strerror', None) or error}. Set the pilot's `scratch` to another."
                    ) from None
            return self._folder

    def path(self, order: Run) -> str:
        """The folder of one try. It is valid once `folder` has succeeded."""
        return f"{self._folder}/{file_name(order.uid)}.{order.attempt}"

    def make(self, order: Run) -> str:
        if len(order.places) > 1:
            raise StagingError(f"its ranks are on {len(order.places)} nodes, and a scratch folder is on one")
        self.folder()
        try:
            os.makedirs(path := self.path(order))
        except OSError as error:
            raise StagingError(f"its scratch folder cannot be made on {os.uname().nodename}: {error}") from None
        return path

    def remove(self, order: Run) -> None:
        if self._folder is not None:
            temporary.remove_tree(self.path(order))


def bring_inputs(settings: Settings, sandbox: str, scratch: str) -> None:
    """Move what the service has transferred. Named output files stay in the sandbox, where they outlast a failure."""
    if any(each.action is Action.TRANSFER for each in settings.input_staging):
        for name in _without_streams(sandbox):
            LocalStager().apply(Action.MOVE, Item(f"{sandbox}/{name}", f"{scratch}/{name}"))
    for name in _named_streams(settings):
        os.makedirs(os.path.dirname(f"{sandbox}/{name}"), exist_ok=True)
        os.makedirs(os.path.dirname(link := f"{scratch}/{name}"), exist_ok=True)
        remove(link)
        os.symlink(f"{sandbox}/{name}", link)


def keep_outputs(settings: Settings, sandbox: str, scratch: str) -> None:
    """Copy the sources of `output_staging` to the sandbox, where no file of an earlier try may pass for one."""
    kept = {name.partition("/")[0] for name in _named_streams(settings)}
    for name in set(_without_streams(sandbox)) - kept:
        remove(f"{sandbox}/{name}")
    sources = [each.source for each in settings.output_staging if _is_inside(each.source)]
    found = [path for source in sources if source not in STREAMS for path in matches(source, f"{scratch}/{source}")]
    for path in filter(os.path.exists, dict.fromkeys(found)):
        LocalStager().apply(Action.COPY, Item(path, f"{sandbox}/{os.path.relpath(path, scratch)}"))


def _without_streams(sandbox: str) -> list[str]:
    names = os.listdir(sandbox) if os.path.isdir(sandbox) else []
    return [name for name in names if name.partition(".")[0] not in STREAMS]


def _named_streams(settings: Settings) -> set[str]:
    return {os.path.normpath(name) for name in (settings.stdout, settings.stderr) if name and _is_inside(name)}


def _is_inside(path: str) -> bool:
    return not (path.startswith(("/", "~/", SHARED_AREA)) or os.path.normpath(path).partition("/")[0] == "..")
