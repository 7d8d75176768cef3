"""What passes through the inbox and the journal. Part of the stored format, like the records."""

from enum import IntEnum
from typing import TypeAlias

from msgspec import Struct, field

from .records import Blob, Files, Manager, Node, Outcome, Pilot, Place, ScalingRule, Session, Unit, Value, Writer


class Message(Struct, tag=True, array_like=True, gc=False):
    """The base of requests, reports and orders. A message's class name is stored as its tag."""


# Requests, from clients.


class PutManager(Message):
    """Create a manager, or give an existing one new settings."""

    manager: Manager


class SubmitPilots(Message):
    """Launch these pilots."""

    pilots: list[Pilot]


class CancelPilots(Message):
    """Stop these pilots."""

    pilots: list[str]
    reason: str = "was cancelled"


class AddPilots(Message):
    """Let a UnitManager use these pilots."""

    manager: str
    pilots: list[str]


class RemovePilots(Message):
    """Take pilots from a UnitManager. Its units that run there finish with `drain`, and are cancelled without."""

    manager: str
    pilots: list[str]
    drain: bool = True


class Autoscale(Message):
    """Set a manager's scaling rule for one kind of pilot. None drops all its rules."""

    manager: str
    rule: ScalingRule | None


class RunningTry(Struct, frozen=True, array_like=True, gc=False):
    """One try of a unit, as the variables of its processes name it."""

    uid: str
    number: int
    pilot: str


class SubmitUnits(Message):
    """Accept these units, all or none unless `background` is set."""

    units: list[Unit]
    # In the background nobody waits for the answer. A parent may be submitted later, and a unit that would be
    # refused fails instead.
    background: bool = False
    spawner: str | None = None  # the running unit that submits these
    derived: list[str] = field(default_factory=list)  # uids that are not random, and so may exist already
    refresh: list[str] = field(default_factory=list)  # cached units whose staged outputs are missing
    singletons: list[str] = field(default_factory=list)  # units that wait for earlier ones of their name
    spawner_try: RunningTry | None = None  # A released client names only the `spawner`.


class CancelUnits(Message):
    """Cancel units of a manager."""

    manager: str
    units: list[str] | None  # None for all


class RetryUnits(Message):
    """Reopen units that have ended."""

    units: list[Unit]  # with all the fields that the client writes, changed or not


class UpdateUnits(Message):
    """Change those of these units that have not started."""

    units: list[Unit]  # drafts, of which only `fields` count
    fields: tuple[str, ...]  # names of fields of Change and of Profile


class PauseUnits(Message):
    """Have a manager start no more units, or go on."""

    manager: str
    paused: bool


class Close(Message):
    """Cancel every unit and pilot and close the Session. With `erase`, delete it afterwards."""

    erase: bool = False
    seen_reopening: int | None = None  # If `Session.reopened` is no longer this, the request does nothing.


class Reopen(Message):
    """Let a closed Session take work again."""


class StopLocalPilots(Message):
    """Cancel the pilots on the Session's home host, because its script was interrupted."""


class StopActor(Message):
    """End an actor's replicas once its calls have ended. With `cancel`, cancel those calls."""

    actor: str
    cancel: bool = False


class WithdrawKey(Message):
    """Keep a running unit's outcome out of the cache, since it has read a unit that its key does not cover."""

    unit: str


# Reports, from agents. Their times are on the agent's steady clock.


class Hello(Message):
    """An agent's first report, which describes its node and asks for a Grant.

    It is sent again when `node.taken` changes, since a released service ignores that but cannot read a new report.
    """

    pilot: str
    node: Node  # its `epoch` is by the agent's own wall clock
    nodes: int  # how many the pilot has
    time: float
    ends: float | None  # when it will stop running units


class Started(Message):
    """A unit's slots are booked and, if its order had work, it is running."""

    uid: str
    attempt: int
    time: float
    place: Place
    waits: str | None = None  # What holds it up. The report is sent again whenever that changes.
    ready: bool = False  # It is an actor's replica, and its constructor has returned.


class Lending(Message):
    """A running unit gives up its cores while it waits for other units, or takes them back."""

    uid: str
    attempt: int
    lending: bool


class Cause(IntEnum):
    """Why a try ended."""

    SUCCEEDED = 0
    FAILED = 1
    CANCELED = 2
    INTERRUPTED = 3  # by an orderly end of the pilot
    CHECKPOINTED = 4


class Ended(Message):
    """A try is over and all its processes are gone. It stands for Started too, if that was not sent."""

    uid: str
    attempt: int
    started: float
    stopped: float
    place: Place
    cause: Cause
    outcome: Outcome
    reason: str | None = None
    reused: str | None = None  # It did not run. `outcome` is that of a Candidate, and this is its sandbox.
    out_of_memory: bool = False  # This is not a Cause, since a released service could not read a new one.
    crashed: bool = False  # It was interrupted because its actor's process died, which may be its own fault.


