"""The files and processes of the managed MongoDB. `control.py` decides when they start and stop."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil
import pymongo
from pymongo.errors import OperationFailure, PyMongoError

from pilot.model.errors import DatabaseError
from pilot.system import supervisor
from pilot.system.state_folder import private_folder, write_private

from .fetch import find_mongod, require_extra

LOOPBACK = "127.0.0.1"

_USER = "pilot"
_START_SECONDS = 120  # recovery after a crash can be slow on a network file system
_STOP_SECONDS = 30
_AUTHENTICATION_FAILED = 18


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

    def url(self, host: str) -> str:
        """The URL by the name `host`, which lacks only the path of the authority's certificate."""
        # The authority signed one certificate, so there is nothing for a check of the name to add.
        any_name = "" if host == LOOPBACK else "&tlsAllowInvalidHostnames=true"
        address = f"{_USER}:{quote(self._read('password'), safe='')}@{host}:{self.port}"
        return f"mongodb://{address}/?authSource=admin&directConnection=true&tls=true{any_name}"

    def processes(self) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """The supervisors and the mongods. A command line, unlike a pid file, cannot be stale or missing."""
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
        return find_mongod()

    def launch(self, mongod: Path, exposed: bool) -> None:
        command = [
            str(mongod),
            f"--dbpath={self.folder / 'data'}",
            f"--bind_ip={'0.0.0.0' if exposed else LOOPBACK}",
            f"--port={self.port}",
            "--nounixsocket",
            "--auth",
            self._key_option,
            "--setParameter=enableLocalhostAuthBypass=false",
            "--tlsMode=requireTLS",
            f"--tlsCertificateKeyFile={self.folder / 'server.pem'}",
            f"--tlsCAFile={self.authority}",
            "--tlsAllowConnectionsWithoutCertificates",
            "--wiredTigerCacheSizeGB=1",  # the default is half of a login node's memory
            "--setParameter=diagnosticDataCollectionEnabled=false",
            "--quiet",
            "--slowms=10000",
        ]
        # Without site packages the supervisor stays small. `processes` knows it by the path of the failures file.
        supervised = [sys.executable, "-I", "-S", supervisor.__file__, str(self.log), str(self._failures), *command]
        self._failures.unlink(missing_ok=True)
        nothing = subprocess.DEVNULL
        subprocess.run(supervised, stdin=nothing, stdout=nothing, stderr=nothing, cwd="/", start_new_session=True)

    def wait_until_ready(self) -> None:
        """Return once the user can log in on loopback. Raise if the server keeps failing."""
        deadline = time.monotonic() + _START_SECONDS
        earlier = len(self._exit_codes())
        while not (self._listens() and self._admits_user()):
            # One failure may be a race with the last threads of a killed server.
            if len(codes := self._exit_codes()) >= earlier + 2:
                raise DatabaseError(f"The managed database cannot start: {self._diagnose(codes[-1])}")
            if time.monotonic() > deadline:
                raise DatabaseError(f"The managed database did not answer in {_START_SECONDS} s. See {self.log}.")
            time.sleep(0.05)

    def answers(self, host: str) -> bool:
        try:
            with self._client(host) as client:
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

    def _admits_user(self) -> bool:
        try:
            with self._client(LOOPBACK) as client:
                client.admin.command("ping")
        except OperationFailure as error:
            if error.code == _AUTHENTICATION_FAILED:
                self._set_password()
            return False
        except PyMongoError:
            return False
        return True

    def _set_password(self) -> None:
        """The key file opens MongoDB's internal account, so the server never has to run without authentication."""
        internal = {"username": "__system", "password": self._read("key"), "authSource": "local"}
        try:
            with self._client(LOOPBACK, timeoutMS=30_000, **internal) as client:
                action = "updateUser" if client.admin.command("usersInfo", _USER)["users"] else "createUser"
                client.admin.command(
                    action, _USER, pwd=self._read("password"), roles=["root"], writeConcern={"j": True}
                )
        except PyMongoError as error:
            raise DatabaseError(f"Cannot set the managed database's password: {error}. See {self.log}.") from error

    def _client(self, host: str, **options: Any) -> pymongo.MongoClient[dict[str, Any]]:
        return pymongo.MongoClient(with_authority(self.url(host), self.authority), **{"timeoutMS": 3000, **options})

    def _listens(self) -> bool:
        """Whether the port is open. This is asked first, since PyMongo waits half a second after a refusal."""
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def _exit_codes(self) -> list[int]:
        return [int(code) for code in self._failures.read_text().split()] if self._failures.exists() else []

    def _diagnose(self, code: int) -> str:
        if code == 48:
            return f"port {self.port} is taken. Free it, or delete {self.folder / 'port'} to move to another."
        if code == -signal.SIGILL:
            return "this processor lacks instructions that mongod needs (AVX, or ARMv8.2). Use another host."
        return f"mongod exited with code {code}: {_last_error(self.log)} See {self.log}."

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text().strip()
        except OSError as error:
            raise DatabaseError(f"{error}. Run `pilot db stop`, then `pilot db start`.") from error


def with_authority(url: str, authority: str | os.PathLike[str]) -> str:
    return f"{url}&tlsCAFile={quote(os.fspath(authority))}"


def _port() -> int:
    """A free port below the ephemeral range, where no client will take it while the server is down."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port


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
