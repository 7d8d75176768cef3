"""Decides which sandboxes and folders the agent removes, and when."""

from pilot.model.records import PilotSpec
from pilot.model.work import TAIL_BYTES, sandbox_path

from . import actions as a
from .execution import Execution, Result


class Cleanup:
    def __init__(self, spec: PilotSpec, root: str) -> None:
        """`root` is the folder of the sandboxes."""
        self._spec, self._root = spec, root
        self._used_folders: set[int] = set()
        self._at_end: list[a.Action] = []

    def after_try(self, execution: Execution, result: Result, succeeded: bool) -> a.RemoveSandbox | None:
        """The removal that is due at once, if any."""
        order = execution.order
        self._used_folders.add(order.order // 1000)
        if result.has_sandbox and succeeded and not execution.profile.stages_out:
            keep_stdout = execution.is_command and result.outcome.stdout_size > TAIL_BYTES
            removal = a.RemoveSandbox(sandbox_path(self._root, order.uid, order.order), keep_stdout)
            if execution.settings.cleanup:
                return removal
            if self._spec.cleanup:
                self._at_end.append(removal)
        return None

    def when_idle(self) -> a.RemoveEmptyFolders:
        folders, self._used_folders = sorted(self._used_folders), set()
        return a.RemoveEmptyFolders([f"{self._root}/{folder:04d}" for folder in folders])

    def at_end(self) -> list[a.Action]:
        return [self.when_idle(), *self._at_end]
