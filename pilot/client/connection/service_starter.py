"""Starts a Session's service when none runs, on this host or another."""

import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from pilot.model.errors import DatabaseError
from pilot.service import control
from pilot.store.records import Records
from pilot.system.wakeups import is_listening

_START_TIMEOUT = 3.0  # A service gets this long to start before another is started.
_MOST_STARTS = 20  # Starts in a row that may come to nothing before waits give up.
_REMOTE_TIMEOUT = 10.0


class ServiceStarter:
    def __init__(
        self, ticket: control.Ticket, records: Records, first_folder: Path, folder: Callable[[], Path]
    ) -> None:
        """`first_folder` is the Session's folder on the host that made it, and `folder()` is the one on this host."""
        self._ticket, self._records, self._first_folder, self._folder = ticket, records, first_folder, folder
        self._opened = time.time()
        self._starts, self._started_at = 0, -_START_TIMEOUT
        self._heartbeats: set[tuple[str, int]] = set()  # of the services on other hosts
        self._heard_at = time.monotonic()

    @property
    def failure(self) -> str | None:
        """Why the service has failed to run since this object was made, if it has."""
        failure = control.failure(self._first_folder, self._opened)
        if failure is None and self._starts >= _MOST_STARTS:
            return (
                f"the Session's service does not start. Check that Pilot is still installed for {sys.executable}. "
                f"Nothing is lost; see {self._folder() / 'service.log'}"
            )
        return failure

    def runs_here(self) -> bool:
        """Whether the service listens on this host. One that is still starting does not."""
        if listens := is_listening(self._ticket.wakeup):
            self._starts = 0
            self._started_at = time.monotonic() if self.failure else -_START_TIMEOUT
        return listens

    def start_if_absent(self) -> None:
        """Start a service, unless one is starting or another host's still sends heartbeats."""
        if (now := time.monotonic()) - self._started_at < _START_TIMEOUT:
            return
        here = socket.gethostname()
        services = self._records.heartbeats(role="SERVICE")
        heartbeats = {(each.uid, each.counter) for each in services if each.host != here}
        if heartbeats - self._heartbeats:
            self._heard_at, self._starts = now, 0
        self._heartbeats = heartbeats
        if not heartbeats or now - self._heard_at > _REMOTE_TIMEOUT:
            self._started_at, self._starts = now, self._starts + 1
            try:
                control.start(self._folder(), self._ticket)
            except OSError as error:
                raise DatabaseError(
                    f"The Session's service cannot be started: {error}. Check $PILOT_HOME and its free disk space."
                ) from None
