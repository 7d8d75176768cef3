"""Runs a pilot's agents from this process, for a Session whose service may be anywhere."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from pilot.client.connection import waits
from pilot.client.connection.connection import Connection
from pilot.client.connection.mirror import record_of
from pilot.launchers import JobState, JobStatus, Launch, joined, launcher_for
from pilot.launchers.batch.allocation import system_of
from pilot.launchers.start_failure import conceal, start_failure
from pilot.model import messages
from pilot.model.errors import BadParameter, DatabaseError, DoesNotExist, IncorrectState, PilotException
from pilot.model.features import Feature
from pilot.model.records import Manager, Pilot, PilotSpec
from pilot.model.states import FINAL, State
from pilot.store import connect
from pilot.store.address import Address
from pilot.store.session_store import SessionStore
from pilot.system.batch_job import current_job
from pilot.system.heartbeat import HEARTBEAT_INTERVAL, LEASE
from pilot.system.state_folder import private_folder, write_private
from pilot.system.uids import new_uid

from .session import reconnect_at, state_of
from .session_state import SessionState

_POLL_INTERVAL = 0.2
_REQUEST_TIMEOUT = 10.0
_ENDING_TIMEOUT = 45.0
_OF_A_NEW_JOB = ("nodes", "queue", "project", "batch_options")


class Joined(NamedTuple):
    """A pilot that `join` runs: its `uid`, `state` and `reason`, and the `hosts` and `cores` that it has."""

    uid: str
    state: State
    reason: str | None
    hosts: tuple[str, ...]
    cores: int


class Joiner:
    """Runs one joined pilot. It attaches to the Session only briefly, since an attached client reads every entry."""

    def __init__(self, address: Address, session: str, fields: Mapping[str, Any]) -> None:
        """Check the Session and the description, and record the pilot."""
        self._address, self._session, self._uid = address, session, f"pilot.{new_uid()}"
        self._counter, self._offered = 0, set[str]()
        self._services: tuple[set[tuple[str, int]], float] = set(), time.monotonic()
        self._job: str | None = None
        self._status = JobStatus(JobState.PENDING)
        self._store = SessionStore(connect(address, create=False), session)
        try:
            self._submit(fields)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._store.backend.close()

    def run(self, should_stop: Callable[[], bool], on_active: Callable[[Joined], None]) -> Joined:
        """Return once the agents and all their units' processes have ended."""
        try:
            self._job = job = self._launcher.launch()
        except (PilotException, OSError) as error:
            self._status = JobStatus(JobState.GONE, str(error), crashed=True)
            return self._report_end()
        with _stopped_with_this_process(int(job.split()[-2])):
            stopping, active, checked = False, False, 0.0
            while (status := self._launcher.status(job)).state is not JobState.GONE:
                self._status = status
                if not stopping and (stopping := should_stop()):
                    self._cancel("`pilot join` was interrupted")
                if time.monotonic() - checked >= HEARTBEAT_INTERVAL or not active:
                    checked = time.monotonic()
                    with contextlib.suppress(PilotException):  # The agents know what to do without their store.
                        self._check_in()
                    if not active and (active := self._pilot.active_at is not None):
                        on_active(self._summary(State.ACTIVE, None))
                time.sleep(_POLL_INTERVAL)
        self._status = status
        return self._report_end()

    def _submit(self, fields: Mapping[str, Any]) -> None:
        found = self._store.records.session()
        if found is not None and found.closed:
            raise BadParameter(f"The Session {self._session!r} is closed, so a pilot would find no work.")
        away = found is not None and found.host != socket.gethostname() and not os.path.isdir(found.folder)
        with self._attached() as state:
            connection = state.connection
            if away:
                write_private(connection.folder / joined.AWAY, b"")
            if not connection.peers.support(Feature.JOINED_PILOTS, "", ()):
                raise IncorrectState(
                    f"The service of the Session {self._session!r} runs an earlier version of Pilot, which cannot be "
                    "joined. Try again once its pilots and scripts have ended, or use a new Session."
                )
            own, folder = _own_spec(state, fields), private_folder(connection.folder / "pilots" / self._uid)
            self._launcher = launcher_for(Launch(self._session, self._uid, own, self._address, folder))
            resource, root = f"{joined.SCHEME}://{socket.gethostname()}", self._launcher.root()
            description = json.dumps(json.loads(own.description) | {"resource": resource}, sort_keys=True).encode()
            spec = replace(own, resource=resource, sandbox=root, origin=None, description=description)
            try:
                private_folder(Path(root))
                joined.marker(spec, self._uid).touch()
            except OSError as error:
                raise BadParameter(f"The sandbox folder {root} is not writable ({error}). Choose another.") from None
            managers = connection.mirror.manager_records()
            owner = next((each.uid for each in managers if not each.scheduler), None)
            if owner is None:
                connection.request(messages.PutManager(Manager(owner := f"pmgr.{new_uid()}")))
            self._pilot = Pilot(self._uid, owner, spec)
            self._send_heartbeat()
            connection.request(messages.SubmitPilots([self._pilot]))
            self._send_heartbeat()  # The service may have been slow to start.
            wanting = self._without_offer(managers)
            if wanting and len(refusals := self._offer(connection, wanting)) == len(wanting):
                self._status = JobStatus(JobState.GONE)
                self._send_heartbeat()
                connection.request(messages.CancelPilots([self._uid], "no UnitManager could take it"))
                raise refusals[0]

    def _check_in(self) -> None:
        """Send the heartbeat, and do what the Session's records call for."""
        records = self._store.records
        self._send_heartbeat()
        self._pilot = next(iter(records.pilots(uid=self._uid)), self._pilot)
        if self._job is not None and (self._pilot.kill or self._pilot.state in FINAL):
            self._launcher.cancel(self._job)
        services = {(each.uid, each.counter) for each in records.heartbeats(role=messages.Role.SERVICE.name)}
        if services - self._services[0]:
            self._services = services, time.monotonic()
        wanting = self._without_offer(records.managers()) if self._pilot.live else []
        if wanting or time.monotonic() - self._services[1] > LEASE:
            self._services = services, time.monotonic()
            with self._attached() as state:
                self._offer(state.connection, wanting)
                # An attached client starts a service if there is none, and this request waits for one.
                state.connection.request(messages.CancelPilots([]))

    def _without_offer(self, managers: list[Manager]) -> list[str]:
        return [each.uid for each in managers if each.scheduler and not each.hidden and each.uid not in self._offered]

    def _offer(self, connection: Connection, managers: list[str]) -> list[BadParameter]:
        """Add the pilot to these UnitManagers. Returns the refusals of those whose scheduler takes no more."""
        refusals = []
        for manager in managers:
            try:
                connection.request(messages.AddPilots(manager, [self._uid]))
            except BadParameter as error:
                refusals.append(error)
            self._offered.add(manager)
        return refusals

    def _cancel(self, reason: str) -> None:
        """Have the service stop the agents, which a signal to `srun` would kill. Without it, send the signal."""
        try:
            with self._attached() as state, state.connection.giving_up_after(_REQUEST_TIMEOUT):
                state.connection.request(messages.CancelPilots([self._uid], reason))
        except PilotException:
            self._launcher.cancel(self._job or "")

    def _send_heartbeat(self) -> None:
        self._counter += 1
        status, host, pid = self._status, socket.gethostname(), os.getpid()
        log = conceal(self._launcher.log(), self._address) if status.state is JobState.GONE else ""
        name = around.id if (around := current_job()) else f"{host} {pid}"
        job = messages.JoinedJob(name, status.state.value, status.reason, status.crashed, log)
        self._store.records.heartbeat(
            messages.Heartbeat(self._uid, messages.Role.AGENT, self._counter, host, pid, job=job)
        )

    def _report_end(self) -> Joined:
        """Tell the service that the job is gone, and return how it has recorded the pilot's end."""
        (self._launcher.request.folder / "ticket").unlink(missing_ok=True)  # It may hold a password.
        try:
            with self._attached() as state:
                connection, deadline = state.connection, time.monotonic() + _ENDING_TIMEOUT
                tracked = connection.mirror.pilots[self._uid]
                while record_of(tracked).state not in FINAL:
                    if time.monotonic() > deadline:
                        raise DatabaseError("its service does not answer")
                    self._send_heartbeat()
                    waits.wait_until(connection, lambda: record_of(tracked).state in FINAL, HEARTBEAT_INTERVAL)
                self._pilot = record_of(tracked)
                self._store.records.drop_heartbeats([self._uid])
        except DoesNotExist:
            return self._summary(State.CANCELED, "its Session was deleted")
        except PilotException as error:
            ending = start_failure(self._launcher.log(), self._status.reason or "its agents ended", self._address)
            return self._summary(State.FAILED, f"{ending}, and the Session could not be told: {error}")
        return self._summary(self._pilot.state, self._pilot.reason)

    def _summary(self, state: State, reason: str | None) -> Joined:
        nodes = self._pilot.nodes
        return Joined(self._uid, state, reason, tuple(each.host for each in nodes), sum(each.cores for each in nodes))

    @contextlib.contextmanager
    def _attached(self) -> Iterator[SessionState]:
        with reconnect_at(self._address, self._session) as session:
            yield state_of(session)


def _own_spec(state: SessionState, fields: Mapping[str, Any]) -> PilotSpec:
    """The spec by which this process starts the agents."""
    if given := [name for name in _OF_A_NEW_JOB if fields.get(name)]:
        raise BadParameter(f"A pilot that joins takes what it runs in, so it cannot choose its {given[0]}.")
    # Each task of a parallel step runs its own `pilot join`, which must not take the other tasks' nodes too.
    in_job = system_of(os.environ) is not None and os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1"
    (spec,) = state.pilot_specs([{"resource": "allocation" if in_job else "localhost", "idle_timeout": 60, **fields}])
    if spec.resource not in ("allocation", "localhost"):
        raise BadParameter(
            f"A pilot that joins runs where it is started, so its resource is 'localhost' or 'allocation', and not "
            f"{spec.resource!r}. `pilot add` starts one elsewhere."
        )
    return replace(spec, local=False)


@contextlib.contextmanager
def _stopped_with_this_process(pid: int) -> Iterator[None]:
    """Send SIGTERM to `pid` if this process dies in the block. A batch system may kill only its own process group."""
    command = ["bash", "--norc", "-c", 'read -r || kill -TERM "$0"', str(pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        yield
        watcher.kill()
