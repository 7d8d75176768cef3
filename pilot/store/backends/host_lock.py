"""Keeps a SQLite file to one host at a time: its write-ahead log relies on shared memory."""

import contextlib
import fcntl
import os
import socket
import time
from pathlib import Path

from pilot.model.errors import DatabaseError

# Where locks do not reach other hosts, a store that was written this recently counts as in use.
_RECENT = 10.0
_TIMEOUT = 3.0


class HostLock:
    """A file beside the store that names the host using it. Every user holds a shared lock on it."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._descriptor: int | None = None

    def acquire(self) -> None:
        """Wait a little for another host's last processes to end, and for its last write to grow old."""
        began, written = time.monotonic(), self._written_at()
        while (owner := self._take()) is not None:
            waited, is_quiet = time.monotonic() - began, written == self._written_at()
            if waited > _TIMEOUT and not (is_quiet and self._written_lately(_RECENT + 1)):
                raise DatabaseError(
                    f"The SQLite store {self._store} is in use on the host {owner!r}, and it serves one host only. "
                    'Work from that host, wait until the work there has ended, or use MongoDB: Session("managed") '
                    "starts one."
                )
            time.sleep(0.005 if waited < 0.1 else 0.1)  # Another process of this host may be taking the lock just now.

    def try_acquire(self) -> bool:
        for _ in range(20):
            if self._take() is None:
                return True
            time.sleep(0.005)
        return False

    def is_held_elsewhere(self) -> bool:
        """Whether a process of another host has the lock just now. This neither waits nor takes it."""
        with contextlib.suppress(FileNotFoundError), open(f"{self._store}-host", "r+b") as file:
            is_foreign = file.read(256) not in (b"", socket.gethostname().encode())
            return is_foreign and not _lock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False

    def _take(self) -> str | None:
        """Take the lock, or return the name of the host that has it."""
        if self._descriptor is not None:
            return None
        descriptor, here = os.open(f"{self._store}-host", os.O_RDWR | os.O_CREAT, 0o600), socket.gethostname().encode()
        try:
            while True:
                _lock(descriptor, fcntl.LOCK_SH)
                if (owner := os.pread(descriptor, 256, 0)) == here:
                    self._descriptor = descriptor
                    return None
                _lock(descriptor, fcntl.LOCK_UN)
                if not (owner and self._written_lately()) and _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    os.ftruncate(descriptor, 0)
                    os.pwrite(descriptor, here, 0)
                elif owner:
                    return owner.decode(errors="replace")
                else:
                    time.sleep(0.005)
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _written_lately(self, seconds: float = _RECENT) -> bool:
        return abs(time.time() - self._written_at()) < seconds

    def _written_at(self) -> float:
        try:
            return os.stat(f"{self._store}-wal").st_mtime
        except FileNotFoundError:
            return 0.0


def _lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks
    return True
