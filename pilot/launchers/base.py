"""What a launcher must do, and what all of them share."""

import os
import shlex
import sys
from abc import ABC, abstractmethod
from enum import Enum
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec

from pilot.model.records import PilotSpec
from pilot.model.work import file_name
from pilot.store.address import Address

from .environment import SubmitEnvironment

LOG_BYTES = 8192


class Launch(NamedTuple):
    session: str
    pilot: str
    spec: PilotSpec
    address: Address
    folder: Path  # the pilot's private folder on the Session's home host; it may not exist yet


class AgentTicket(msgspec.Struct):
    """All that an agent needs to begin. It travels as a private file, since the address may hold a password."""

    address: Address
    session: str
    pilot: str
    spec: PilotSpec
    root: str  # of the sandboxes
    affinity: list[int] | None = None


class JobState(Enum):
    PENDING = "pending"
    RUNNING = "running"
    GONE = "gone"  # for certain, with all its processes
    UNKNOWN = "unknown"  # could not ask


class JobStatus(NamedTuple):
    state: JobState
    reason: str | None = None
    crashed: bool = False  # a part of it died, even if the rest were then stopped in good order


class Launcher(ABC):
    """One pilot's launcher. It runs on a thread of its own and may block, but never without a timeout.

    A new service makes a new launcher for a running pilot, so all that it needs must follow from `launch` and the job.
    """

    local: ClassVar[bool] = False  # its agents run on this host, so SQLite serves them
    batch: ClassVar[bool] = False  # a queue takes the job or refuses it
    poll_interval: float = 5.0

    def __init__(self, launch: Launch) -> None:
        self.request = launch

    @abstractmethod
    def launch(self) -> str:
        """Start the pilot, tagged with its uid, and return the job's name. Raise PilotException if that is refused."""

    @abstractmethod
    def find(self) -> str | None:
        """The job that carries this pilot's tag; None if there is none. Raise if that cannot be told."""

    @abstractmethod
    def status(self, job: str) -> JobStatus: ...

    @abstractmethod
    def cancel(self, job: str) -> None:
        """Have the job end. Called repeatedly until it is gone."""

    def root(self) -> str:
        """The absolute path, on the pilot's host, of the folder for this Session's sandboxes."""
        request = self.request
        if request.spec.sandbox is None:
            return str(request.folder.parent.parent / "sandboxes")
        return os.path.join(os.path.expanduser(request.spec.sandbox), file_name(request.session))

    def log(self) -> str:
        """The last lines that the pilot's agents and set-up lines printed."""
        try:
            with open(self.request.folder / "agent.log", "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_BYTES))
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def close(self) -> None:  # noqa: B027
        """Let go of what this object holds. The job is not affected."""

    def origin(self) -> SubmitEnvironment:
        return SubmitEnvironment.load(self.request.spec.origin)

    def shell(self) -> list[str] | None:
        """The words that go before one shell line to run it on the pilot's side; None if that has this host's files."""
        return None

    def set_up(self) -> str:
        """Bash lines that run `pre_bootstrap` and tag all that follows with the pilot's uid."""
        lines = [
            f"eval {shlex.quote(line)} || {{ echo {shlex.quote(f'pre_bootstrap failed: {line}')} >&2; exit 1; }}"
            for line in self.request.spec.pre_bootstrap
        ]
        lines.append("unset SSH_CLIENT SSH2_CLIENT")  # or each `bash -c` of a unit would read ~/.bashrc
        return "\n".join([*lines, f"export PILOT_ID={shlex.quote(self.request.pilot)}"])

    def bootstrap(self, ticket: str, prologue: str = "", prefix: str = "", python: str | None = None) -> str:
        """A bash script: the set-up lines, `prologue`, then the agent behind `prefix`. `python` is a shell word."""
        python = python or shlex.quote(self.request.spec.python or sys.executable)
        # -P keeps the working folder, where users have their own agent.py, off the module path.
        return f"{self.set_up()}\n{prologue}\nexec {prefix} {python} -P -m pilot.agent {shlex.quote(ticket)}\n"
