"""The private MongoDB behind `Session("managed")` and `pilot db`.

It always demands a password and TLS, and keeps its port, so a URL stays good across restarts and exposure.
The server runs on whichever host needed it and found no live holder; see `pilot.model.holding`.
"""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from pilot.model.errors import DatabaseError, IncorrectState
from pilot.model.holding import Holder, Move, Phase, Wish
from pilot.store.host_link import HostLink, Owner
from pilot.store.lease import LOOPBACK, LeaseFiles, where
from pilot.system.state_folder import home

from .seeking import Finding, Search
from .server import Server, with_authority
from .site import FolderLock

log = logging.getLogger("pilot")
_START_SECONDS = 180  # A lease may have to lapse, and recovery after a crash can be slow on a network file system.
_NOTE_AFTER = 5.0
_MOST_STARTS = 10  # of holders that end at once


@dataclass(frozen=True)
class Status:
    state: Literal["stopped", "running", "unreachable"]
    folder: Path
    host: str | None = None  # the host that holds the files
    port: int | None = None
    exposed: bool = False
    pid: int | None = None  # of mongod, if it is on this host
    job: str | None = None  # the batch job that it runs in


@dataclass(frozen=True)
class RemoteAccess:
    """What a pilot on another host needs. Write `certificate` to a file there, and connect to `url_for(file)`."""

    host: str
    port: int
    url: str = field(repr=False)
    certificate: str = field(repr=False)

    def url_for(self, certificate_file: str | os.PathLike[str], tunnel_port: int | None = None) -> str:
        """The complete URL. `tunnel_port` is a port on the pilot's loopback that leads to the server."""
        address = f"@{self.host}:{self.port}/"
        url = self.url if tunnel_port is None else self.url.replace(address, f"@{LOOPBACK}:{tunnel_port}/")
        return with_authority(url, certificate_file)


class _Place(NamedTuple):
    holder: Holder
    route: str  # the address at which this host reaches it


def start(expose: bool = False) -> str:
    """Start the server or find it running, and give its URL, password included.

    `expose` makes it listen on every interface until it is stopped, which restarts a running server.
    """
    server = _server()
    return _url(server, _ensure(server, expose))


def remote_access(expose: bool = True, folder: Path | None = None) -> RemoteAccess:
    """Start and expose the server if need be. With `expose=False`, the result may only be good for a tunnel."""
    server = _server(folder)
    holder = _ensure(server, expose).holder
    host = holder.addresses[0]
    return RemoteAccess(host, holder.port, server.url(host, holder.port), server.authority.read_text())


def stop() -> bool:
    """Stop the server on whichever host it runs, and keep its data. False if it was not running."""
    server = _server()
    with _explaining(server):
        if (owner := HostLink(server.folder).released_owner()) is not None:
            if owner.host != socket.gethostname():
                raise _owned_elsewhere(server, owner, "Run `pilot db stop` there.")
            return _end_released(server)
        if LeaseFiles(server.folder).read() is None:
            return False
        search, was_running = Search(server.folder), False
        for _ in _attempts(search):
            move, lease, holder = finding = search.look()
            if lease is None:
                continue
            if lease.phase is Phase.STOPPED:
                _await_exit(server, holder)
                break
            if not lease.phase.is_held:
                search.files.rename(lease, lease._replace(renewals=lease.renewals + 1, phase=Phase.STOPPED))
            elif move in (Move.LOCKED, Move.UNPROVEN):
                raise _refusal(server, finding)
            elif move is not Move.TAKE:
                was_running = was_running or holder.uid != search.started
                search.files.ask(holder.uid, Wish.STOP)
            elif not search.is_starting:
                search.take(lease, exposed=False, stop=True)
        return was_running


def status() -> Status:
    """Say whether the managed database is running, and where. This starts nothing."""
    server = _server()
    if (holder := _holder(server)) is None:
        return Status("stopped", server.folder)
    route = _route(server, holder)
    answers = route is not None and server.answers(route, holder.port)
    mongods = server.processes()[1] if holder.host == socket.gethostname() else []
    place = holder.host, holder.port, holder.exposed, mongods[0].pid if mongods else None, holder.job
    return Status("running" if answers else "unreachable", server.folder, *place)


def url() -> str:
    """The URL of the running server, password included. It starts nothing."""
    server = _server()
    if (holder := _holder(server)) is None:
        raise IncorrectState(f"The managed database in {server.folder} is not running. Run `pilot db start`.")
    if (route := LOOPBACK if holder.host == socket.gethostname() else _route(server, holder)) is None:
        raise DatabaseError(
            f"The managed database in {server.folder} belongs to {where(holder)}, and does not answer from here. "
            "Run `pilot db start`."
        )
    return _url(server, _Place(holder, route))


def _server(folder: Path | None = None) -> Server:
    return Server(folder or (home() / "mongodb").resolve())


def _url(server: Server, place: _Place) -> str:
    return with_authority(server.url(place.route, place.holder.port), server.authority)


def _holder(server: Server) -> Holder | None:
    """Who holds the store, as far as this host can tell at once."""
    here = socket.gethostname()
    if (owner := HostLink(server.folder).released_owner()) is not None:
        return _as_holder(server, owner) if owner.host != here or any(server.processes()) else None
    if (found := LeaseFiles(server.folder).read()) is None or not found[0].phase.is_held:
        return None
    return None if found[1].host == here and FolderLock(server.folder).is_free() else found[1]


