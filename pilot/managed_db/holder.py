"""`python -m pilot.managed_db.holder`: the process that holds the lease and runs `mongod`, and its supervisor.

It reads its `Plan` from stdin, and detaches. Its arguments only let `Server.processes` recognise it.
"""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pilot.model.holding import Holder, Lease, Phase, Wish, hold
from pilot.store.address import VALUES
from pilot.store.host_link import HostLink
from pilot.store.lease import LOOPBACK, LeaseFiles
from pilot.system import libc, linux
from pilot.system.state_folder import private_folder
from pilot.system.supervisor import run_child
from pilot.system.uids import new_uid

from .site import FolderLock
from .tied_group import TiedGroup, tie_to

_STOP_SECONDS = 30
_LOCK_SECONDS = 1.0  # A holder that has let go keeps the lock for a moment longer.
_VALUE_SERVER_RESTART_SECONDS = 5.0
_LARGEST_LOG = 20_000_000


class Plan(msgspec.Struct, frozen=True):
    folder: bytes
    me: Holder
    seen: Lease
    exposed: bool
    command: list[bytes]  # of the server, without the addresses to listen on
    job_process: tuple[int, float] | None  # The holder ends with the process of this id and start time.


class ThisHost:
    """Carries out what `hold` decides."""

    def __init__(self, plan: Plan) -> None:
        self.failures = 0
        self._plan, self._me, self._folder = plan, plan.me, Path(os.fsdecode(plan.folder))
        self._files, self._link = LeaseFiles(self._folder), HostLink(self._folder)
        self._timer = libc.KillTimer()
        self._lock: int | None = None
        self._watcher: threading.Thread | None = None  # It lives as long as the server.
        self._process: TiedGroup | None = None
        self._value_server: subprocess.Popen[bytes] | None = None
        self._value_server_due = 0.0
        self._exposed = self._listens = self._signalled = False
        self._stopping_since: float | None = None
        for number in linux.STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, linux.STOP_SIGNALS)

    def now(self) -> float:
        return linux.steady_time()

    def lock(self) -> bool:
        deadline, lock = self.now() + _LOCK_SECONDS, FolderLock(self._folder)
        while (descriptor := lock.acquire()) is None:
            if self.now() > deadline:
                return False
            time.sleep(0.02)
        self._lock = descriptor
        self._files.describe(self._me)
        return True

    def rename(self, old: Lease, new: Lease) -> bool:
        renamed = self._files.rename(old, new)
        if old.holder != new.holder:
            self._files.forget(old.holder if renamed else new.holder)
        return renamed

    def die_at(self, deadline: float) -> None:
        self._timer.set(deadline)

    def enter(self) -> bool:
        (self._folder / "failures").unlink(missing_ok=True)
        private_folder(self._folder / VALUES)  # A holder of the first release has no value server, and so makes none.
        return self._link.write(self._plan.exposed)

    def leave(self) -> None:
        self._link.remove()

    def wishes(self) -> list[Wish]:
        return self._files.wishes(self._me.uid)

    def must_end(self) -> bool:
        first = self._plan.job_process
        return self._signalled or (first is not None and not linux.is_alive(*first))

    def server(self) -> Phase | None:
        if self._watcher is None or not self._watcher.is_alive():
            return None
        if not self._listens and self._stopping_since is None and self._opened_port():
            self._listens, self.failures = True, 0
            if self._exposed and not self._me.exposed:
                self._me = replace(self._me, exposed=True)
                self._files.describe(self._me)
                self._link.write(exposed=True)
        if self._listens and self._stopping_since is None:
            self._keep_value_server()
        return (Phase.EXPOSED if self._exposed else Phase.LOCAL) if self._listens else Phase.STARTING

    def start_server(self, exposed: bool) -> None:
        self._exposed, self._listens, self._stopping_since, self._process = exposed, False, None, None
        self._watcher = threading.Thread(target=self._run_server, daemon=True)
        self._watcher.start()

    def stop_server(self) -> None:
        if (process := self._process) is None:
            return
        if self._stopping_since is None:
            self._stopping_since = self.now()
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGCONT)
        elif self.now() - self._stopping_since > _STOP_SECONDS:
            process.send_signal(signal.SIGKILL)  # MongoDB's journal makes this safe.

    def _keep_value_server(self) -> None:
        """It is a process of its own, since copying a large value must not delay the renewal of the lease."""
        if self.now() < self._value_server_due or (self._value_server and self._value_server.poll() is None):
            return
        self._value_server_due = self.now() + _VALUE_SERVER_RESTART_SECONDS
        command = [sys.executable, "-P", "-m", "pilot.managed_db.value_server", str(self._folder), str(self._me.port)]
        with contextlib.suppress(OSError):
            self._value_server = subprocess.Popen(command, preexec_fn=partial(tie_to, os.getpid()))

    def _run_server(self) -> None:
        """The server dies when this thread does. The thread only waits, so a stalled disk cannot delay its death."""
        assert self._lock is not None
        time.sleep(0.2 * self.failures)
        log = self._folder / "mongod.log"
        with contextlib.suppress(OSError):
            if log.stat().st_size > _LARGEST_LOG:
                log.replace(f"{log}.old")

        command = [*self._plan.command, b"--bind_ip=0.0.0.0" if self._exposed else f"--bind_ip={LOOPBACK}".encode()]
        code = 127
        with contextlib.suppress(OSError), open(log, "a") as output:
            try:
                self._process = TiedGroup(command, output.fileno(), pass_fds=[self._lock])
            except OSError as error:
                print(error, file=output)
            else:
                code = self._process.wait()
        if not self._listens and code not in (0, -signal.SIGKILL, -signal.SIGTERM):
            with contextlib.suppress(OSError), open(self._folder / "failures", "a") as file:
                print(code, file=file)
            self.failures += 1

    def _opened_port(self) -> bool:
        """Whether the server listens. Its certificate tells it from another program that has the port."""
        with socket.socket() as probe:
            probe.settimeout(1)
            if probe.connect_ex((LOOPBACK, self._me.port)):
                return False
        return self._files.route_to(self._me, handshake_timeout=0.5) is not None


def _hold(plan: Plan, _supervisor_gone: int) -> int:
    for seconds in hold(plan.me, plan.seen, plan.exposed, ThisHost(plan)):
        time.sleep(seconds)
    return 0


def supervise(plan: Plan) -> None:
    """Replace a holder that was killed, as after a pause or a laptop's sleep, unless another has taken over."""
    files = LeaseFiles(Path(os.fsdecode(plan.folder)))
    while run_child(partial(_hold, plan), forward=linux.STOP_SIGNALS) == -signal.SIGKILL:
        deadline, lock = linux.steady_time() + _STOP_SECONDS, FolderLock(files.folder)
        while not lock.is_free() and linux.steady_time() < deadline:
            time.sleep(0.05)
        if (found := files.read()) is None or found[0].holder != plan.me.uid or not found[0].phase.is_held:
            return
        me = replace(found[1], uid=new_uid())
        for wish in files.wishes(plan.me.uid):
            files.ask(me.uid, wish)
        plan = replace(plan, me=me, seen=found[0], exposed=plan.exposed or me.exposed)


if __name__ == "__main__":
    _plan = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Plan)
    if _supervisor := os.fork():
        print(_supervisor, flush=True)
        os._exit(0)
    os.dup2(2, 1)
    os.umask(0o077)
    _, _most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_most_files, _most_files))  # Every agent holds connections.
    supervise(_plan)
