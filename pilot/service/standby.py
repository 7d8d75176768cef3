"""`python -m pilot.service.standby TICKET`: carries a Session on inside a pilot's job, when no other host does.

It starts the managed store if that has no live holder, and the service if none sends heartbeats. Once its stdin
can be read, the agent on this node has ended. It then stops both, once the Session no longer needs them here.
"""

import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import msgspec

from pilot.launchers.base import AgentTicket
from pilot.launchers.environment import SubmitEnvironment
from pilot.managed_db import control as managed
from pilot.managed_db.seeking import Search
from pilot.model.errors import PilotException, StoreLost
from pilot.model.states import FINAL
from pilot.store import connect
from pilot.store.lease import revivers
from pilot.store.session_store import SessionStore
from pilot.system import linux
from pilot.system.heartbeat import HEARTBEAT_INTERVAL, LEASE
from pilot.system.standby_folder import HOST_VARIABLE, StandbyFolder
from pilot.system.wakeups import is_listening

from . import control

log = logging.getLogger(__name__)
_OTHER_AGENTS_TIMEOUT = 15.0
_WIND_UP_TIMEOUT = 60.0
_RESTART_INTERVAL = 2.0


class Standby:
    def __init__(self, ticket_path: Path) -> None:
        self._ticket_path = ticket_path
        self._ticket = ticket = msgspec.msgpack.decode(ticket_path.read_bytes(), type=AgentTicket)
        self._session_folder, self._files = ticket_path.parents[2], StandbyFolder(ticket_path.parent)
        self._search = None if (folder := ticket.address.managed_folder) is None else Search(folder)
        self._store: SessionStore | None = None
        self._service: subprocess.Popen[bytes] | None = None
        self._heartbeats: set[tuple[str, int]] | None = None
        self._replaced: set[tuple[str, int]] = set()
        self._silent_since = linux.steady_time()
        self._heard_at = self._asked_at = self._started_at = self._agents_seen_at = -_RESTART_INTERVAL
        self._agent_ended_at: float | None = None
        self._logged = ""

    def run(self) -> None:
        try:
            while not self._step():
                if self._agent_ended_at is not None:
                    time.sleep(0.1)
                elif select.select([sys.stdin], [], [], HEARTBEAT_INTERVAL / 2)[0]:
                    self._agent_ended_at = linux.steady_time()
        except StoreLost as error:
            log.error("%s", error)
        finally:
            if self._service is not None and self._service.poll() is None:
                os.killpg(self._service.pid, signal.SIGKILL)
            if self._search is not None:
                self._search.let_go()

    @property
    def _runs_service(self) -> bool:
        return self._service is not None and self._service.poll() is None

    def _step(self) -> bool:
        """Look once, and return whether it is time to leave."""
        try:
            if self._agent_ended_at is not None and self._may_leave(self._agent_ended_at):
                return True
            if self._service_is_missing(self._connect()):
                self._start_service()
        except StoreLost:
            raise
        except (PilotException, OSError) as error:
            self._silent_since = linux.steady_time()  # No service can send a heartbeat while the store is away.
            if self._logged != str(error):
                self._logged = str(error)
                log.warning("%s", error)
        return False

    def _connect(self) -> SessionStore:
        if self._store is None:
            if (search := self._search) is not None:
                managed.remote_access(folder=search.server.folder)  # Unlike a reviver, this starts a stopped store.
                if search.server.folder not in revivers:
                    revivers[search.server.folder] = partial(search.revive, expose=True)
                    threading.Thread(target=_watch_lease, args=(search,), daemon=True).start()
            self._store = SessionStore(connect(self._ticket.address, create=False), self._ticket.session)
            self._silent_since = linux.steady_time()
        return self._store

    def _service_is_missing(self, store: SessionStore) -> bool:
        asked_at = linux.steady_time()
        services, here = store.records.heartbeats(role="SERVICE"), socket.gethostname()
        heartbeats = {(each.uid, each.counter) for each in services if each.host != here or is_listening(each.uid)}
        now = linux.steady_time()
        if now - asked_at > LEASE / 4:  # The store was away, though it gave no error.
            self._silent_since = now
        if self._heartbeats is not None and heartbeats - self._heartbeats:
            # A new heartbeat shows only that its service lived after the last look, which may precede an outage.
            self._silent_since, self._heard_at = now, self._asked_at
            # The next job would wait for the dead services that this one has replaced. A live one writes again.
            if dead := [uid for uid, _ in self._replaced & heartbeats]:
                store.records.drop_heartbeats(dead)
        if ended_here := [each.uid for each in services if (each.uid, each.counter) not in heartbeats]:
            store.records.drop_heartbeats(ended_here)
        self._heartbeats, self._asked_at = heartbeats, asked_at
        # The store's holder goes first, so that both are in one place and many jobs do not start a service at once.
        goes_first = self._search is not None and self._search.holds()
        timeout = (LEASE / 2 if heartbeats else 0.0) + (0.0 if goes_first else LEASE / 4)
        is_due = now - self._silent_since >= timeout and now - self._started_at > _RESTART_INTERVAL
        return is_due and not self._runs_service

    def _start_service(self) -> None:
        self._started_at = self._silent_since = linux.steady_time()
        self._replaced = self._heartbeats or set()
        log.info("The Session's service now runs on %s, in this job.", socket.gethostname())
        environment = SubmitEnvironment.capture(self._ticket.address).environment
        self._service = control.spawn(self._session_folder, environment | {HOST_VARIABLE: self._ticket.pilot})

    def _may_leave(self, since: float) -> bool:
        """After the agent's end: whether the work is done, or a service elsewhere will replace this pilot."""
        now = linux.steady_time()
        waited = now - max(since, self._agents_seen_at)
        if not self._files.has_agents():
            if self._runs_service:
                self._ticket_path.unlink(missing_ok=True)  # It holds the password, and no service may see the job end.
                self._files.mark_ended()
        elif self._runs_service:
            # Those agents may have died with their nodes. If the job's script did too, only a cancel ends the job.
            self._agents_seen_at = now
            return False
        elif waited > _OTHER_AGENTS_TIMEOUT:  # The pilot goes on without this node.
            return True
        if waited > _WIND_UP_TIMEOUT or self._runs_service:
            return waited > _WIND_UP_TIMEOUT
        # The job's other standby may run the service, and need the store for a moment longer.
        if self._heard_at > since and not (self._search is not None and self._search.holds()):
            return True
        if self._heard_at > since + HEARTBEAT_INTERVAL or (self._service is not None and self._service.poll() == 0):
            return True
        records = self._connect().records
        pilots = records.pilots(uid=self._ticket.pilot)
        if all(pilot.state in FINAL for pilot in pilots):
            return True
        is_watched = linux.steady_time() - self._heard_at < 2 * HEARTBEAT_INTERVAL and self._service is None
        return is_watched and not any(manager.unfinished for manager in records.managers())


def _watch_lease(search: Search) -> None:
    """A call to a server on a dead host takes long to fail, and its lease can be lapsing meanwhile."""
    while True:
        search.revive(expose=True, only_in_doubt=True)
        time.sleep(HEARTBEAT_INTERVAL / 2)


if __name__ == "__main__":
    for _number in linux.STOP_SIGNALS:  # The batch system signals all of a job. The agent's last reports need a store.
        signal.signal(_number, lambda *_: None)
    logging.basicConfig(format="%(asctime)s %(levelname)s Standby: %(message)s", level=logging.INFO)
    with contextlib.suppress(FileNotFoundError):  # The pilot has been given up, or its Session deleted.
        Standby(Path(sys.argv[1]).absolute()).run()