def _route(server: Server, holder: Holder) -> str | None:
    listens = holder.exposed or holder.host == socket.gethostname()
    return LeaseFiles(server.folder).route_to(holder) if listens else None


def _ensure(server: Server, expose: bool) -> _Place:
    with _explaining(server):
        search = Search(server.folder)
        search.files.create()
        for _ in _attempts(search):
            if (owner := HostLink(server.folder).released_owner()) is not None:
                if (place := _use_released(server, owner, expose)) is not None:
                    return place
                expose = expose or owner.exposed
            found = search.files.read()
            gave_up = found is not None and found[0].holder == search.started and not found[0].phase.is_held
            if gave_up and (failure := server.failure()):
                raise DatabaseError(f"The managed database cannot start: {failure}")
            move, _, holder = finding = search.step(expose)
            if move in (Move.UNREACHABLE, Move.LOCKED, Move.UNPROVEN):
                raise _refusal(server, finding)
            if move is Move.USE and search.route is not None and server.admits_user(search.route, holder.port):
                return _Place(holder, search.route)
    raise AssertionError("`_attempts` ends by raising")


def _attempts(search: Search) -> Iterator[None]:
    """Paces a loop, says once what it waits for, and raises in the end."""
    began, noted = time.monotonic(), False
    while (waited := time.monotonic() - began) < _START_SECONDS:
        yield
        if search.starts > _MOST_STARTS:
            raise DatabaseError(f"The managed database cannot start: {search.server.last_words()}")
        found = search.files.read() if waited > _NOTE_AFTER and not noted else None
        if found is not None and found[0].phase.is_held and found[1].host != socket.gethostname():
            log.warning("Waiting for the managed database on %s to answer, or for its lease to lapse.", where(found[1]))
            noted = True
        time.sleep(0.05 if waited < _NOTE_AFTER else 0.25)
    raise DatabaseError(f"The managed database did not answer in {_START_SECONDS} s. See {search.server.log}.")


def _await_exit(server: Server, holder: Holder) -> None:
    """A holder and its supervisor end a moment after letting go."""
    deadline = time.monotonic() + _NOTE_AFTER
    while holder.host == socket.gethostname() and any(server.processes()) and time.monotonic() < deadline:
        time.sleep(0.02)


def _refusal(server: Server, finding: Finding) -> DatabaseError:
    holder = finding.holder
    if finding.move is Move.UNREACHABLE:
        problem = f"This host cannot connect to its port {holder.port}."
        if holder.job is None:
            advice = "Work there, or run `pilot db stop` here and try again, which moves it to this host."
        else:
            advice = (
                "Its work goes on, and any host can open it once the job has ended. Until then, run your command "
                f"in the job: srun --jobid={holder.job} --overlap --nodelist={holder.host} --ntasks=1 pilot status"
            )
    else:
        cause, stale = "this file system's locks do not reach other hosts", f"{server.folder / 'holder'}"
        if finding.move is Move.LOCKED:
            cause, stale = "it still holds the folder's lock", f"{stale} and {server.folder / 'server.lock'}"
        problem = f"That holder has fallen silent, but {cause}, so its server may still write."
        advice = f"Run `pilot db start` there, or try again later. If that host is down for good, delete {stale}."
    return DatabaseError(f"The managed database in {server.folder} belongs to {where(holder)}. {problem} {advice}")


@contextlib.contextmanager
def _explaining(server: Server) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatabaseError(f"Cannot use {server.folder}: {error}. Set PILOT_HOME to another folder.") from error


# A server that the first release started has no lease, so only its own host can show that it has stopped.


def _use_released(server: Server, owner: Owner, expose: bool) -> _Place | None:
    """The place of that server. None once it has been ended, so that a holder can replace it."""
    holder = _as_holder(server, owner)
    if owner.host == socket.gethostname():
        if not expose and server.processes()[0] and server.answers(LOOPBACK, holder.port):
            return _Place(holder, LOOPBACK)
        server.prepare()  # Its clients still need it if no other can be started.
        _end_released(server)
        return None
    if not owner.exposed:
        raise _owned_elsewhere(
            server, owner, "It listens only there: work there, or run `pilot db start --expose` there."
        )
    if not server.answers(owner.host, holder.port):
        raise _owned_elsewhere(server, owner, "It does not answer from here: work there, or run `pilot db stop` there.")
    return _Place(holder, owner.host)


def _end_released(server: Server) -> bool:
    link = HostLink(server.folder)
    with server.exclusive():
        if link.released_owner() is None:  # Another process has done it, and a holder may run by now.
            return False
        was_running = server.end()
        link.path.unlink(missing_ok=True)
    return was_running


def _as_holder(server: Server, owner: Owner) -> Holder:
    return Holder("", owner.host, addresses=(owner.host,), port=server.port, exposed=owner.exposed)


def _owned_elsewhere(server: Server, owner: Owner, advice: str) -> DatabaseError:
    return DatabaseError(
        f"The managed database in {server.folder} belongs to the host {owner.host!r}. {advice} "
        f"If that host is down or was renamed, and no mongod uses the folder, delete {HostLink(server.folder).path}."
    )
