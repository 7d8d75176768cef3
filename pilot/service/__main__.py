"""`python -m pilot.service FOLDER`: supervises one Session's service, and restarts it when it dies.

The supervisor imports little and forks, so the service starts in the time of one interpreter.
"""

import contextlib
import gc
import os
import sys
import threading
import time
from functools import partial

from pilot.system.heartbeat import LEASE
from pilot.system.supervisor import run_child

from . import installation

_HEALTHY_AFTER = 5  # seconds
_REPORT_AFTER, _GIVE_UP_AFTER = 3, 10  # crashes in a row
_REPORT_MISSING_AFTER, _GIVE_UP_MISSING_AFTER = 60, 24 * 3600  # seconds for which Pilot's files are not whole
_FAILING = "service.failing"  # while this file exists, clients end their waits with an error


def supervise(folder: str) -> None:
    """Restart the service until it exits cleanly, its folder is deleted, or it has crashed too often in a row."""
    crashes, failing = 0, os.path.join(folder, _FAILING)

    def clear_failure(age: int) -> None:
        if age == _HEALTHY_AFTER:
            with contextlib.suppress(OSError):
                os.unlink(failing)

    while crashes < _GIVE_UP_AFTER and os.path.isdir(folder):
        began = time.monotonic()
        # A paused service can be killed safely, since the next one carries on from the journal.
        code = run_child(partial(_run_service, folder), kill_paused_after=LEASE, every_second=clear_failure)
        if code == 0:
            return
        if code == os.EX_TEMPFAIL or installation.has_changed():
            _start_again(folder)
            return
        crashes = crashes + 1 if code > 0 and time.monotonic() - began < 60 else 0
        with contextlib.suppress(OSError):  # the disk may be full
            os.write(2, f"{time.ctime()} The service ended with status {code}; restarting it\n".encode())
            if crashes >= _REPORT_AFTER:
                _mark_failing(folder)
        time.sleep(0.3 * crashes)


def _mark_failing(folder: str) -> None:
    os.close(os.open(os.path.join(folder, _FAILING), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))


def _start_again(folder: str) -> None:
    """Become a new supervisor, once Pilot's files are whole. This returns only if that never happens."""

    def keep_waiting(seconds: float) -> bool:
        with contextlib.suppress(OSError):
            if seconds > _REPORT_MISSING_AFTER:
                if not os.path.exists(os.path.join(folder, _FAILING)):
                    os.write(2, b"Pilot's files were removed or are incomplete; install it again\n")
                _mark_failing(folder)
        return os.path.isdir(folder) and seconds < _GIVE_UP_MISSING_AFTER

    if not installation.has_changed() or installation.await_whole(keep_waiting):
        os.execv(sys.executable, sys.orig_argv)


def _run_service(folder: str, supervisor_gone: int) -> int:
    def replace_supervisor() -> None:
        """When the supervisor dies, this process becomes the new one and forks a new service."""
        os.read(supervisor_gone, 1)
        _start_again(folder)

    threading.Thread(target=replace_supervisor, daemon=True).start()
    gc.disable()  # Imports leave little garbage. `serve` enables it again.
    from .startup import serve  # heavy, so only the child loads it

    serve(folder)
    return 0


if __name__ == "__main__":
    if os.getsid(0) == os.getpid() and os.environ.pop("PILOT_DETACH", "") != "" and os.fork():
        os._exit(0)  # the script that started this process is then left with no child to reap
    supervise(sys.argv[1])
