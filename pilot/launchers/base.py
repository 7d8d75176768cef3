"""What a launcher must do, and what all of them share."""

import os
import shlex
import sys
from abc import ABC, abstractmethod
from enum import Enum
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec

from pilot.model.errors import PilotException
from pilot.model.records import PilotSpec
from pilot.model.work import file_name
from pilot.store.address import Address

from .environment import SubmitEnvironment
from .start_failure import choose_python, run_pre_bootstrap

LOG_BYTES = 8192


class Launch(NamedTuple):
    """A request to start one pilot: the uids of its Session and itself, its description, and the store's address."""

    session: str
    pilot: str
    spec: PilotSpec
    address: Address
    folder: Path  # the pilot's private folder on the Session's home host; it may not exist yet
    avoid: tuple[str, ...] = ()  # hosts on which units have failed; a batch system should choose others


class TryLater(PilotException):
    """`Launcher.launch` has made no job, for a reason that may pass, such as a drained queue or a limit on jobs."""


class AgentTicket(msgspec.Struct):
    """All that an agent needs to begin. It travels as a private file, since the address may hold a password."""

    address: Address
    session: str
    pilot: str
    spec: PilotSpec
    root: str  # of the sandboxes
    affinity: list[int] | None = None


class JobState(Enum):
    """What a launcher knows of a job. Report GONE only when sure, since the job's units then run elsewhere."""

    PENDING = "pending"
    RUNNING = "running"
    SUSPENDED = "suspended"  # Its processes are stopped and may go on later, so their silence means nothing.
    GONE = "gone"  # for certain, with all its processes
    UNKNOWN = "unknown"  # could not ask


class JobStatus(NamedTuple):
    """The result of `Launcher.status`. `reason` tells the user why the job waits or has ended."""

    state: JobState
    reason: str | None = None
    crashed: bool = False  # a part of it died, even if the rest were then stopped in good order


class Launcher(ABC):
    """Starts, watches and stops one pilot. It runs on a thread of its own and may block, but never without a timeout.

    A new service makes a new launcher for a running pilot, so all that it needs must follow from `launch` and the job.
    """

    local: ClassVar[bool] = False  # its agents run on this host, so they can use SQLite
    batch: ClassVar[bool] = False  # it submits to a batch queue, which may refuse the job
    poll_interval: float = 5.0  # seconds between calls of `status`

    def __init__(self, launch: Launch) -> None:
        """Keep `launch` as `self.request`. Start nothing here: a launcher is also made just to call `shell`."""
        self.request = launch

    @abstractmethod
    def launch(self) -> str:
        """Start the pilot, tagged with its uid, and return the job's name.

        Raise TryLater if that is refused for now, and PilotException if it would be refused again.
        """

    @abstractmethod
    def find(self) -> str | None:
        """The job tagged with this pilot's uid, or None if there is none. Raise if that cannot be found out."""

    @abstractmethod
    def status(self, job: str) -> JobStatus:
        """The state of the job that `launch` or `find` named. Return UNKNOWN if it cannot be asked for now."""

    @abstractmethod
    def cancel(self, job: str) -> None:
        """Ask the job to end. This is called repeatedly until `status` reports GONE."""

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
        """Release this object's connections and threads. The job is not affected."""

    def origin(self) -> SubmitEnvironment:
        """The environment variables and CPU affinity of the script that submitted the pilot."""
        return SubmitEnvironment.load(self.request.spec.origin)

    def shell(self) -> list[str] | None:
        """A command such as `["ssh", host]` that runs a shell line on the pilot's host; None if files are shared."""
        return None

    def set_up(self) -> str:
        """Bash lines that run `pre_bootstrap` and tag all that follows with the pilot's uid."""
        lines = run_pre_bootstrap(self.request.spec.pre_bootstrap)
        lines.append("unset SSH_CLIENT SSH2_CLIENT")  # or each `bash -c` of a unit would read ~/.bashrc
        return "\n".join([*lines, f"export PILOT_ID={shlex.quote(self.request.pilot)}"])

    def bootstrap(self, ticket: str, prologue: str = "", prefix: str = "", python: str | None = None) -> str:
        """A bash script that runs `set_up`, then `prologue`, and then the agent with the ticket file at `ticket`.

        `prefix` goes before the agent's command, as `srun` does. `python` is the interpreter, quoted for the shell.
        """
        if python is None:
            python = shlex.quote(chosen := self.request.spec.python or sys.executable)
            if chosen != sys.executable or prefix:  # The service's own interpreter is known to work, on its host.
                advice = "Set `python` or `pre_bootstrap` to reach Python 3.11 or later, with Pilot installed."
                prologue = f"{choose_python([chosen], advice)}\n{prologue}"
        # -P keeps the working folder, where users have their own agent.py, off the module path.
        return f"{self.set_up()}\n{prologue}\nexec {prefix} {python} -P -m pilot.agent {shlex.quote(ticket)}\n"
