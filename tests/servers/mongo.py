"""A real `mongod`, and a replica set of three, on loopback."""

import socket
import subprocess
from pathlib import Path

import pymongo
from pymongo.errors import PyMongoError

from pilot.managed_db.fetch import find_mongod
from tests.servers import Server, free_port, wait_for


class Mongod(Server):
    """One server. After `kill()` or `stop()`, `start()` brings it back on the same port with the same data."""

    def __init__(self, folder, *options, cache_gb=0.25):
        self._cache_gb = cache_gb
        self.folder = Path(folder)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"mongodb://{self.address}"
        self._options = options
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        self.launch()
        self.wait_until_listening()
        return self

    def launch(self):
        """Start the process, without waiting for it."""
        if self.running:
            return
        data = self.folder / "data"
        data.mkdir(parents=True, exist_ok=True)
        command = [find_mongod(), "--dbpath", data, "--bind_ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--nounixsocket", "--quiet", "--wiredTigerCacheSizeGB", str(self._cache_gb)]
        command += ["--setParameter", "diagnosticDataCollectionEnabled=false", *self._options]
        with open(self.folder / "mongod.log", "ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def wait_until_listening(self):
        def listening():
            if not self.running:
                raise RuntimeError(f"mongod ended:\n{self._log_tail()}")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_for(listening, lambda: f"mongod does not listen:\n{self._log_tail()}")

    def command(self, *arguments):
        """Run an admin command on this very server."""
        with pymongo.MongoClient(self.url, directConnection=True, timeoutMS=20_000) as client:
            return client.admin.command(*arguments)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def stop(self):
        if self.running:
            self._process.terminate()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                self.kill()

    def _log_tail(self):
        return (self.folder / "mongod.log").read_text(errors="replace")[-3000:]


class ReplicaSet(Server):
    """Three members that elect a new primary within a few seconds."""

    def __init__(self, folder):
        self.members = [Mongod(Path(folder) / f"member{n}", "--replSet", "test", "--oplogSize", "64") for n in range(3)]
        self.url = f"mongodb://{','.join(member.address for member in self.members)}/?replicaSet=test"

    def start(self):
        for member in self.members:
            member.launch()
        for member in self.members:
            member.wait_until_listening()
        config = {
            "_id": "test",
            "members": [{"_id": n, "host": member.address} for n, member in enumerate(self.members)],
            "settings": {"electionTimeoutMillis": 1500, "heartbeatIntervalMillis": 250},
        }
        self.members[0].command("replSetInitiate", config)
        # Until every member has its copy, the loss of the primary could leave nobody to elect.
        wait_for(
            lambda: sorted(map(_role, self.members)) == ["primary", "secondary", "secondary"], self._describe_roles
        )
        return self

    def primary(self):
        """The member that takes writes, after an election if need be."""
        return wait_for(lambda: next((m for m in self.members if _role(m) == "primary"), None), self._describe_roles)

    def stop(self):
        for member in self.members:
            member.kill()  # an orderly stop would wait 15 s for clients to leave

    def _describe_roles(self):
        return f"The members are {[_role(member) for member in self.members]}"


def _role(member):
    try:
        with pymongo.MongoClient(member.url, directConnection=True, timeoutMS=500) as client:
            hello = client.admin.command("hello") if member.running else {}
    except PyMongoError:
        hello = {}
    return "primary" if hello.get("isWritablePrimary") else "secondary" if hello.get("secondary") else "absent"
