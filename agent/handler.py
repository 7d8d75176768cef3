"""The base of the handlers, which own the processes and files of an execution and tell the core what they do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from pilot.model.work import sandbox_path

from .capacity import is_shortage
from .context import AgentContext
from .core.events import Blocked, Finished, MainProcessExited
from .core.execution import Execution, Result
from .operations import Failure, Operation
from .processes import ProcessTree
from .sandbox import Sandbox

_FIRST_RETRY, _LONGEST_RETRY = 0.05, 1.0  # The pauses between tries of an operation that has met a shortage.


class Handler(ABC):
    """It calls `finish` exactly once, when none of the execution's processes runs any more."""

    sandbox: Sandbox | None = None
    in_use: str | None = None  # What the present operation waits for, unless that is the sandbox or one of its streams.
    spawning: ProcessTree | None = None  # The tree that the present operation starts.
    given_up = False
    may_overlap = False  # Its operations are long enough to be worth another thread, if the loop has many.
    has_operation = False  # This stays set while an operation waits to be tried again.
    _operation: Operation | None = None

    def __init__(self, context: AgentContext, execution: Execution) -> None:
        self.context, self.execution = context, execution
        self.tree: ProcessTree | None = None

    @property
    def sandbox_path(self) -> str:
        order = self.execution.order
        return sandbox_path(self.context.ticket.root, order.uid, order.order)

    @property
    def own_folder(self) -> str:
        """The folder that this try has to itself."""
        execution = self.execution
        return self.context.scratch.path(execution.order) if execution.settings.scratch else self.sandbox_path

    @abstractmethod
    def start(self) -> None:
        """An OSError or ValueError from here fails the unit."""

    def run_operation(
        self, work: Callable[[], object], then: Callable[[Failure], None], pause: float = _FIRST_RETRY
    ) -> None:
        """Run a step that may block, one at a time. It is repeated for as long as it meets a shortage."""
        self.has_operation = True
        if self.given_up:
            self._discard()
        else:
            self._operation = self.context.operations.submit(
                work, partial(self._on_operation_done, work, then, pause), self._on_stuck, self.may_overlap
            )

    def _on_operation_done(
        self, work: Callable[[], object], then: Callable[[Failure], None], pause: float, error: Failure
    ) -> None:
        context, self._operation = self.context, None
        if self.given_up:
            self._discard()
        elif is_shortage(error):
            context.on_shortage()
            context.reactor.later(pause, partial(self.run_operation, work, then, min(2 * pause, _LONGEST_RETRY)))
            context.tell(
                Blocked(self.execution, f"its node to have processes, descriptors and memory to spare ({error})")
            )
        else:
            self.has_operation = False
            if self.execution.blocked_by is not None:
                context.tell(Blocked(self.execution, None))
            then(error)

    def _on_stuck(self) -> None:
        if not self.given_up:
            path = self.in_use or (self.sandbox.in_use if self.sandbox is not None else self.sandbox_path)
            self.context.tell(Blocked(self.execution, f"{path} (a named pipe's other end, or a slow file system)"))

    def give_up(self) -> None:
        """Stop waiting for the present operation, and touch none of the unit's files again."""
        if self.has_operation and not self.given_up:
            self.given_up = True
            if self.sandbox is not None:
                self.sandbox.abandoned = True
            if self._operation is not None:
                self.context.operations.interrupt(self._operation)
            if self.spawning is not None:
                self.context.processes.abort_spawn(self.spawning)
            self.on_given_up()

    @abstractmethod
    def on_given_up(self) -> None:
        """Finish without the operation, as soon as no process runs."""

    def _discard(self) -> None:
        """Release what an operation that was given up has opened or started."""
        if self.spawning is not None and self.spawning.pid:
            self.discard_process(self.spawning)
        if self.sandbox is not None:
            self.sandbox.abandoned = True
            self.context.operations.submit(self.sandbox.close)

    def discard_process(self, tree: ProcessTree) -> None:
        tree.on_main_exit, tree.on_end = lambda: None, lambda tree: None
        self.context.processes.follow(tree)
        self.context.processes.end(tree, 0)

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
