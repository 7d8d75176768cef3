"""A private sshd that lets the current user in with a throwaway key."""

import contextlib
import os
import pwd
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.servers import Server, free_port, kill_all, lacking, network, program, wait_for

_MARK = "TEST_SSHD_FOLDER"
_HIDE_FOLDER = 'mount -t tmpfs private "$0"; exec "$@"'
_PASS_CONNECTION = (
    "import socket, sys; server = socket.create_connection(('127.0.0.1', sys.argv[1]));"
    "socket.send_fds(socket.socket(fileno=1), [b'.'], [server.fileno()])"
)


def missing(private=False):
    """Why this machine cannot run the server, or None. A `private` folder needs root."""
    return lacking(["sshd", "ssh", "ssh-keygen"], "openssh-server") or (network.missing() if private else None)


def missing_bash():
    """Why the server's commands would not read `.bashrc`, or None."""
    return None if pwd.getpwuid(os.getuid()).pw_shell.endswith("/bash") else "This needs bash as the login shell"


class Sshd(Server):
    """`ssh -F <config> testhost` logs in, and so does plain `ssh testhost` with the folder `bin` first on PATH.

    With a `cluster` (a `Network` or `Slurm`) it runs on `login`. A client outside reaches it all the same, but
    its commands cannot connect back without a tunnel. `private` is a folder that is an empty tmpfs to its
    commands, whose files the client cannot see. They get `environment`, and `home` as their HOME.
    """

    host = "testhost"

    def __init__(self, folder, cluster=None, private=None, environment=None):
        self.folder = Path(folder)
        self.config = self.folder / "ssh_config"
        self.bin = self.folder / "bin"
        self.home = self.folder / "home"
        self.port = free_port()
        self._prefix = cluster.on("login") if cluster else []
        self._private = private
        self._environment = {"HOME": self.home, _MARK: self.folder}
        self._environment |= (cluster.environment if cluster else {}) | (environment or {})
        self._process = None

    def start(self):
        for folder in filter(None, [self.bin, self.home, self._private]):
            Path(folder).mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        for key in (self.folder / "host_key", self.folder / "user_key"):
            if not key.exists():
                subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self._configure_server()
        self._configure_client()
        hide = ["unshare", "--mount", "sh", "-ec", _HIDE_FOLDER, self._private] if self._private else []
        command = [*self._prefix, *hide, program("sshd"), "-D", "-e", "-f", self.folder / "sshd_config"]
        log = self.folder / "sshd.log"
        with open(log, "wb") as output:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        wait_for(lambda: "Server listening" in log.read_text(), log.read_text, timeout=20)
        return self

    def run(self, script):
        """The output of a shell script run over ssh."""
        command = [self.bin / "ssh", self.host, script]
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True).stdout

    def sessions(self):
        """The server's process for each open connection. For a user who is not root, its parent only waits."""
        found = {child.pid: child for child in self._descendants() if _is_live_sshd(child)}
        for child in list(found.values()):
            with contextlib.suppress(psutil.NoSuchProcess):
                found.pop(child.ppid(), None)
        return list(found.values())

    def drop_connections(self):
        """Break every open connection and tunnel. Detached commands and the server go on."""
        kill_all(lambda: [child.pid for child in self.sessions()])

    def stop(self):
        """End the server and everything that was started through it, detached or not."""
        if self._process:
            self.drop_connections()
            self._process.kill()
            self._process.wait()
            self._process = None
            kill_all(self._commands)

    def _descendants(self):
        return psutil.Process(self._process.pid).children(recursive=True) if self._process.poll() is None else []

    def _commands(self):
        everyone = psutil.process_iter(["environ"])
        return [process.pid for process in everyone if (process.info["environ"] or {}).get(_MARK) == str(self.folder)]

    def _configure_server(self):
        (self.home / ".bashrc").write_text("cd\n")  # sshd starts in the account's real home
        _write_options(
            self.folder / "sshd_config",
            ListenAddress=f"127.0.0.1:{self.port}",
            HostKey=self.folder / "host_key",
            AuthorizedKeysFile=self.folder / "user_key.pub",
            AuthenticationMethods="publickey",
            StrictModes="no",  # the keys are below a folder that all can write to
            PidFile="none",
            MaxStartups=100,
            Subsystem="sftp internal-sftp",
            SetEnv=" ".join(f'"{name}={value}"' for name, value in self._environment.items()),
        )

    def _configure_client(self):
        (self.folder / "known_hosts").write_text(f"{self.host} {(self.folder / 'host_key.pub').read_text()}")
        connect = shlex.join([*self._prefix, sys.executable, "-Sc", _PASS_CONNECTION, str(self.port)])
        _write_options(
            self.config,
            Host=self.host,
            HostName="127.0.0.1",
            Port=self.port,
            HostKeyAlias=self.host,
            UserKnownHostsFile=self.folder / "known_hosts",
            IdentityFile=self.folder / "user_key",
            IdentityAgent="none",
            KexAlgorithms="curve25519-sha256",  # the default takes several times as long
            BatchMode="yes",
            **({"ProxyCommand": connect, "ProxyUseFdpass": "yes"} if self._prefix else {}),
        )
        for name in ("ssh", "scp", "sftp"):
            client = shlex.join([shutil.which(name, path=os.defpath), "-F", str(self.config)])
            (self.bin / name).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
            (self.bin / name).chmod(0o755)


class SshdOfUser(Sshd):
    """On a cluster's `login`, it lets in only the cluster's user, who is not root."""

    def __init__(self, cluster):
        super().__init__(cluster.user_folder(), cluster)
        self._prefix = cluster.on("login", user=True)
        self._cluster = cluster

    def _configure_client(self):
        super()._configure_client()
        for home in (self.home, self._cluster.home):  # A job's login shell has the account's own.
            (home / ".bash_profile").write_text(f"PATH=$PATH:{self._cluster.folder}/bin\n")
        for path in (self.folder / "host_key", self.home):
            os.chown(path, network.UID, network.UID)


def _write_options(path, **options):
    path.write_text("".join(f"{name} {value}\n" for name, value in options.items()))


def _is_live_sshd(process):
    try:
        return process.name().startswith("sshd") and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
