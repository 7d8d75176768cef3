"""The base of launchers that run shell commands, on this host or over SSH."""

import base64
import contextlib
import shlex
import sys
import time
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import msgspec

from pilot.launchers.base import LOG_BYTES, AgentTicket, JobState, JobStatus, Launch, Launcher
from pilot.launchers.start_failure import choose_python
from pilot.model.errors import PilotException
from pilot.model.phrases import USE_MONGODB
from pilot.model.work import file_name
from pilot.store.address import Address

from . import routes
from .install_advice import INSTALLED, VENV, pip_advice
from .shell import Shell, is_over_ssh, ssh_prefix
from .tunnel import Tunnel, relay_command


class RemoteHost(NamedTuple):
    name: str
    db_host: str  # its PILOT_DB_HOST
    installed: str  # the environment that `pilot install` made, if any; a later one has another path
    home: str
    state: str  # Pilot's folder there


class ShellLauncher(Launcher):
    """Commands run over SSH if the resource's scheme has the part "ssh", and otherwise on this host."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._ssh = ssh_prefix(launch.spec) if is_over_ssh(launch.spec.resource) else None
        self._shell = Shell(self.environment(), self._ssh)
        self._tunnel = self._ssh and Tunnel(self._ssh, self._shell.environment, launch.folder / "tunnel")
        self._made = time.monotonic()

    def environment(self) -> dict[str, str]:
        return self.origin().environment

    def shell(self) -> list[str] | None:
        return self._ssh

    def run(self, script: str, timeout: float = 60) -> str:
        if self._tunnel:
            self._tunnel.resume()
        # A young job is asked about often, since most failures come early. An old one must not burden the cluster.
        self.poll_interval = min(30.0, max(1.0, (time.monotonic() - self._made) / 10))
        return self._shell.run(script, timeout)

    def close(self) -> None:
        if self._tunnel:
            self._tunnel.close()

    @cached_property
    def folder(self) -> str:
        """The pilot's private folder on the pilot's host."""
        here = self.request.folder
        return f"{self._remote.state}/remote/{here.parent.parent.name}/pilots/{here.name}" if self._ssh else str(here)

    def file(self, name: str) -> str:
        """A path in `folder`, as a shell word."""
        return shlex.quote(f"{self.folder}/{name}")

    def root(self) -> str:
        if not self._ssh:
            return super().root()
        if (sandbox := self.request.spec.sandbox) is None:
            return str(Path(self.folder).parent.parent / "sandboxes")
        return str(Path(self._remote.home, self._from_home(sandbox), file_name(self.request.session)))

    def log(self) -> str:
        with contextlib.suppress(PilotException):
            return self._shell.run(f"tail -c {LOG_BYTES} {self.file('agent.log')}")
        return ""

    def gone(self, reason: str | None = None, crashed: bool = False) -> JobStatus:
        """The status of a job that has ended. This also deletes its ticket, which may hold a password."""
        with contextlib.suppress(PilotException):
            self._shell.run(f"rm -f {self.file('ticket')}")
        return JobStatus(JobState.GONE, reason, crashed)

    def prepare(self, prefix: str = "", prologue: str = "", on_nodes: bool = False) -> None:
        """Put the ticket and the script `start` into `folder`. With `on_nodes`, the agents run on compute nodes."""
        request, ticket = self.request, f"{self.folder}/ticket"
        if self._ssh:
            if not request.spec.pre_bootstrap:  # those lines may provide Python, and may work only on a node
                self._shell.run(self._find_python())
            files, address = self._route(on_nodes)
            start = self.bootstrap(ticket, f"{self._find_python()}\n{prologue}", prefix, '"$python"')
        else:
            files, address = {}, routes.for_nodes(request.address)
            start = self.bootstrap(ticket, prologue, prefix)
        files["start"] = (self._shell.script_header() + start).encode(errors="surrogateescape")
        files["ticket"] = msgspec.msgpack.encode(
            AgentTicket(address, request.session, request.pilot, request.spec, self.root())
        )
        lines = ["set -e; umask 077", f"mkdir -p {shlex.quote(self.folder)}", f": >>{self.file('agent.log')}"]
        for name, data in files.items():  # printf is built in, so no command line shows the data
            draft = self.file(f".{name}")
            lines.append(f"printf %s {base64.b64encode(data).decode()} | base64 -d >{draft}")
            lines.append(f"mv {draft} {self.file(name)}")
        self._shell.run("\n".join(lines))

    @cached_property
    def _remote(self) -> RemoteHost:
        state = "${PILOT_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/pilot}"
        facts = f'"$(uname -n)" "$PILOT_DB_HOST" "$(readlink -e {INSTALLED})" "$HOME" "{state}"'
        return RemoteHost(*self._shell.run(f"printf '%s\\n' {facts}").split("\n"))

    def _from_home(self, path: str) -> str:
        return self._remote.home + path[1:] if path.partition("/")[0] == "~" else path

    def _find_python(self) -> str:
        """Lines that set `python` to an interpreter that has Pilot, or fail with the command that installs it."""
        assert self._ssh is not None
        spec = self.request.spec
        # What `pre_bootstrap` activates is the user's choice. The login's own python3 may have an old Pilot.
        first = [f"{self._remote.installed}/bin/python", "python3"][:: -1 if spec.pre_bootstrap else 1]
        usual = [each for each in first if self._remote.installed or each == "python3"]
        candidates = [spec.python] if spec.python else [*usual, f"{VENV}/bin/python", sys.executable]
        command = shlex.join(["pilot", "install", f"ssh://{urlsplit(spec.resource).netloc}"])
        advice = (
            f"Run `{command}`{' and unset `python`' if spec.python else ''}, or set `python` or `pre_bootstrap` to "
            f"reach an environment that has Pilot. {pip_advice(self._ssh, spec.python)}"
        )
        return choose_python([self._from_home(each) for each in candidates], advice)

    def _route(self, on_nodes: bool) -> tuple[dict[str, bytes], Address]:
        """The files that remote agents need to reach the store, and its address from there."""
        assert self._tunnel
        address, server = self.request.address, routes.server_of(self.request.address)
        if server is None or not (address.managed or server.is_loopback or self._cannot_reach(server)):
            return {}, address
        if on_nodes and not routes.has_password(address):
            raise PilotException(
                f"The cluster cannot reach {address}, and a tunnel would open this store, which has no password, to "
                f"all of its users. {USE_MONGODB} with a password."
            )
        entrance = routes.Endpoint(self._relay_host() if on_nodes else "127.0.0.1", self._tunnel.open(server, on_nodes))
        if not address.managed:
            return {}, routes.rerouted(address, entrance)
        from pilot.managed_db import control

        options = {"tlsCAFile": quote(f"{self.folder}/authority.pem"), "tlsAllowInvalidHostnames": "true"}
        certificate = control.remote_access(expose=False).certificate.encode()
        return {"authority.pem": certificate}, routes.rerouted(address, entrance, **options)

    def _relay_host(self) -> str:
        """The name or address by which the nodes reach the ssh host."""
        submitted = self._shell.environment.get("PILOT_DB_HOST", "")
        if not (self._remote.db_host or submitted):
            return self._remote.name
        return self._shell.run(shlex.join(relay_command("name", self._remote.db_host, submitted)))

    def _cannot_reach(self, server: routes.Endpoint) -> bool:
        probe = shlex.join(["timeout", "5", "bash", "-c", ': <"/dev/tcp/$0/$1"', server.host, str(server.port)])
        return self._shell.run(f"{probe} 2>/dev/null || echo no") == "no"
