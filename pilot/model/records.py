"""What the store keeps. These classes are the stored format: a new field goes last and has a default."""

from enum import IntEnum
from functools import lru_cache
from typing import TypeAlias

import msgspec
from msgspec import Struct, field

from . import history
from .states import FINAL, POSITION, State

FORMAT_VERSION = 1


class Blob(Struct, frozen=True, array_like=True, gc=False):
    """The name of a value that is stored out of line."""

    key: str
    size: int


Value: TypeAlias = bytes | Blob
INLINE_BYTES = 2048
LARGE_BYTES = 256 << 10  # From this size on, a function's argument or result goes into a value file.


class ActorPart(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a unit is to an actor: a call if it names a `method`, and otherwise one of its replicas."""

    uid: str
    replicas: int
    method: str = ""
    name: str = ""  # for a replica: the name by which `get_actor` finds it, if it was given one
    methods: tuple[str, ...] = ()  # for a replica: those that can be called

    @property
    def replica_uids(self) -> list[str]:
        """The uids of the units that are the actor's replicas."""
        return [f"{self.uid}.{index}" for index in range(self.replicas)]


class Profile(Struct, frozen=True, omit_defaults=True):
    """What placing and retrying a unit depends on. Units with equal profiles share a queue."""

    cores: float = 1
    memory: int = 0
    gpus: float = 0
    gpu_slots: int = 0
    gpu_memory: int = 0
    gpu_optional: bool = False
    mpi: bool = False
    ranks: int | None = None
    kernel: str | None = None
    pilot: str | None = None
    tags: tuple[str, ...] = ()
    retries: int = 0
    restartable: bool = True
    checkpoint_signal: int | None = None
    checkpoint_before: float | None = None
    keep_result: bool = True
    estimated: bool = False
    stages_in: bool = False
    stages_out: bool = False
    held_by: str | None = None  # for a reservation, which runs nothing: the client that it lasts as long as
    requires: tuple[str, ...] = ()  # values of `Feature` that the service and the unit's agents must have
    grace: float | None = None  # seconds from SIGTERM to SIGKILL; None for the default
    memory_growth: float = 1
    memory_limit: int | None = None  # as in the unit's settings until it grows; the first release has it only there
    actor: ActorPart | None = None
    avoid: tuple[str, ...] = ()  # hosts on which it has failed; the service sets this while another could run it

    @property
    def uses_gpus(self) -> bool:
        return bool(self.gpus or self.gpu_slots or self.gpu_memory)

    @property
    def is_replica(self) -> bool:
        """Whether the unit runs an actor's constructor, and then serves its calls."""
        return self.actor is not None and not self.actor.method

    @property
    def is_actor_call(self) -> bool:
        """Whether the unit is a call of an actor's method."""
        return self.actor is not None and bool(self.actor.method)


@lru_cache(maxsize=1 << 16)
def profile_of(encoded: bytes) -> Profile:
    """Decode `Unit.profile`. The result is cached, since many units share a profile."""
    return msgspec.msgpack.decode(encoded, type=Profile)


@lru_cache(maxsize=1 << 16)
def family_of(encoded: bytes) -> bytes:
    """A key that is equal for profiles that differ only in memory. Where one of them fits, the smaller ones do."""
    return msgspec.msgpack.encode(msgspec.structs.replace(profile_of(encoded), memory=0, memory_limit=None))


class Need(IntEnum):
    """What a unit needs of a parent."""

    DONE = 0
    FINAL = 1
    FAILED = 2
    STARTED = 3
    RESULT = 4  # The parent is Done, and its result is an argument.
    FILE = 5  # The parent is Done, and one of its files is staged in.
    SAME_WORK = 6  # The parent has the same cache key and has ended. If it is Done, its outcome is reused.
    SAME_NAME = 7  # The parent has ended, and so have its own such parents. A singleton names only the latest.


Edge: TypeAlias = tuple[str, Need]


class Place(Struct, frozen=True, array_like=True, gc=False):
    """What a try holds on one node."""

    node: int
    cores: tuple[int, ...] = ()  # empty if unpinned
    devices: tuple[int, ...] = ()  # positions in the node's `gpus`
    ranks: int = 0  # 0 unless the unit spans nodes


class Change(Struct, frozen=True, array_like=True, gc=False):
    """New values for the fields of a unit that may change while it waits."""

    profile: bytes
    work: Value
    priority: int
    estimate: float | None

    def apply_to(self, unit: "Unit") -> None:
        """Set the fields. The unit must be in no queue or booking, since those depend on them."""
        unit.profile, unit.work, unit.priority, unit.estimate = self.profile, self.work, self.priority, self.estimate


class Assignment(Struct, array_like=True, gc=False):
    """An order that an agent may be acting on."""

    places: tuple[Place, ...]  # as the service expects them until agents report; the first runs the command
    queued: bool = False  # sent ahead of a free slot
    started: float | None = None
    unbooked: tuple[int, ...] = ()  # for a unit that spans nodes: those that have yet to confirm
    lending: bool = False
    cancel: str | None = None  # the reason, once a cancel has been requested
    recalled: bool = False
    evicted: bool = False  # Its pilot was removed without draining, so it is cancelled if it has started.
    orphaned: bool = False  # It is being cancelled because the try that submitted it is over.
    change: Change | None = None  # This takes effect if the agent hands the order back.
    ready: bool = False  # for an actor's replica: its constructor has returned
    replica: tuple[str, int] | None = None  # for an actor's call: the uid and attempt of the replica that runs it
    awaits: tuple[tuple[str, int], ...] = ()  # for an early order that has not started: its parents' uids and attempts


class Attempt(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A try that started and is over."""

    pilot: str
    started: float
    stopped: float
    places: tuple[Place, ...]
    exit_code: int | None = None
    reason: str | None = None
    memory: int = 0  # what it booked
    memory_limit: int | None = None
    out_of_memory: bool = False


Listing: TypeAlias = dict[bytes, bytes]  # the digests of the files of one staged output, by relative name


class Trace(Struct, frozen=True, array_like=True, gc=False):
    """Digests of what a unit with `cache` read and left. Its outcome is reused only while they still hold."""

    inputs: bytes  # of its `inputs`, executable and stdin
    outputs: bytes  # of its `outputs`, and of the files that its stdout and stderr went to
    staged: tuple[Listing, ...] = ()  # for each directive of its `output_staging`
    parents: bytes = b""  # of its parents' traces; the service adds this
    valid: bool = True  # False if an input changed after the key was made, or while the unit ran


class Outcome(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a try produced. Large values are blobs."""

    exit_code: int | None = None
    cpu_time: float = 0.0
    peak_memory: int = 0
    result: Value | None = None  # a function's pickled value
    stdout: Value = b""  # the tail
    stderr: Value = b""
    stdout_size: int = 0  # of the whole stream
    stderr_size: int = 0
    error: Value | None = None  # a function's pickled exception
    dropped: bool = False  # The result was deleted because of `keep_result=False`.
    trace: Trace | None = None
    result_file: Blob | None = None  # the value file that holds the large parts of `result`


class Candidate(Struct, frozen=True, array_like=True, gc=False):
    """The outcome of a Done unit with the same cache key, which can be reused if its trace holds."""

    outcome: Outcome
    sandbox: str
    checked: bool = False  # The client has found all of the unit's files as the trace has them.


class Files(Struct, frozen=True, omit_defaults=True, gc=False):
    """What ordering and caching a unit need to know of its files. Paths are percent-encoded, as in a URL."""

    reads: tuple[str, ...] = ()  # its `inputs`
    writes: tuple[str, ...] = ()  # its `outputs`
    delivers: tuple[str, ...] = ()  # with `cache`: the targets of its staged outputs, stdout and stderr
    sources: dict[int, bytes] = {}  # the digests in its key, by position in `input_staging`
    programs: dict[int, bytes] = {}  # likewise, for its executable and stdin
    traced: bool = False  # Its key leaves out contents that are known only when it starts, so a hit needs a Trace.
    candidates: tuple[Candidate, ...] = ()
    checked_at: int = 0  # The client looked at the files after this journal entry.
    # The service writes these:
    added: tuple[Edge, ...] = ()  # those of its `parents` that follow from its paths
    reused_at_once: bool = False  # It took an outcome when it was submitted, so it has changed no file.
    clears_sandbox_at: int = 0  # This try follows those of an earlier run, which may have had other inputs.


class Unit(Struct, array_like=True, omit_defaults=True, gc=False):
    """A unit's record. The client writes what to run, and the service writes what has become of it."""

    uid: str
    manager: str
    profile: bytes  # an encoded Profile
    work: Value  # an encoded Work, which only agents and transfers read
    # The service writes these:
    state: State = State.SCHEDULING
    entry: int = 0  # the journal entry that last changed the record
    history: bytes = b""
    order: int = 0  # its serial number in the Session
    rank: int = 0  # Its age in the queue is the `order` of its oldest ancestor that was unfinished on submission.
    depth: int = 0  # the length of the longest chain of such ancestors
    attempt: int = 0  # This rises with every order and transfer, so that reports about earlier ones are ignored.
    pilot: str | None = None
    assignment: Assignment | None = None
    tries: int = 0
    attempts: tuple[Attempt, ...] = ()
    outcome: Outcome | None = None
    # The client writes these:
    parents: tuple[Edge, ...] = ()
    name: str | None = None
    priority: int = 0
    estimate: float | None = None
    metadata: bytes | None = None  # JSON
    cache_key: str | None = None
    # The service writes these too, for few units:
    reason: str | None = None
    cause: str | None = None  # for a cancelled unit, the uid at the root of the cascade, CLOSED or ORPHANED
    failures: int = 0
    losses: int = 0
    suspect: bool = False  # It was queued on a pilot that died, and is now ordered only into free slots.
    resumes: str | None = None  # the pilot on which it checkpointed
    cached: bool = False
    sandbox: str | None = None  # of the unit that a cached outcome came from
    # These units have submitted it, and it is cancelled once the tries of all of them have ended badly.
    spawners: tuple[str, ...] = ()
    arguments: str | None = None  # The client writes this: a function's arguments as short text, for tables.
    files: Files | None = None  # from the client, for a unit with `inputs`, `outputs`, or files in its cache key
    # The client sets this to the Session and uid of an unfinished twin. The service clears it once that has ended.
    joins: tuple[str, str] | None = None
    # For an actor's replica: the Session's `serial` when the actor was told to stop. Later calls fail.
    stopped_at: int = 0
    # With `cache=True`, the client lists the units in the key that the function has as handles.
    holds: tuple[str, ...] | None = None

    @property
    def needs(self) -> Profile:
        """The decoded profile."""
        return profile_of(self.profile)

    @property
    def is_waiting(self) -> bool:
        """Whether its next try has yet to start, as far as its agent has reported."""
        return POSITION[self.state] < POSITION[State.ALLOCATING]

    @property
    def is_changeable(self) -> bool:
        """Whether an update applies to it. An actor's call has its replica's resources, and keeps its place in line."""
        return self.is_waiting and not self.needs.is_actor_call

    @property
    def start_time(self) -> float | None:
        """When the latest try started; None if it has not."""
        if self.assignment is not None:
            return self.assignment.started
        return self.attempts[-1].started if self.attempts else None

    @property
    def stop_time(self) -> float | None:
        """When the unit ended; None if it has not."""
        return history.last_time(self.history) if self.state in FINAL else None


CLOSED = "close"
ORPHANED = "orphaned"


class Kernel(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a named application is started on a resource."""

    executable: str
    environment: dict[str, str] = {}
    pre_exec: tuple[str, ...] = ()
    mpi: bool = False


class PilotSpec(Struct, frozen=True, omit_defaults=True):
    """A pilot description with its resource config applied."""

    resource: str = "localhost"  # a URL or "localhost", never the name of a resource config
    cores: int | None = None
    memory: int | None = None
    gpus: int | tuple[str, ...] | None = None
    slots_per_gpu: int = 1
    gpu_memory: int | None = None
    seconds: float | None = None  # wall time
    idle_timeout: float = 60
    nodes: int | None = None
    queue: str | None = None
    project: str | None = None
    batch_options: tuple[str, ...] = ()
    name: str | None = None
    tags: tuple[str, ...] = ()
    sandbox: str | None = None
    cleanup: bool = False
    python: str | None = None
    pre_bootstrap: tuple[str, ...] = ()
    kernels: dict[str, Kernel] = {}
    mpi_launch: tuple[str, ...] = ()
    user_id: str | None = None
    user_key: str | None = None
    local: bool = True  # whether it runs on the Session's home host
    origin: str | None = None  # a private file on the home host with the submitter's environment
    description: bytes = b"{}"  # as the user gave it, in JSON
    after_job: str | None = None  # a job of the same batch system that must end before this one starts
    scratch: str | None = None  # as the user gave it, so with any variables


class TakenGpu(Struct, frozen=True, array_like=True, gc=False):
    """What other pilots on the same machine have booked of one of a node's GPUs."""

    device: int  # its position in the node's `gpus`
    share: int  # in parts, as in a Demand
    memory: int
    holders: str


class Ending(Struct, frozen=True):
    """How a pilot or one of its nodes will end, once it is known to be gone."""

    state: State
    reason: str
    orderly: bool = True


class SetAside(Struct, frozen=True):
    """When and why a host was found to fail units that succeed elsewhere."""

    time: float
    reason: str


class Node(Struct, omit_defaults=True):
    """One node of a pilot, as its agent found it."""

    index: int
    host: str
    pid: int
    cores: int
    memory: int
    gpus: tuple[str, ...] = ()
    gpu_memory: tuple[int, ...] = ()  # 0 where unknown
    python: str = ""
    agent: str = ""  # the writer that was granted this node
    epoch: float = 0.0  # the time, on the service's clock, at which the agent's steady clock read zero
    features: tuple[str, ...] = ()  # values of `Feature` that its agent has
    most_units: int = 0  # how many units it has processes and descriptors for; 0 if its agent does not say
    taken: tuple[TakenGpu, ...] = ()  # Its agent reports these only once they have kept a unit waiting.
    supervisor: str = ""  # what its supervisor's files in the spool are named after
    ending: Ending | None = None  # It ends, or has ended, while the pilot goes on.
    gone: bool = False  # Its units have been moved.
    set_aside: SetAside | None = None

    @property
    def usable(self) -> bool:
        """Whether it may be given units."""
        return self.ending is None and self.set_aside is None


class Pilot(Struct, omit_defaults=True):
    """A pilot's record."""

    uid: str
    manager: str | None  # its PilotManager; None if autoscaled
    spec: PilotSpec
    state: State = State.PENDING_LAUNCH
    entry: int = 0
    history: bytes = b""
    order: int = 0
    serves: tuple[str, ...] = ()  # UnitManagers
    job: str | None = None  # the launcher's name for it
    root: str | None = None  # the folder of this Session's sandboxes on its host
    nodes: tuple[Node, ...] = ()
    node_count: int = 1
    ends_at: float | None = None  # when it stops running units
    ending: Ending | None = None
    kill: bool = False  # whether the launcher must cancel its job
    useful: bool = False  # whether it has run a unit
    refused: bool = False  # whether the launcher failed to start it
    reason: str | None = None
    log: str = ""  # the last lines of its agents' output, once it has ended
    rule: str | None = None  # the ScalingRule that made it
    after: str | None = None  # the pilot that it was queued to succeed
    batch: bool = False  # whether a batch system keeps its job, which then outlasts any broken link
    avoid: tuple[str, ...] = ()  # the hosts that its job was to keep off
    failed_on: tuple[str, ...] = ()  # the hosts on which its agents could not start
    abandoned: bool = False  # It is final, and its job has yet to be cancelled.

    @property
    def active_at(self) -> float | None:
        """When it became Active; None if it has not."""
        return next((time for state, time, _ in history.steps(self.history) if state is State.ACTIVE), None)

    @property
    def live(self) -> bool:
        """Whether it runs units or is starting, and has not begun to end."""
        return self.state not in FINAL and self.ending is None


class ScalingRule(Struct, omit_defaults=True):
    """An autoscaler's settings and counts for one kind of pilot."""

    uid: str
    spec: PilotSpec
    max_pilots: int
    min_pilots: int = 0
    max_total: int | None = None
    launched: int = 0
    earlier: int = 0  # launched under the rules that this one replaced
    failures: int = 0  # in a row
    stopped: str | None = None
    nodes: tuple[Node, ...] = ()  # what the last such pilot turned out to have

    @property
    def can_launch(self) -> bool:
        """Whether the rule has neither been stopped nor reached `max_total`."""
        return self.stopped is None and (self.max_total is None or self.launched < self.max_total)


class Manager(Struct, omit_defaults=True):
    """A UnitManager, or a PilotManager if it has no scheduler."""

    uid: str
    scheduler: str | None = None
    code: Value | None = None  # a packed callable that makes the user's own scheduler
    input_transfer_workers: int = 2
    output_transfer_workers: int = 2
    raise_insufficient: bool = True
    hidden: bool = False  # A hidden manager holds reservations, not the user's units.
    entry: int = 0
    order: int = 0
    counts: dict[State, int] = field(default_factory=dict)
    waiting: int = 0  # unfinished units that are bound to no pilot
    lending: int = 0  # running units that wait for other units
    holds: dict[str, str] = field(default_factory=dict)  # blocked unit -> the pilot that keeps a place for it
    problem: str | None = None  # why its scheduler places nothing
    rules: tuple[ScalingRule, ...] = ()
    max_pilots: int | None = None  # its scheduler's, which the service needs before it has loaded a plug-in
    joined: int = 0  # how many of its waiting units wait only for a twin in another Session
    paused: bool = False  # It starts only the nested units that its running ones need.
    # Its actors' unfinished replicas, each with the name that finds it, or "". `waiting` and `lending` leave them out.
    replicas: dict[str, str] = field(default_factory=dict)
    blocked_calls: dict[str, str] = field(default_factory=dict)  # actor -> its next call, while that has unmet parents

    @property
    def unfinished(self) -> int:
        """How many of its units have not ended. Actors' replicas are left out, since nothing waits for those."""
        return sum(count for state, count in self.counts.items() if state not in FINAL) - len(self.replicas)


class Session(Struct, omit_defaults=True):
    """A Session's record."""

    uid: str
    created: float
    host: str  # where it was made
    folder: str  # its private folder on that host
    name: str | None = None
    entry: int = 0
    serial: int = 0  # the last `order` that was given to a record
    closed: bool = False
    erase: bool = False
    reopened: int = 0  # how often a script has opened it with `resume`


class Refusal(Struct, frozen=True, array_like=True):
    """Why the service refused a batch. The client that wrote the batch raises this error."""

    batch: int
    error: str  # the name of a class in `errors`
    message: str


class Writer(Struct, array_like=True):
    """How far the service has read a client's or agent's batches."""

    uid: str
    cursor: int = 0
    entry: int = 0
    refusals: tuple[Refusal, ...] = ()  # the latest few
