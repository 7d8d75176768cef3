"""A real Slurm: a controller on `head`, the login hosts `login` and `login2`, and the nodes `n1` to `n3`.

Each node claims 2 cores of 2 threads, 2000 MB and 2 GPUs. Memory is counted: 100 MB a CPU, unless a job asks.
"""

import contextlib
import os
import stat
import subprocess

from tests.servers import lacking, network, program, wait_for

_PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "mpiexec"]
_PACKAGES = "slurmctld slurmd slurm-client munge openmpi-bin libpmix-dev"


def missing():
    """Why this machine cannot run the cluster, or None."""
    return lacking(_PROGRAMS, _PACKAGES) or network.missing()


class Slurm(network.Network):
    """Slurm's commands work on any host, through `on()` or `run()`. The one partition is `debug`.

    Keyword arguments add to or replace lines of slurm.conf. There are no cgroups: Slurm binds no CPUs,
    and does not end a process that left its job's tree.
    """

    def __init__(self, **settings):
        super().__init__()
        self.environment["SLURM_CONF"] = str(self.folder / "slurm.conf")
        self._settings = settings
        self._daemons = {}

    def start(self):
        super().start()
        self._configure()
        key, socket = self.folder / "munge.key", self.folder / "munge.socket"
        key.touch(mode=0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._spawn("head", "munged", "--foreground", f"--socket={socket}", *files)
        wait_for(socket.exists, self.logs)
        self._spawn("head", "slurmctld", "-D", "-c")
        for node in network.NODES:
            self._spawn(node, "slurmd", "-D", "-c")
        wait_for(self._all_idle, self.logs)
        return self

    def jobs(self):
        """The state of each job in the queue, by id."""
        return dict(line.split() for line in self.run("head", "squeue", "--noheader", "--format=%i %T").splitlines())

    def cancel_jobs(self):
        """Empty the queue, so that the next test finds an idle cluster."""
        if jobs := self.jobs():
            self.run("head", "scancel", *jobs)
        wait_for(lambda: not self.jobs(), lambda: f"Still queued: {self.jobs()}")

    def delete(self, job):
        self.run("head", "scancel", job)

    @contextlib.contextmanager
    def suspended(self, job):
        self.run("head", "scontrol", "suspend", job)
        yield
        self.run("head", "scontrol", "resume", job)

    @contextlib.contextmanager
    def refusing(self):
        """Within the block, new jobs are refused for a reason that passes."""
        self.run("head", "scontrol", "update", "PartitionName=debug", "State=DRAIN")
        try:
            yield
        finally:
            self.run("head", "scontrol", "update", "PartitionName=debug", "State=UP")

    def kill_node(self, node):
        """KILL all on `node`, and tell the controller, which would otherwise take minutes to notice."""
        self.kill_processes(node)
        self._daemons.pop((node, "slurmd")).wait()
        self.run("head", "scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=killed")

    def start_node(self, node):
        """Bring a killed node back. This does not wait for it."""
        self._spawn(node, "slurmd", "-D", "-c")

    def reset(self):
        """Empty the queue, end the user's processes on the login hosts, and bring killed nodes back."""
        self.kill_processes(*network.LOGINS)  # A service that lived on might submit again.
        killed = [node for node in network.NODES if (node, "slurmd") not in self._daemons]
        for node in killed:
            self.start_node(node)
        self.cancel_jobs()
        if killed:
            wait_for(self._all_idle, self.logs)

    def logs(self):
        """The end of each daemon's log."""
        return "\n".join(f"{log.name}:\n{log.read_text()[-2000:]}" for log in sorted(self.folder.glob("*.log")))

    def stop(self):
        super().stop()
        while self._daemons:
            self._daemons.popitem()[1].wait()

    def _all_idle(self):
        if any(daemon.poll() is not None for daemon in self._daemons.values()):
            raise RuntimeError(f"A daemon ended.\n{self.logs()}")
        sinfo = [*self.on("head"), "sinfo", "--noheader", "--Node", "--format=%T"]
        return subprocess.run(sinfo, capture_output=True, text=True).stdout.split() == ["idle"] * len(network.NODES)

    def _spawn(self, host, name, *arguments):
        with open(self.folder / f"{name}-{host}.log", "ab") as log:
            # With a test's PILOT_HOME, the daemon would be ended with that test.
            command = [*self.on(host), "env", "--unset=PILOT_HOME", program(name), *arguments]
            self._daemons[host, name] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _configure(self):
        folder = self.folder
        for name in ["state", *(f"{kind}-{node}" for kind in ("spool", "tmp") for node in network.NODES)]:
            (folder / name).mkdir()
        for node in network.NODES:
            (folder / f"tmp-{node}").chmod(0o1777)
        for index in range(2):  # Slurm sets CUDA_VISIBLE_DEVICES only for character devices
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        if int(subprocess.check_output([program("slurmd"), "-V"]).split()[1][:2]) >= 24:
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")  # or it would use the machine's
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "head",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.socket",
            "MailProg": program("true"),
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "TmpFS": folder / "tmp-%n",  # PMIx fails if nodes share one
            "JobCompType": "jobcomp/filetxt",
            "JobCompLoc": folder / "finished-jobs",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "DefMemPerCPU": 100,
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",  # else a job takes 3 s to start
            "SlurmdParameters": "config_overrides",  # the nodes claim more CPUs than the machine may have
            "ReturnToService": 2,
            "KillWait": 5,
            "GresTypes": "gpu",
            "NodeName": "n[1-3] Sockets=1 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=2000 Gres=gpu:2",
            "PartitionName": "debug Nodes=ALL Default=YES MaxTime=60",
        } | self._settings
        (folder / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
