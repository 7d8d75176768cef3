"""What the core is told."""

from msgspec import Struct

from pilot.model.messages import Run
from pilot.model.records import Candidate, Trace

from .execution import Delivery, Execution, Fetched, Key, Result


class Event(Struct, frozen=True, gc=False):
    pass


class OrdersArrived(Event, frozen=True):
    deliveries: list[Delivery]


class FetchBegan(Event, frozen=True):
    """What an order names is large, and is being fetched while later orders go ahead."""

    order: Run


class FetchEnded(Event, frozen=True):
    order: Run
    payload: Fetched


class Tick(Event, frozen=True):
    """Sent every `TICK_INTERVAL` while the core is busy, for limits and for orders that have waited too long."""

    store_reachable: bool = True


class NeighboursDue(Event, frozen=True):
    """Sent every `NEIGHBOURS_INTERVAL` on a node with GPUs, which other pilots may book and free."""


class SessionChecked(Event, frozen=True):
    """Sent every few seconds, so that an agent whose Session is gone does not stay for ever."""

    folder_removed: bool
    service_silent_for: float


class LeaveRequested(Event, frozen=True):
    reason: str
    failed: bool = False


class Staged(Event, frozen=True):
    """Answers StageIn and StageOut."""

    execution: Execution
    error: str | None = None
    found: Candidate | Trace | None = None  # StageIn may find an outcome to reuse, and StageOut gives the trace.


class Spawned(Event, frozen=True):
    """Answers StartCommand. If the command cannot be started, Finished comes instead."""

    execution: Execution


class WorkerReady(Event, frozen=True):
    """Answers StartCall, and is sent again if the chosen worker turns out to be dead."""

    execution: Execution
    batch_limit: int = 0  # How many further calls the worker may be given.


class Blocked(Event, frozen=True):
    """A step has been waiting for a file or for room on the node. `by` says for what, and is None once it goes on."""

    execution: Execution
    by: str | None


class MainProcessExited(Event, frozen=True):
    """Other processes of the execution may remain. If none does, Finished may come without this event."""

    execution: Execution


class Finished(Event, frozen=True):
    """The call has returned, or the last process is gone. This comes once after each action that starts a handler."""

    execution: Execution
    result: Result


class StagingOverdue(Event, frozen=True):
    """The execution was stopped a while ago, during its staging."""

    execution: Execution


class SigtermWaitOver(Event, frozen=True):
    """The wait is over for a SIGTERM to the agent that would explain why the unit got one."""

    execution: Execution
    result: Result


class OutputFailed(Event, frozen=True):
    """What a call printed cannot be written to its file."""

    execution: Execution
    error: str


class MemorySampled(Event, frozen=True):
    execution: Execution
    used: int


class CoresLent(Event, frozen=True):
    """The call waits for other units, and needs no cores meanwhile."""

    execution: Execution


class CoresReclaimed(Event, frozen=True):
    """The call has stopped waiting, and goes on after ResumeCall."""

    execution: Execution


class Constructed(Event, frozen=True):
    """The constructor of an actor's replica has returned, and its worker waits for calls."""

    execution: Execution


class CancelWaitOver(Event, frozen=True):
    """An actor's call was cancelled a moment ago, and is stopped now unless it has returned."""

    key: Key


class BatchAdvanced(Event, frozen=True):
    """The present call and those after it have returned, and the worker has gone on to the next of the batch."""

    execution: Execution
    returned: list[tuple[Result, float]]  # Each call's result, and the time at which it returned.


class BatchWindowOver(Event, frozen=True):
    execution: Execution


class BatchEnded(Event, frozen=True):
    """The worker will start no further call of the batch. This answers EndBatch, but may also come unasked."""

    execution: Execution
