"""`python -m pilot.service FOLDER`: supervises one Session's service, and restarts it when it dies.

The supervisor imports little and forks, so the service starts in the time of one interpreter.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from functools import partial

from pilot.system.heartbeat import LEASE
from pilot.system.supervisor import run_child

_HEALTHY_AFTER = 5  # seconds
_REPORT_AFTER, _GIVE_UP_AFTER = 3, 10  # crashes in a row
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
        crashes = crashes + 1 if code > 0 and time.monotonic() - began < 60 else 0
        with contextlib.suppress(OSError):  # the disk may be full
            os.write(2, f"{time.ctime()} The service ended with status {code}; restarting it\n".encode())
            if crashes >= _REPORT_AFTER:
                os.close(os.open(failing, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        time.sleep(0.3 * crashes)


def _run_service(folder: str, supervisor_gone: int) -> int:
    def replace_supervisor() -> None:
        """When the supervisor dies, this process becomes the new one and forks a new service."""
        os.read(supervisor_gone, 1)
        signal.setitimer(signal.ITIMER_REAL, 0)  # a timer would outlive the exec, but its handler would not
        os.execv(sys.executable, sys.orig_argv)

    threading.Thread(target=replace_supervisor, daemon=True).start()
    from .startup import serve  # heavy, so only the child loads it

    serve(folder)
    return 0


if __name__ == "__main__":
    if os.getsid(0) == os.getpid() and os.environ.pop("PILOT_DETACH", "") != "" and os.fork():
        os._exit(0)  # the script that started this process is then left with no child to reap
    supervise(sys.argv[1])
