"""An agent's private folders on its node's own disk, which are removed however the agent ends.

The agent lists them in memory that it shares with its supervisor, and the supervisor removes them last of all. If
both are killed at once, the next agent that uses the same disk finds the folders unlocked, and removes them.
"""

import contextlib
import fcntl
import mmap
import os
import shutil
import stat
import tempfile
from functools import cache


@cache
def open_list() -> mmap.mmap:
    """The supervisor calls this before it forks the agent."""
    return mmap.mmap(-1, 1 << 16)


def make_folder(disk: str) -> str:
    """A new folder in `disk`. This blocks, and raises OSError."""
    prefix = f"pilot-{os.uname().nodename}@"  # The disk may be shared after all, and its locks may not be.
    os.makedirs(disk, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=prefix, dir=disk)
    open_list().write(os.fsencode(folder) + b"\0")
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        # The descriptor stays open for the agent's life. The file gets its name once it is locked.
        fcntl.flock(os.open(f"{folder}/.new", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
        os.rename(f"{folder}/.new", f"{folder}/.lock")
        for other in [f"{disk}/{name}" for name in os.listdir(disk) if name.startswith(prefix)]:
            if other != folder:
                _remove_if_abandoned(other)
    return folder


def _remove_if_abandoned(folder: str) -> None:
    with contextlib.suppress(OSError):
        if stat.S_ISDIR((found := os.lstat(folder)).st_mode) and found.st_uid == os.geteuid():
            with open(f"{folder}/.lock", "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(folder)


def remove_all() -> None:
    for folder in filter(None, open_list()[:].split(b"\0")):
        remove_tree(os.fsdecode(folder))


def remove_tree(folder: str) -> None:
    """Remove a folder, even if a program has made parts of it read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.isdir(folder) and not os.path.islink(folder):
        _open_up(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _open_up(folder: str) -> None:
    with contextlib.suppress(OSError, RecursionError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _open_up(entry.path)
