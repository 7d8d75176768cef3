"""Runs bash scripts on this host, or on another through the system's ssh."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from pilot.model.errors import BadParameter, PilotException
from pilot.model.records import PilotSpec

_BEGIN = "-- pilot --"
_SSH_FAILED = 255
# The service has no terminal to ask on, and must notice a dead link.
_SSH_OPTIONS: tuple[str, ...] = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=5", "ServerAliveCountMax=6")
# These settings of the user's config are meant for a terminal. A forwarded port could be bound only once.
_SSH_OPTIONS += ("ClearAllForwardings=yes", "ForwardX11=no", "RemoteCommand=none")
# By default sshd allows ten commands on a shared connection, and ten logins at once. Transfers and the user need some.
_MOST_COMMANDS = 4
_NO_SESSION_FREE = "Session open refused by peer"
# Pilot's script moves from stdin to descriptor 27, so that the user's login script cannot consume it.
_KEEP_STDIN = ("bash", "--norc", "-c", 'PILOT_SCRIPT=1 exec bash "$@" 27<&0 </dev/null', "bash")
_RUN_STDIN = 'eval "$(cat <&27)"'
_ONLY_IN_OUR_SHELL = 'test -n "$PILOT_SCRIPT" || exit\nunset PILOT_SCRIPT; exec 27<&-\n'
_LOGIN_WITHOUT_EXEC = """exec() { [ $BASHPID = $$ ] || builtin exec "$@"; }
[ ! -r /etc/profile ] || . /etc/profile
for pilot_profile in ~/.bash_profile ~/.bash_login ~/.profile; do
  [ ! -r "$pilot_profile" ] || { . "$pilot_profile"; break; }
done
unset -f exec
"""


class Refused(PilotException):
    """The script ran and failed."""


class NoAnswer(PilotException):
    """The script may or may not have run."""


def is_over_ssh(resource: str) -> bool:
    return "ssh" in resource.partition("://")[0].split("+")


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


@dataclass
class _Link:
    """What this process's Shells for one host share."""

    commands: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_MOST_COMMANDS))
    skips_exec: bool = False  # The login script replaces its shell, so it is read with `exec` turned off.


_links: dict[tuple[str, ...], _Link] = {}


class Shell:
    def __init__(self, environment: Mapping[str, str], ssh: list[str] | None = None) -> None:
        self.environment, self.ssh = environment, ssh
        self._where = ssh[-1] if ssh else "this host"
        self._link = _links.setdefault((*(ssh or ()), environment.get("PATH", "")), _Link())

    def script_header(self) -> str:
        """The first lines of a script file that is to run as `run` runs its scripts. Call `run` first."""
        if not self.ssh:
            return "#!/bin/bash\n"
        return f"#!/bin/bash\n{_LOGIN_WITHOUT_EXEC}" if self._link.skips_exec else "#!/bin/bash -l\n"

    def run(self, script: str, timeout: float = 60) -> str:
        """The script's output. It travels on stdin, so it may hold secrets, and suits any login shell."""
        text = f"{{ echo '{_BEGIN}'; echo '{_BEGIN}' >&2\n{script}\n}} </dev/null\n"
        if not self.ssh:
            return self._output(self._start(["bash", "-s"], text, timeout))
        with self._link.commands:
            return self._output(self._over_ssh(text, timeout))

    def _over_ssh(self, text: str, timeout: float) -> "subprocess.CompletedProcess[str]":
        """Run it in a login shell, which is where clusters set up `module` and the batch system's PATH."""
        assert self.ssh is not None
        deadline, skips_exec = time.monotonic() + timeout, self._link.skips_exec
        while True:
            login = _LOGIN_WITHOUT_EXEC if skips_exec else ""
            command = shlex.join([*_KEEP_STDIN, *(["--noprofile"] if skips_exec else []), "-l", "-c", _RUN_STDIN])
            done = self._start([*self.ssh, command], f"{_ONLY_IN_OUR_SHELL}{login}{text}", timeout)
            began = _BEGIN in done.stdout + done.stderr
            if done.returncode == _SSH_FAILED:
                if began or _NO_SESSION_FREE not in done.stderr or time.monotonic() > deadline:
                    said, where = _after_mark(done.stderr), self._where
                    raise NoAnswer(f"ssh to {where} failed: {said}\n`ssh {where} true` must work without a prompt.")
                time.sleep(1)
            elif began:
                self._link.skips_exec = skips_exec
                return done
            elif skips_exec:
                last = "".join(f" Its last output was: {line}" for line in done.stderr.strip().splitlines()[-1:])
                raise Refused(
                    f"A login script on {self._where} (~/.bash_profile, ~/.profile or ~/.bashrc) exits or starts "
                    f"another shell before Pilot's commands can run. Have it do that only if `[[ $- = *i* ]]`.{last}"
                )
            else:
                skips_exec = True

    def _start(self, argv: list[str], text: str, timeout: float) -> "subprocess.CompletedProcess[str]":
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
                raise NoAnswer(f"A command on {self._where} gave no answer within {timeout:g} s.") from None
        stdout, stderr = (each.decode(errors="replace") for each in streams)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def _output(self, done: "subprocess.CompletedProcess[str]") -> str:
        if done.returncode:
            raise Refused(_after_mark(done.stderr) or f"A command on {self._where} exited with code {done.returncode}.")
        return _after_mark(done.stdout)


def _after_mark(text: str) -> str:
    """What a login script prints before the mark is dropped."""
    return text.split(f"{_BEGIN}\n", 1)[-1].strip()
