"""The folder through which a job's agents, its standbys and a service in that job know of each other.

The service makes it beside the ticket of a pilot whose job can carry the Session on. The agent's supervisor imports
this module, so it loads little.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

HOST_VARIABLE = "PILOT_STANDBY_OF"  # In a service that a standby has started, it holds the uid of the job's pilot.
_STANDBYS = 2  # The second takes over if the node of the first fails.


class StandbyFolder:
    def __init__(self, pilot_folder: str | os.PathLike[str]) -> None:
        self._path = os.path.join(pilot_folder, "standby")

    def make(self) -> None:
        os.makedirs(self._path, mode=0o700, exist_ok=True)

    def claim(self) -> bool:
        """Whether this node is among the first of its job, and so runs a standby."""
        return any(self._create(f"standby.{number}") for number in range(_STANDBYS))

    @contextlib.contextmanager
    def agent_running(self) -> Iterator[None]:
        created = self._create(name := f"agent.{socket.gethostname()}.{os.getpid()}")
        try:
            yield
        finally:
            if created:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(self._path, name))

    def has_agents(self) -> bool:
        return any(name.startswith("agent.") for name in self._names())

    def mark_ended(self) -> None:
        """Record that every agent has exited, with all the processes of its units."""
        self._create("ended")

    def has_ended(self) -> bool:
        return "ended" in self._names()

    def _names(self) -> list[str]:
        """A listing is fresh, whereas NFS remembers for a while that a name was missing."""
        try:
            return os.listdir(self._path)
        except FileNotFoundError:
            return []

    def _create(self, name: str) -> bool:
        try:
            os.close(os.open(os.path.join(self._path, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except OSError:
            return False
        return True
