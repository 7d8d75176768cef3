"""A chaos run on the tests' Slurm, with the managed store, as a user who is not root."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.chaos.cluster_faults import KINDS, ClusterChaos
from tests.chaos.plan import LEASE
from tests.chaos.trial import Trial
from tests.servers import network, slurm

EMPTY_AFTER = 120  # The queue must be empty so many seconds after the script has ended.
CHECKOUT = Path(__file__).parents[2]
# The logs must show that the faults have had these effects.
TRACES = {
    "submissions refused": ("service.log", "refused for now"),
    "services started in jobs": ("agent.log", "service now runs on"),
}


class ClusterTrial(Trial):
    def __init__(self, plan):
        super().__init__(plan, "slurm")
        self.cluster = slurm.Slurm()

    def run(self):
        folder = self.plan.folder
        (folder / "log").touch()
        for path in (folder, folder / "log"):
            os.chown(path, network.UID, network.UID)
        with self.cluster:
            try:
                problems = self.work(ClusterChaos(self.plan, self.cluster, self.as_user))
                if self.evidence is None:
                    return problems
                self.run_as_user("pilot", "db", "stop")
                problems += self.await_no_processes()
            finally:
                (folder / "slurm").mkdir()
                for log in self.cluster.folder.glob("*.log"):
                    shutil.copy(log, folder / "slurm")
        problems += [f"there was no {kind}" for kind in KINDS if self.plan.faults and not self.faults[kind]]
        problems += [f"there were no {what}" for what, count in self.traces().items() if self.plan.faults and not count]
        return [*self.audit(), *problems]

    def as_user(self, host, module, *arguments):
        """The command that runs a Python module on that host."""
        folder = self.plan.folder
        settings = {"PILOT_HOME": folder / "home", "PILOT_DB_URL": "managed", "PILOT_LEASE": LEASE}
        settings |= {"PILOT_BOOKINGS": folder / "bookings", "PYTHONWARNINGS": "ignore"}
        variables = [f"{name}={value}" for name, value in settings.items()]
        python = [sys.executable, "-m", module, *arguments]
        return [*self.cluster.on(host, user=True), "env", f"--chdir={CHECKOUT}", *variables, *python]

    def run_as_user(self, module, *arguments):
        done = subprocess.run(self.as_user("login2", module, *arguments), capture_output=True, text=True, timeout=600)
        if done.returncode:
            raise RuntimeError(f"{module} exited with {done.returncode}: {done.stderr}")

    def settle(self):
        """Nobody closes the Session, and the login hosts keep what they run, so the jobs must end by themselves."""
        deadline = time.monotonic() + EMPTY_AFTER
        while (jobs := self.cluster.jobs()) and time.monotonic() < deadline:
            time.sleep(1)
        return [f"job {job} is left in the queue, {state}" for job, state in jobs.items()]

    def read_store(self):
        self.run_as_user("tests.chaos.stored", path := self.plan.folder / "stored")
        return pickle.loads(path.read_bytes())

    def processes(self):
        hosts = (*network.LOGINS, *network.NODES)
        return [pid for host in hosts for pid in self.cluster.pids(host) if _owner(pid) == network.UID]

    def traces(self):
        home = self.plan.folder / "home"
        return {
            what: sum(path.read_text(errors="replace").count(words) for path in home.rglob(name))
            for what, (name, words) in TRACES.items()
        }

    def summary(self):
        effects = ", ".join(f"{count} {what}" for what, count in self.traces().items())
        return f"{super().summary()}\n  {len(self.evidence.pilots)} pilots, {effects}"


def _owner(pid):
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid
    return None
