"""Units that a test can watch and release, and ways to hurt the processes around them."""

import contextlib
import itertools
import os
import subprocess

import apsw
import psutil

from pilot import FINAL
from tests.servers import require
from tests.support import eventually

LEASE = 4
NOTICED_WITHIN = 5


class Gate:
    """A unit that appends its process id to a file, again and again, until the test lets it end."""

    def __init__(self, folder, name="gate"):
        self._log, self._key = folder / f"{name}.log", folder / f"{name}.open"
        self._log.touch()

    def unit(self, before="", **fields):
        loop = f"until echo $$ >>'{self._log}'; [ -e '{self._key}' ]; do sleep 0.1; done"
        return {"command": f"{before}\n{loop}; echo $$", **fields}

    @property
    def tries(self):
        """The writers in turn. Two tries at once would alternate."""
        return [int(pid) for pid, _ in itertools.groupby(self._log.read_text().split())]

    def await_try(self, number=1):
        return eventually(lambda: self.tries[number - 1 :], what=f"try {number}")[0]

    def open(self):
        self._key.touch()


def agent_of(pilot):
    return psutil.Process(eventually(lambda: pilot.resource_detail["nodes"])[0]["pid"])


def service_of(session):
    return psutil.Process(eventually(lambda: session.status()["service"])["pid"])


def finals(unit):
    return [entry.state for entry in unit.state_history if entry.state in FINAL]


@contextlib.contextmanager
def write_lock(url):
    """Keep every other process from writing to a SQLite store."""
    with contextlib.closing(apsw.Connection(url.removeprefix("sqlite:///"))) as db:
        db.set_busy_timeout(60_000)
        db.execute("BEGIN IMMEDIATE")
        yield


def pause(process):
    """Stop a process, at a moment when it does not hold SQLite's write lock."""
    url = os.environ["PILOT_DB_URL"]
    with write_lock(url) if url.startswith("sqlite") else contextlib.nullcontext():
        process.suspend()
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def require_namespaces():
    refused = subprocess.run(["unshare", "--uts", "--mount", "--net", "true"], capture_output=True).returncode
    require(refused and "Namespaces need root (in a container, a privileged one)")
