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
class _Claim:
    """Which host may run the server. It lasts until `stop()`, and so outlives a crash of that host."""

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
        claim = _read_claim(server)
        if claim and not claim.is_ours:
            raise _held_elsewhere(server, claim, "Run `pilot db stop` there.")
        was_running = server.end()
        _claim_file(server).unlink(missing_ok=True)
        return was_running


def status() -> Status:
    server = _server()
    claim = _read_claim(server)
    keepers, mongods = server.processes() if claim and claim.is_ours else ([], [])
    if claim is None or (claim.is_ours and not keepers and not mongods):
        return Status("stopped", server.folder)
    answers = (claim.is_ours or claim.exposed) and server.answers(claim.route)
    pid = mongods[0].pid if mongods else None
    return Status("running" if answers else "unreachable", server.folder, claim.host, server.port, claim.exposed, pid)


def url() -> str:
    """The URL of the running server, password included. It starts nothing."""
    server = _server()
    claim = _read_claim(server)
    if claim and not claim.is_ours:
        _reach(server, claim)
    elif claim is None or not any(server.processes()):
        raise IncorrectState(f"The managed database in {server.folder} is not running. Run `pilot db start`.")
    return _url(server, claim)


def _server() -> Server:
    return Server((home() / "mongodb").resolve())


def _url(server: Server, claim: _Claim) -> str:
    return with_authority(server.url(claim.route), server.authority)


def _ensure(server: Server, expose: bool) -> _Claim:
    with _exclusive(server):
        fresh = _write_claim(server, _Claim(socket.gethostname(), exposed=False), replace=False)
        claim = _read_claim(server)
        if claim is None:
            raise DatabaseError("Another host is stopping the managed database. Try again.")
        if not claim.is_ours:
            _reach(server, claim)
            return claim
        wanted = _Claim(claim.host, claim.exposed or expose)
        keepers, _ = server.processes()
        if keepers and wanted == claim:
            server.wait_until_ready()
            return claim
        try:
            _restart(server, wanted)
        except Exception:
            if keepers:  # its local clients still need it
                _restart(server, claim)
            else:
                server.end()
                if fresh:
                    _claim_file(server).unlink()
            raise
        return wanted


def _restart(server: Server, claim: _Claim) -> None:
    mongod = server.prepare()
    server.end()
    _write_claim(server, claim, replace=True)
    server.launch(mongod, claim.exposed)
    server.wait_until_ready()


def _reach(server: Server, claim: _Claim) -> None:
    if not claim.exposed:
        raise _held_elsewhere(
            server, claim, "It listens only there: work there, or run `pilot db start --expose` there."
        )
    if not server.answers(claim.host):
        raise _held_elsewhere(server, claim, "It does not answer from here: work there, or run `pilot db stop` there.")


def _held_elsewhere(server: Server, claim: _Claim, advice: str) -> DatabaseError:
    return DatabaseError(
        f"The managed database in {server.folder} belongs to the host {claim.host!r}. {advice} "
        f"If that host is down or was renamed, and no mongod uses the folder, delete {_claim_file(server)}."
    )


@contextlib.contextmanager
def _exclusive(server: Server) -> Iterator[None]:
    """Exclude this host's other callers. Cluster file systems often lock per host, so the claim excludes the rest."""
    try:
        with open(private_folder(server.folder) / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
    except OSError as error:
        raise DatabaseError(f"Cannot use {server.folder}: {error}. Set PILOT_HOME to another folder.") from error


def _claim_file(server: Server) -> Path:
    return server.folder / "host"


def _read_claim(server: Server) -> _Claim | None:
    try:
        return _Claim(**json.loads(os.readlink(_claim_file(server))))
    except FileNotFoundError:
        return None


def _write_claim(server: Server, claim: _Claim, replace: bool) -> bool:
    """The claim is the text of a symbolic link, which is made whole or not at all, also over NFS."""
    path = _claim_file(server)
    draft = path.with_name(f".host-{claim.host}")
    if replace:
        draft.unlink(missing_ok=True)
    try:
        os.symlink(json.dumps(asdict(claim)), draft if replace else path)
    except FileExistsError:
        return False
    if replace:
        draft.replace(path)
    return True
