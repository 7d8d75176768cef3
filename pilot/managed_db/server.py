"""The files and processes of the managed MongoDB. `holder.py` starts and stops the server."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import psutil
import pymongo
from pymongo.errors import OperationFailure, PyMongoError

from pilot.model.errors import DatabaseError
from pilot.store.address import SECRET_VARIABLES
from pilot.store.lease import LOOPBACK, with_server
from pilot.system.state_folder import open_private_log, private_folder, write_private

from .fetch import find_mongod, require_extra
from .holder import Plan

_USER = "pilot"
_NOT_INHERITED = (*SECRET_VARIABLES, "PILOT_ID", "PILOT_TREE")  # The last two mark processes that end with a pilot.
_STOP_SECONDS = 30
_AUTHENTICATION_FAILED = 18
# The default is half of the host's memory. The smaller size is the least that MongoDB takes.
_CACHE_GIGABYTES, _CACHE_GIGABYTES_IN_JOB = 1, 0.25


class Server:
    """The server whose files are in `folder`. Methods on processes see only this host's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.authority = folder / "ca.pem"
        self.log = folder / "mongod.log"
        self._failures = folder / "failures"
        self._key_option = f"--keyFile={folder / 'key'}"

    @property
    def port(self) -> int:
        return int(self._read("port"))

    def url(self, host: str, port: int) -> str:
        """The URL of the server at that place, which lacks only the path of the authority's certificate."""
        login = f"{_USER}:{quote(self._read('password'), safe='')}"
        return with_server(f"mongodb://{login}@/?authSource=admin&directConnection=true&tls=true", host, port)

    def processes(self) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """The holders with their supervisors, and the mongods. Unlike a pid file, a command line cannot be stale."""
        supervisors: list[psutil.Process] = []
        mongods: list[psutil.Process] = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.uids().real == os.getuid() and self._key_option in (words := process.cmdline()):
                    (supervisors if str(self._failures) in words else mongods).append(process)
        return supervisors, mongods

    def prepare(self) -> Path:
        """Create any missing certificates, secrets and folders, and return the path of `mongod`."""
        with self.exclusive():
            self._create_files()
        # A node may lack the PATH or the cache folder of the host that ran the server last, and cannot fetch another.
        record = self.folder / "program"
        last = os.fsdecode(record.read_bytes()) if record.exists() else ""
        if shutil.which("mongod") is None and os.access(last, os.X_OK):
            return Path(last)
        if str(mongod := find_mongod()) != last:
            write_private(record, os.fsencode(mongod))
        return mongod

    def _create_files(self) -> None:
        certificate = self.folder / "server.pem"
        if not (self.authority.exists() and certificate.exists()):
            require_extra("cryptography", "A managed database")
            from .tls import make_certificates

            authority, server = make_certificates()
            self.authority.unlink(missing_ok=True)  # an interruption must not leave a pair that does not match
            write_private(certificate, server)
            write_private(self.authority, authority)
        for name, value in (("password", secrets.token_hex(24)), ("key", secrets.token_hex(24)), ("port", _port())):
            if not (self.folder / name).exists():
                write_private(self.folder / name, f"{value}\n".encode())
        private_folder(self.folder / "data")

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Exclude other processes that set the folder up, those of the first release included."""
        with open(private_folder(self.folder) / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked

    def free_port(self) -> int:
        """The usual port, or another if that is taken on this host."""
        return port if _is_free(port := self.port) else _port()

    def command(self, mongod: Path, port: int, in_job: bool) -> list[str]:
        return [
            str(mongod),
            f"--dbpath={self.folder / 'data'}",
            f"--port={port}",
            "--nounixsocket",
            "--auth",
            self._key_option,
            "--setParameter=enableLocalhostAuthBypass=false",
            "--tlsMode=requireTLS",
            f"--tlsCertificateKeyFile={self.folder / 'server.pem'}",
            f"--tlsCAFile={self.authority}",
            "--tlsAllowConnectionsWithoutCertificates",
            f"--wiredTigerCacheSizeGB={_CACHE_GIGABYTES_IN_JOB if in_job else _CACHE_GIGABYTES}",
            "--setParameter=diagnosticDataCollectionEnabled=false",
            "--quiet",
            "--slowms=10000",
        ]

    def start_holder(self, plan: Plan) -> int:
        """Start a holder, detached, and return the id of its supervisor."""
        # `processes` knows a holder by these arguments, and the first release takes it for its own supervisor.
        command = [sys.executable, "-P", "-m", "pilot.managed_db.holder", str(self._failures), self._key_option]
        with open_private_log(self.log) as log:
            done = subprocess.run(
                command,
                input=msgspec.msgpack.encode(plan),
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
                start_new_session=True,
            )
        if done.returncode:
            raise DatabaseError(f"The managed database cannot start: {self.last_words()}")
        return int(done.stdout.split()[-1])

    def failure(self) -> str | None:
        """Why the last holder's server did not start, if it did not."""
        with contextlib.suppress(OSError, IndexError, ValueError):
            return self._diagnose(int(self._failures.read_text().split()[-1]))
        return None

    def last_words(self) -> str:
        return f"{_last_error(self.log)} See {self.log}."

    def answers(self, host: str, port: int) -> bool:
        try:
            with self._client(host, port) as client:
                client.admin.command("ping")
        except (PyMongoError, DatabaseError, OSError):
            return False
        return True

    def end(self) -> bool:
        """End the processes, and say whether there were any."""
        found = False
        while any(processes := self.processes()):  # a supervisor may have started a mongod meanwhile
            found = True
            for process in (*processes[0], *processes[1]):
                _end(process)
        return found

    def admits_user(self, host: str, port: int) -> bool:
        """Whether the user can log in. If the server does not know the password, it is told."""
        try:
            with self._client(host, port) as client:
                client.admin.command("ping")
        except OperationFailure as error:
            if error.code == _AUTHENTICATION_FAILED:
                with self.exclusive():
                    if not self.answers(host, port):
                        self._set_password(host, port)
            return False
        except PyMongoError:
            return False
        return True

    def _set_password(self, host: str, port: int) -> None:
        """The key file opens MongoDB's internal account, so the server never has to run without authentication."""
        internal = {"username": "__system", "password": self._read("key"), "authSource": "local"}
        try:
            with self._client(host, port, timeoutMS=30_000, **internal) as client:
                action = "updateUser" if client.admin.command("usersInfo", _USER)["users"] else "createUser"
                client.admin.command(
                    action, _USER, pwd=self._read("password"), roles=["root"], writeConcern={"j": True}
                )
        except PyMongoError as error:
            # The server may be moving, or a host whose locks do not reach this one may have made the user.
            if isinstance(error, OperationFailure) and error.code == _AUTHENTICATION_FAILED:
                raise DatabaseError(f"Cannot set the managed database's password: {error}. See {self.log}.") from error

    def _client(self, host: str, port: int, **options: Any) -> pymongo.MongoClient[dict[str, Any]]:
        url = with_authority(self.url(host, port), self.authority)
        return pymongo.MongoClient(url, **{"timeoutMS": 3000, **options})

    def _diagnose(self, code: int) -> str:
        if code == 48:
            return f"port {self.port} is taken. Free it, or delete {self.folder / 'port'} to move to another."
        if code == -signal.SIGILL:
            return "this processor lacks instructions that mongod needs (AVX, or ARMv8.2). Use another host."
        return f"mongod exited with code {code}: {self.last_words()}"

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text().strip()
        except OSError as error:
            raise DatabaseError(f"{error}. Run `pilot db stop`, then `pilot db start`.") from error


def with_authority(url: str, authority: str | os.PathLike[str]) -> str:
    return f"{url}&tlsCAFile={quote(os.fspath(authority))}"


def _port() -> int:
    """A free port below the ephemeral range, where no client will take it while the server is down."""
    while not _is_free(port := 20_000 + secrets.randbelow(12_000)):
        pass
    return port


def _is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A dead server's connections do not count.
        probe.bind((LOOPBACK, port))
        return True
    return False


def _end(process: psutil.Process) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
        process.resume()
        # A zombie's other threads may still hold the files.
        while process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
            if time.monotonic() > deadline:
                process.kill()  # the journal makes this safe
            time.sleep(0.02)


def _last_error(log: Path) -> str:
    for line in reversed(log.read_text(errors="replace").splitlines()):
        try:
            entry = json.loads(line)
        except ValueError:
            return line  # from before mongod's logging began
        if isinstance(entry, dict) and entry.get("s") in ("E", "F") and entry.get("c") != "ASSERT":
            return f"{entry.get('msg')} {entry.get('attr', '')}"[:500]
    return "it logged no error."
