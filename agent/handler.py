"""The base of the handlers, which own the processes and files of an execution and tell the core what they do."""

from abc import ABC, abstractmethod

from pilot.model.work import sandbox_path

from .context import AgentContext
from .core.events import Finished, MainProcessExited
from .core.execution import Execution, Result
from .processes import ProcessTree


class Handler(ABC):
    """It calls `finish` exactly once, when none of the execution's processes runs any more."""

    def __init__(self, context: AgentContext, execution: Execution) -> None:
        self.context, self.execution = context, execution
        self.tree: ProcessTree | None = None

    @property
    def sandbox_path(self) -> str:
        order = self.execution.order
        return sandbox_path(self.context.ticket.root, order.uid, order.order)

    @abstractmethod
    def start(self) -> None:
        """An OSError or ValueError from here fails the unit."""

    def terminate(self, grace: float) -> None:
        if self.tree is not None:
            self.context.processes.end(self.tree, grace)

    def checkpoint(self, signal: int) -> None:
        if self.tree is not None:
            self.context.processes.send(self.tree, signal, self.signals_group)

    @property
    def signals_group(self) -> bool:
        """Whether the checkpoint signal goes to the whole process group, and not only to the main process."""
        return False

    def on_main_exit(self) -> None:
        self.context.tell(MainProcessExited(self.execution))

    def finish(self, result: Result) -> None:
        self.context.tell(Finished(self.execution, result))
