"""A reverse ssh tunnel from a pilot's host to the store.

All of a user's pilots on one host share it, also those of other Sessions, since sshd allows one connection only a few
commands at a time. It is a process of its own, which ends with its last user. Any user reopens it on the same port.
"""

import base64
import contextlib
import fcntl
import hashlib
import logging
import os
import re
import resource
import secrets
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec

from pilot.model.errors import PilotException
from pilot.system.state_folder import home, open_private_log, private_folder, write_private

from .routes import Endpoint

log = logging.getLogger(__name__)
_READY = "pilot-tunnel-ready"
_PORT_TRIES = 4
_TIMEOUT = 40.0
_CHECK_INTERVAL = 0.5
_RETRY_INTERVAL = 10.0
# Each user has a shared lock on the file $1, so `flock` returns once there is none. A user's own shared connection
# would go on forwarding, which the command $2 cancels. Nothing is written to stdin, and it never closes.
_HOLD = """exec {users}<>"$1"; cancel=$2; shift 2; ulimit -Sn hard
"$@" <&0 & flock $users &
wait -n; eval "timeout 20 $cancel" >/dev/null 2>&1; kill -KILL 0"""
# After a broken link, sshd may keep the old connection, and with it the port, for hours. The old command is found by
# its tag, and its sshd is ended. The new sshd needs a descriptor for each connection of each node.
_TAKE_PORT = """sshd_of() {
  local pid=$1
  while read -r _ name _ parent _ </proc/$pid/stat; do
    [[ $name = '(sshd'* ]] && { grep -qa @ /proc/$pid/cmdline && echo $pid; return; }  # The listener has no @.
    pid=$parent
  done
} 2>/dev/null
own=$(sshd_of $$)
for old in $(grep -lsxzF "PILOT_TUNNEL=$1" /proc/[0-9]*/environ | cut -d/ -f3); do
  stale=$(sshd_of $old); [ "$stale" = "$own" ] && stale=
  kill -KILL $old $stale 2>/dev/null
  for _ in {1..50}; do [ -e /proc/$old/fd/0 ] || [ -e /proc/${stale:-0}/exe ] && sleep 0.1; done
done
most=$(prlimit --pid "$own" --nofile --noheadings --raw --output=HARD 2>/dev/null) &&
  prlimit --pid "$own" --nofile="$most": 2>/dev/null
export PILOT_TUNNEL=$1; shift; exec "$@"
"""


class Forwarding(msgspec.Struct):
    server: Endpoint
    port: int  # on the remote host's loopback
    relayed: bool  # the next port is open to the other hosts of the remote network

    @property
    def forward(self) -> str:
        return f"127.0.0.1:{self.port}:{self.server}"


