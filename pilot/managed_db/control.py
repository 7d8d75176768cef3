"""The private MongoDB behind `Session("managed")` and `pilot db`.

It always demands a password and TLS, and keeps its port, so a URL stays good across restarts and exposure.
"""

import contextlib
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from pilot.model.errors import DatabaseError, IncorrectState
from pilot.system.state_folder import home, private_folder

from .server import LOOPBACK, Server, with_authority


@dataclass(frozen=True)
class Status:
    state: Literal["stopped", "running", "unreachable"]
    folder: Path
    host: str | None = None  # the host that holds the files
    port: int | None = None
    exposed: bool = False
    pid: int | None = None  # of mongod, if it is on this host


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


@dataclass(frozen=True)
class _Owner:
    """The host that may run the server. It stays the owner until `stop()`, even if it crashes."""

    host: str
    exposed: bool

    @property
    def is_ours(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def route(self) -> str:
        return LOOPBACK if self.is_ours else self.host


def start(expose: bool = False) -> str:
    """Start the server or find it running, and give its URL, password included.

    `expose` makes it listen on every interface until it is stopped, which restarts a running server.
    """
    server = _server()
    return _url(server, _ensure(server, expose))


def remote_access(expose: bool = True) -> RemoteAccess:
    """Start and expose the server if need be. With `expose=False`, the result may only be good for a tunnel."""
    server = _server()
    host = _ensure(server, expose).host
    return RemoteAccess(host, server.port, server.url(host), server.authority.read_text())


def stop() -> bool:
    """Stop the server, keep its data, and leave it for any host to start. False if it was not running."""
    server = _server()
    with _exclusive(server):
        owner = _read_owner(server)
        if owner and not owner.is_ours:
            raise _held_elsewhere(server, owner, "Run `pilot db stop` there.")
        was_running = server.end()
        _owner_file(server).unlink(missing_ok=True)
        return was_running


def status() -> Status:
    """Say whether the managed database is running, and where. This starts nothing."""
    server = _server()
    owner = _read_owner(server)
    supervisors, mongods = server.processes() if owner and owner.is_ours else ([], [])
    if owner is None or (owner.is_ours and not supervisors and not mongods):
        return Status("stopped", server.folder)
    answers = (owner.is_ours or owner.exposed) and server.answers(owner.route)
    pid = mongods[0].pid if mongods else None
    return Status("running" if answers else "unreachable", server.folder, owner.host, server.port, owner.exposed, pid)


def url() -> str:
    """The URL of the running server, password included. It starts nothing."""
    server = _server()
    owner = _read_owner(server)
    if owner and not owner.is_ours:
        _require_reachable(server, owner)
    elif owner is None or not any(server.processes()):
        raise IncorrectState(f"The managed database in {server.folder} is not running. Run `pilot db start`.")
    return _url(server, owner)


def _server() -> Server:
    return Server((home() / "mongodb").resolve())


def _url(server: Server, owner: _Owner) -> str:
    return with_authority(server.url(owner.route), server.authority)


def _ensure(server: Server, expose: bool) -> _Owner:
    with _exclusive(server):
        fresh = _write_owner(server, _Owner(socket.gethostname(), exposed=False), replace=False)
        owner = _read_owner(server)
        if owner is None:
            raise DatabaseError("Another host is stopping the managed database. Try again.")
        if not owner.is_ours:
            _require_reachable(server, owner)
            return owner
        wanted = _Owner(owner.host, owner.exposed or expose)
        supervisors, _ = server.processes()
        if supervisors and wanted == owner:
            server.wait_until_ready()
            return owner
        try:
            _restart(server, wanted)
        except Exception:
            if supervisors:  # its local clients still need it
                _restart(server, owner)
            else:
                server.end()
                if fresh:
                    _owner_file(server).unlink()
            raise
        return wanted


def _restart(server: Server, owner: _Owner) -> None:
    mongod = server.prepare()
    server.end()
    _write_owner(server, owner, replace=True)
    server.launch(mongod, owner.exposed)
    server.wait_until_ready()


def _require_reachable(server: Server, owner: _Owner) -> None:
    if not owner.exposed:
        raise _held_elsewhere(
            server, owner, "It listens only there: work there, or run `pilot db start --expose` there."
        )
    if not server.answers(owner.host):
        raise _held_elsewhere(server, owner, "It does not answer from here: work there, or run `pilot db stop` there.")


def _held_elsewhere(server: Server, owner: _Owner, advice: str) -> DatabaseError:
    return DatabaseError(
        f"The managed database in {server.folder} belongs to the host {owner.host!r}. {advice} "
        f"If that host is down or was renamed, and no mongod uses the folder, delete {_owner_file(server)}."
    )


@contextlib.contextmanager
def _exclusive(server: Server) -> Iterator[None]:
    """Exclude this host's other callers. Cluster file systems often lock per host; the owner file excludes others."""
    try:
        with open(private_folder(server.folder) / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
    except OSError as error:
        raise DatabaseError(f"Cannot use {server.folder}: {error}. Set PILOT_HOME to another folder.") from error


def _owner_file(server: Server) -> Path:
    return server.folder / "host"


def _read_owner(server: Server) -> _Owner | None:
    try:
        return _Owner(**json.loads(os.readlink(_owner_file(server))))
    except FileNotFoundError:
        return None


def _write_owner(server: Server, owner: _Owner, replace: bool) -> bool:
    """The owner is stored as the text of a symbolic link, which is made whole or not at all, also over NFS."""
    path = _owner_file(server)
    draft = path.with_name(f".host-{owner.host}")
    if replace:
        draft.unlink(missing_ok=True)
    try:
        os.symlink(json.dumps(asdict(owner)), draft if replace else path)
    except FileExistsError:
        return False
    if replace:
        draft.replace(path)
    return True
