"""Keeps a SQLite file to one host at a time: its write-ahead log relies on shared memory."""

import fcntl
import os
import socket
import time
from pathlib import Path

from pilot.model.errors import DatabaseError

# Where locks do not reach other hosts, a store that was written this recently counts as in use.
_RECENT = 10.0


class HostLock:
    """A file beside the store that names the host using it. Every user holds a shared lock on it."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._descriptor: int | None = None

    def acquire(self) -> None:
        if self._descriptor is not None:
            return
        descriptor = os.open(f"{self._store}-host", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            here, deadline = socket.gethostname().encode(), time.monotonic() + 0.5
            while True:
                _lock(descriptor, fcntl.LOCK_SH)
                if (owner := os.pread(descriptor, 256, 0)) == here:
                    break
                _lock(descriptor, fcntl.LOCK_UN)
                if not (owner and self._written_lately()) and _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    os.ftruncate(descriptor, 0)
                    os.pwrite(descriptor, here, 0)
                elif owner and time.monotonic() > deadline:
                    raise DatabaseError(
                        f"The SQLite store {self._store} is in use on the host {owner.decode(errors='replace')!r}, and "
                        'it serves one host only. Work from that host, or use MongoDB: Session("managed") starts one.'
                    )
                else:
                    time.sleep(0.005)  # another process of this host may be taking the lock just now
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor = descriptor

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _written_lately(self) -> bool:
        try:
            return abs(time.time() - os.stat(f"{self._store}-wal").st_mtime) < _RECENT
        except FileNotFoundError:
            return False


def _lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks
    return True
