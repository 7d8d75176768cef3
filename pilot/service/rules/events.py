"""What the rules handle_event from the service's own threads, and what they ask of them."""

from typing import NamedTuple, TypeAlias

from pilot.model.records import Pilot, Unit


class Launched(NamedTuple):
    pilot: str
    job: str
    root: str


class LaunchFailed(NamedTuple):
    pilot: str
    reason: str


class JobSeen(NamedTuple):
    pilot: str
    running: bool
    reason: str | None


class JobGone(NamedTuple):
    """The launcher is sure that nothing of the pilot runs any more."""

    pilot: str
    reason: str
    log: str = ""
    crashed: bool = False  # a part of it died, whatever its other agents said


class Transferred(NamedTuple):
    uid: str
    attempt: int
    error: str | None = None


Event: TypeAlias = Launched | LaunchFailed | JobSeen | JobGone | Transferred


class Transfer(NamedTuple):
    """Carry out a unit's TRANSFER directives in one direction."""

    unit: Unit
    inbound: bool
    pilot: Pilot
    sandbox: str
    sources: dict[str, tuple[Pilot | None, str]]  # where each FILE parent ran, if in this Session, and its sandbox
