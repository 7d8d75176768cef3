"""The managed MongoDB's parent: `supervisor.py LOG FAILURES COMMAND...` detaches, and runs COMMAND for ever.

It imports nothing of Pilot, to stay small. It appends to FAILURES the code of each exit that nobody asked for.
"""

import os
import resource
import signal
import subprocess
import sys
import time

_LONGEST_PAUSE = 10.0
_LARGEST_LOG = 20_000_000


def keep(log: str, failures: str, command: list[str]) -> None:
    pause = 0.1
    while True:
        if os.path.exists(log) and os.path.getsize(log) > _LARGEST_LOG:
            os.replace(log, f"{log}.old")
        started = time.monotonic()
        code = _run(command, log)
        if code not in (0, -signal.SIGKILL):
            _note(failures, code)
        pause = 0.1 if time.monotonic() - started > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
        time.sleep(pause)


def _run(command: list[str], log: str) -> int:
    with open(log, "a") as output:  # this ends the keeper if its folder was deleted
        try:
            return subprocess.call(command, stdout=output, stderr=output)
        except OSError as error:
            print(error, file=output)
            return 127


def _note(failures: str, code: int) -> None:
    try:
        with open(failures, "a") as file:
            print(code, file=file)
    except OSError:
        pass  # the disk is full, which may pass


if __name__ == "__main__" and os.fork() == 0:
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # every agent holds connections
    keep(sys.argv[1], sys.argv[2], sys.argv[3:])