class Tunnel:
    """One pilot's use of the tunnel. `plan_file` tells a later service which port the pilot's agents were given."""

    def __init__(self, ssh: list[str], environment: Mapping[str, str], plan_file: Path) -> None:
        self._ssh, self._environment, self._plan_file = ssh, environment, plan_file
        self._closed, self._resuming = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def open(self, server: Endpoint, relayed: bool) -> int:
        """The port on the remote host that now leads to `server`."""
        if self._plan_file.exists():  # an earlier service got this far
            self.resume()
            return self._plan().port + relayed
        with _lock(self._file(server, relayed).with_suffix(".port"), fcntl.LOCK_EX) as last:
            # The ports are below the ephemeral range, so that no client takes one while the tunnel is down.
            fresh = (10_000 + 2 * secrets.randbelow(11_000) for _ in range(_PORT_TRIES))
            for port in (*map(int, last.read().split()), *fresh):
                plan = Forwarding(server, port, relayed)
                use = self._use(plan)
                if (problem := self._ensure_open(plan, 0)) is None:
                    last.truncate(0)
                    last.write(b"%d" % port)
                    write_private(self._plan_file, msgspec.json.encode(plan))
                    self._start_watching(plan, use)
                    return port + relayed
                use.close()
        raise PilotException(
            f"{self._ssh[-1]} cannot reach the database, and a tunnel from it failed: {problem}\n"
            "Have its sshd allow TCP forwarding, or use a MongoDB that it can reach."
        )

    def resume(self) -> None:
        """Keep the pilot's tunnel open from now on, if it has one."""
        with self._resuming:
            if self._thread is None and self._plan_file.exists():
                self._start_watching(plan := self._plan(), self._use(plan))

    def close(self) -> None:
        self._closed.set()

    def _plan(self) -> Forwarding:
        return msgspec.json.decode(self._plan_file.read_bytes(), type=Forwarding)

    def _file(self, *route: object) -> Path:
        """The stem of the files of a tunnel from this host. Other hosts may share the folder."""
        key = msgspec.json.encode([socket.gethostname(), self._ssh, *route])
        return private_folder(home() / "tunnels") / hashlib.blake2b(key, digest_size=8).hexdigest()

    def _use(self, plan: Forwarding) -> BinaryIO:
        """The tunnel lasts while this file is open."""
        return _lock(self._file(plan).with_suffix(".users"), fcntl.LOCK_SH)

    def _start_watching(self, plan: Forwarding, use: BinaryIO) -> None:
        self._thread = threading.Thread(target=self._keep_open, args=(plan, use), daemon=True)
        self._thread.start()

    def _keep_open(self, plan: Forwarding, use: BinaryIO) -> None:
        failures = 0
        with use:
            while not self._closed.is_set():
                try:
                    problem = self._ensure_open(plan, min(_CHECK_INTERVAL * failures, _RETRY_INTERVAL))
                except OSError as error:
                    problem = str(error)
                if problem and not failures:
                    log.warning("The tunnel from %s is down, and will be reopened: %s", self._ssh[-1], problem)
                failures = failures + 1 if problem else 0
                self._closed.wait(_CHECK_INTERVAL)

    def _ensure_open(self, plan: Forwarding, pause: float) -> str | None:
        """None if it is open, and otherwise ssh's message. No user tries within `pause` of another's failure."""
        stem = self._file(plan)
        with _lock(stem.with_suffix(".failure"), fcntl.LOCK_EX) as failure:
            try:
                running = _lock(stem.with_suffix(".running"), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            with running:
                last = failure.read().decode()
                if last and 0 <= time.time() - os.fstat(failure.fileno()).st_mtime < pause:
                    return last
                problem = self._connect(plan, stem, running)
                failure.truncate(0)
                failure.write((problem or "").encode())
                return problem

    def _connect(self, plan: Forwarding, stem: Path, running: BinaryIO) -> str | None:
        """Start the tunnel's process, which inherits the lock on `running`.

        ssh cannot drop the forwardings of the user's config and keep one from its command line. So the connection is
        made with none, and this one is added through the connection's control socket.
        """
        *options, host = self._ssh
        output = stem.with_suffix(".log")
        output.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            shared = self._shared_connection()
            path = shared or "./control"  # A socket's path must be short, so ssh runs in its folder.
            options += ["-S", path, "-oControlMaster=no"] if shared else ["-S", path, "-M", "-oControlPersist=no"]
            control = ["ssh", "-F", os.devnull, "-S", path, "-R", plan.forward, "-O"]
            cancel = shlex.join([*control, "cancel", "host"]) if shared else "true"
            hold = ["bash", "--norc", "-c", _HOLD, "tunnel", str(stem.with_suffix(".users")), cancel]
            idle, writer = os.pipe()
            with open(idle, "rb") as stdin, open(writer, "wb"), open_private_log(output) as said:
                process = subprocess.Popen(
                    [*hold, *options, host, _remote_command(plan, stem.name)],
                    stdin=stdin,
                    stdout=said,
                    stderr=said,
                    pass_fds=(running.fileno(), writer),
                    cwd=folder,
                    env=self._environment,
                    start_new_session=True,
                )
            deadline = time.monotonic() + _TIMEOUT
            while _READY.encode() not in output.read_bytes() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            problem = output.read_text(errors="replace").strip() or "ssh gave no answer"
            if _READY in problem:
                code, problem = self._ask([*control, "forward", "host"], folder)
                if code == 0:
                    threading.Thread(target=process.wait, daemon=True).start()
                    return None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return problem or "ssh refused the forwarding"

    def _shared_connection(self) -> str | None:
        """The control socket of the user's own connection to the host, if one is open."""
        *options, host = self._ssh
        path = re.search(r"^controlpath (.+)$", self._ask([*options, "-G", host])[1], re.MULTILINE)
        if path is None or not (master := re.search(r"pid=(\d+)", self._ask([*options, "-O", "check", host])[1])):
            return None
        with contextlib.suppress(OSError):  # It needs a descriptor for each connection of each node.
            most = resource.prlimit(int(master[1]), resource.RLIMIT_NOFILE)[1]
            resource.prlimit(int(master[1]), resource.RLIMIT_NOFILE, (most, most))
        return path[1]

    def _ask(self, command: list[str], folder: str = "/") -> tuple[int, str]:
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=self._environment,
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            return 1, "ssh gave no answer"
        return done.returncode, done.stdout.decode(errors="replace").strip()


def relay_command(*arguments: object) -> list[str]:
    """The command that runs relay.py on another host. It is plain enough for any login shell."""
    source = base64.b64encode(zlib.compress(Path(__file__).with_name("relay.py").read_bytes())).decode()
    program = f'import base64, zlib; exec(zlib.decompress(base64.b64decode("{source}")))'
    return ["python3", "-I", "-c", program, *map(str, arguments)]


def _remote_command(plan: Forwarding, tag: str) -> str:
    """A command, rather than `ssh -N`, since that also works through a user's shared connection (ControlMaster)."""
    plain = ["sh", "-c", f"echo {_READY}; exec cat"]
    command = relay_command("serve", plan.port + 1, plan.port, _READY) if plan.relayed else plain
    script = f'eval "$(echo {base64.b64encode(_TAKE_PORT.encode()).decode()} | base64 -d)"'
    return shlex.join(["bash", "--norc", "-c", script, "tunnel", tag, *command])


def _lock(path: Path, kind: int) -> BinaryIO:
    file = open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    try:
        fcntl.flock(file, kind)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file