class Returned(Message):
    """The order was not started, and never will be."""

    uid: str
    attempt: int


class Leaving(Message):
    """The agent starts nothing more, and will report each unit that it holds."""

    reason: str
    failed: bool = False


Request: TypeAlias = (
    PutManager
    | SubmitPilots
    | CancelPilots
    | AddPilots
    | RemovePilots
    | Autoscale
    | SubmitUnits
    | CancelUnits
    | RetryUnits
    | Close
    | Reopen
    | StopLocalPilots
    | UpdateUnits
    | PauseUnits
    | StopActor
    | WithdrawKey
)
Report: TypeAlias = Hello | Started | Lending | Ended | Returned | Leaving


class Batch(Struct, frozen=True):
    """One inbox item. `messages` is None if it cannot be read, and `problem` then says why, if its writer knew."""

    writer: str
    number: int
    messages: list[Request | Report] | None
    problem: str | None = None


# Orders, for agents.


class Grant(Message):
    """Confirms that the agent serves its node. Other orders follow."""

    hosts: tuple[str, ...]  # of all the pilot's nodes; empty for an agent that reads them from the pilot's record


class Printed(Struct, frozen=True, array_like=True, gc=False):
    """Where to find the whole stdout of a command, of which the store has only the tail."""

    size: int
    sandbox: str
    work: Value  # its settings name the file


class Run(Message):
    """Book slots for a unit and run it.

    Without `work`, the agent books the slots, reports Started, and holds them until a Cancel or a Run with work.
    """

    uid: str
    attempt: int
    number: int  # of this try, from 1
    order: int
    key: tuple[int, int, int]  # with `order`, its place in the queue
    profile: bytes
    work: Value | None
    inputs: tuple[Value | None, ...] = ()  # the results of its RESULT parents, in order
    ranks: int = 0  # on this node, if it spans nodes
    places: tuple[Place, ...] = ()  # on all nodes, if it spans nodes
    devices: tuple[tuple[str, ...], ...] = ()  # the GPU ids of each of `places`
    sources: dict[str, str] = {}  # the sandboxes of its FILE parents
    resumed: bool = False  # It resumes from a checkpoint, so its input files are in place.
    printed: dict[int, Printed] = {}  # the positions in `inputs` that hold a command's stdout, not a pickle
    files: Files | None = None
    replica: tuple[str, int] | None = None  # For an actor's call: the uid and attempt of the replica that runs it.
    awaits: tuple[tuple[int, str, int], ...] = ()  # the position, uid and attempt of each input that the agent fills in


class Cancel(Message):
    """Stop this try, or hand it back if it has not started."""

    uid: str
    attempt: int


class Recall(Message):
    """Hand the order back unless it has started. An actor's replica that has started ends after its present call."""

    uid: str
    attempt: int


class Stop(Message):
    """Stop all units, report them, and exit."""

    reason: str


Order: TypeAlias = Grant | Run | Cancel | Recall | Stop


class Entry(Struct, omit_defaults=True):
    """One step of the service: every record that it changed, whole."""

    number: int
    author: str
    session: Session | None = None
    managers: list[Manager] = field(default_factory=list)
    pilots: list[Pilot] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    writers: list[Writer] = field(default_factory=list)
    garbage: list[Blob] = field(default_factory=list)  # blobs that no record refers to any more
    outputs: list[tuple[str, str]] = field(default_factory=list)  # paths, each with the unit that now writes it last
    dropped_files: list[str] = field(default_factory=list)  # the keys of value files that are garbage


class Role(IntEnum):
    """The kind of process that sends a heartbeat."""

    SERVICE = 0
    AGENT = 1
    SCRIPT = 2
    UNIT = 3  # A client inside a running unit does not keep pilots alive.


class JoinedJob(Struct, frozen=True, array_like=True):
    """What `pilot join` knows of the job that it runs, in a launcher's terms."""

    name: str
    state: str  # a value of `JobState`
    reason: str | None = None
    crashed: bool = False
    log: str = ""  # the last lines of its agents' output, once it is gone


class Heartbeat(Struct, frozen=True, array_like=True):
    """Shows that a process is alive. The process overwrites it outside the journal, with a rising counter."""

    uid: str
    role: Role
    counter: int
    host: str
    pid: int
    position: int = 0  # The process no longer needs the journal up to this entry.
    features: tuple[str, ...] = ()  # values of `Feature` that a service has
    job: JoinedJob | None = None  # in the heartbeat of `pilot join`, whose uid is its pilot's
    is_owner: bool = False  # The script has opened the Session by name, so another's `with` block must not close it.
