"""What the core knows about the work that holds slots on this node."""

from collections import deque
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from pilot.model.messages import Cause, Order, Run
from pilot.model.records import Blob, Outcome, profile_of
from pilot.model.work import Settings, Work, settings_of

from .slots import Booking

STOP_GRACE = 3.0  # The seconds from SIGTERM to SIGKILL, unless a unit sets its own.
_NO_SETTINGS = Settings()

Key = tuple[str, int]  # An order's uid and attempt.


class Payload(Struct, frozen=True, gc=False):
    """The work, function and inputs that a Run order names, fetched from the store."""

    work: Work
    function: bytes | None = None
    inputs: tuple[bytes | None, ...] = ()
    snapshot: bytes | None = None  # The source of the user's modules, which the function names.
    initializer: bytes | None = None


Fetched = Payload | str | None  # Text says why the fetch failed. None is for an order that has no work.
Delivery = tuple[Order, Fetched]


class Result(Struct, frozen=True, gc=False):
    """What a command or a call has left."""

    outcome: Outcome
    failure: str | None = None
    has_sandbox: bool = False  # Whether its sandbox still exists.
    blobs: dict[Blob, bytes] | None = None  # The contents of the blobs that `outcome` names.
    reused: str | None = None  # If the outcome is an earlier unit's, this is that unit's sandbox.
    crashed: bool = False  # An actor's process has died without a reply.

    @property
    def value(self) -> bytes | None:
        """The pickle of what a call has returned."""
        stored = self.outcome.result
        return (self.blobs or {}).get(stored) if isinstance(stored, Blob) else stored


NO_RESULT = Result(Outcome())


class Phase(Enum):
    HOLDING = auto()  # It only holds slots: it is a reservation, or part of a unit that another node starts.
    STAGING_IN = auto()
    STARTING = auto()  # Its files are being opened, and its process is being started.
    RUNNING = auto()
    EXITED = auto()  # Its main process has exited, but the ending is not reported yet.
    STAGING_OUT = auto()
    ENDED = auto()


class Execution:
    """One try of a unit, from its booking to its report. In a batch, it passes from each call to the next.

    Only the core changes it. The code that performs actions may read it.
    """

    def __init__(self, order: Run, booking: Booking, payload: Payload | None, now: float) -> None:
        self.order, self.booking, self.payload = order, booking, payload
        self.key: Key = order.uid, order.attempt
        self.profile = profile_of(order.profile)
        self.settings = settings_of(payload.work.settings) if payload is not None else _NO_SETTINGS
        if self.profile.memory_limit is not None:  # It may have grown.
            self.settings = replace(self.settings, memory_limit=self.profile.memory_limit)
        self.phase = Phase.HOLDING
        self.booked = self.started = now  # In a batch, `started` is the start of the present call.
        # Once the agent has stopped it, this is the reported cause and reason, however its processes end.
        self.stopped_for: tuple[Cause, str] | None = None
        self.grace = STOP_GRACE if self.profile.grace is None else self.profile.grace
        self.blocked_by: str | None = None
        self.peak_memory = 0  # The most that any sample has shown.
        self.result = NO_RESULT  # The result waits here while the output is staged.
        self.batch: deque[Run] | tuple[()] = ()  # The queued orders that its worker may start next.
        self.calls_done = 0  # How many calls of its batch have been reported.
        self.replica: Execution | None = None  # For an actor's call: the replica whose slots and worker it uses.

    @property
    def is_command(self) -> bool:
        return self.payload is not None and self.payload.function is None

    def __repr__(self) -> str:
        return f"<Execution {self.key} {self.phase.name}>"
