"""Runs bash scripts on this host, or on another through the system's ssh."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from pilot.model.errors import BadParameter, PilotException
from pilot.model.records import PilotSpec

_BEGIN = "-- pilot --"
_SSH_FAILED = 255
# The service has no terminal to ask on, and must notice a dead link.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=5", "ServerAliveCountMax=6")


class Refused(PilotException):
    """The script ran and failed."""


class NoAnswer(PilotException):
    """The script may or may not have run."""


def ssh_prefix(spec: PilotSpec) -> list[str]:
    """ssh with its options; the host is the last word. The user's own config decides all that the spec leaves open."""
    try:
        url = urlsplit(spec.resource)
        port = url.port
    except ValueError:
        url, port = urlsplit(""), None
    if not url.hostname or url.hostname.startswith("-") or url.password is not None or url.path.strip("/"):
        scheme = spec.resource.partition("://")[0]
        raise BadParameter(f"Write the resource as {scheme}://[user@]host[:port], with no password or path.")
    start = url.netloc.lower().rindex(url.hostname.lower())
    host = url.netloc[start : start + len(url.hostname)]  # aliases in an ssh config keep their case
    words = ["ssh", "-T", *(f"-o{option}" for option in _SSH_OPTIONS)]
    user, key = unquote(url.username or "") or spec.user_id, spec.user_key and os.path.expanduser(spec.user_key)
    for flag, value in (("-l", user), ("-i", key), ("-p", port)):
        words += [flag, str(value)] if value else []
    return [*words, host]


class Shell:
    def __init__(self, environment: Mapping[str, str], ssh: list[str] | None = None) -> None:
        self.environment, self.ssh = environment, ssh

    def run(self, script: str, timeout: float = 60) -> str:
        """The script's output. It travels on stdin, so it may hold secrets, and suits any login shell."""
        # A login shell is where clusters set up `module` and Slurm's PATH. What it prints before the mark is dropped.
        argv = [*self.ssh, "bash -l -s"] if self.ssh else ["bash", "-s"]
        where = self.ssh[-1] if self.ssh else "this host"
        text = f"{{ echo '{_BEGIN}'; echo '{_BEGIN}' >&2\n{script}\n}} </dev/null\n"
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=pipe, env=self.environment, start_new_session=True
            )
        except OSError as error:
            raise Refused(f"{argv[0]} cannot be started: {error.strerror}. Install it, or put it on PATH.") from None
        with process:
            try:
                streams = process.communicate(os.fsencode(text), timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise NoAnswer(f"A command on {where} gave no answer within {timeout:g} s.") from None
        output, said = (each.decode(errors="replace").split(f"{_BEGIN}\n", 1)[-1].strip() for each in streams)
        if self.ssh and process.returncode == _SSH_FAILED:
            raise NoAnswer(f"ssh to {where} failed: {said}\n`ssh {where} true` must work without a prompt.")
        if process.returncode:
            raise Refused(said or f"A command on {where} exited with code {process.returncode}.")
        return output
