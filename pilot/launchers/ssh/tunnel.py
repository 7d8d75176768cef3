"""A reverse ssh tunnel from a pilot's host to the store. It ends with the service, and comes back on the same port."""

import base64
import contextlib
import logging
import os
import secrets
import select
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from pilot.model.errors import PilotException
from pilot.system.state_folder import write_private

from .routes import Endpoint

log = logging.getLogger(__name__)
_READY = "pilot-tunnel-ready"
_PORT_TRIES = 4
_TIMEOUT = 40.0
# Nothing is ever written to stdin, so it closes only when the service closes it or is killed.
_END_WITH_STDIN = '{ read -r; kill 0; } <&0 >/dev/null 2>&1 & exec "$@"'


class Forwarding(msgspec.Struct):
    server: Endpoint
    port: int  # on the remote host's loopback
    relayed: bool  # the next port is open to the other hosts of the remote network

    @property
    def forward(self) -> str:
        return f"127.0.0.1:{self.port}:{self.server}"


class Tunnel:
    def __init__(self, ssh: list[str], environment: Mapping[str, str], plan_file: Path) -> None:
        self._ssh, self._environment, self._plan_file = ssh, environment, plan_file
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None

    def open(self, server: Endpoint, relayed: bool) -> int:
        """The port on the remote host that now leads to `server`."""
        if self._plan_file.exists():  # an earlier service got this far
            self.resume()
            return self._plan().port + relayed
        for _ in range(_PORT_TRIES):
            # Below the ephemeral range, so that no client takes it while the tunnel is down.
            plan = Forwarding(server, 10_000 + 2 * secrets.randbelow(11_000), relayed)
            if (problem := self._connect(plan)) is None:
                write_private(self._plan_file, msgspec.json.encode(plan))
                self.resume()
                return plan.port + relayed
        raise PilotException(
            f"{self._ssh[-1]} cannot reach the database, and a tunnel from it failed: {problem}\n"
            "Have its sshd allow TCP forwarding, or use a MongoDB that it can reach."
        )

    def resume(self) -> None:
        """Keep the pilot's tunnel open from now on, if it has one."""
        if self._thread is None and self._plan_file.exists():
            self._thread = threading.Thread(target=self._keep_open, args=(self._plan(),), daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._disconnect()
        if self._thread is not None:  # a user's shared connection would go on forwarding
            *options, host = self._ssh
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                command = [*options, "-O", "cancel", "-R", self._plan().forward, host]
                subprocess.run(command, env=self._environment, capture_output=True, timeout=_TIMEOUT, check=False)

    def _plan(self) -> Forwarding:
        return msgspec.json.decode(self._plan_file.read_bytes(), type=Forwarding)

    def _keep_open(self, plan: Forwarding) -> None:
        pause = 0.2
        while not self._closed.is_set():
            problem = None if self._process is not None else self._connect(plan)
            if (process := self._process) is not None and process.stdout is not None:
                pause = 0.2
                with contextlib.suppress(ValueError):  # closed meanwhile
                    problem = process.stdout.read().decode(errors="replace").strip()
                self._disconnect()
            if not self._closed.wait(pause):
                log.warning("The tunnel from %s is down, and will be reopened: %s", self._ssh[-1], problem)
            pause = min(2 * pause, 10.0)
        self._disconnect()

    def _connect(self, plan: Forwarding) -> str | None:
        """Open the tunnel. Returns None on success, and otherwise ssh's message."""
        *options, host = self._ssh
        forward = ["-oExitOnForwardFailure=yes", "-R", plan.forward]
        self._process = process = subprocess.Popen(
            ["bash", "--norc", "-c", _END_WITH_STDIN, "tunnel", *options, *forward, host, _remote_command(plan)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment,
            start_new_session=True,
        )
        assert process.stdout is not None
        said, deadline = b"", time.monotonic() + _TIMEOUT
        while select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            said += (more := process.stdout.read(4096))
            if _READY.encode() in said:
                return None
            if not more:
                break
        self._disconnect()
        return said.decode(errors="replace").strip() or "ssh gave no answer"

    def _disconnect(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            process.wait()


def _remote_command(plan: Forwarding) -> str:
    """A command, rather than `ssh -N`, since that also works through a user's shared connection (ControlMaster)."""
    if not plan.relayed:
        return f"echo {_READY}; exec cat"
    source = base64.b64encode(Path(__file__).with_name("relay.py").read_bytes()).decode()
    return f"""python3 -c 'import base64; exec(base64.b64decode("{source}"))' {plan.port + 1} {plan.port} {_READY}"""
