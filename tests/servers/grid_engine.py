"""A real Grid Engine: the master on `head`, and the nodes `n1` to `n3`, each with 4 slots and 2000 MB to give."""

import contextlib
import re
import subprocess
from pathlib import Path

from tests.servers import network, wait_for

_UNPACKED = (Path(__file__).parents[2] / ".tools/gridengine").resolve()
_PROGRAMS, _SHARED = _UNPACKED / "usr/lib/gridengine", _UNPACKED / "usr/share/gridengine"
# The master loads a library from /usr/lib/gridengine. Only the command's own mount namespace gets that folder.
_SHOW_LIBRARY = 'mount --no-mtab -t overlay -o "lowerdir=$0:/usr/lib" overlay /usr/lib; exec "$@"'
_RULES = {"smp": "$pe_slots", "mpi": "$fill_up", "pairs": "2", "whole": "4"}


def missing():
    """Why this machine cannot run the cluster, or None."""
    if not (_UNPACKED / ".complete").exists():
        return "No Grid Engine here: apt-get install libjemalloc2 libdb5.3 libhwloc15, and make .tools/gridengine"
    return network.missing()


class GridEngine(network.Network):
    """The one queue is `debug`. As at some sites, `qdel` kills only a job's process group; `login2` has no qconf."""

    def start(self):
        super().start()
        root = self.folder / "sge"
        self.environment |= {"SGE_ROOT": root, "SGE_CELL": "default", "SGE_QMASTER_PORT": 6444, "SGE_EXECD_PORT": 6445}
        for name in ("qsub", "qstat", "qdel", "qconf", "qselect", "qrsh", "qmod"):
            (self.folder / "bin" / name).symlink_to(_PROGRAMS / name)
        self._install(root)
        self._daemons = [self._spawn("head", "sge_qmaster")]
        wait_for(lambda: not subprocess.run(self._command("qconf", "-sh"), capture_output=True).returncode, self.logs)
        self._configure()
        self._daemons += [self._spawn(node, "sge_execd") for node in network.NODES]
        wait_for(lambda: len(re.findall(r"^debug@.* lx-\S+ *$", self._admin("qstat", "-f"), re.M)) == 3, self.logs)
        return self

    def jobs(self):
        """The state of each job in the queue, by id."""
        return {words[0]: words[4] for words in map(str.split, self._admin("qstat", "-u", "*").splitlines()[2:])}

    def delete(self, job):
        self._admin("qdel", job)

    @contextlib.contextmanager
    def suspended(self, job):
        self._admin("qmod", "-sj", job)
        yield
        self._admin("qmod", "-usj", job)

    @contextlib.contextmanager
    def refusing(self):
        """Within the block, new jobs are refused for a reason that passes."""
        held = self.run("login", "qsub", "-terse", "-h", "-b", "y", "true", user=True).strip()
        self._set_global(max_u_jobs=1)
        try:
            yield
        finally:
            self._set_global(max_u_jobs=0)
            self.delete(held)

    @contextlib.contextmanager
    def memory_only_measured(self):
        """Within the block the queue has no amount of memory to give, as in a new installation."""
        self._admin("qconf", "-dattr", "queue", "complex_values", "mem_free=2000M", "debug")
        try:
            yield
        finally:
            self._admin("qconf", "-aattr", "queue", "complex_values", "mem_free=2000M", "debug")

    def reset(self):
        self.kill_processes(*network.LOGINS)
        if jobs := self.jobs():
            subprocess.run(self._command("qdel", *jobs), capture_output=True)
        wait_for(lambda: not self.jobs(), lambda: f"Still queued: {self.jobs()}\n{self.logs()}")

    def logs(self):
        files = sorted([*self.folder.glob("*.log"), *self.folder.glob("sge/**/messages")])
        return "\n".join(f"{log}:\n{log.read_text()[-2000:]}" for log in files)

    def stop(self):
        super().stop()
        for daemon in getattr(self, "_daemons", ()):
            daemon.wait()

    def _install(self, root):
        common = root / "default/common"
        for folder in (common, root / "spool", root / "qmaster/job_scripts", root / "execd", root / "utilbin"):
            folder.mkdir(parents=True)
        architecture = subprocess.check_output([_SHARED / "util/arch"], text=True).strip()
        (root / "utilbin" / architecture).symlink_to(_PROGRAMS)
        (common / "act_qmaster").write_text("head\n")
        places = {"spooling_params": root / "spool", "qmaster_spool_dir": root / "qmaster", "binary_path": _PROGRAMS}
        (common / "bootstrap").write_text(
            _changed((_SHARED / "default-bootstrap").read_text(), admin_user="none", **places)
        )
        self._global = _changed(
            (_SHARED / "default-configuration").read_text(),
            execd_spool_dir=root / "execd",
            mailer="/bin/true",
            min_uid=0,
            min_gid=0,
            load_report_time="00:00:02",
            execd_params="ENABLE_ADDGRP_KILL=false",
        )
        self._admin("spoolinit", "berkeleydb", "libspoolb", root / "spool", "init")
        self._admin("spooldefaults.bin", "configuration", self._file("global", self._global))
        self._admin("spooldefaults.bin", "complexes", _SHARED / "util/resources/centry")
        self._admin("spooldefaults.bin", "usersets", _SHARED / "util/resources/usersets")
        self._admin("spooldefaults.bin", "managers", "root")

    def _configure(self):
        hosts = ",".join(network.ADDRESSES)
        self._admin("qconf", "-as", hosts)
        self._admin("qconf", "-ah", ",".join(["login", *network.NODES]))
        counted = re.sub(r"(?m)^(mem_free .* YES +)NO", r"\1YES", self._admin("qconf", "-sc"))
        self._admin("qconf", "-Mc", self._file("complexes", f"{counted}gpu gpu INT <= YES YES 0 0\n"))
        for name, rule in _RULES.items():
            template = (_SHARED / "util/resources/pe/mpi").read_text()
            text = _changed(template, pe_name=name, allocation_rule=rule, control_slaves="TRUE", slots=99)
            self._admin("qconf", "-Ap", self._file(name, text))
        queue = _changed(
            self._admin("qconf", "-sq"),
            qname="debug",
            hostlist=" ".join(network.NODES),
            load_thresholds="NONE",
            pe_list=" ".join(_RULES),
            slots=4,
            h_rt="1:00:00",
            complex_values="mem_free=2000M,gpu=2",
        )
        self._admin("qconf", "-Aq", self._file("queue", queue))
        often = {"schedule_interval": "0:0:1", "flush_submit_sec": 1, "job_load_adjustments": "NONE"}
        self._admin("qconf", "-Msconf", self._file("scheduler", _changed(self._admin("qconf", "-ssconf"), **often)))

    def _set_global(self, **settings):
        text = _changed(self._admin("qconf", "-sconf"), **settings)
        self._admin("qconf", "-Mconf", self._file("global", text))

    def _file(self, name, text):
        (path := self.folder / name).write_text(text)
        return path

    def _command(self, name, *arguments, host="head"):
        variables = ["env", "--unset=PILOT_HOME", f"LD_LIBRARY_PATH={_PROGRAMS}", "SGE_ND=1"]
        library = (
            ["sh", "-ec", _SHOW_LIBRARY, str(_PROGRAMS.parent)] if name.startswith(("spool", "sge_qmaster")) else []
        )
        return [*self.on(host), *library, *variables, str(_PROGRAMS / name), *map(str, arguments)]

    def _admin(self, *command):
        done = subprocess.run(self._command(*command), capture_output=True, text=True, timeout=60)
        if done.returncode:
            raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _spawn(self, host, name):
        with open(self.folder / f"{name}-{host}.log", "ab") as log:
            return subprocess.Popen(self._command(name, host=host), stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _changed(text, **settings):
    for name, value in settings.items():
        text, count = re.subn(rf"(?m)^{name}\s.*", f"{name} {value}", text)
        assert count == 1, name
    return text
