"""The events that the launcher and transfer threads pass to the rules, and the transfers that the rules ask for."""

from typing import NamedTuple, TypeAlias

from pilot.model.records import Outcome, Pilot, Unit


class Launched(NamedTuple):
    """The launcher has started or found the pilot's job. `root` is the folder of its sandboxes."""

    pilot: str
    job: str
    root: str
    batch: bool = False


class LaunchPostponed(NamedTuple):
    """The job was refused for a reason that may pass, and will be submitted again."""

    pilot: str
    reason: str


class LaunchFailed(NamedTuple):
    pilot: str
    reason: str


class JobSeen(NamedTuple):
    """The pilot's job is queued or running, according to its launcher."""

    pilot: str
    running: bool
    reason: str | None


class JobSuspended(NamedTuple):
    """The batch system has stopped the job's processes, until the next JobSeen."""

    pilot: str


class JobUnreachable(NamedTuple):
    """The batch system cannot be asked about the job, until the next JobSeen."""

    pilot: str
    reason: str


class AgentEnded(NamedTuple):
    """A supervisor has reported that its agent and all its units have ended, while the job goes on."""

    pilot: str
    supervisor: str
    host: str
    reason: str


class JobGone(NamedTuple):
    """The launcher is sure that nothing of the pilot runs any more."""

    pilot: str
    reason: str
    log: str = ""
    crashed: bool = False  # One of its agents died, even if the others reported an orderly end.
    start_failure: str | None = None  # The reason to give if the pilot has never been active.
    hosts: tuple[str, ...] = ()  # In that case, those on which its agents failed.


class ReportsFound(NamedTuple):
    """The pilot's spool holds reports, which are on their way to the inbox."""

    pilot: str


class Hosted(NamedTuple):
    """What of the service and its store runs inside batch jobs."""

    pilot: str | None  # the pilot in whose job the service runs
    memory: dict[str, int]  # the bytes that the service and the store need, by host


class Transferred(NamedTuple):
    """A unit's transfer has ended, with `error` if it failed."""

    uid: str
    attempt: int
    error: str | None = None
    as_keyed: bool = True  # whether the inputs were those that the unit's cache key was made from


class TwinEnded(NamedTuple):
    """The unit `uid` need wait no longer for its twin in another Session. Without `outcome`, it must run itself."""

    uid: str
    outcome: Outcome | None = None
    sandbox: str | None = None


PilotEvent: TypeAlias = (
    Launched
    | LaunchPostponed
    | LaunchFailed
    | JobSeen
    | JobSuspended
    | JobUnreachable
    | AgentEnded
    | JobGone
    | ReportsFound
)
Event: TypeAlias = Hosted | TwinEnded | PilotEvent | Transferred


class Transfer(NamedTuple):
    """Carry out a unit's TRANSFER directives in one direction."""

    unit: Unit
    inbound: bool
    pilot: Pilot
    sandbox: str
    sources: dict[str, tuple[Pilot | None, str]]  # where each FILE parent ran, if in this Session, and its sandbox
