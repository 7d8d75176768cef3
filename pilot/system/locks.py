"""Lets processes take turns."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Hold a lock on the file for the block. Some file systems have no locks, so it must not be needed for safety."""
    with open(path, "ab") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
