"""Deals a cluster's faults while the script runs."""

import contextlib
import threading
from collections import Counter
from dataclasses import dataclass

import psutil

from tests.chaos.faults import Chaos, read_log, spared_pilots
from tests.chaos.plan import LEASE, Tag
from tests.servers import network, program

KINDS = ("node death", "scancel", "suspension", "refusal", "link cut", "reaped login host", "reaped daemon")
# Each is a word of the command line of what Pilot runs beside the units.
DAEMONS = ("pilot.agent", "pilot.service", "pilot.service.standby", "pilot.managed_db.holder", "--dbpath")
SILENCE = 6 * LEASE  # An agent on another host counts as dead after so many seconds.
PROVEN = 3  # After so many ends in the log, the service knows that a pilot has run units.


class ClusterChaos(Chaos):
    """Each method that deals a fault returns its victim, or None if it finds none now."""

    stuck_after = 200  # A job waits two minutes for a node that died as it started.

    def __init__(self, plan, cluster, as_user):
        self.cluster, self.as_user = cluster, as_user
        self.login, self.due, self.ending = network.LOGINS[0], [], threading.Event()
        self.queued_job_was_last = False
        super().__init__(plan)
        self.struck = set()

    def script_command(self):
        return self.as_user(self.login, "tests.chaos.script", self.plan.folder / "plan")

    def finish(self):
        self.ending.set()
        super().finish()

    def strike(self, log):
        """The kinds take turns. Their number is fixed, or a slow machine would have no time left to work."""
        if self.faults.total() >= self.plan.faults:
            return
        self.due += [kind for kind in self.rng.sample(KINDS, len(KINDS)) if kind not in self.due]
        jobs = self.look(log)
        for kind in self.due:
            if victim := getattr(self, kind.replace(" ", "_"))(jobs):
                self.due.remove(kind)
                self.record(kind, victim)
                return

    def look(self, log):
        ends, spared = Counter(Tag.of(tag).pilot for event, _, tag in log if event == "end"), spared_pilots(log)
        jobs = []
        for line in self.slurm("squeue", "--noheader", "--format=%i|%j|%T|%N").splitlines():
            number, pilot, state, ranges = line.split("|")
            nodes = self.slurm("scontrol", "show", "hostnames", ranges).split() if "[" in ranges else ranges.split()
            jobs.append(Job(number, pilot, state, nodes, ends[pilot] > PROVEN, pilot in spared))
        return jobs

    def slurm(self, *command):
        return self.cluster.run("head", *command)

    def node_death(self, jobs):
        nodes = [node for node in network.NODES if _may_end([job for job in jobs if node in job.nodes])]
        if not nodes or set(network.NODES) & set(self.mending):
            return None
        node = self.rng.choice(nodes)
        self.freeze(node)
        self.struck.update(job.pilot for job in self.look([]) if node in job.nodes)
        self.cluster.kill_node(node)
        self.mend(node, self.rng.uniform(3, 30), lambda: self.cluster.start_node(node))
        return node

    def scancel(self, jobs):
        """Three pilots in a row that ran nothing would rightly stop the autoscaler."""
        queued = [job for job in jobs if job.state == "PENDING" and not self.queued_job_was_last]
        if not (found := queued + [job for job in jobs if job.state != "COMPLETING" and _may_end([job])]):
            return None
        job = self.rng.choice(found)
        self.queued_job_was_last = job in queued
        self.struck.add(job.pilot)
        self.slurm("scancel", job.id)
        return job

    def suspension(self, jobs):
        if not (found := [job for job in jobs if job.state == "RUNNING"]) or "a job" in self.mending:
            return None
        job = self.rng.choice(found)

        def resume():
            if self.cluster.jobs().get(job.id) == "SUSPENDED":
                self.slurm("scontrol", "resume", job.id)

        try:
            self.slurm("scontrol", "suspend", job.id)
        except RuntimeError:  # It has just ended.
            return None
        self.mend("a job", seconds := self.length(), resume)
        return f"{job} for {seconds:.0f} s"

    def refusal(self, jobs):
        """The partition is drained as a job ends, so that its replacement is refused."""
        if "the partition" in self.mending or not (found := [job for job in jobs if _may_end([job])]):
            return None
        update = ("scontrol", "update", "PartitionName=debug")
        self.slurm(*update, "State=DRAIN")
        self.mend("the partition", seconds := self.rng.uniform(10, 30), lambda: self.slurm(*update, "State=UP"))
        return f"{self.scancel(found)} for {seconds:.0f} s"

    def link_cut(self, jobs):
        """The host keeps the file system. Agents that cannot reach the store for long enough are rightly given up."""
        host, seconds = self.rng.choice([self.login, *network.NODES]), self.length()
        if {"a link", host} & set(self.mending):
            return None
        if (is_long := seconds >= SILENCE) and not _may_end(jobs):
            return None
        link, working = (program("ip"), "link", "set", f"to-{host}"), {job.id for job in jobs if job.is_proven}

        def restore():
            for job in [*jobs, *self.look([])]:
                if is_long or (host in job.nodes and job.id not in working):  # Slurm cannot start a job there.
                    self.struck.add(job.pilot)
            self.slurm(*link, "master", "lan")

        self.slurm(*link, "nomaster")
        self.mend("a link", seconds, restore)
        return f"{host} for {seconds:.0f} s"

    def reaped_login_host(self, _jobs):
        if "the script" in self.mending or self.script.poll() is not None:
            return None
        self.freeze(*network.LOGINS)
        self.cluster.kill_processes(*network.LOGINS)
        reaped, self.login = self.login, self.rng.choice(network.LOGINS)
        self.mend("the script", 2 * LEASE, self.come_back)
        return reaped

    def come_back(self):
        """A script would revive the store and the service. So it stays away until the jobs have gone on without it."""
        known = {tag for _, _, tag in read_log(self.folder)}
        last = (self.folder / "acknowledged").read_text().split()[-1]
        while self.cluster.jobs() and not self.ending.wait(1):
            if any(tag not in known or (event, uid) == ("end", last) for event, uid, tag in read_log(self.folder)):
                break
        self.start_script()

    def reaped_daemon(self, jobs):
        word, pilots = self.rng.choice(DAEMONS), {job.pilot for job in jobs if _may_end([job])}
        found = []
        for process in self.processes(*network.LOGINS, *network.NODES):
            with contextlib.suppress(psutil.Error):
                pilot = process.environ().get("PILOT_ID") if word == "pilot.agent" else None
                is_daemon = any(each.partition("=")[0] == word for each in process.cmdline()[:5])
                if is_daemon and (word != "pilot.agent" or pilot in pilots):
                    found.append((process, pilot))
        if not found:
            return None
        victim, pilot = self.rng.choice(found)
        self.struck.add(pilot)
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
            return f"{word} {victim.pid} {pilot or ''}"
        return None

    def length(self):
        """Mostly brief, and at times longer than an agent may be silent."""
        return self.rng.uniform(2, 3 * LEASE) if self.rng.random() < 0.75 else self.rng.uniform(SILENCE, SILENCE + 15)

    def processes(self, *hosts):
        for pid in (pid for host in hosts for pid in self.cluster.pids(host)):
            with contextlib.suppress(psutil.NoSuchProcess):
                yield psutil.Process(pid)

    def freeze(self, *hosts):
        """A host's processes die at one instant, so none may see another's death."""
        for process in [*self.processes(*hosts)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()


@dataclass
class Job:
    id: str
    pilot: str
    state: str
    nodes: list
    is_proven: bool
    is_spared: bool

    def __str__(self):
        return f"job {self.id} ({self.pilot}, {self.state} on {','.join(self.nodes) or 'no node'})"


def _may_end(jobs):
    """Whether Pilot should bear the loss of all these jobs."""
    return any(job.is_proven for job in jobs) and not any(job.is_spared for job in jobs)
