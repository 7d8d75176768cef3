"""`python -m pilot.service FOLDER`: a tiny parent that keeps one Session's service running.

It imports next to nothing and forks, so the service starts in the time of one interpreter.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from functools import partial

from pilot.system.forks import run_and_exit
from pilot.system.heartbeat import LEASE

_SETTLED_AFTER = 5  # seconds
_TELL_AFTER, _GIVE_UP_AFTER = 3, 10  # crashes in a row
_FAILING = "service.failing"  # while this file is there, clients end their waits


def supervise(folder: str) -> None:
    crashes, failing = 0, os.path.join(folder, _FAILING)
    while crashes < _GIVE_UP_AFTER and os.path.isdir(folder):
        began = time.monotonic()
        parent_gone, parent_alive = os.pipe()
        child_gone, child_alive = os.pipe()
        if (pid := os.fork()) == 0:
            for descriptor in (parent_alive, child_gone):
                os.close(descriptor)
            run_and_exit(partial(_serve, folder, parent_gone))
        os.close(parent_gone)
        os.close(child_alive)
        status = _wait(pid, child_gone, failing)
        os.close(parent_alive)
        os.close(child_gone)
        if status == 0:
            return
        crashes = crashes + 1 if status > 0 and time.monotonic() - began < 60 else 0
        with contextlib.suppress(OSError):  # the disk may be full
            os.write(2, f"{time.ctime()} The service ended with status {status}; restarting it\n".encode())
            if crashes >= _TELL_AFTER:
                os.close(os.open(failing, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        time.sleep(0.3 * crashes)


def _wait(pid: int, gone: int, failing: str) -> int:
    """The service's exit status. One that stays paused is killed, since a new one can take over."""
    age = paused = 0
    while not select.select([gone], [], [], 1)[0]:
        if (age := age + 1) == _SETTLED_AFTER:
            with contextlib.suppress(OSError):
                os.unlink(failing)
        stopped = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        paused = paused + 1 if stopped is not None else 0
        if paused >= LEASE:
            os.kill(pid, signal.SIGKILL)
            break
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(folder: str, parent_gone: int) -> int:
    def replace_parent() -> None:
        os.read(parent_gone, 1)
        signal.setitimer(signal.ITIMER_REAL, 0)  # it would outlive the exec, and its handler would not
        os.execv(sys.executable, sys.orig_argv)

    threading.Thread(target=replace_parent, daemon=True).start()
    from .startup import serve

    serve(folder)
    return 0


if __name__ == "__main__":
    if os.getsid(0) == os.getpid() and os.environ.pop("PILOT_DETACH", "") != "" and os.fork():
        os._exit(0)  # so that the script has no child to reap
    supervise(sys.argv[1])
