"""Notices that Pilot's files were replaced under a running service, which can then no longer import the rest of them.

The supervisor imports this module too, so it loads little.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SETTLED_AFTER = 1.0


def _stamp() -> set[tuple[str, int, int]]:
    found = set()
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for path in (f"{folder}/{name}" for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError):
                found.add((path, (status := os.stat(path)).st_size, status.st_mtime_ns))
    return found


_AT_START = _stamp()


def has_changed() -> bool:
    return _stamp() != _AT_START


def exit_if_changed() -> None:
    """End the service if its files have changed. Its supervisor starts another once they are whole."""
    if has_changed():
        os._exit(os.EX_TEMPFAIL)


def await_whole(keep_waiting: Callable[[float], bool]) -> bool:
    """Wait until the files have stopped changing and a service can be loaded from them, and say whether they have.

    `keep_waiting` is called about once a second with the seconds that have passed.
    """
    began, seen = time.monotonic(), _stamp()
    probe = [sys.executable, "-P", "-c", "import pilot.service.runtime.loop"]
    while keep_waiting(time.monotonic() - began):
        time.sleep(_SETTLED_AFTER)
        seen, earlier = _stamp(), seen
        with contextlib.suppress(OSError):  # The interpreter may be missing too.
            if seen and seen == earlier and os.waitpid(os.posix_spawn(probe[0], probe, os.environ), 0)[1] == 0:
                return True
    return False
