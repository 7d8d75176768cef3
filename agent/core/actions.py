"""What the core asks for. Actions are performed in order. One for an execution that has since finished is dropped."""

from msgspec import Struct

from pilot.model.messages import Report
from pilot.model.records import Blob

from .events import Event
from .execution import Execution


class Action(Struct, frozen=True, gc=False):
    pass


class SendReport(Action, frozen=True):
    report: Report
    urgent: bool = True  # Whether the service may be waiting for it to place more work.
    blobs: dict[Blob, bytes] | None = None  # These must be stored before the report.


class SetTimer(Action, frozen=True):
    """Give the core `event` after `seconds`."""

    seconds: float
    event: Event


class SetHosts(Action, frozen=True):
    """Remember the host names of all the pilot's nodes, for MPI units."""

    hosts: tuple[str, ...]


class StageIn(Action, frozen=True):
    execution: Execution


class StageOut(Action, frozen=True):
    execution: Execution


class StartCommand(Action, frozen=True):
    execution: Execution


class StartCall(Action, frozen=True):
    """Find or start a worker for the call. An actor's call gets the worker of its replica."""

    execution: Execution


class SendCall(Action, frozen=True):
    """Send the call to its worker, together with further calls that may start until `start_by`."""

    execution: Execution
    batch: list[tuple[str, bytes]] = []  # Their uids and arguments.
    start_by: float = 0.0


class EndBatch(Action, frozen=True):
    """Wait until the batch's `start_by`, and then tell the core how far the worker got."""

    execution: Execution


class ResumeCall(Action, frozen=True):
    """Tell a call that it has cores again."""

    execution: Execution


class Retire(Action, frozen=True):
    """Have an idle replica's process exit in good order."""

    execution: Execution


class Terminate(Action, frozen=True):
    """Send SIGTERM to all its processes, and SIGKILL after `grace`."""

    execution: Execution
    grace: float


class GiveUp(Action, frozen=True):
    """Stop waiting for what has blocked it. Finished follows once none of its processes runs."""

    execution: Execution


class Checkpoint(Action, frozen=True):
    execution: Execution
    signal: int


class SampleMemory(Action, frozen=True):
    executions: list[Execution]


class FreeGpus(Action, frozen=True):
    """End the idle workers that may hold memory on these devices."""

    devices: tuple[int, ...]


class RemoveSandbox(Action, frozen=True):
    """The next action is the unit's last report, which waits for the removal unless that takes long."""

    path: str
    keep_stdout: bool


class RemoveScratch(Action, frozen=True):
    """Remove a try's scratch folder. A report that is the next action waits as it does for RemoveSandbox."""

    execution: Execution


class RemoveEmptyFolders(Action, frozen=True):
    """Remove the spare sandboxes, and those of these folders that hold no sandbox."""

    paths: list[str]


class ShutDown(Action, frozen=True):
    """The agent is leaving: end the idle workers now, and the others as they become idle."""

    reason: str
    grace: float = 0.0  # The longest that any of its units has been given.
